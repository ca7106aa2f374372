"""The copying side: one thread drives TMA, and three warps gather what TMA cannot copy."""

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from padc.passes.support import index
from padc.passes.support.index import Int
from padc.targets.cuda import device, gather, tma
from padc.targets.cuda.hopper import HOPPER, WARP
from padc.targets.cuda.ring import Ring
from padc.targets.cuda.swizzle import Swizzle
from padc.targets.memory import Window


class Copying:
    """How barriers and descriptors start out is known only once each copy has been lowered, so
    this holds on to the places where they are set up."""

    def __init__(self, thread: Int, drafts: ir.Value, scratch: ir.Value, first: Int) -> None:
        """Descriptors are drafted at `drafts`, and kept in `scratch` from number `first` on."""
        self.thread = thread - HOPPER.computing_threads
        self.drives_tma = index.all_of(self.thread >= 0, self.thread < 1)
        self.drafts, self.descriptors = drafts, list[ir.Value]()
        size = tma.DESCRIPTOR_BYTES
        misaligned = Int.of(device.base_address(scratch, 64)) % size
        self.kept = device.pointer(scratch, (first + 1) * size - misaligned, device.GLOBAL)
        with index.when(self.drives_tma):
            device.fence_shared_for_async()
            self.barrier_setup = ir.InsertionPoint.at_block_begin(ir.InsertionPoint.current.block)
        nvvm.BarrierOp()

    def begin(self) -> None:
        nvvm.SetMaxRegisterOp(HOPPER.copying_registers, nvvm.SetMaxRegisterAction.decrease)
        with index.when(self.drives_tma):
            block = ir.InsertionPoint.current.block
        self.descriptor_setup = ir.InsertionPoint.at_block_terminator(block)

    def end(self) -> None:
        if self.descriptors:
            with self.descriptor_setup:
                tma.publish_descriptors(self.descriptors)
        nvvm.CpAsyncCommitGroupOp()
        nvvm.CpAsyncWaitGroupOp(0)  # A thread must outlive its copies.

    def copy(self, window: Window, ring: Ring, swizzle: Swizzle) -> None:
        """Wait for the ring's next slot, and start filling it. Only the threads that copy wait."""
        box = tma.plan(window, swizzle)
        with self.barrier_setup:
            ring.initialize(1 if isinstance(box, tma.Box) else gather.THREADS)
        if isinstance(box, tma.Box):
            at = Int.of(len(self.descriptors) * tma.DESCRIPTOR_BYTES)
            with self.descriptor_setup:
                self.descriptors.append(device.moved(self.kept, at))
                tma.write_descriptor(box, device.moved(self.drafts, at), self.descriptors[-1])
            with index.when(self.drives_tma):
                ring.wait_until_free()
                tma.start(box, device.moved(self.kept, at), ring.slot(), ring.full())
        else:
            with index.when(self.thread >= WARP):
                ring.wait_until_free()
                copy = gather.Gather(window, ring.slot(), swizzle)
                ring.needs_fence = copy.start(self.thread - WARP, ring.full())
