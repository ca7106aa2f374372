"""Tiles the sums of a product's factor, from the same tiles that the product reads.

    for tile:
      %sums = fill(0)
      for terms:
        product(%a, %b)
        if first: %sums = add(%b, %sums)
      if first: insert_slice %sums into %result

All tiles along a loop that the factor lacks would give the same sums. Only the first of them does.
"""

from iree.compiler import ir
from iree.compiler.dialects import linalg, tensor

from padc.passes.support import edit, factor_sums, index, maps, stages
from padc.passes.support.kernel import Kernel, Name, Sizes, named
from padc.passes.support.maps import Access
from padc.passes.support.stages import Stage
from padc.passes.tiling.tiled import Position, Tiled


class SummedFactor:
    """The sums within the tile `at`. Its methods take and give the values that loops carry."""

    def __init__(self, kernel: Kernel, tile: Sizes, at: Position) -> None:
        assert kernel.factor_sums
        self.op, self.tile, self.at = kernel.factor_sums, tile, at
        self.number = list(kernel.reduction.inputs).index(self.op.inputs[0])
        lacking = (loop for loop in kernel.parallel if loop not in self.op.loops)
        self.is_first = index.all_of(*(at[loop] < 1 for loop in lacking))
        self.axes = self.op.output[1]

    def zeros(self) -> ir.Value:
        sizes = [maps.span(terms, self.tile) for terms in self.axes]
        empty = named(tensor.EmptyOp(sizes, ir.F32Type.get()), Name.FACTOR_SUMS)
        return linalg.fill(edit.f32(0), outs=[empty.result])

    def add(self, factors: list[Access], sums: ir.Value) -> ir.Value:
        def added() -> list[ir.Value]:
            factor, output = factors[self.number], (sums, self.axes)
            op = maps.generic(self.op.loops, [factor], output, factor_sums.add)
            return [stages.marked(op, Stage.FACTOR_SUMS).result]

        return index.branch(self.is_first, [sums.type], added, lambda: [sums])[0]

    def insert(self, sums: ir.Value, whole: ir.Value) -> ir.Value:
        def inserted() -> list[ir.Value]:
            value = Tiled(Name.OUTPUT, whole, self.axes, self.tile).with_tile(self.at, sums)
            return [named(value.owner, Name.FACTOR_SUMS).result]

        return index.branch(self.is_first, [whole.type], inserted, lambda: [whole])[0]
