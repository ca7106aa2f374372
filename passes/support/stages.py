"""The stages of a tiled kernel: generics on tiles, which hand their results on through buffers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from iree.compiler import ir
from iree.compiler.dialects import func, linalg, memref

from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.passes.support import edit, maps
from padc.passes.support.index import Int
from padc.passes.support.kernel import PART, Name, Sizes, name_of
from padc.passes.support.tiling import from_attribute, is_valid, to_attribute

BLOCK = "padc.block"  # on a product: its register block, where that is not the tiling's

Values = Sequence[ir.Value]
Gate = tuple[ir.Value, int | None]  # an accumulator, and a trip of its gate loop if it has one


class Stage(StrEnum):
    """What a generic does in a tiled kernel, as its `padc.part` says."""

    PROLOGUE = "prologue"  # gives the elements of an operand, as they are read
    PRODUCT = "product"  # reduces two operands into an accumulator
    EPILOGUE = "epilogue"  # makes a tile of each result from the accumulators
    FACTOR_SUMS = "factor_sums"  # adds up the tiles of one factor of the product
    SCORE = "score"  # maps the accumulators of an attention's first products, into the first
    LOG_TOTALS = "log_totals"  # gives an attention's second result, from its maxima and totals
    TRANSFORM = "transform"  # maps some elements of buffers to some of others


def stage_of(op: ir.OpView) -> Stage | None:
    mark = op.attributes[PART] if PART in op.attributes else None  # noqa: SIM401 (no dict)
    name = mark.value if isinstance(mark, ir.StringAttr) else None
    return next((stage for stage in Stage if stage == name), None)


def marked(op: linalg.GenericOp, stage: Stage) -> linalg.GenericOp:
    op.attributes[PART] = ir.StringAttr.get(stage)
    return op


def find(function: func.FuncOp, stage: Stage) -> list[linalg.GenericOp]:
    return [op for op in edit.find(function, linalg.GenericOp) if stage_of(op) == stage]


def plain_form(function: func.FuncOp) -> tuple[linalg.FillOp, linalg.GenericOp, linalg.GenericOp]:
    """The fill, the product and the epilogue of a kernel with one product."""
    fills, generics = edit.find(function, linalg.FillOp), edit.find(function, linalg.GenericOp)
    fills = [op for op in fills if not holds_factor_sums(op.outputs[0])]
    generics = [op for op in generics if stage_of(op) not in (Stage.PROLOGUE, Stage.FACTOR_SUMS)]
    if len(fills) != 1 or list(map(stage_of, generics)) != [Stage.PRODUCT, Stage.EPILOGUE]:
        raise IRError(function, "needs a fill of its accumulator, one product and one epilogue")
    return fills[0], generics[0], generics[1]


def holds_factor_sums(buffer: ir.Value) -> bool:
    return isinstance(buffer.owner, ir.OpView) and name_of(buffer.owner) == Name.FACTOR_SUMS


def gate_of(value: ir.Value) -> Gate:
    """The accumulator behind an epilogue's input, and which of its gates that is, if it has any."""
    part = value.owner
    if not isinstance(part, memref.SubViewOp):
        return value, None
    return part.source, sum(part.static_offsets)  # It starts at zero along every other axis.


def set_block(product: linalg.GenericOp, block: Sizes) -> None:
    product.attributes[BLOCK] = to_attribute(block)


def block_of(product: linalg.GenericOp, default: Sizes) -> Sizes:
    block = from_attribute(product.attributes[BLOCK]) if BLOCK in product.attributes else default
    if not is_valid(block, Sizes):
        raise IRError(product, f"needs '{BLOCK}' to give loops positive sizes")
    return block


@dataclass(frozen=True)
class Point:
    """An operand of a transform: the element of `buffer` at `axes` plus constant `offsets`."""

    buffer: ir.Value
    axes: Sequence[maps.Terms]
    offsets: Sequence[int]

    def affine_map(self, loops: Sequence[str]) -> ir.AffineMap:
        axes = [{loop: n for loop, n in terms.items() if loop in loops} for terms in self.axes]
        linear = maps.affine_map(loops, axes).results
        shifted = [expression + offset for expression, offset in zip(linear, self.offsets)]
        return ir.AffineMap.get(len(loops), 0, shifted)


