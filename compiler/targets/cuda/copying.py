"""The copying side: a thread for each ring drives TMA, and three warps gather what TMA cannot."""

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from padc.codegen.windows import Window
from padc.passes.support import index
from padc.passes.support.index import Condition, Int
from padc.targets.cuda import device, gather, tma
from padc.targets.cuda.hopper import HOPPER, WARP
from padc.targets.cuda.ring import Filler, Ring
from padc.targets.cuda.swizzle import Swizzle


class Copying:
    """How barriers and descriptors start out is known only once each copy has been lowered, so
    this holds on to the places where they are set up."""

    def __init__(self, thread: Int, drafts: ir.Value, scratch: ir.Value, first: Int) -> None:
        """Descriptors are drafted at `drafts`, and kept in `scratch` from number `first` on."""
        self.thread = thread - HOPPER.computing_threads
        self.drafts, self.descriptors = drafts, 0
        self.registers, size = HOPPER.tma_registers, tma.DESCRIPTOR_BYTES
        misaligned = Int.of(device.base_address(scratch, 64)) % size
        self.kept = device.pointer(scratch, (first + 1) * size - misaligned, device.GLOBAL)
        with index.when(self.leads(0)):
            device.fence_shared_for_async()
            self.barrier_setup = ir.InsertionPoint.at_block_begin(ir.InsertionPoint.current.block)
        nvvm.BarrierOp()

    def leads(self, warp: int) -> Condition:
        return index.all_of(self.thread >= warp * WARP, self.thread < warp * WARP + 1)

    def begin(self) -> None:
        self.block = ir.InsertionPoint.current.block

    def end(self) -> None:
        with ir.InsertionPoint.at_block_begin(self.block):
            nvvm.SetMaxRegisterOp(self.registers, nvvm.SetMaxRegisterAction.decrease)
        nvvm.CpAsyncCommitGroupOp()
        nvvm.CpAsyncWaitGroupOp(0)  # A thread must outlive its copies.

    def copy(self, window: Window, ring: Ring, swizzle: Swizzle) -> None:
        """Wait for the ring's next slot, and start filling it.

        Only the threads that copy wait, so each ring runs as far ahead as its own slots allow.
        """
        box = tma.plan(window, swizzle)
        with self.barrier_setup:
            ring.initialize(1 if isinstance(box, tma.Box) else gather.THREADS)
        if isinstance(box, tma.Box):
            ring.filler = Filler.TMA
            warp, at = self.descriptors, Int.of(self.descriptors * tma.DESCRIPTOR_BYTES)
            self.descriptors += 1
            with ir.InsertionPoint.at_block_begin(self.block), index.when(self.leads(warp)):
                tma.write_descriptor(box, *(device.moved(p, at) for p in (self.drafts, self.kept)))
            with index.when(self.leads(warp)):
                ring.wait_until_free()
                tma.start(box, device.moved(self.kept, at), ring.slot(), ring.full())
        else:
            with index.when(self.thread >= WARP):
                ring.wait_until_free()
                copy = gather.Gather(window, ring.slot(), swizzle)
                by_cp_async = copy.start(self.thread - WARP, ring.full())
            ring.filler = Filler.CP_ASYNC if by_cp_async else Filler.STORES
            needed = HOPPER.gather_registers if by_cp_async else HOPPER.register_gather_registers
            self.registers = max(self.registers, needed)
