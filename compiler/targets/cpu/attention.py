"""An expanded attention on a CPU. Vectors run along the queries, in every buffer that has them.

So the softmax never combines lanes, and keys and values are only broadcast, as they lie. Only the
queries, the result and a mask are transposed.
"""

from collections.abc import Callable
from dataclasses import replace
from math import inf, log, prod
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, math

from padc.codegen import blocks
from padc.codegen.blocks import At, Generic
from padc.codegen.memory import Buffer
from padc.codegen.windows import Operand
from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.dialects.kernel import AttentionOp, ClearTailOp, RunningSoftmaxOp
from padc.dialects.kernel.attention import CHANNEL, FEATURE, KEY, QUERY
from padc.passes.memory import expand_attention
from padc.passes.memory.expand_attention import (
    KEYS,
    QUERIES,
    QUERY_TILES,
    SCORE_TILES,
    AttentionTile,
)
from padc.passes.support import edit, index, maps, shapes, stages
from padc.passes.support.index import Int, Span
from padc.passes.support.kernel import Name, ceil_div, name_of
from padc.passes.support.stages import Stage
from padc.passes.support.tiling import Tiling
from padc.targets.cpu import live_tiles, moves
from padc.targets.cpu.lowering import CpuLowering, Elements, allocate
from padc.targets.cpu.machine import Machine
from padc.targets.search import even_split, round_up

PRODUCT, AMX_PRODUCT, LANES = "attention", "amx_attention", "p0"
QUERY_AXIS = -2  # of each tile that has queries and more
BLOCK_ROWS = 6  # the keys or the features of a register block
AMX_BLOCK = 32  # on AMX, what the queries, keys, channels and features are multiples of
MOST_QUERIES, MOST_KEYS = 128, 96  # of a tile
LEAST_TILES = 16  # With fewer, a tile takes half the queries, so that more threads have one.

# e^x = 2^n * e^r, where r = x - n log(2). The high part of log(2) has few bits, so that is exact.
LOG2_HIGH = 0.693359375
ROUNDER = 1.5 * 2**23 + 127  # Adding it leaves n, with an f32's bias, in the lowest bits.
LEAST_POWER = -87.0  # Below it, e^x is taken for zero: it is about to be subnormal.
# Cephes's coefficients of e^r, from the highest.
SERIES = 1.98756915e-4, 1.39819995e-3, 8.33345191e-3, 4.16657959e-2, 1.66666655e-1, 0.5, 1.0, 1.0


