"""The tile product of a 3x3 filter by Winograd's F(2x2, 3x3): 16 multiplications in place of 36.

Each 2x2 patch of sums comes from 4x4 cells of the image. Those cells and the filter are each
transformed into 16 planes, the planes are multiplied as matrices, and the products are transformed
back. All of it happens in L1, so the operands in main memory are those of the plain product.
"""

from collections.abc import Callable, Sequence
from math import gcd, prod

from iree.compiler import ir
from iree.compiler.dialects import arith, math

from padc.codegen import blocks
from padc.codegen.blocks import At, Generic
from padc.codegen.memory import Buffer, Lanes
from padc.dialects.diagnostics import IRError
from padc.passes.support import edit, index, maps
from padc.passes.support.index import Condition, Int
from padc.passes.support.kernel import PANELS, ceil_div
from padc.passes.support.tiling import Tiling
from padc.targets.cpu import prefetch
from padc.targets.cpu.costs import LINE

NAME = "winograd"
TAPS, PATCH, CELLS = 3, 2, 4  # along one axis
MOST_FETCHED = 32  # lines at once
PLANES = CELLS * CELLS

Values = Sequence[ir.Value]
Allocate = Callable[[ir.Type, Sequence[int]], Buffer]


def of_image(d: Values) -> Values:
    sub, add = arith.subf, arith.addf
    return sub(d[0], d[2]), add(d[1], d[2]), sub(d[2], d[1]), sub(d[1], d[3])


def of_filter(g: Values) -> Values:
    """The middle two are twice what they should be. `of_products` halves them."""
    ends = arith.addf(g[0], g[2])
    return g[0], arith.addf(ends, g[1]), arith.subf(ends, g[1]), g[2]


def of_products(m: Values) -> Values:
    half = edit.splat(arith.constant(edit.element_of(m[0].type), 0.5), m[0].type.shape[0])
    both, apart = arith.addf(m[1], m[2]), arith.subf(m[1], m[2])
    return math.fma(both, half, m[0]), math.fma(apart, half, arith.negf(m[3]))


def both_ways(transform: Callable[[Values], Values], rows: Sequence[Values]) -> list[ir.Value]:
    """Transform a square along each axis, and give it row by row."""
    columns = [transform(column) for column in zip(*map(transform, rows))]
    return [value for row in zip(*columns) for value in row]


def sliding_loops(product: maps.Structured) -> list[str]:
    """The pixel loops of the last two taps, if those are 3x3 with no stride or dilation."""
    taps = [loop for loop in product.loops if loop[0] == "r"][-2:]
    axes = [terms for tap in taps for terms in product.inputs[0][1] if tap in terms]
    fits = (
        {"k", "c"} <= set(product.loops)
        and blocks.fused_factors(product) is not None
        and [product.extents[tap] for tap in taps] == [TAPS] * 2
        and [list(terms.values()) for terms in axes] == [[1, 1]] * 2
        and all(min(terms)[0] == "p" for terms in axes)
    )
    return [min(terms) for terms in axes] if fits else []


