"""The tile product for few channels: tensor cores that are fed through registers.

`wgmma` needs 16 channels at each tap. Here each thread loads its own operands, so the taps and
channels of a tile are one run of the reduction, windows may have any stride, and a tile holds
several groups. No product pairs elements of different groups, or an element with a zero that
stands for a missing tap, so a NaN reaches only the outputs that it should.
"""

from collections.abc import Iterator, Sequence
from itertools import product as every
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, nvvm, vector

from padc.codegen.blocks import Generic
from padc.codegen.memory import Buffer, Lanes
from padc.codegen.windows import Operand
from padc.passes.support import index
from padc.passes.support.edit import int_type
from padc.passes.support.index import Condition, Int
from padc.passes.support.kernel import Name, ceil_div, is_reduction
from padc.passes.support.tiling import Tiling
from padc.targets.cuda import device
from padc.targets.cuda.hopper import HOPPER, QUAD, WARP
from padc.targets.cuda.swizzle import ROW_BYTES
from padc.targets.gpu.products import Fragment, Product, offset_of
from padc.targets.gpu.swizzle import Swizzle

ROWS, COLUMNS, DEPTH = 16, 8, 16  # the pixels, output channels and terms of one instruction
WARPS = HOPPER.computing_threads // WARP


class Mma(Product):
    """Each warp multiplies blocks of 16 pixels by all groups and output channels of the tile."""

    @staticmethod
    def swizzle(tiling: Tiling, operand: str | None, itemsize: int) -> Swizzle:
        row_bytes = tiling.size("g") * tiling.size("c") * itemsize
        return Swizzle(row_bytes if operand == Name.IMAGE and row_bytes in ROW_BYTES else 0)

    @property
    def row_blocks(self) -> int:
        return ceil_div(prod(self.pixels.values()), ROWS * WARPS)

    @property
    def column_blocks(self) -> dict[str, int]:
        return {"g": self.tiling.size("g"), "k": self.tiling.size("k") // COLUMNS}

    def columns(self, block: Int) -> dict[str, Int]:
        at = index.unravel(block, self.column_blocks)
        return at | {"k": at["k"] * COLUMNS}

    def initial(self, value: ir.Value) -> list[ir.Value]:
        return [value] * (self.row_blocks * prod(self.column_blocks.values()) * 4)

    def spare_bytes(self) -> int:
        return 4 * (self.gpu.accumulator_registers - len(self.accumulators))

    def first_register(self, row_block: int, column_block: int) -> int:
        return (row_block * prod(self.column_blocks.values()) + column_block) * 4

    def rows(self) -> list[tuple[dict[str, Int], Condition]]:
        """This thread's two pixels in each block, and whether the tile has them."""
        place = index.unravel(self.thread, {"warp": WARPS, "row": WARP // QUAD, "quad": QUAD})
        count, found = prod(self.pixels.values()), []
        for block, half in every(range(self.row_blocks), range(2)):
            row = place["warp"] * ROWS + place["row"] + (block * WARPS * ROWS + half * 8)
            wanted = (block + 1) * WARPS * ROWS <= count or row < count
            found.append((index.unravel(index.choose(wanted, row, Int()), self.pixels), wanted))
        return found

    def multiply(self, product: Generic) -> None:
        image, weights = product.inputs
        assert image and weights
        reduced = [loop for loop in product.op.loops if is_reduction(loop)]
        spans = [range(0, self.tiling.size(loop), 2 if loop == "c" else 1) for loop in reduced]
        pairs = [dict(zip(reduced, map(Int.of, at))) for at in every(*spans)]
        quad = self.thread % QUAD
        a = PairLoader(image, self.swizzle(self.tiling, Name.IMAGE, 2), pairs, quad)
        b = PairLoader(weights, Swizzle(), pairs, quad)
        rows = [a.address(at) for at, _ in self.rows()]
        column = b.address({"k": self.thread % WARP // QUAD})
        blocks = [self.columns(Int.of(n)) for n in range(prod(self.column_blocks.values()))]
        totals = [variable.get() for variable in self.accumulators]
        for step in range(0, len(pairs), DEPTH // 2):
            halves, pixels = (step, step + QUAD), {}
            for number, at in enumerate(blocks):
                filters = [b.load(column + offset_of(weights, at), first) for first in halves]
                group = offset_of(image, {"g": at["g"]})
                for block in range(self.row_blocks):
                    if (group, block) not in pixels:
                        both = rows[2 * block : 2 * block + 2]
                        pixels[group, block] = [a.load(r, n, group) for n in halves for r in both]
                    own = slice(
                        self.first_register(block, number), self.first_register(block, number + 1)
                    )
                    totals[own] = instruction(pixels[group, block], filters, totals[own])
        for variable, value in zip(self.accumulators, totals):
            variable.set(value)

    def order(self) -> Iterator[tuple[range, int, int]]:
        """Each fragment as its blocks of columns, its block of pixels, and which of its two rows.

        Four blocks of columns are traded within a quad, so that a thread stores a whole one.
        """
        count = prod(self.column_blocks.values())
        step = 1 if count % QUAD else QUAD
        runs = [range(first, first + step) for first in range(0, count, step)]
        return every(runs, range(self.row_blocks), range(2))

    def fragments(self) -> list[Fragment]:
        rows, quad, found = self.rows(), self.thread % QUAD, []
        columns = {}
        for run, block, half in self.order():
            if run not in columns:
                at = self.columns(quad + run[0] if len(run) == QUAD else Int.of(run[0]))
                columns[run] = at if len(run) == QUAD else at | {"k": at["k"] + quad * 2}
            pixel, wanted = rows[2 * block + half]
            found.append(Fragment(pixel | columns[run], "k", 2 * len(run), wanted))
        return found

    def values(self) -> Iterator[ir.Value]:
        for run, block, half in self.order():
            firsts = [self.first_register(block, number) + 2 * half for number in run]
            even, odd = ([self.accumulators[first + e].get() for first in firsts] for e in (0, 1))
            if len(run) == QUAD:
                even, odd = (device.transposed_in_quad(row, self.thread) for row in (even, odd))
            row = [value for pair in zip(even, odd) for value in pair]
            yield vector.from_elements(ir.VectorType.get([len(row)], row[0].type), row)


class PairLoader:
    """Loads of two adjacent channels. The threads of a quad take four successive `pairs`."""

    def __init__(
        self, operand: Operand, swizzle: Swizzle, pairs: Sequence[dict[str, Int]], quad: Int
    ) -> None:
        assert isinstance(operand.memory, Buffer)
        self.operand, self.buffer, self.swizzle, self.quad = operand, operand.memory, swizzle, quad
        self.offsets = [offset_of(operand, at) for at in pairs]

    def address(self, at: dict[str, Int]) -> Int:
        return self.buffer.address(self.operand.coordinates(at))

    def load(self, start: Int, first: int, within_row: int = 0) -> ir.Value:
        """This thread's pair of the four from `first`; zeros past the last."""
        kind = ir.VectorType.get([2], self.buffer.element)
        offsets = self.offsets[first : first + QUAD]
        if not offsets:
            return llvm.mlir_zero(kind)
        steps = [offset - offsets[0] for offset in offsets]
        own = self.quad * 2
        if steps != [0, 2, 4, 6]:
            own = Int()
            for number, step in list(enumerate(steps))[1:]:
                own = index.choose(self.quad < number, own, Int.of(step))
        place = self.swizzle.place(start + own + offsets[0], self.buffer.itemsize, within_row)
        pair = Buffer(self.buffer.memory, [0], [1]).load([place], Lanes(0, 2))
        if len(offsets) == QUAD:
            return pair
        return arith.select(index.as_value(self.quad < len(offsets)), pair, llvm.mlir_zero(kind))


def instruction(a: list[ir.Value], b: list[ir.Value], totals: list[ir.Value]) -> list[ir.Value]:
    f32, kind = ir.F32Type.get(), getattr(nvvm.MMATypes, str(a[0].type.element_type))
    if kind == nvvm.MMATypes.bf16:
        a, b = ([llvm.bitcast(int_type(32), pair) for pair in pairs] for pairs in (a, b))
    result = nvvm.MmaOp(
        llvm.StructType.get_literal([f32] * 4),
        ir.Attribute.parse(f"#nvvm.shape<m = {ROWS}, n = {COLUMNS}, k = {DEPTH}>"),
        *(nvvm.MMALayout.row, nvvm.MMALayout.col, a, b, totals),
        multiplicandAPtxType=kind,
        multiplicandBPtxType=kind,
    ).result
    return [llvm.extractvalue(f32, result, [number]) for number in range(4)]
