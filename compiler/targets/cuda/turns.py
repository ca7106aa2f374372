"""The two computing warpgroups take turns on the tensor cores, so their other work overlaps."""

from iree.compiler.dialects import nvvm

from padc.passes.support import index
from padc.passes.support.index import Int
from padc.targets.cuda.hopper import HOPPER
from padc.targets.gpu.values import i32

FIRST_BARRIER = 1  # Barrier 0 is that of all threads.


class Turns:
    """Each warpgroup has a named barrier, at which it waits until the other has arrived there."""

    def __init__(self, warpgroup: Int) -> None:
        self.warpgroup = warpgroup
        with index.when(warpgroup >= 1):  # The first turn is the first warpgroup's.
            self.give()

    def take(self) -> None:
        own = (self.warpgroup + FIRST_BARRIER).cast(32)
        nvvm.BarrierOp(barrierId=own, numberOfThreads=i32(HOPPER.computing_threads))

    def give(self) -> None:
        other = (self.warpgroup * -1 + (FIRST_BARRIER + 1)).cast(32)
        nvvm.BarrierArriveOp(i32(HOPPER.computing_threads), barrierId=other)
