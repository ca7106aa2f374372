"""Winograd's F(2x2, 3x3) as stages of a kernel: 16 multiplications in place of 36.

Each 2x2 patch of outputs comes from 4x4 elements of the image. Those elements and the filter are
each transformed into 16 planes, the planes are multiplied as matrices, and the products are
transformed back. The planes are buffers in L1, so main memory holds the plain product's operands.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import product as cartesian
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import arith, func, linalg, math, memref

from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.dialects.kernel import AnyNotFiniteOp, Role
from padc.passes.support import edit, index, maps, stages
from padc.passes.support.index import Int
from padc.passes.support.kernel import PANELS, Sizes, fused_factors, kernels, named
from padc.passes.support.stages import Point, Stage
from padc.passes.support.tiling import Tiling

NAME = "winograd"  # as the `product` of a tiling
TAPS, PATCH, WINDOW = 3, 2, 4  # the filter's, the outputs' and the image's size along one axis
PLANES = WINDOW * WINDOW
# Planes lie this much further apart than their size, or they would share a set of a cache.
SKEW_BYTES = 64

Values = Sequence[ir.Value]


def expand_winograd(module: ir.Operation) -> None:
    """Replace each tile product whose tiling asks for Winograd's method by its stages.

        %v = transform(%image)                  1. the image and the filter, into planes
        for each panel of output channels:
          %u = transform(%filter)
          %m = product(%v, %u)                  2. a matrix product for each plane
          %accumulator += transform(%m)         3. the products, back into patches

    The transforms subtract, so they make a NaN of what the plain product leaves infinite. A tile
    with an accumulator that is not finite is therefore computed again with the plain product.
    """
    for function in kernels(module, bufferized=True):
        tiling = Tiling.read(function)
        if tiling.product == NAME and not stages.find(function, Stage.TRANSFORM):
            expand(function, tiling)


def expand(function: func.FuncOp, tiling: Tiling) -> None:
    fill, op, epilogue = stages.plain_form(function)
    product = maps.Structured.read(op)
    with ir.InsertionPoint.at_block_begin(function.entry_block), op.location:
        winograd = Winograd(product, tiling)
    with ir.InsertionPoint(epilogue), op.location:
        block = {"k": tiling.block["k"], winograd.sliding[-1]: PATCH}
        stages.set_block(op, block)
        tile_ops = list(epilogue.operation.block.operations)
        reduction = tile_ops[tile_ops.index(fill) : tile_ops.index(epilogue)]
        with index.when(AnyNotFiniteOp(fill.outputs[0]).result):
            clone_all(reduction)
    with ir.InsertionPoint(op), op.location:
        index.for_each({"g": range(product.extents.get("g", 1))}, winograd.build)
    edit.erase(op)


def clone_all(ops: Sequence[ir.OpView]) -> None:
    """Clone `ops`, so that the clones use each other's results."""
    cloned: dict[ir.Value, ir.Value] = {}
    for op in ops:
        clone = op.operation.clone()
        for user in edit.find(clone, ir.OpView):
            for number, operand in enumerate(user.operands):
                user.operands[number] = cloned.get(operand, operand)
        cloned.update(zip(op.results, clone.results))


def of_image(d: Values) -> Values:
    sub, add = arith.subf, arith.addf
    return sub(d[0], d[2]), add(d[1], d[2]), sub(d[2], d[1]), sub(d[1], d[3])


def of_filter(g: Values) -> Values:
    """The middle two are twice what they should be. `of_products` halves them."""
    ends = arith.addf(g[0], g[2])
    return g[0], arith.addf(ends, g[1]), arith.subf(ends, g[1]), g[2]


def of_products(m: Values) -> Values:
    half = arith.constant(m[0].type, 0.5)
    both, apart = arith.addf(m[1], m[2]), arith.subf(m[1], m[2])
    return math.fma(both, half, m[0]), math.fma(apart, half, arith.negf(m[3]))


def along_both_axes(transform: Callable[[Values], Values], square: Values, size: int) -> Values:
    """Transform the rows and then the columns of a square, which is listed row by row."""
    rows = [transform(square[first : first + size]) for first in range(0, len(square), size)]
    columns = [transform(column) for column in zip(*rows)]
    return [value for row in zip(*columns) for value in row]


def sliding_loops(product: maps.Structured) -> list[str]:
    """The pixel loops of the last two taps, if those are 3x3 with no stride or dilation."""
    taps = Role.TAP.among(product.loops)[-2:]
    axes = [terms for tap in taps for terms in product.inputs[0][1] if tap in terms]
    applies = (
        {"k", "c"} <= set(product.loops)
        and fused_factors(product) is not None
        and [product.extents[tap] for tap in taps] == [TAPS] * 2
        and [list(terms.values()) for terms in axes] == [[1, 1]] * 2
        and all(Role.PIXEL.among(terms) for terms in axes)
    )
    return [min(terms) for terms in axes] if applies else []


def plane_bytes(patches: int, channels: int, features: int, itemsize: int) -> int:
    """What the three sets of planes take of L1."""
    elements = patches * channels + channels * features + patches * features
    return PLANES * (elements * itemsize + 3 * SKEW_BYTES)


def is_planes(view: ir.Value) -> bool:
    """Whether `view` is one of `Planes`."""
    is_cast = isinstance(view.owner, memref.ReinterpretCastOp)
    return is_cast and isinstance(view.owner.source.owner, memref.AllocOp)


