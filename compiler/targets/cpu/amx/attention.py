"""An attention in bf16 on AMX. As on vectors, the queries are the columns of both products.

    scores[key, query]          = keys[key, channel]   . queries[channel, query]
    accumulator[feature, query] += values[feature, key] . powers[key, query]

The copy of the values transposes them. The queries and the powers are packed in pairs of rows.
"""

from collections.abc import Callable

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, vector

from padc.codegen.blocks import At
from padc.codegen.memory import Buffer
from padc.codegen.windows import Operand
from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.passes.graph.words import Element
from padc.passes.memory.expand_attention import QUERIES, VALUES, AttentionTile
from padc.passes.support import edit, index, maps
from padc.passes.support.edit import int_type
from padc.passes.support.index import Int, Span
from padc.passes.support.kernel import name_of
from padc.targets.cpu import moves
from padc.targets.cpu.amx import registers
from padc.targets.cpu.amx.registers import EDGE, Block, Matrix
from padc.targets.cpu.attention import (
    AMX_BLOCK,
    LANES,
    QUERY_AXIS,
    AttentionLowering,
    Vectors,
    slot_name,
)
from padc.targets.cpu.dots import call
from padc.targets.cpu.lowering import allocate

PAIR = 2  # the bf16 of a word
BLOCK = Block(Element.BF16, *([{loop: Int()}, {loop: Int.of(EDGE)}] for loop in ("k", LANES)))


class AmxAttentionLowering(AttentionLowering):
    def run(self) -> None:
        with registers.configured(EDGE, EDGE):
            super().run()

    def start(self, scratch: ir.Value | None) -> None:
        super().start(scratch)
        tile = self.tile = AttentionTile.of(self.tiling)
        sizes = tile.queries, tile.keys, tile.channels, tile.features
        if any(size % AMX_BLOCK for size in sizes) or tile.key_chunks * tile.value_chunks > 1:
            raise IRError(self.kernel, f"needs whole heads and multiples of {AMX_BLOCK} for AMX")
        self.paired_queries, self.paired_powers = (
            in_rows(allocate(int_type(32), [rows // PAIR, tile.queries]), "c", LANES)
            for rows in (tile.channels, tile.keys)
        )

    def slot_of(self, ring: dma.RingOp) -> Buffer:
        slot = super().slot_of(ring)
        return moves.with_innermost(slot, QUERY_AXIS) if name_of(ring) == VALUES else slot

    def copy(self, op: dma.StartTransferOp) -> None:
        super().copy(op)
        if slot_name(op.target) == QUERIES:
            queries = in_rows(self.values[op.target], LANES, "c")

            def pair(at: At) -> None:
                places = ({**at, "c": at["c"] * PAIR + n} for n in range(PAIR))
                words = as_words(*(queries.load(place, LANES, EDGE) for place in places))
                self.paired_queries.store(words, at, LANES, EDGE)

            rows = range(self.tile.channels // PAIR)
            index.for_each({"c": rows, LANES: Span(Int(), self.queries, EDGE)}, pair)

    def product(self, op: linalg.GenericOp) -> None:
        is_first, tile = op in self.first_products, self.tile
        factor, output = (self.values[x] for x in (op.inputs[1], op.outputs[0]))
        if is_first:
            image, weights = by_words(factor, "k", "c"), self.paired_queries
            rows, depth = self.keys, Int.of(tile.channels)
        else:
            image, weights = by_words(factor, "c", "k"), self.paired_powers
            rows, depth = Int.of(tile.features), self.keys
        steps = {"c": Span(Int(), (depth + 1) // PAIR, EDGE)}

        def block(origin: At) -> None:
            stored = Matrix(in_rows(output, LANES, "k").shifted(origin), "k")
            BLOCK.clear() if is_first else BLOCK.load(stored)
            factors = Matrix(image.shifted(origin), "k"), Matrix(weights.shifted(origin), "c")
            BLOCK.accumulate(*factors, steps)
            BLOCK.store(stored)

        live = {LANES: self.queries, "k": rows}
        index.for_each({loop: Span(Int(), n, AMX_BLOCK) for loop, n in live.items()}, block)

    def keep_powers(self, score: Vectors, query: Int, power: Callable[[Int], ir.Value]) -> ir.Value:
        """Past the last key they are zero, as far as the second product reads."""
        paired, zero = self.paired_powers.shifted({LANES: query}), edit.zero(score.kind)

        def keep(pair: Int, powers: list[ir.Value], carried: list[ir.Value]) -> list[ir.Value]:
            paired.store(rounded_to_words(*powers), {"c": pair}, LANES, EDGE)
            return [arith.addf(carried[0], arith.addf(*powers))]

        def whole(pair: Int, carried: list[ir.Value]) -> list[ir.Value]:
            return keep(pair, [power(pair * PAIR + n) for n in range(PAIR)], carried)

        def partial(pair: Int, carried: list[ir.Value]) -> list[ir.Value]:
            first = arith.select(index.as_value(pair * PAIR < self.keys), power(pair * PAIR), zero)
            return keep(pair, [first, zero], carried)

        pairs, read = self.keys // PAIR, (self.keys + (AMX_BLOCK - 1)) // AMX_BLOCK * EDGE
        return index.loop(pairs, read, 1, index.loop(0, pairs, 1, [zero], whole), partial)[0]


def in_rows(buffer: Buffer, *loops: str) -> Operand:
    """`buffer`, with `loops` along its last axes."""
    return Operand(buffer, [*[{}] * (len(buffer.shape) - len(loops)), *maps.identity(loops)])


def by_words(buffer: Buffer, *loops: str) -> Operand:
    """As `in_rows`, with a pair of elements for each trip of the reduction."""
    axes = in_rows(buffer, *loops).axes
    return Operand(buffer, [{"c": PAIR} if "c" in terms else terms for terms in axes])


def as_words(low: ir.Value, high: ir.Value) -> ir.Value:
    lanes = [n + side * EDGE for n in range(EDGE) for side in range(PAIR)]
    return vector.bitcast(ir.VectorType.get([EDGE], int_type(32)), vector.shuffle(low, high, lanes))


def rounded_to_words(low: ir.Value, high: ir.Value) -> ir.Value:
    kind = ir.VectorType.get([PAIR * EDGE], ir.BF16Type.get())
    both = call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", kind, high, low)
    halves = (range(EDGE), range(EDGE, PAIR * EDGE))
    return as_words(*(vector.shuffle(both, both, list(half)) for half in halves))