def choose(op: AttentionOp, machine: Machine) -> Tiling:
    extents, width = [shapes.likely(shapes.read(n)) for n in op.extents], machine.vector_bytes // 4
    channels, features = extents[CHANNEL], extents[FEATURE if op.pair_count == 1 else CHANNEL]
    block, rows, multiple = machine.registers // (BLOCK_ROWS + 2) * width, BLOCK_ROWS, width
    is_bf16 = str(op.tensors[0].value.type.element_type) == "bf16"
    if on_amx := machine.has_amx and is_bf16 and op.is_normalised:
        block = rows = multiple = AMX_BLOCK
        channels, features = (round_up(n, AMX_BLOCK) for n in (channels, features))
    score_bytes = 4 * op.pair_count
    score_bytes += sum(edit.element_bytes(x.value.type.element_type) for x in op.region_inputs)
    # How many queries and keys L1 holds together.
    room = machine.l1_bytes // (4 * (channels + features) + MOST_KEYS * score_bytes)
    tiles = prod(extents[:QUERY]) * ceil_div(extents[QUERY], MOST_QUERIES)
    is_ample = tiles >= LEAST_TILES and room >= 2 * MOST_QUERIES

    def tile_of(loop: int, most: int, multiple: int) -> int:
        is_open = isinstance(op.extents[loop], ir.Value)
        whole = max(most // multiple, 1) * multiple
        return whole if is_open else even_split(extents[loop], most, multiple)

    queries = tile_of(QUERY, MOST_QUERIES if is_ample else MOST_QUERIES // 2, multiple)
    keys = tile_of(KEY, min(room - queries, MOST_KEYS), rows)
    return Tiling(
        AttentionTile(queries, keys, channels, 1, features, 1).sizes,
        LANES,
        {LANES: even_split(queries, block, multiple), "k": rows},
        width,
        AMX_PRODUCT if on_amx else PRODUCT,
        in_place=(Name.EPILOGUE_INPUT, Name.OUTPUT),
    )


class AttentionLowering(CpuLowering):
    def check_stages(self) -> None:
        self.first_products, self.score_op, _ = expand_attention.stages_of(self.kernel)
        tile = AttentionTile.of(self.tiling)
        if self.tiling.lanes != LANES or tile.queries % self.tiling.width or self.tiling.width < 2:
            raise IRError(self.kernel, f"needs whole vectors along {LANES}")
        if self.first_products[0].operation.block != self.score_op.operation.block:
            raise IRError(self.kernel, "needs all the channels of a key in one copy")

    def keeps_accumulator_in_registers(self) -> bool:
        return False

    def start(self, scratch: ir.Value | None) -> None:
        super().start(scratch)
        for value, buffer in self.l1.items():
            is_factor = isinstance(value.owner, dma.RingOp)
            if len(buffer.shape) > 1 and (not is_factor or name_of(value.owner) in QUERY_TILES):
                self.l1[value] = moves.with_innermost(buffer, QUERY_AXIS)
        # What the scores read along both the queries and the keys is transposed first.
        self.masks = {
            x: moves.with_innermost(allocate(x.type.element_type, x.type.shape), QUERY_AXIS)
            for x, axes in maps.Structured.read(self.score_op).inputs
            if maps.loops_in(axes) == [LANES, "k"] and x not in self.l1
        }

    def lower(self, op: ir.OpView) -> Any:
        match op:
            case dma.StartTransferOp():
                return self.copy(op)
            case linalg.FillOp() if name_of(op.outputs[0].owner) in SCORE_TILES:
                return None
            case linalg.GenericOp() if op == self.score_op:
                return self.score(self.generic(op))
            case RunningSoftmaxOp():
                return self.running_softmax(*(self.values[x] for x in op.operands[:4]))
            case ClearTailOp():  # The second product stops at the last key.
                return self.apply_score()
            case linalg.GenericOp() if stages.stage_of(op) == Stage.LOG_TOTALS:
                return moves.separate_epilogue(self.generic(op), {LANES: self.queries})
        return super().lower(op)

    def trip(self, loop: ir.OpView) -> None:
        """The copies find the live trips here, and not the result's window."""
        self.block(loop.body)

    def copy(self, op: dma.StartTransferOp) -> None:
        """The copy of the queries tells how many of them are live, and that of the keys too."""
        window, target, name = self.values[op.source], self.values[op.target], slot_name(op.target)
        axis = len(window.shape) - 2
        live = live_tiles.along(window, axis)
        if name == QUERIES:
            self.queries = live
        elif name == KEYS:
            self.keys = live
        block = self.tiling.block.get(LANES if name in QUERY_TILES else "k", 1)
        moves.copy(window, target, {axis: live + (block - 1)}, self.tiling.width)

    def live_trips(self, product: maps.Structured) -> live_tiles.Live:
        keys = {"k": self.keys} if product.op in self.first_products else {}
        return {LANES: self.queries, **keys}

    def product(self, op: linalg.GenericOp) -> None:
        product, width, is_first = self.generic(op), self.tiling.width, op in self.first_products
        keys = {} if is_first else {"c": Span(Int(), self.keys, 1)}

        def block(origin: At, tiling: Tiling, elements: Elements) -> None:
            assert product.output
            stored = product.output.shifted(origin)
            zero = edit.splat(edit.zero(stored.memory.element), width)
            totals = [zero if is_first else stored.load(at, LANES, width) for at in elements]
            totals = blocks.accumulate(product, tiling, origin, totals, keys, None, fma_in_f32)
            for at, total in zip(elements, totals):
                stored.store(total, at, LANES, width)

        self.for_each_block(product, block)

    def score(self, generic: Generic) -> None:
        """Only prepare it. The softmax applies it, as it looks for the maxima."""
        inputs = list(generic.inputs)
        for number, (value, axes) in enumerate(generic.op.inputs):
            if value in self.masks:
                moves.copy(self.values[value], self.masks[value], {}, self.tiling.width)
                inputs[number] = Operand(self.masks[value], axes)
        self.scoring = replace(generic, inputs=inputs)

    def scored(self, score: "Vectors", query: Int, key: Int) -> ir.Value:
        """Apply the score to a vector of the first product, in place."""
        at, width = {LANES: query, "k": key}, self.tiling.width
        inputs = [x.load(at, LANES, width) for x in self.scoring.inputs if x]
        value = edit.splat(edit.inline(self.scoring.op.body, [*inputs, score[key]]), width)
        score[key] = value
        return value

    def apply_score(self) -> None:
        def take_keys(query: Int) -> None:
            assert self.scoring.output
            score = Vectors(self.scoring.output, query, self.tiling.width)
            keys = {"k": Span(Int(), self.keys, 1)}
            index.for_each(keys, lambda at: self.scored(score, query, at["k"]))

        queries = {LANES: Span(Int(), self.queries, self.tiling.width)}
        index.for_each(queries, lambda at: take_keys(at[LANES]))

    def running_softmax(
        self, scores: Buffer, maxima: Buffer, totals: Buffer, accumulator: Buffer
    ) -> None:
        width = self.tiling.width
        tiles = [Operand(x, maps.identity([LANES, "k"])) for x in (scores, accumulator)]
        columns = [Operand(x, maps.identity([LANES])) for x in (maxima, totals)]

        def take_keys(query: Int) -> None:
            score, weighted, most, total = (Vectors(x, query, width) for x in tiles + columns)

            def find_most(key: Int, carried: list[ir.Value]) -> list[ir.Value]:
                value = self.scored(score, query, key)
                # A NaN is passed over here, and reaches the total through its own power.
                return [arith.select(exceeds(value, carried[0]), value, carried[0])]

            old = most[Int()]
            (new,) = index.loop(0, self.keys, 1, [old], find_most)
            is_seen = exceeds(new, number(-inf, new))
            shift = arith.select(is_seen, new, number(0, new))
            added = self.keep_powers(
                score, query, lambda key: exp_up_to_one(arith.subf(score[key], shift))
            )
            scale = exp_up_to_one(arith.subf(old, shift))
            most[Int()], total[Int()] = new, math.fma(total[Int()], scale, added)

            def rescale(at: At) -> None:
                weighted[at["k"]] = arith.mulf(weighted[at["k"]], scale)

            index.for_each({"k": range(accumulator.shape[1])}, rescale)

        index.for_each({LANES: Span(Int(), self.queries, width)}, lambda at: take_keys(at[LANES]))

    def keep_powers(
        self, score: "Vectors", query: Int, power: Callable[[Int], ir.Value]
    ) -> ir.Value:
        """Store each key's `power` where the second product reads it, and give their sum."""

        def keep(key: Int, carried: list[ir.Value]) -> list[ir.Value]:
            value = score[key] = power(key)
            return [arith.addf(carried[0], value)]

        return index.loop(0, self.keys, 1, [edit.zero(score.kind)], keep)[0]

    def epilogue(self, op: linalg.GenericOp) -> None:
        epilogue = self.generic(op)
        accumulator, *inputs = epilogue.inputs
        assert accumulator and isinstance(accumulator.memory, Buffer)
        as_stored = Operand(accumulator.memory.transposed([1, 0]), accumulator.axes[::-1])
        epilogue = replace(epilogue, inputs=[as_stored, *inputs])
        moves.separate_epilogue(epilogue, {LANES: self.queries})


class Vectors:
    """The vectors of a buffer that start at one `query`, by their key or feature."""

    def __init__(self, operand: Operand, query: Int, width: int) -> None:
        self.operand, self.width = operand.shifted({LANES: query}), width
        self.kind = ir.VectorType.get([width], operand.memory.element)

    def __getitem__(self, place: Int) -> ir.Value:
        return self.operand.load({"k": place}, LANES, self.width)

    def __setitem__(self, place: Int, value: ir.Value) -> None:
        self.operand.store(value, {"k": place}, LANES, self.width)


def slot_name(slot: ir.Value) -> str | None:
    return name_of(slot.owner.ring) if isinstance(slot.owner, dma.AcquireOp) else None


def fma_in_f32(a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
    """The powers are not rounded to the type of the values, which would only cost time."""
    return math.fma(*(edit.convert_float(x, total.type) for x in (a, b)), total)


def number(value: float, like: ir.Value) -> ir.Value:
    return edit.splat(arith.constant(like.type.element_type, float(value)), like.type.shape[0])


def exceeds(a: ir.Value, b: ir.Value) -> ir.Value:
    return arith.cmpf(arith.CmpFPredicate.OGT, a, b)


def exp_up_to_one(x: ir.Value) -> ir.Value:
    """e^x, for an `x` that is not positive, which spares it the checks of `math.exp`."""
    biased = math.fma(x, number(1 / log(2), x), number(ROUNDER, x))
    whole, rest = arith.subf(biased, number(ROUNDER, x)), x
    for part in (LOG2_HIGH, log(2) - LOG2_HIGH):
        rest = math.fma(whole, number(-part, x), rest)
    series = number(SERIES[0], x)
    for coefficient in SERIES[1:]:
        series = math.fma(series, rest, number(coefficient, x))
    i32 = ir.IntegerType.get_signless(32)
    exponent = arith.bitcast(ir.VectorType.get(x.type.shape, i32), biased)
    bits = arith.shli(exponent, edit.splat(arith.constant(i32, 23), x.type.shape[0]))
    power = arith.mulf(series, arith.bitcast(x.type, bits))
    return arith.select(exceeds(number(LEAST_POWER, x), x), number(0, x), power)
