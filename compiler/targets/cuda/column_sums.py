"""The sums of a factor of the product `transposed`, as its product with a matrix of ones.

One instruction adds 16 rows of 64 columns. It joins the tile's other instructions in their queue,
which ordinary loads would leave to run dry.
"""

from itertools import product as every

from iree.compiler import ir
from iree.compiler.dialects import linalg, llvm, nvvm

from padc.codegen.memory import Buffer
from padc.codegen.windows import Operand, Window
from padc.passes.support import edit, index, maps
from padc.passes.support.index import Int
from padc.passes.support.kernel import is_reduction
from padc.targets.cuda import device, transposed, wgmma
from padc.targets.cuda.hopper import QUAD, WARP, WARPGROUP
from padc.targets.cuda.swizzle import Chunked
from padc.targets.cuda.wgmma import CORE_ROWS, ROWS, Descriptors
from padc.targets.gpu.values import Variable, view_as

ONES = CORE_ROWS * CORE_ROWS  # With no distance between its parts, this is a matrix of any size.
REGISTERS = ROWS * CORE_ROWS // WARPGROUP  # of one instruction, in a thread


class ColumnSums:
    """The first warpgroup holds them, in blocks of 64 along the columns of the factor's tile."""

    def __init__(
        self, product: wgmma.Wgmma, found: linalg.GenericOp, shared: ir.Value, ones_at: int
    ) -> None:
        """The ones are written from the byte `ones_at` of `shared`. A barrier must follow."""
        op, self.product = maps.Structured.read(found), product
        (tile, axes), self.axes = op.inputs[0], op.output[1]
        (self.along,), element = axes[-1], tile.type.element_type
        self.terms = {loop: range(n) for loop, n in op.extents.items() if is_reduction(loop)}
        self.blocks = {
            loop: range(0, n, ROWS if loop == self.along else 1)
            for loop, n in op.extents.items()
            if loop not in self.terms
        }
        self.columns, self.is_mine = op.extents[self.along], product.warpgroup < 1
        self.totals = [Variable(self.zeros()) for _ in every(*self.blocks.values())]
        self.ones = Buffer.dense(view_as(shared, element), [ONES], ones_at // Chunked.ITEMSIZE)
        with index.when(product.thread < ONES):
            self.ones.store(edit.convert_float(edit.f32(1), element), [product.thread])
            device.fence_shared_for_async()

    def zeros(self) -> ir.Value:
        return wgmma.filled(edit.f32(0), REGISTERS)

    def reset(self) -> None:
        for total in self.totals:
            total.set(self.zeros())

    def add(self, factor: Operand) -> None:
        tile = Chunked.of(factor.memory.shape)
        ones = Descriptors(Operand(self.ones, []), Int(), CORE_ROWS, 0)
        firsts = transposed.offsets(factor, tile, self.blocks)
        with index.when(self.is_mine):
            structs = [total.get() for total in self.totals]
            nvvm.WgmmaFenceAlignedOp()
            for start, gap in transposed.term_steps(factor, tile, self.terms):
                # A tile that is narrower than an instruction is read several times over.
                columns = Descriptors(factor, Int(), tile.width, gap // tile.width)
                for number, first in enumerate(firsts):
                    pair = columns.at(first + start), ones.at(0)
                    structs[number] = self.product.instruction(
                        structs[number], pair, factor.memory.element
                    )
            nvvm.WgmmaGroupSyncAlignedOp()
            for total, struct in zip(self.totals, structs):
                total.set(struct)

    def store(self, target: Buffer | Window) -> None:
        """All products must have finished. Each thread of a quad has the same two sums."""
        place = index.unravel(self.product.thread, {"warp": 4, "row": WARP // QUAD, "quad": QUAD})
        for total, block in zip(self.totals, every(*self.blocks.values())):
            for half in range(2):
                column = place["warp"] * 16 + place["row"] + half * CORE_ROWS
                at = dict(zip(self.blocks, map(Int.of, block)))
                at[self.along] += column
                value = wgmma.pinned(llvm.extractvalue(ir.F32Type.get(), total.get(), [2 * half]))
                exists = self.columns >= ROWS or column < self.columns
                with index.when(index.all_of(self.is_mine, place["quad"] < 1, exists)):
                    Operand(target, self.axes).store(value, at, self.along, 1)
