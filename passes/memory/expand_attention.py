"""An attention becomes loops over tiles on buffers, with a running softmax."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf, prod
from typing import Any, NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith, func, linalg, math, memref

from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.dialects.kernel import AttentionOp, ClearTailOp, RunningSoftmaxOp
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
# Those of the query, the key and their product, for each pair.
PAIRS = (QUERIES, KEYS, SCORES), ("second_queries", "second_keys", "second_scores")
QUERY_TILES, KEY_TILES, SCORE_TILES = zip(*PAIRS)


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
MATRIX = maps.identity(["p0", "k"])  # the axes of the scores, and of the accumulator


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

    Without a softmax, the scores past the last key count as zero, and nothing is divided. With
    two pairs, the first key's tile is also the value's.
    """
    for function in filter(is_attention, kernels(module, bufferized=False)):
        op, tiling = attention_of(function), Tiling.read(function)
        check(op, AttentionTile.of(tiling))
        with function.location:
            outputs = take_buffers(function)
            with ir.InsertionPoint(op):
                Expansion(op, tiling, outputs).build()
        casts = dict.fromkeys(value.owner for value in op.inputs)
        for unused in (op, *casts):
            edit.erase(unused)
        edit.run_upstream_alone(function, "cse")


def attention_of(function: func.FuncOp) -> AttentionOp:
    op = next(iter(edit.find(function, AttentionOp)), None)
    if op is None or list(function.entry_block.operations[-1].operands) != list(op.results):
        raise IRError(function, "is no kernel: it must return its one kernel.attention")
    return op


class AttentionStages(NamedTuple):
    products: Sequence[linalg.GenericOp]  # of each query with its key
    score: linalg.GenericOp
    is_normalised: bool


def stages_of(function: func.FuncOp) -> AttentionStages:
    generics = edit.find(function, linalg.GenericOp)
    generics = [op for op in generics if stages.stage_of(op) != Stage.LOG_TOTALS]
    both, last = [Stage.PRODUCT] * 2, [Stage.SCORE, Stage.PRODUCT, Stage.EPILOGUE]
    if list(map(stages.stage_of, generics)) not in ([Stage.PRODUCT, *last], [*both, *last]):
        raise IRError(function, "is no expanded attention: run --expand-attention first")
    *products, score, _, _ = generics
    return AttentionStages(products, score, bool(edit.find(function, RunningSoftmaxOp)))


