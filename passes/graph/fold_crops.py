"""A crop of a convolution's result becomes less padding of its image.

    %y = crop(cast(conv(pad(%x, 2))), 1)    ->    %y = cast(conv(pad(%x, 1)))

The gradient of a zero pad is such a crop. Without it, the ops after it join the convolution.

So does the gradient of a circular pad, if the layer keeps its image's size. What that would add
across the edges then comes from a circular pad of the convolution's image:

    %y = unpad(conv(pad(%x, 2)), 1, circular)    ->    %y = conv(pad(%x, 1, circular))
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from enum import Enum, auto

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from padc.dialects import dma
from padc.passes.support import edit, maps, pads, shapes, views
from padc.passes.support.kernel import fused_factors, is_contraction
from padc.passes.support.maps import Structured
from padc.passes.support.views import Axis, View

# For each axis that is cropped, counted from the last as -1, the elements cut at either end.
Cuts = Mapping[int, tuple[int, int]]
Build = Callable[[], ir.Value]

CROPS = tensor.PadOp, dma.PadOp, tensor.ExtractSliceOp
CASTS = arith.ExtFOp, arith.TruncFOp


class Kind(Enum):
    """Of cuts."""

    SHALLOW = auto()  # They may only take padding from the convolution's image.
    DEEP = auto()  # They may crop the image too, if it has no interior padding.
    WRAPPING = auto()  # They are shallow, and what is cut off at one end is added to the other.


def fold_crops(module: ir.Operation) -> None:
    """Compute only the part of a convolution that a crop keeps, if its padding has room for that.

    The result of a transposed convolution must keep whole phases, so that it stays one kernel.
    """
    for op in reversed(edit.find(module, CROPS, host_only=True)):
        if edit.is_used(op) and (cuts := cuts_of(op)) and (build := plan(op.operands[0], cuts)):
            with ir.InsertionPoint(op), op.location:
                op.result.replace_all_uses_with(build())
    for op in edit.find(module, dma.UnpadOp, host_only=True):
        cuts = cuts_of_unpad(op, dma.Mode.CIRCULAR)
        if cuts and (build := plan(op.operands[0], cuts, Kind.WRAPPING)):
            with ir.InsertionPoint(op), op.location:
                op.result.replace_all_uses_with(build())
    edit.erase_unused(module)


def cuts_of(op: ir.OpView | ir.Block) -> Cuts:
    """They are empty unless all that `op` does is to crop a tensor of static size."""
    if not isinstance(op, CROPS):
        return {}
    pad = pads.read_pad(op)
    is_constant = pad and not pad.window and pad.padding.mode == dma.Mode.CONSTANT
    padding = pad.padding if pad and is_constant else views.as_crop(op)
    if padding is None or any([*padding.interior, *padding.tail]):
        return {}
    source, low, high = op.operands[0], pads.static(padding.low), pads.static(padding.high)
    is_static = views.is_static(source) and views.is_static(op.result)
    if not is_static or source.type.rank != op.result.type.rank or max(low + high) > 0:
        return {}
    return {n - len(low): (-a, -b) for n, (a, b) in enumerate(zip(low, high)) if a or b}


def cuts_of_unpad(op: dma.UnpadOp, mode: dma.Mode) -> Cuts:
    """They are empty unless `op` is the backward of a pad in `mode` that crops nothing."""
    pad = pads.read_pad(op)
    if not pad or pad.padding.mode.adjoint != mode or not views.is_static(op.result):
        return {}
    low, high = pads.static(pad.padding.low), pads.static(pad.padding.high)
    if max(low + high) > 0 or dma.DYNAMIC in low + high:
        return {}
    return {n - len(low): (-a, -b) for n, (a, b) in enumerate(zip(low, high)) if a or b}


def cut_shape(value: ir.Value, cuts: Cuts) -> list[int]:
    rank = value.type.rank
    return [size - sum(cuts.get(n - rank, ())) for n, size in enumerate(value.type.shape)]


def plan(value: ir.Value, cuts: Cuts, kind: Kind = Kind.SHALLOW) -> Build | None:
    """How to build `value` with `cuts`, if it comes from a convolution that nothing else reads."""
    op = value.owner
    if isinstance(op, ir.Block) or len(edit.users(value)) > 1 or not views.is_static(value):
        return None
    if kind != Kind.WRAPPING and (more := cuts_of(op)):
        ends = {n: zip(cuts.get(n, (0, 0)), more.get(n, (0, 0))) for n in {*cuts, *more}}
        joined = {n: (sum(low), sum(high)) for n, (low, high) in ends.items()}
        return plan(op.operands[0], joined, kind)
    if isinstance(op, tensor.ExpandShapeOp | tensor.CollapseShapeOp):
        keeps_axes = op.src.type.shape[min(cuts) :] == value.type.shape[min(cuts) :]
        source = plan(op.src, cuts, kind) if keeps_axes else None
        return source and (lambda: views.build_reshape(source(), cut_shape(value, cuts)))
    structured = Structured.match(op) if isinstance(op, linalg.GenericOp) else None
    if structured is None or not edit.is_scalar_code(structured.body):
        return None
    if maps.LOOPS in op.attributes:
        return plan_convolution(structured, cuts, kind) if is_contraction(structured) else None
    is_cast = all(isinstance(x, CASTS) for x in list(structured.body.operations)[:-1])
    commutes = structured.is_elementwise and (is_cast or kind != Kind.WRAPPING)
    return plan_elementwise(structured, cuts, kind) if commutes else None


def plan_elementwise(op: Structured, cuts: Cuts, kind: Kind) -> Build | None:
    """The first input must be in the order of the result, and no other may vary along a cut."""
    result, axes = op.op.result, op.output[1]
    cut = {loop for axis in cuts for loop in axes[axis]}
    varying = [access for access in op.used_operands if cut & set(maps.loops_in(access[1]))]
    is_unary = len(varying) == 1 and op.inputs[:1] == varying and varying[0][1] == axes
    source = plan(varying[0][0], cuts, kind) if is_unary else None

    def build() -> ir.Value:
        assert source
        output = shapes.empty(cut_shape(result, cuts), result.type.element_type), axes
        inputs = [(source(), axes), *op.inputs[1:]]
        loops = range(len(op.loops))
        return maps.generic(loops, inputs, output, lambda *x: edit.inline(op.body, x)).result

    is_rest_unchanged = all(cut.isdisjoint(maps.loops_in(along)) for _, along in op.inputs[1:])
    return build if source and is_rest_unchanged else None


def plan_convolution(op: Structured, cuts: Cuts, kind: Kind) -> Build | None:
    (image, along), result, start = op.inputs[0], op.op.result, edit.constant_fill(op.output[0])
    view = views.views_of(image, padded=True)[0]
    axes, shape, wraps = list(view.axes), cut_shape(result, cuts), kind == Kind.WRAPPING
    for axis, (low, high) in cuts.items():
        pixel = next(iter(op.output[1][axis]), "")
        windows = [number for number, terms in enumerate(along) if pixel in terms]
        if not pixel.startswith("p") or not windows:
            return None
        before, stride = axes[windows[0]], along[windows[0]][pixel]
        after = replace(before, low=before.low - low * stride, high=before.high - high * stride)
        is_shallow = min(after.low, after.high) >= 0 and shape[axis] % (before.interior + 1) == 0
        leaves_elements = not before.interior and -min(after.low, after.high) < before.extent
        if not (leaves_elements if kind == Kind.DEEP else is_shallow):
            return None
        if wraps and not (stride == 1 and is_full(before, shape[axis], low + high)):
            return None
        axes[windows[0]] = after
    is_broadcast = any(axis.extent > 1 and not axis.stride for axis in axes)
    if start is None or is_broadcast or view.mode != dma.Mode.CONSTANT:
        return None
    is_linear = fused_factors(op) and edit.is_zero(start) and edit.is_zero(view.fill)
    if wraps and not (is_linear and sum(x.is_padded for x in view.axes) == len(cuts)):
        return None
    mode, fill = (dma.Mode.CIRCULAR, None) if wraps else (view.mode, view.fill)

    def build() -> ir.Value:
        bare = views.build_view(View(view.base, [Axis(a.extent, a.stride) for a in axes]))
        low, high, interior = zip(*((a.low, a.high, a.interior) for a in axes))
        padding = dma.Padding(low, high, mode, fill, interior=interior)
        output = linalg.fill(start, outs=[shapes.empty(shape, result.type.element_type)])
        inputs = [(pads.build_pad(bare, padding), along), op.inputs[1]]
        body = op.body
        return maps.generic(
            op.loops, inputs, (output, op.output[1]), lambda *x: edit.inline(body, x)
        ).result

    return build


def is_full(axis: Axis, kept: int, cut: int) -> bool:
    """Whether each element along `axis` meets every tap, and the cuts keep as many as it has."""
    return not axis.interior and axis.low == axis.high == cut <= kept == axis.extent
