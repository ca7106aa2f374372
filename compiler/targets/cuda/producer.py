"""The producer warpgroup: a thread for each ring drives TMA, and three warps gather the rest."""

from functools import partial
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from padc.codegen.windows import Window
from padc.passes.support import index
from padc.passes.support.index import Condition, Int
from padc.passes.support.symbolic import is_open
from padc.targets.cuda import device, tma
from padc.targets.cuda.gather import CudaGather
from padc.targets.cuda.hopper import HOPPER, WARP
from padc.targets.cuda.ring import Filler, Ring
from padc.targets.gpu.rewrites import narrow_if_small
from padc.targets.gpu.swizzle import Swizzle
from padc.targets.gpu.values import GLOBAL, advanced, base_address, pointer


class Producer:
    """Emits the copies into a kernel's rings.

    How barriers and descriptors start out is known only once each copy has been lowered, so this
    holds on to the places where they are set up.
    """

    def __init__(self, thread: Int, drafts: ir.Value, scratch: ir.Value, first: Int) -> None:
        """Descriptors are drafted at `drafts`, and kept in `scratch` from number `first` on."""
        self.thread = thread - HOPPER.computing_threads
        self.drafts, self.descriptors = drafts, 0
        self.registers, size = HOPPER.tma_registers, tma.DESCRIPTOR_BYTES
        misaligned = Int.of(base_address(scratch, 64)) % size
        self.kept = pointer(scratch, (first + 1) * size - misaligned, GLOBAL)
        with index.when(self.leads(0)):
            device.fence_shared_for_async()
            self.barrier_setup = ir.InsertionPoint.at_block_begin(ir.InsertionPoint.current.block)
        nvvm.BarrierOp()

    def leads(self, warp: int) -> Condition:
        return index.all_of(self.thread >= warp * WARP, self.thread < warp * WARP + 1)

    def begin(self) -> None:
        self.block = ir.InsertionPoint.current.block
        self.gathers = False

    def end(self) -> None:
        with ir.InsertionPoint.at_block_begin(self.block):
            nvvm.SetMaxRegisterOp(self.registers, nvvm.SetMaxRegisterAction.decrease)
            if self.gathers:
                with index.when(self.thread >= WARP):
                    device.wait_for_predecessor()
        nvvm.CpAsyncCommitGroupOp()
        nvvm.CpAsyncWaitGroupOp(0)  # A thread must outlive its copies.

    def copy(self, window: Window, ring: Ring, swizzle: Swizzle, is_constant: bool) -> None:
        """Wait for the ring's next slot, and start filling it.

        Only the threads that copy wait, so each ring runs as far ahead as its own slots allow.
        The copy of a constant need not wait for the kernel before this one.
        """
        box = tma.plan(window, swizzle)
        with self.barrier_setup:
            ring.initialize(1 if isinstance(box, tma.Box) else HOPPER.gather_threads)
        if isinstance(box, tma.Box):
            ring.filler = Filler.TMA
            warp, at = self.descriptors, Int.of(self.descriptors * tma.DESCRIPTOR_BYTES)
            self.descriptors += 1
            with ir.InsertionPoint.at_block_begin(self.block), index.when(self.leads(warp)):
                tma.write_descriptor(box, *(advanced(p, at) for p in (self.drafts, self.kept)))
                if not is_constant:
                    device.wait_for_predecessor()
            with index.when(self.leads(warp)):
                ring.wait_until_free()
                tma.start(box, advanced(self.kept, at), ring.slot(), ring.full())
        else:
            self.gathers, elements = True, prod(window.source.shape)
            with index.when(self.thread >= WARP):
                ring.wait_until_free()
                gather = CudaGather(HOPPER, window, ring.slot(), swizzle)
                thread, full = self.thread - WARP, ring.full()
                by_cp_async = gather.asynchronous_lanes() is not None
                narrow_if_small(elements, partial(gather.start, thread))
                if by_cp_async:
                    full.arrive_after_copies()
                else:
                    if swizzle.row_bytes:
                        device.fence_shared_for_async()
                    full.arrive()
            ring.filler = Filler.CP_ASYNC if by_cp_async else Filler.STORES
            is_simple = by_cp_async and not is_open(elements)
            needed = HOPPER.gather_registers if is_simple else HOPPER.register_gather_registers
            self.registers = max(self.registers, needed)
