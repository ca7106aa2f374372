"""A kernel whose two computing warpgroups take a worker's tiles alternately.

    first:    products 0 | epilogue 0 | products 2 | epilogue 2
    second:              | products 1 | epilogue 1 | products 3

The producer fills the rings in the order of the tiles, and a warpgroup skips the other's slots.
"""

from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, func, linalg, scf

from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.passes.support import edit, index
from padc.passes.support.index import Int
from padc.passes.support.kernel import WORKERS, Name, name_of
from padc.targets.cuda import device, wgmma
from padc.targets.cuda.hopper import WARPGROUP
from padc.targets.cuda.lowering import CudaLowering
from padc.targets.cuda.turns import Turns
from padc.targets.gpu.lowering import most_runs
from padc.targets.gpu.values import Variable, i32


class PingpongLowering(CudaLowering):
    PRODUCTS = {"pingpong": wgmma.Pingpong}

    def __init__(self, kernel: func.FuncOp) -> None:
        super().__init__(kernel)
        self.is_skipping = False
        self.tile_loop = self.epilogue_op.operation.parent.opview
        if not isinstance(self.tile_loop, scf.ForOp) or WORKERS not in self.tile_loop.attributes:
            raise IRError(kernel, "needs a loop over tiles for the product 'pingpong'")

    def thread_in_tile(self) -> Int:
        return self.thread % WARPGROUP

    def start(self, scratch: ir.Value | None) -> None:
        is_second = (self.thread_number() // WARPGROUP).cast(32)
        self.is_mine = Variable(arith.xori(is_second, i32(1)))
        super().start(scratch)

    def readers(self, ring: dma.RingOp) -> int:
        return super().readers(ring) if self.is_shared(ring) else WARPGROUP

    def is_shared(self, ring: dma.RingOp) -> bool:
        return self.tiling.resident and name_of(ring) == Name.FILTER

    def consume(self, block: ir.Block) -> None:
        self.turns = Turns(device.uniform(self.thread // WARPGROUP))
        super().consume(block)

    def trip(self, loop: scf.ForOp) -> None:
        if loop != self.tile_loop:
            return super().trip(loop)

        def compute() -> None:
            self.turns.take()
            self.block(loop.body)

        def skip() -> None:
            if isinstance(self.pacemaker, scf.IfOp):  # The slots are as many as the guard lets by.
                self.is_skipping = True
                self.block(loop.body)
                self.is_skipping = False
            else:
                self.pass_slots(loop, 1)

        is_mine = self.is_mine.get()
        index.either(device.uniform(Int.of(is_mine)) >= 1, compute, skip)
        self.is_mine.set(arith.xori(is_mine, i32(1)))

    def lower(self, op: ir.OpView) -> Any:
        if not self.is_skipping or op.results or isinstance(op, scf.ForOp):
            return super().lower(op)
        if op == self.pacemaker:
            with index.when(self.values[op.condition]):
                self.pass_slots(op, most_runs(op, per_tile=True))

    def pass_slots(self, part: ir.OpView, runs: int) -> None:
        """Move each ring past the slots that one of the `runs` of `part` for a tile waits for."""
        for wait in edit.find(part, dma.WaitForSlotOp):
            self.rings[wait.ring.result].advance(most_runs(wait, per_tile=True) // runs)

    def epilogue(self, op: linalg.GenericOp) -> None:
        self.turns.give()
        super().epilogue(op)
