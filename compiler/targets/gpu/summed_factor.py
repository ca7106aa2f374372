"""The sums of a product's factor, from its tiles in shared memory, for the product `fma`.

The warps take the sums in turn, a vector of them at a time, and the lanes of a warp share the
terms. So the threads' parts meet by shuffles alone, once for each tile.
"""

from math import gcd, prod

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg

from padc.codegen.memory import Buffer
from padc.codegen.windows import Operand, Window
from padc.passes.support import edit, factor_sums, index, maps
from padc.passes.support.index import Condition, Int
from padc.passes.support.kernel import ceil_div, is_reduction
from padc.targets.gpu.machine import Gpu
from padc.targets.gpu.rewrites import by_lanes
from padc.targets.gpu.values import Variable, across_warp


class SummedFactor:
    def __init__(self, gpu: Gpu, found: linalg.GenericOp, thread: Int) -> None:
        op = maps.Structured.read(found)
        (tile, axes), self.axes, self.gpu = op.inputs[0], op.output[1], gpu
        self.terms = {loop: n for loop, n in op.extents.items() if is_reduction(loop)}
        self.vectors = {loop: n for loop, n in op.extents.items() if loop not in self.terms}
        # Vectors run along the innermost axis of the tile, unless that is reduced.
        (self.along,), itemsize = axes[-1], edit.element_bytes(tile.type.element_type)
        self.width = gcd(self.vectors.get(self.along, 1), gpu.vector_bytes // itemsize)
        if self.width > 1:
            self.vectors[self.along] //= self.width
        self.warp, self.lane = thread // gpu.warp, thread % gpu.warp
        self.warps = gpu.computing_threads // gpu.warp
        turns = ceil_div(prod(self.vectors.values()), self.warps)
        self.totals = [Variable(self.zeros()) for _ in range(turns)]

    def zeros(self) -> ir.Value:
        return edit.splat(edit.f32(0), self.width)

    def place(self, turn: int) -> tuple[dict[str, Int], Condition]:
        """Where this warp's vector of a `turn` starts, and whether the tile has it."""
        at, exists = taken(self.warp, self.warps, turn, self.vectors)
        return {
            loop: i * (self.width if loop == self.along else 1) for loop, i in at.items()
        }, exists

    def reset(self) -> None:
        for total in self.totals:
            total.set(self.zeros())

    def add(self, factor: Operand) -> None:
        for turn, total in enumerate(self.totals):
            at, has_vector = self.place(turn)
            for step in range(ceil_div(prod(self.terms.values()), self.gpu.warp)):
                term, has_term = taken(self.lane, self.gpu.warp, step, self.terms)
                with index.when(index.all_of(has_vector, has_term)):
                    elements = factor.load(at | term, self.along, self.width)
                    total.set(factor_sums.add(elements, total.get()))

    def store(self, target: Buffer | Window) -> None:
        def over_lanes(part: ir.Value) -> ir.Value:
            return across_warp(arith.addf, part, self.gpu.warp, self.gpu.warp)

        for turn, total in enumerate(self.totals):
            at, has_vector = self.place(turn)
            sums = by_lanes(over_lanes, total.get())
            with index.when(index.all_of(has_vector, self.lane < 1)):
                Operand(target, self.axes).store(sums, at, self.along, self.width)


def taken(
    member: Int, members: int, turn: int, extents: dict[str, int]
) -> tuple[dict[str, Int], Condition]:
    """The point of `extents` that one of the `members` has in a `turn`, and if there is one."""
    number, count = member + turn * members, prod(extents.values())
    return index.unravel(number, extents), (turn + 1) * members <= count or number < count
