"""An attention becomes loops over tiles on buffers, with a running softmax."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf, prod
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, func, linalg, memref

from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.dialects.kernel import AttentionOp, RunningSoftmaxOp
from padc.dialects.kernel.attention import CHANNEL, FEATURE, KEY, QUERY, Strided
from padc.passes.memory.bufferize import allocate, as_buffer, take_buffers
from padc.passes.support import edit, index, maps, shapes, stages
from padc.passes.support.index import Int
from padc.passes.support.kernel import WORKERS, Name, ceil_div, is_attention, kernels
from padc.passes.support.stages import Stage
from padc.passes.support.symbolic import Size, build, is_open
from padc.passes.support.tiling import Tiling, to_attribute

# The names of an attention's tiles. The first three are also the keys of its tiling's `depth`.
QUERIES, KEYS, VALUES, SCORES = "queries", "keys", "values", "scores"


@dataclass(frozen=True)
class AttentionTile:
    """What a `Tiling` means for an attention.

    A head lies in L1 as chunks, each a matrix with a row for every query or key.
    """

    queries: int  # p0
    keys: int  # r0
    channels: int  # c: the width of a chunk of the query and the key
    key_chunks: int  # c1: the chunks in one copy of the key
    features: int  # k: the width of a chunk of the value
    value_chunks: int  # k0: the chunks in one copy of the value, and so in a tile of the result

    @staticmethod
    def of(tiling: Tiling) -> "AttentionTile":
        return AttentionTile(*map(tiling.size, TILE_NAMES))

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(TILE_NAMES, vars(self).values()))


TILE_NAMES = "p0", "r0", "c", "c1", "k", "k0"


def expand_attention(module: ir.Operation) -> None:
    """Tile each `kernel.attention` as its `padc.tiling` says, on buffers.

    for tile:                                   shared among the workers
      q = copy(query)
      for block of keys:
        scores = for chunks: product(q, copy(key))
        scores = region(scores, windows of the inputs)
        kernel.running_softmax(scores, maxima, totals, accumulator)
        accumulator = product(scores, copy(value), accumulator)
      result = accumulator / totals
    """
    for function in filter(is_attention, kernels(module, bufferized=False)):
        op, tiling = attention_of(function), Tiling.read(function)
        check(op, AttentionTile.of(tiling))
        with function.location:
            (output,) = take_buffers(function)
            with ir.InsertionPoint(op):
                Expansion(op, tiling, output).build()
        casts = dict.fromkeys(value.owner for value in op.inputs)
        for unused in (op, *casts):
            edit.erase(unused)
        edit.run_upstream_alone(function, "cse")


def attention_of(function: func.FuncOp) -> AttentionOp:
    op = next(iter(edit.find(function, AttentionOp)), None)
    if op is None or list(function.entry_block.operations[-1].operands) != [op.result]:
        raise IRError(function, "is no kernel: it must return its one kernel.attention")
    return op


def stages_of(function: func.FuncOp) -> list[linalg.GenericOp]:
    """The first product, the score, the second product and the epilogue."""
    generics = edit.find(function, linalg.GenericOp)
    wanted = [Stage.PRODUCT, Stage.SCORE, Stage.PRODUCT, Stage.EPILOGUE]
    if list(map(stages.stage_of, generics)) != wanted:
        raise IRError(function, "is no expanded attention: run --expand-attention first")
    return generics


def check(op: AttentionOp, tile: AttentionTile) -> None:
    channels, features = map(int, op.extents[CHANNEL:])
    if channels > tile.channels and channels % (tile.channels * tile.key_chunks):
        raise IRError(op, f"needs its copies of the key to divide its {channels} channels")
    widest = ceil_div(features, tile.features) * tile.features
    if features > tile.features and op.tensors[2].is_known_to_overrun([*op.extents[:-1], widest]):
        raise IRError(op, f"needs its value to hold whole chunks of {tile.features} features")


@dataclass(frozen=True)
class Span:
    """A tile's part of one axis of an operand."""

    extent: Size
    stride: Size
    first: Int
    size: int

    @property
    def rounding(self) -> int:
        """How far the last tile may reach past the end."""
        return -self.extent % self.size if isinstance(self.extent, int) else self.size - 1


def tiles_over(extent: Size, tile: int) -> Size:
    return (extent + tile - 1) // tile