def check(op: AttentionOp, tile: AttentionTile) -> None:
    channels, features = map(int, op.extents[CHANNEL:])
    if channels > tile.channels and channels % (tile.channels * tile.key_chunks):
        raise IRError(op, f"needs its copies of the key to divide its {channels} channels")
    if op.pair_count == 2:
        key, value = (tile.channels, tile.key_chunks), (tile.features, tile.value_chunks)
        if key != value or prod(key) < max(channels, features):
            raise IRError(op, "has two pairs, so one tile must hold all of a key, as of a value")
        return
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
    def __init__(self, op: AttentionOp, tiling: Tiling, outputs: Sequence[ir.Value]) -> None:
        self.op, self.tiling, self.tile = op, tiling, AttentionTile.of(tiling)
        self.extents: list[Any] = list(map(shapes.read, op.extents))
        buffers = [*(as_buffer(value, op) for value in op.inputs), *outputs]
        tensors = [
            Strided(buffer, list(map(shapes.read, x.strides)), x.offset)
            for buffer, x in zip(buffers, op.tensors)
        ]
        factors, self.inputs = tensors[: op.factor_count], tensors[op.factor_count : len(op.inputs)]
        self.queries, self.keys = factors[: 2 * op.pair_count : 2], factors[1::2]
        self.value = factors[2] if op.pair_count == 1 else None
        self.result, *self.log_totals = tensors[len(op.inputs) :]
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
        queries = []
        for name, query in zip(QUERY_TILES, self.queries):
            head = self.chunked(query, CHANNEL, tile.channels, Int(), self.chunks, QUERY, rows)
            queries.append(self.copy(name, self.window(query, batch, head)))
        accumulator = self.filled(Name.ACCUMULATOR, [tile.queries, self.columns], 0)
        starts = (-inf, 0) if self.op.is_normalised else ()
        statistics = [self.filled(None, [tile.queries], x) for x in starts]  # maxima and totals

        def take_keys(block: Mapping[int, Int]) -> None:
            keys = block[KEY] * tile.keys, tile.keys
            products = [self.build_product(*pair, batch, keys) for pair in enumerate(queries)]
            scores, values = products[0]
            self.build_score([total for total, _ in products], batch, rows, keys)
            extent = keys[0].value, build(self.extents[KEY])
            if statistics:
                maxima, totals = statistics
                RunningSoftmaxOp(scores, maxima, totals, accumulator, *extent)
            else:
                ClearTailOp(scores, *extent)
            if self.value:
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
        for x in self.log_totals:
            window = self.window(x, batch, [self.span(x, QUERY, *rows)], dma.Mode.POISON)
            self.build_log_totals(statistics, window)
        columns = at[FEATURE] * self.columns, self.columns
        spans = [self.span(self.result, QUERY, *rows), self.span(self.result, FEATURE, *columns)]
        window = self.window(self.result, batch, spans, dma.Mode.POISON)
        self.build_epilogue(accumulator, statistics[1:], window)

    def build_product(
        self, pair: int, queries: ir.Value, batch: Mapping[int, Int], keys: tuple[Int, int]
    ) -> tuple[ir.Value, ir.Value]:
        """The product of a query with its key, and the last tile of that key."""
        tile, key, copies = self.tile, self.keys[pair], []
        total = self.filled(SCORE_TILES[pair], [tile.queries, tile.keys], 0)

        def take_chunks(at: Mapping[int, Int]) -> None:
            first = at[CHANNEL]
            head = self.chunked(key, CHANNEL, tile.channels, first, tile.key_chunks, KEY, keys)
            copies.append(copied := self.copy(KEY_TILES[pair], self.window(key, batch, head)))
            covered = {"r0": tile.key_chunks, "p0": tile.queries, "c": tile.channels}
            axes = innermost(queries, "r0", "p0", "c")
            image = stages.subview((queries, axes), {"r0": first}, covered), axes
            weights = copied, innermost(copied, "r0", "k", "c")
            self.product(["p0", "k", "r0", "c"], image, weights, (total, MATRIX))

        index.for_each({CHANNEL: range(0, self.chunks, tile.key_chunks)}, take_chunks)
        return total, copies[-1]

    def build_score(
        self,
        products: Sequence[ir.Value],
        batch: Mapping[int, Int],
        rows: tuple[Int, int],
        keys: tuple[Int, int],
    ) -> None:
        """Its inputs are those of the region, and then any second product."""
        inputs = []
        for x in self.inputs:
            spans = {"p0": self.span(x, QUERY, *rows), "k": self.span(x, KEY, *keys)}
            spans = {loop: span for loop, span in spans.items() if span.stride}
            window = self.window(x, batch, list(spans.values()), dma.Mode.POISON)
            inputs.append((window, innermost(window, *spans)))

        def score(*elements: ir.Value) -> ir.Value:
            loaded, totals = elements[: len(inputs)], elements[len(inputs) :]
            return edit.inline(self.op.body, [*reversed(totals), *loaded])

        first, *second = ((total, MATRIX) for total in products)
        stages.marked(maps.generic(["p0", "k"], [*inputs, *second], first, score), Stage.SCORE)

    def build_log_totals(self, statistics: Sequence[ir.Value], window: ir.Value) -> None:
        def log_total(maximum: ir.Value, total: ir.Value, _: ir.Value) -> ir.Value:
            return arith.addf(maximum, math.log(total))

        inputs = [(x, maps.identity(["p0"])) for x in statistics]
        op = maps.generic(["p0"], inputs, (window, innermost(window, "p0")), log_total)
        stages.marked(op, Stage.LOG_TOTALS)

    def build_epilogue(
        self, accumulator: ir.Value, totals: Sequence[ir.Value], window: ir.Value
    ) -> None:
        """With a softmax there is one buffer of `totals`, and else none."""

        def finish(weighted: ir.Value, *rest: ir.Value) -> ir.Value:
            if totals:
                total, one = rest[0], edit.f32(1)
                if self.op.zero_if_masked:
                    is_masked = arith.cmpf(arith.CmpFPredicate.OEQ, total, edit.f32(0))
                    total = arith.select(is_masked, one, total)
                weighted = arith.mulf(weighted, arith.divf(one, total))
            return edit.convert_float(weighted, window.type.element_type)

        inputs = [(accumulator, MATRIX), *((x, maps.identity(["p0"])) for x in totals)]
        output = window, innermost(window, "p0", "k")
        stages.marked(maps.generic(["p0", "k"], inputs, output, finish), Stage.EPILOGUE)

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