class Planes:
    """A buffer in L1 with one matrix for each element of a transformed square."""

    def __init__(self, name: str, rows: int, columns: int, element: ir.Type) -> None:
        self.columns = columns
        self.pitch = rows * columns + SKEW_BYTES // edit.element_bytes(element)
        kind = dma.buffer_type([PLANES * self.pitch], element, dma.Space.L1)
        self.buffer = named(memref.AllocOp(kind, [], []), name).result

    def view(self, rows: Sequence[int]) -> ir.Value:
        """The planes with their rows split into axes of the sizes `rows`."""
        shape = [*rows, self.columns]
        strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return stages.strided_view(self.buffer, [PLANES, *shape], [self.pitch, *strides])

    def points(self, rows: Sizes, column: str) -> list[Point]:
        """The element of each plane that the loops `rows` and `column` name."""
        view, axes = self.view(list(rows.values())), [{}, *maps.identity([*rows, column])]
        return [Point(view, axes, [plane] + [0] * (len(axes) - 1)) for plane in range(PLANES)]


class Winograd:
    """Builds the stages of one product. The register block's last pixel loop counts patches."""

    def __init__(self, product: maps.Structured, tiling: Tiling) -> None:
        self.product, extents = product, product.extents
        taps, pixels = Role.TAP.among(product.loops), Role.PIXEL.among(product.loops)
        self.taps, self.sliding = taps[-2:], sliding_loops(product)
        has_whole_patches = self.sliding and all(extents[p] % PATCH == 0 for p in self.sliding)
        has_two_taps = all(extents[tap] == 1 for tap in taps[:-2]) and not tiling.halo
        has_vectors = tiling.width > 1 and tiling.block.get("k", 1) % tiling.width == 0
        if not (has_whole_patches and has_two_taps and has_vectors and tiling.lanes == "k"):
            needs = "a tile of whole patches and 3x3 taps, and a block of vectors along k"
            raise IRError(product.op, f"cannot take Winograd's product, which needs {needs}")
        self.steps = {p: PATCH if p in self.sliding else 1 for p in pixels}
        self.patches = {p: extents[p] // step for p, step in self.steps.items()}
        self.block = {"p0": tiling.block.get(pixels[-1], 1), "k": tiling.block["k"]}
        self.element = product.output[0].type.element_type
        count, channels, features = prod(self.patches.values()), extents["c"], self.block["k"]
        self.image = Planes("image_planes", count, channels, self.element)
        self.filter = Planes("filter_planes", channels, features, self.element)
        self.products = Planes("product_planes", count, features, self.element)

    def build(self, group: Mapping[str, Int]) -> None:
        def panel(at: Mapping[str, Int]) -> None:
            self.transform_filter({**group, **at})
            self.multiply_planes()
            self.transform_products({**group, **at})

        extents = self.product.extents
        self.transform_image(group)
        features = range(0, extents["k"], self.block["k"])
        index.for_each({PANELS: range(extents.get(PANELS, 1)), "k": features}, panel)

    def square(
        self, access: maps.Access, at: Mapping[str, Int], along: Sequence[str], size: int
    ) -> list[Point]:
        """The elements of an operand at `size` trips of both loops `along`, for each patch."""
        covered = self.product.extents | {"g": 1, PANELS: 1, "k": self.block["k"]}
        view, kept = stages.subview(access, at, covered), self.steps | {"k": 1, "c": 1, PANELS: 1}
        axes = [{n: terms[n] * kept[n] for n in terms if n in kept} for terms in access[1]]
        return [
            Point(view, axes, [sum(terms.get(n, 0) * i for n, i in place) for terms in access[1]])
            for place in cartesian(*([(loop, i) for i in range(size)] for loop in along))
        ]

    def widened(self, values: Values) -> Values:
        return [edit.convert_float(value, self.element) for value in values]

    def transform_image(self, at: Mapping[str, Int]) -> None:
        stages.transform(
            [*self.patches, "c"],
            self.square(self.product.inputs[0], at, self.taps, WINDOW),
            self.image.points(self.patches, "c"),
            lambda window, _: along_both_axes(of_image, self.widened(window), WINDOW),
        )

    def transform_filter(self, at: Mapping[str, Int]) -> None:
        stages.transform(
            [*[PANELS] * (PANELS in self.product.loops), "c", "k"],
            self.square(self.product.inputs[1], at, self.taps, TAPS),
            self.filter.points({"c": self.product.extents["c"]}, "k"),
            lambda taps, _: along_both_axes(of_filter, self.widened(taps), TAPS),
        )

    def multiply_planes(self) -> None:
        count, channels = prod(self.patches.values()), self.product.extents["c"]
        image, weights = self.image.view([count]), self.filter.view([channels])
        products = self.products.view([count])
        linalg.fill(edit.zero(self.element), outs=[products])
        op = maps.generic(
            ["g", "p0", "k", "c"],
            [(image, maps.identity(["g", "p0", "c"])), (weights, maps.identity("gck"))],
            (products, maps.identity(["g", "p0", "k"])),
            lambda a, b, total: arith.addf(total, arith.mulf(a, b)),
        )
        stages.set_block(stages.marked(op, Stage.PRODUCT), self.block)

    def transform_products(self, at: Mapping[str, Int]) -> None:
        def add(products: Values, patch: Values) -> Values:
            return list(map(arith.addf, patch, along_both_axes(of_products, products, WINDOW)))

        stages.transform(
            [*self.patches, "k"],
            self.products.points(self.patches, "k"),
            self.square(self.product.output, at, self.sliding, PATCH),
            add,
        )
