"""Kernels whose epilogue reduces rows, as a layer norm or a softmax does.

A thread takes a row at a time, in one pass for each reduction and one more for the result. Only
the first pass waits for main memory.
"""

from collections.abc import Callable, Sequence
from functools import reduce

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, vector

from padc.codegen.blocks import At
from padc.codegen.windows import Operand
from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.dialects.kernel import AllReduceOp, Role
from padc.passes.support import edit, index, maps
from padc.passes.support.index import Int
from padc.passes.support.kernel import Kernel, Name
from padc.passes.support.tiling import Tiling
from padc.targets.cpu import live_tiles
from padc.targets.cpu.lowering import CpuLowering
from padc.targets.cpu.machine import Machine
from padc.targets.search import even_split, round_up

PRODUCT, ROW = "rows", AllReduceOp.LOOP
TILE_ELEMENTS = 1 << 13  # about so many make a tile
ANY_ROW = 1 << 36  # the tile of a row of open length: no tensor has more elements
ACCUMULATORS = 4  # of a reduction, so that one update need not wait for the last
RUN_STEPS = 256  # The accumulators of an open row join its total after so many, to bound the error.
KINDS = {
    "arith.addf": vector.CombiningKind.ADD,
    "arith.maximumf": vector.CombiningKind.MAXIMUMF,
    "arith.minimumf": vector.CombiningKind.MINIMUMF,
}

Values = list[ir.Value]
# From a vector's place in its row and its accumulator, to the new accumulator. With a mask, only
# those lanes lie in the row.
Update = Callable[[Int, ir.Value | None, Values], Values]


def choose(kernel: Kernel, machine: Machine) -> Tiling:
    length, is_open = kernel.extent(ROW), ROW in kernel.open_extents
    width = machine.vector_bytes // 4
    width = width if is_open else min(width, 1 << (length - 1).bit_length())
    tile, left = {ROW: ANY_ROW if is_open else round_up(length, width)}, TILE_ELEMENTS // length
    for loop in reversed(kernel.pixels):
        tile[loop] = even_split(kernel.extent(loop), max(left, 1))
        left //= tile[loop]
    every = Name.IMAGE, Name.FILTER, Name.EPILOGUE_INPUT, Name.OUTPUT
    return Tiling(tile, ROW, {}, width, PRODUCT, in_place=every, accumulator=dma.Space.REGISTERS)


class RowLowering(CpuLowering):
    """Its tile product only loads, so the epilogue reads the image in place of an accumulator."""

    def keeps_accumulator_in_registers(self) -> bool:
        return True

    def epilogue(self, op: linalg.GenericOp) -> None:
        epilogue, (product,) = self.generic(op), self.pending.values()
        reductions = edit.find(op, AllReduceOp)
        image, output = product.inputs[0], epilogue.output
        only_loads = edit.yielded(product.op.body) == product.op.body.arguments[0]
        if not (only_loads and reductions and image and output) or epilogue.further_outputs:
            raise IRError(op, "must reduce the rows of its image, and have one result")
        extents = epilogue.op.extents
        live = dict(live_tiles.trips(output, static=True))
        length = live.pop(ROW, extents[ROW]) if reductions[0].is_open else reductions[0].extent
        operands = [image, *filter(None, epilogue.inputs[1:]), output]
        pixels = {loop: range(extents[loop]) for loop in Role.PIXEL.among(extents)}

        def row(at: At) -> None:
            Row(epilogue.op, operands, at, Int.of(length), self.tiling.width).build(reductions)

        index.for_each(live_tiles.cut(pixels, live), row)