def transform(
    loops: Sequence[str],
    inputs: Sequence[Point],
    outputs: Sequence[Point],
    body: Callable[[Values, Values], Values],
) -> linalg.GenericOp:
    """A stage whose `body` gives the new outputs, from the inputs and the old outputs."""
    points = [*inputs, *outputs]
    op = linalg.GenericOp(
        [],
        [point.buffer for point in inputs],
        [point.buffer for point in outputs],
        [point.affine_map(loops) for point in points],
        ["parallel"] * len(loops),
    )
    op.attributes[maps.LOOPS] = to_attribute(loops)
    block = op.regions[0].blocks.append(*(point.buffer.type.element_type for point in points))
    elements = list(block.arguments)
    with ir.InsertionPoint(block):
        linalg.yield_(list(body(elements[: len(inputs)], elements[len(inputs) :])))
    return marked(op, Stage.TRANSFORM)


def read_transform(op: linalg.GenericOp) -> tuple[dict[str, int], list[Point]]:
    """The extents of a transform's loops, and its inputs followed by its outputs."""
    affine_maps = [attribute.value for attribute in op.indexing_maps]
    loops = maps.loop_names(op, affine_maps[0].n_dims)

    def read_axis(expression: ir.AffineExpr) -> tuple[maps.Terms, int]:
        if isinstance(expression, ir.AffineConstantExpr):
            return {}, expression.value
        offset, is_sum = 0, isinstance(expression, ir.AffineAddExpr)
        if is_sum and isinstance(expression.rhs, ir.AffineConstantExpr):
            expression, offset = expression.lhs, expression.rhs.value
        terms = maps.read_terms(expression, loops)
        if terms is None:
            raise IRError(op, "must have indexing maps that are linear, plus a constant")
        return terms, offset

    points: list[Point] = []
    extents: dict[str, int] = {}
    for buffer, affine_map in zip(op.operands, affine_maps):
        axes = list(map(read_axis, affine_map.results))
        points.append(Point(buffer, [terms for terms, _ in axes], [n for _, n in axes]))
        for (terms, offset), size in zip(axes, buffer.type.shape):
            extents |= {loop: size for loop in terms if terms == {loop: 1} and not offset}
    return {loop: extents[loop] for loop in loops}, points


def subview(access: maps.Access, at: Mapping[str, Int], covered: Sizes) -> ir.Value:
    """The part of a buffer that holds `covered` trips of each loop, from the trips `at`."""
    buffer, axes = access
    sizes = [maps.span(terms, covered) for terms in axes]
    if sizes == buffer.type.shape:
        return buffer
    offsets, static_offsets = edit.split([maps.evaluate(terms, at).mixed for terms in axes])
    strides, start = buffer.type.get_strides_and_offset()
    is_dynamic = offsets or start == dma.DYNAMIC
    start = dma.DYNAMIC if is_dynamic else start + sum(map(int.__mul__, static_offsets, strides))
    kind = strided_type(buffer, sizes, strides, start)
    steps = [1] * len(sizes)
    return memref.SubViewOp(kind, buffer, offsets, [], [], static_offsets, sizes, steps).result


def strided_view(buffer: ir.Value, shape: Sequence[int], strides: Sequence[int]) -> ir.Value:
    """A flat `buffer` seen with `shape` and `strides`."""
    kind = strided_type(buffer, shape, strides, 0)
    return memref.ReinterpretCastOp(kind, buffer, [], [], [], [0], shape, strides).result


def strided_type(
    buffer: ir.Value, shape: Sequence[int], strides: Sequence[int], offset: int
) -> ir.MemRefType:
    layout, kind = ir.StridedLayoutAttr.get(offset, list(strides)), buffer.type
    return ir.MemRefType.get(list(shape), kind.element_type, layout, kind.memory_space)