class Expansion:
    def __init__(self, op: AttentionOp, tiling: Tiling, output: ir.Value) -> None:
        self.op, self.tiling, self.tile = op, tiling, AttentionTile.of(tiling)
        self.extents: list[Any] = list(map(shapes.read, op.extents))
        buffers = [*(as_buffer(value, op) for value in op.inputs), output]
        self.query, self.key, self.value, *self.inputs, self.result = (
            Strided(buffer, list(map(shapes.read, x.strides)), x.offset)
            for buffer, x in zip(buffers, op.tensors)
        )
        self.columns = self.tile.value_chunks * self.tile.features  # of a tile of the result
        self.chunks = ceil_div(self.extents[CHANNEL], self.tile.channels)  # of a query

    def build(self) -> None:
        trips = dict(enumerate(self.extents[:QUERY]))
        trips[QUERY] = tiles_over(self.extents[QUERY], self.tile.queries)
        trips[FEATURE] = ceil_div(self.extents[FEATURE], self.columns)
        count = prod(trips.values())
        workers = min(count, self.tiling.workers or count)
        mark = {WORKERS: to_attribute(0 if is_open(workers) else workers)}

        def body(number: Int, carried: list[ir.Value]) -> list[ir.Value]:
            self.build_tile(index.unravel(number, trips))
            return carried

        index.loop(0, count, 1, [], body, mark)

    def build_tile(self, at: Mapping[int, Int]) -> None:
        tile = self.tile
        batch = {loop: trip for loop, trip in at.items() if loop >= 0}
        rows = at[QUERY] * tile.queries, tile.queries
        head = self.chunked(self.query, CHANNEL, tile.channels, Int(), self.chunks, QUERY, rows)
        queries = self.copy(QUERIES, self.window(self.query, batch, head))
        accumulator = self.filled(Name.ACCUMULATOR, [tile.queries, self.columns], 0)
        maxima, totals = (self.filled(None, [tile.queries], x) for x in (-inf, 0))

        def take_keys(block: Mapping[int, Int]) -> None:
            keys = block[KEY] * tile.keys, tile.keys
            scores = self.build_scores(queries, batch, rows, keys)
            RunningSoftmaxOp(
                scores, maxima, totals, accumulator, keys[0].value, build(self.extents[KEY])
            )
            first = at[FEATURE] * tile.value_chunks
            head = self.chunked(
                self.value, FEATURE, tile.features, first, tile.value_chunks, KEY, keys
            )
            values = self.copy(VALUES, self.window(self.value, batch, head))
            self.product(
                ["p0", "k0", "k", "c"],
                (scores, maps.identity(["p0", "c"])),
                (values, innermost(values, "k0", "c", "k")),
                (accumulator, [{"p0": 1}, {"k0": tile.features, "k": 1}]),
            )

        blocks = Int.of(tiles_over(self.extents[KEY], tile.keys))
        index.for_each({KEY: index.Span(Int(), blocks, 1)}, take_keys)
        columns = at[FEATURE] * self.columns, self.columns
        spans = [self.span(self.result, QUERY, *rows), self.span(self.result, FEATURE, *columns)]
        self.build_epilogue(
            accumulator, totals, self.window(self.result, batch, spans, dma.Mode.POISON)
        )

    def build_scores(
        self,
        queries: ir.Value,
        batch: Mapping[int, Int],
        rows: tuple[Int, int],
        keys: tuple[Int, int],
    ) -> ir.Value:
        tile = self.tile
        scores = self.filled(SCORES, [tile.queries, tile.keys], 0)
        accumulated = scores, maps.identity(["p0", "k"])

        def take_chunks(at: Mapping[int, Int]) -> None:
            first = at[CHANNEL]
            head = self.chunked(self.key, CHANNEL, tile.channels, first, tile.key_chunks, KEY, keys)
            copied = self.copy(KEYS, self.window(self.key, batch, head))
            covered = {"r0": tile.key_chunks, "p0": tile.queries, "c": tile.channels}
            axes = innermost(queries, "r0", "p0", "c")
            image = stages.subview((queries, axes), {"r0": first}, covered), axes
            weights = copied, innermost(copied, "r0", "k", "c")
            self.product(["p0", "k", "r0", "c"], image, weights, accumulated)

        index.for_each({CHANNEL: range(0, self.chunks, tile.key_chunks)}, take_chunks)
        inputs = []
        for x in self.inputs:
            spans = {"p0": self.span(x, QUERY, *rows), "k": self.span(x, KEY, *keys)}
            spans = {loop: span for loop, span in spans.items() if span.stride}
            window = self.window(x, batch, list(spans.values()), dma.Mode.POISON)
            inputs.append((window, innermost(window, *spans)))

        def score(*elements: ir.Value) -> ir.Value:
            return edit.inline(self.op.body, [elements[-1], *elements[:-1]])

        stages.marked(maps.generic(["p0", "k"], inputs, accumulated, score), Stage.SCORE)
        return scores

    def build_epilogue(self, accumulator: ir.Value, totals: ir.Value, window: ir.Value) -> None:
        def normalise(weighted: ir.Value, total: ir.Value, _: ir.Value) -> ir.Value:
            one = arith.constant(total.type, 1.0)
            if self.op.zero_if_masked:
                is_masked = arith.cmpf(arith.CmpFPredicate.OEQ, total, edit.zero(total.type))
                total = arith.select(is_masked, one, total)
            mean = arith.mulf(weighted, arith.divf(one, total))
            return edit.convert_float(mean, window.type.element_type)

        inputs = [(accumulator, maps.identity(["p0", "k"])), (totals, maps.identity(["p0"]))]
        output = window, innermost(window, "p0", "k")
        stages.marked(maps.generic(["p0", "k"], inputs, output, normalise), Stage.EPILOGUE)

    def product(
        self, loops: Sequence[str], image: maps.Access, weights: maps.Access, total: maps.Access
    ) -> None:
        factor = weights[0].type.element_type

        def add_product(x: ir.Value, y: ir.Value, before: ir.Value) -> ir.Value:
            x, y = (edit.convert_float(edit.convert_float(z, factor), before.type) for z in (x, y))
            return arith.addf(before, arith.mulf(x, y))

        stages.marked(maps.generic(loops, [image, weights], total, add_product), Stage.PRODUCT)

    def filled(self, name: str | None, shape: list[int], start: float) -> ir.Value:
        f32, space = ir.F32Type.get(), dma.Space(self.tiling.accumulator)
        buffer = allocate(ir.RankedTensorType.get(shape, f32), space, name)
        linalg.fill(arith.constant(f32, float(start)), outs=[buffer])
        return buffer

    def copy(self, name: str, window: ir.Value) -> ir.Value:
        buffer = allocate(window.type, dma.Space.L1, name)
        dma.WaitForTransferOp(dma.StartTransferOp(window, buffer).result)
        return buffer

    def span(self, x: Strided, loop: int, first: Int, size: int) -> Span:
        return Span(self.extents[loop], x.strides[loop], first, size)

    def chunked(
        self,
        x: Strided,
        loop: int,
        width: int,
        first: Int,
        count: int,
        by: int,
        rows: tuple[Int, int],
    ) -> list[Span]:
        """`count` chunks of `x` along `loop`, from the `first`, with `rows` of the loop `by`."""
        extent, stride = self.extents[loop], x.strides[loop]
        chunks = Span(ceil_div(extent, width), width * stride, first, count)
        return [chunks, self.span(x, by, *rows), Span(min(extent, width), stride, Int(), width)]

    def window(
        self,
        x: Strided,
        batch: Mapping[int, Int],
        spans: Sequence[Span],
        mode: dma.Mode = dma.Mode.CONSTANT,
    ) -> ir.Value:
        """A window of `x` whose last axes are `spans`, each rounded up to whole tiles."""
        outer = [self.span(x, loop, trip, 1) for loop, trip in batch.items() if x.strides[loop]]
        spans = [*outer, *spans] or [Span(1, 1, Int(), 1)]
        shape, strides = [span.extent for span in spans], [span.stride for span in spans]
        static = shapes.static(shape), shapes.static(strides)
        dynamic = shapes.dynamic(shape), shapes.dynamic(strides)
        kind = stages.strided_type(x.value, *static, x.offset)
        view = memref.ReinterpretCastOp(kind, x.value, [], *dynamic, [x.offset], *static)
        fill = edit.zero(kind.element_type) if mode == dma.Mode.CONSTANT else None
        rounding = [span.rounding for span in spans]
        padding = dma.Padding([0] * len(spans), rounding, mode, fill)
        sizes = [span.size for span in spans]
        box = dma.Slice([span.first.mixed for span in spans], sizes, [1] * len(spans))
        return dma.WindowOp(sizes, view.result, padding, box).result


def innermost(buffer: ir.Value, *loops: str) -> list[maps.Terms]:
    """The axes of a tile whose last ones are `loops`. Those before have one element."""
    return [*[{}] * (buffer.type.rank - len(loops)), *maps.identity(loops)]
