"""The gradient of a reflect or replicate pad joins the convolution before it.

Of that convolution's result, the middle goes to one place each, and only the *edges*, which the pad
had filled, are added to other places. So each edge becomes a thin convolution of its own:

    %y = unpad(conv(pad(%x, 2)), 1, reflect)

    %top = conv(pad(%x, 2))[:1]    and likewise at each end of each axis
    %y = conv(pad(%x, 1)) + pad(%top, zeros) + ..

The sum is the epilogue of the middle, as are the ops after it. No padded image is stored.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

from iree.compiler import ir
from iree.compiler.dialects import arith

from padc.dialects import dma
from padc.passes.graph import fold_crops
from padc.passes.graph.fold_crops import Cuts, Kind
from padc.passes.support import edit, maps, pads, shapes, views
from padc.passes.support.kernel import reduction_length

MODES = dma.Mode.REFLECT, dma.Mode.REPLICATE


@dataclass(frozen=True)
class Edge:
    """It includes the corners with the later axes."""

    axis: int
    is_high: bool
    width: int


def split_edges(module: ir.Operation, *, least_elements: int = 0, least_terms: int = 0) -> None:
    """Take the gradient of a reflect or replicate pad into the convolution before it.

    Its own kernel is quicker, and stays, for an image of fewer than `least_elements`, for sums of
    fewer than `least_terms`, for edges that are not thin, and after a strided layer's gradient.
    """
    unpads = edit.find(module, dma.UnpadOp, host_only=True)
    for op in unpads:
        mode, kind = op.padding.mode.adjoint, op.result.type
        is_wanted = mode in MODES and isinstance(kind.element_type, ir.FloatType)
        cuts = fold_crops.cuts_of_unpad(op, mode)
        if is_wanted and cuts and views.num_elements(op.result) >= least_elements:
            split(op, cuts, mode, least_terms)
    if unpads:
        edit.erase_unused(module)


def split(op: dma.UnpadOp, cuts: Cuts, mode: dma.Mode, least_terms: int) -> None:
    source, shape, edges = op.operands[0], op.result.type.shape, list(edges_of(cuts))
    if not all(pads.is_thin(edge.width + 1, shape[edge.axis]) for edge in edges):
        return
    middle = fold_crops.plan(source, cuts)
    if not middle or reduction_length(convolution_before(source)) < least_terms:
        return
    bands = [fold_crops.plan(source, around(edge, cuts, source), Kind.DEEP) for edge in edges]
    if not all(bands):
        return
    with ir.InsertionPoint(op), op.location:
        pairs = zip(filter(None, bands), edges)
        terms = [folded(band(), edge, cuts, mode, shape) for band, edge in pairs]
        op.result.replace_all_uses_with(build_sum([middle(), *terms]))


def convolution_before(value: ir.Value) -> maps.Structured:
    """The one that `fold_crops.plan` has found for `value`."""
    while maps.LOOPS not in value.owner.attributes:
        value = value.owner.operands[0]
    return maps.Structured.read(value.owner)


def edges_of(cuts: Cuts) -> Iterator[Edge]:
    for axis, (low, high) in cuts.items():
        yield from (Edge(axis, end, width) for end, width in ((False, low), (True, high)) if width)


def around(edge: Edge, cuts: Cuts, padded: ir.Value) -> Cuts:
    """The cuts that leave only `edge`."""
    rest = padded.type.shape[edge.axis] - edge.width
    earlier = {axis: ends for axis, ends in cuts.items() if axis < edge.axis}
    return earlier | {edge.axis: (rest, 0) if edge.is_high else (0, rest)}


def folded(band: ir.Value, edge: Edge, cuts: Cuts, mode: dma.Mode, shape: list[int]) -> ir.Value:
    """What the elements `band` of `edge` add to a result of `shape`."""
    margin = int(mode == dma.Mode.REFLECT)  # A reflection leaves out the outermost element.
    later = {axis: ends for axis, ends in cuts.items() if axis > edge.axis}
    if edge.width > 1:
        reached = edge.width + 1 if margin else 1
        band, margin = with_zeros(band, edge, 0, reached), 0
        later[edge.axis] = (0, edge.width) if edge.is_high else (edge.width, 0)
    low, high = zip(*(later.get(axis, (0, 0)) for axis in range(-len(shape), 0)))
    band = pads.build_pad(band, dma.Padding(low, high, mode).adjoint())
    return with_zeros(band, edge, margin, shape[edge.axis] - band.type.shape[edge.axis] - margin)


def with_zeros(band: ir.Value, edge: Edge, outside: int, inside: int) -> ir.Value:
    low, high = [0] * band.type.rank, [0] * band.type.rank
    low[edge.axis], high[edge.axis] = (inside, outside) if edge.is_high else (outside, inside)
    zero = edit.zero(band.type.element_type)
    return pads.build_pad(band, dma.Padding(low, high, dma.Mode.CONSTANT, zero))


def build_sum(terms: list[ir.Value]) -> ir.Value:
    """In at least f32, as the gradient of a pad adds."""
    kind = terms[0].type
    loops, wide = range(kind.rank), edit.accumulator_type(kind.element_type)
    axes = maps.identity(loops)

    def add(*elements: ir.Value) -> ir.Value:
        widened = (edit.convert_float(x, wide) for x in elements[: len(terms)])
        return edit.convert_float(reduce(arith.addf, widened), kind.element_type)

    output = shapes.empty(kind.shape, kind.element_type), axes
    return maps.generic(loops, [(term, axes) for term in terms], output, add).result