class Row:
    """Builds the passes over the row `at`. The last of its `operands` is the output."""

    def __init__(
        self, op: maps.Structured, operands: Sequence[Operand], at: At, length: Int, width: int
    ) -> None:
        self.body, self.length, self.width = op.body, length, width
        self.guarded = [operand.shifted(at) for operand in operands]
        self.unguarded = [live_tiles.unguarded(x, operands[-1]).shifted(at) for x in operands]
        self.totals: dict[ir.Value, ir.Value] = {}
        self.stashed: ir.Value | None = None  # the value of the body that the output holds for now

    def build(self, reductions: Sequence[AllReduceOp]) -> None:
        for op in reductions:
            self.totals[op.result] = self.reduce(op)
            if self.is_worth_stashing(op.operands[0]):
                self.stashed = op.operands[0]

        def finish(place: Int, mask: ir.Value | None, carried: Values) -> Values:
            self.store(self.compute(edit.yielded(self.body), place, mask), place, mask)
            return carried

        self.for_each_vector(Int(), self.length, [[]], finish)

    def is_worth_stashing(self, term: ir.Value) -> bool:
        """Whether it is costly and needed again, as a softmax's powers are, and fits the output."""
        is_costly = isinstance(term.owner, ir.OpView) and term.owner.name.startswith("math.")
        fits = self.stashed is None and term.type == self.guarded[-1].memory.element
        return is_costly and fits and len(edit.users(term)) > 1

    def compute(self, value: ir.Value, place: Int, mask: ir.Value | None) -> ir.Value:
        *inputs, output = self.unguarded if mask is None else self.guarded
        sources = dict(zip(self.body.arguments, inputs))
        sources |= {} if self.stashed is None else {self.stashed: output}
        known = {key: x.load({ROW: place}, ROW, self.width) for key, x in sources.items()}
        return edit.splat(edit.inline_known(known | self.totals, [value])[0], self.width)

    def store(self, value: ir.Value, place: Int, mask: ir.Value | None) -> None:
        output = (self.unguarded if mask is None else self.guarded)[-1]
        output.store(value, {ROW: place}, ROW, self.width)

    def reduce(self, op: AllReduceOp) -> ir.Value:
        term, kind = op.operands[0], KINDS[op.combiner]
        neutral = arith.constant(op.result.type, op.COMBINERS[op.combiner])

        def combine(a: ir.Value, b: ir.Value) -> ir.Value:
            return ir.Operation.create(op.combiner, [a.type], [a, b]).result

        def update(place: Int, mask: ir.Value | None, carried: Values) -> Values:
            terms = self.compute(term, place, mask)
            if self.is_worth_stashing(term):
                self.store(terms, place, mask)
            combined = combine(carried[0], terms)
            return [combined if mask is None else arith.select(mask, combined, carried[0])]

        def total(start: Int, stop: Int) -> ir.Value:
            initial = [[edit.splat(neutral, self.width)]] * ACCUMULATORS
            lanes = reduce(combine, self.for_each_vector(start, stop, initial, update))
            return vector.reduction(neutral.type, kind, lanes, fastmath=arith.FastMathFlags.reassoc)

        if not op.is_open:
            return total(Int(), self.length)
        run, f64 = RUN_STEPS * ACCUMULATORS * self.width, ir.F64Type.get()

        def add_run(start: Int, carried: Values) -> Values:
            part = total(start, index.least(start + run, self.length))
            return [combine(carried[0], arith.extf(f64, part))]

        (wide,) = index.loop(0, self.length, run, [arith.extf(f64, neutral)], add_run)
        return arith.truncf(neutral.type, wide)

    def for_each_vector(
        self, start: Int, stop: Int, accumulators: Sequence[Values], update: Update
    ) -> Values:
        """Cover a part of the row. The `accumulators` take its vectors in turn."""
        width, size, carried = self.width, len(accumulators[0]), sum(accumulators, [])

        def loop(first: Int, count: int) -> Int:
            def step(place: Int, values: Values) -> Values:
                for turn in range(count):
                    own = slice(turn * size, (turn + 1) * size)
                    values[own] = update(place + turn * width, None, values[own])
                return values

            end = first + (stop - first) // (count * width) * (count * width)
            if end.variable is not None or end.offset > first.offset:
                carried[:] = index.loop(first, end, count * width, carried, step)
            return end

        rest = loop(loop(start, len(accumulators)), 1) if size else loop(start, 1)

        def last_vector() -> Values:
            lanes = ir.VectorType.get([width], ir.IntegerType.get_signless(1))
            return update(rest, vector.create_mask(lanes, [(stop - rest).value]), carried[:size])

        kinds = [value.type for value in carried[:size]]
        carried[:size] = index.branch(rest < stop, kinds, last_vector, lambda: carried[:size])
        return carried