class Winograd:
    """The block's `k` is as in the plain product, and its last pixel loop counts patches."""

    def __init__(self, product: maps.Structured, tiling: Tiling, allocate: Allocate) -> None:
        self.tiling, extents = tiling, product.extents
        taps = [loop for loop in product.loops if loop[0] == "r"]
        outer, self.taps, self.sliding = taps[:-2], taps[-2:], sliding_loops(product)
        if not (
            self.sliding
            and all(extents[loop] % PATCH == 0 for loop in self.sliding)
            and all(extents[tap] == 1 for tap in outer)
            and (tiling.lanes, tiling.halo) == ("k", ())
            and tiling.block.get("k", 1) % tiling.width == 0 < tiling.width - 1
        ):
            needs = "a tile of whole patches and 3x3 taps, and a block of vectors along k"
            raise IRError(product.op, f"cannot take Winograd's product, which needs {needs}")
        steps = {p: PATCH if p in self.sliding else 1 for p in product.loops if p[0] == "p"}
        self.patches = {loop: range(0, extents[loop], step) for loop, step in steps.items()}
        self.count, self.channels = prod(map(len, self.patches.values())), extents["c"]
        self.rows, self.columns = tiling.block.get(max(steps), 1), tiling.block["k"]
        element = product.output[0].type.element_type

        def planes(rows: int, columns: int) -> Buffer:
            """They are a line further apart than they need be, or they would share a set."""
            pitch = rows * columns + LINE // edit.element_bytes(element)
            memory = allocate(element, [PLANES * pitch]).memory
            return Buffer(memory, [PLANES, rows, columns], [pitch, columns, 1])

        self.image = planes(self.count, self.channels)
        self.filter = planes(self.channels, self.columns)
        self.products = planes(self.count, self.columns)

    def multiply(self, product: Generic) -> None:
        """Add one tile's product to its sums."""

        def group(at: At) -> None:
            self.transform_image(blocks.shifted(product, at))
            extents = product.op.extents
            ranges = {
                PANELS: range(extents.get(PANELS, 1)),
                "k": range(0, extents["k"], self.columns),
            }
            index.for_each(ranges, lambda k: columns(blocks.shifted(product, {**at, **k})))

        def columns(part: Generic) -> None:
            self.transform_filter(part)
            index.for_each({0: range(PLANES)}, lambda plane: self.multiply_plane(part, plane[0]))
            self.add_products(part)

        index.for_each({"g": range(self.tiling.size("g"))}, group)

    def for_each_patch(self, inner: dict[str, range], body: Callable[[At, Int], None]) -> None:
        index.for_each(self.patches | inner, lambda at: body(at, index.ravel(at, self.patches)))

    def square(
        self, product: Generic, number: int, at: At, size: int, lanes: str, width: int
    ) -> list[Values]:
        """The cells of an operand at `size` taps each way."""
        operand = product.inputs[number]
        assert operand
        here = operand.shifted(at)

        def load(*taps: int) -> ir.Value:
            cell = here.load(dict(zip(self.taps, map(Int.of, taps))), lanes, width)
            return blocks.widen(product.op, number, cell)

        return [[load(row, column) for column in range(size)] for row in range(size)]

    def transform_image(self, product: Generic) -> None:
        width = gcd(self.channels, self.tiling.width)

        def patch(at: At, number: Int) -> None:
            cells = both_ways(of_image, self.square(product, 0, at, CELLS, "c", width))
            store_planes(self.image, cells, number, at["c"], width)

        self.for_each_patch({"c": range(0, self.channels, width)}, patch)

    def transform_filter(self, product: Generic) -> None:
        width = self.tiling.width

        def channel(at: At) -> None:
            cells = both_ways(of_filter, self.square(product, 1, at, TAPS, "k", width))
            store_planes(self.filter, cells, at["c"], at["k"], width)

        index.for_each({"c": range(self.channels), "k": range(0, self.columns, width)}, channel)

    def multiply_plane(self, product: Generic, plane: Int) -> None:
        width, line = self.tiling.width, LINE // self.products.itemsize
        turns = range(0, self.count, self.rows)
        fetched = ceil_div(prefetch.panel_cells(product), line * PLANES * len(turns))
        lanes, columns = Lanes(2, width), list(map(Int.of, range(0, self.columns, width)))

        def block(first: Int, rows: int) -> None:
            def step(c: Int, sums: list[ir.Value]) -> list[ir.Value]:
                weights = [self.filter.load([plane, c, k], lanes) for k in columns]
                cells = [self.image.load([plane, first + n, c]) for n in range(rows)]
                pairs = [(edit.splat(a, width), b) for a in cells for b in weights]
                return [math.fma(a, b, total) for (a, b), total in zip(pairs, sums)]

            turn = plane * len(turns) + first // self.rows
            for number in range(min(fetched, MOST_FETCHED)):
                prefetch.from_next_panel(product, (turn * fetched + number) * line)
            places = [[plane, first + n, k] for n in range(rows) for k in columns]
            zeros = [edit.zero(lanes.kind(self.products.element))] * len(places)
            for at, total in zip(places, index.loop(0, self.channels, 1, zeros, step)):
                self.products.store(total, at, lanes)

        whole = self.count // self.rows * self.rows
        index.for_each({0: range(0, whole, self.rows)}, lambda at: block(at[0], self.rows))
        if whole < self.count:
            block(Int.of(whole), self.count - whole)

    def add_products(self, product: Generic) -> None:
        width, lanes = self.tiling.width, Lanes(2, self.tiling.width)

        def patch(at: At, number: Int) -> None:
            assert product.output
            planes = [
                self.products.load([Int.of(n), number, at["k"]], lanes) for n in range(PLANES)
            ]
            rows = [planes[first : first + CELLS] for first in range(0, PLANES, CELLS)]
            sums = product.output.shifted(at)
            for place, value in enumerate(both_ways(of_products, rows)):
                cell = dict(zip(self.sliding, map(Int.of, divmod(place, PATCH))))
                sums.store(arith.addf(sums.load(cell, "k", width), value), cell, "k", width)

        self.for_each_patch({"k": range(0, self.columns, width)}, patch)


def store_planes(buffer: Buffer, cells: Values, row: Int, column: Int, width: int) -> None:
    for plane, cell in enumerate(cells):
        buffer.store(cell, [Int.of(plane), row, column], Lanes(2, width))


def any_not_finite(sums: Buffer, width: int) -> Condition:
    """The transforms subtract, so they make a NaN of what the plain product leaves infinite."""
    flat, lanes = Buffer.dense(sums.memory, [prod(sums.shape)]), Lanes(0, width)
    zero = edit.zero(lanes.kind(sums.element))

    def add(cell: Int, total: list[ir.Value]) -> list[ir.Value]:
        return [math.fma(flat.load([cell], lanes), zero, total[0])]

    (total,) = index.loop(0, flat.shape[0], width, [zero], add)
    total = blocks.add_lanes(total, edit.zero(sums.element))
    return arith.cmpf(arith.CmpFPredicate.UNO, total, total)
