"""The phases of an upsampling convolution become loops of one contraction on the small image.

A transposed convolution of stride 2 puts zeros between its image's elements, and a nearest
upsampling repeats them. Either way the outputs `2q + s` of one phase `s` are a plain convolution
with a shorter filter:

    y[o] = sum of upsampled(x)[o + r] * w[r]    ->    y[q, s] = sum of x[q + s + j] * v[s, j]

For a repeated element, `v` is the sum of the taps that meet it. So a 3x3 filter becomes 2x2.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import ml_dtypes
import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from padc.dialects import dma
from padc.passes.fusion.dims import Dim, flat
from padc.passes.fusion.expression import Apply, Expression
from padc.passes.fusion.layout import FEW_CHANNELS
from padc.passes.fusion.producers import Trace
from padc.passes.graph.split_phases import spreads_of
from padc.passes.support import constants, edit, maps, pads, shapes, views
from padc.passes.support.kernel import fused_factors, is_contraction, loop_order
from padc.passes.support.maps import Structured
from padc.passes.support.symbolic import fixed, is_open
from padc.passes.support.views import Axis, View

FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}
LARGE_IMAGE = 1 << 20  # the elements from which the products take longer than a launch


@dataclass(frozen=True)
class Phased:
    """An axis of the image whose phases fall into `runs` of equal length.

    Each run reads its elements from one further on than the run before, and the first from `shift`.
    """

    axis: int
    pixel: str
    tap: str
    runs: int
    shift: int
    taps: Sequence[Sequence[Sequence[int]]]  # for each phase and element, the taps that meet it

    @property
    def step(self) -> int:
        return len(self.taps)

    @property
    def loops(self) -> dict[str, int]:
        """Over the runs, and over the phases of a run."""
        return {f"s{2 * self.axis}": self.runs, f"s{2 * self.axis + 1}": self.step // self.runs}


def phases_to_loops(module: ir.Operation, *, least_cells: int = 0) -> None:
    """Rewrite each convolution of an upsampled image, if its result has whole phases.

    Adding taps rounds them once more, so that is done only for a result of `least-cells` elements.
    If phases differ in their taps, or the filter is not constant, the zeros stay in the image:

        y[q, s] = sum of spread(x)[2q + s + r] * w[r]

    Each tile of that image is then all zeros or none, and `skip-padding` drops those that are.
    """
    for found in edit.find(module, linalg.GenericOp, host_only=True):
        if maps.LOOPS not in found.attributes or not is_contraction(op := Structured.read(found)):
            continue
        if "k" not in op.loops or not all(map(shapes.is_known, found.operands)):
            continue
        weights = views.views_of(op.inputs[1][0])[0]
        is_product = fused_factors(op) and edit.is_zero(edit.constant_fill(op.output[0]))
        is_known = (
            constants.is_constant(weights.base) and str(weights.base.type.element_type) in FLOATS
        )
        if not is_product:
            continue
        is_large = shapes.likely(views.num_elements(found.result)) >= least_cells
        source = is_known and (spread_image(op) or (repeated_image(op) if is_large else None))
        if source and np.isfinite(values := phase_filter(op, weights, source[1])).all():
            with ir.InsertionPoint(found), found.location:
                edit.replace(found, with_new_filter(op, *source, values))
        elif is_large and views.is_static(found.result) and (steps := spread_steps(op)):
            if op.extents["k"] < FEW_CHANNELS:
                continue  # Each tap would be copied alone, for too few products to pay for that.
            with ir.InsertionPoint(found), found.location:
                edit.replace(found, with_zeros(op, steps))
    edit.erase_unused(module)


def spread_image(op: Structured) -> tuple[View, list[Phased]] | None:
    """The image without the zeros between its elements, and the axes that had them."""
    image = views.views_of(op.inputs[0][0], padded=True)[0]
    steps = {spread.axis: spread.step for spread in spreads_of(op, image)}
    axes = [phased(op, image, axis, step, repeats=False) for axis, step in steps.items()]
    return (image, list(filter(None, axes))) if axes and all(axes) else None


class CastTrace(Trace):
    """Looks through the ops that rearrange a tensor or change its precision."""

    inlines_constants = False

    def absorbs(self, op: Structured, at: Sequence[Dim]) -> bool:
        cast = edit.yielded(op.body).owner
        return len(op.body.operations) == 2 and isinstance(cast, arith.ExtFOp | arith.TruncFOp)


def repeated_image(op: Structured) -> tuple[View, list[Phased]] | None:
    """The image before a nearest upsampling, with the padding after it, and the upsampled axes."""
    pad = pads.read_pad(op.inputs[0][0].owner)
    padded = pad and not pad.window and View.whole(pad.source).pad(pad.padding)
    if not pad or not padded or padded.mode != dma.Mode.CONSTANT or not edit.is_zero(padded.fill):
        return None
    dims = [Dim(size) for size in shapes.shape_of(pad.source)]
    trace = CastTrace(op.op.operation.block, dims)
    [expression] = trace.of((pad.source, dims))
    source = same_values(expression, pad.source.type.element_type)
    if source is None or any(axis.interior for axis in padded.axes):
        return None
    repeats = [dim for dim, axis in zip(trace.dims, source.axes) if not axis.stride]
    steps = {
        n: fixed(d.extent)
        for n, dim in enumerate(dims)
        for d in flat([dim])[1:][-1:]
        if d in repeats and not is_open(d.extent)
    }
    stored = source.select([n for n, dim in enumerate(trace.dims) if dim not in repeats])
    small = [dim.extent // steps.get(number, 1) for number, dim in enumerate(dims)]
    if not steps or len(steps) != len(repeats) or (image := stored.reshape(small)) is None:
        return None
    amounts = zip(image.axes, padded.axes)
    image = replace(
        padded, base=image.base, axes=[Axis(a.extent, a.stride, b.low, b.high) for a, b in amounts]
    )
    axes = [phased(op, image, axis, step, repeats=True) for axis, step in steps.items()]
    return (image, list(filter(None, axes))) if all(axes) else None


def same_values(expression: Expression, element: ir.Type) -> View | None:
    """The tensor that `expression` reads, if it at most widens that and rounds it back."""
    kinds = []
    while isinstance(expression, Apply):
        kinds.append(edit.yielded(expression.body).type)
        (expression,) = filter(None, expression.arguments)
    is_exact = all(kind == element or kind.width > element.width for kind in kinds)
    is_same = isinstance(expression, View) and expression.base.type.element_type == element
    return expression if is_same and is_exact else None  # type: ignore[return-value]


def phased(op: Structured, image: View, axis: int, step: int, *, repeats: bool) -> Phased | None:
    """The phases of an axis that is `step` times as dense as `image`, if they are all alike."""
    terms, low = op.inputs[0][1][axis], image.axes[axis].low
    pixel, tap = min(terms, default=""), max(terms, default="")
    if terms != {pixel: 1, tap: 1} or (pixel[0], tap[0]) != ("p", "r") or op.extents[pixel] % step:
        return None
    if is_open(op.extents[pixel] // step - image.axes[axis].extent):  # The pads would be dynamic.
        return None
    phases: list[dict[int, list[int]]] = [{} for _ in range(step)]
    for phase, by_element in enumerate(phases):
        for number in range(op.extents[tap]):
            element, beyond = divmod(phase + number - low, step)
            if repeats or not beyond:
                by_element.setdefault(element, []).append(number)
    if not all(phases):
        return None
    runs = [(shift, len(list(run))) for shift, run in groupby(map(min, phases))]
    first, length = runs[0]
    is_even = runs == [(first + number, length) for number in range(len(runs))]
    if not is_even or len(set(map(len, phases))) > 1:
        return None
    return Phased(axis, pixel, tap, len(runs), first, [list(each.values()) for each in phases])


def phase_filter(op: Structured, weights: View, axes: Sequence[Phased]) -> np.ndarray:
    """The new filter, whose first axes are the phases of each of `axes`."""
    dtype = FLOATS[str(weights.base.type.element_type)]
    stored = constants.read_bits(weights.base).ravel().view(dtype)
    strides = [fixed(axis.stride) * stored.itemsize for axis in weights.axes]
    shape = shapes.static(weights.shape)
    values = np.lib.stride_tricks.as_strided(stored, shape, strides).astype(np.float32)
    for done, each in enumerate(axes):
        along = done + list(op.inputs[1][1]).index({each.tap: 1})
        by_phase = [
            np.stack([values.take(taps, along).sum(along) for taps in phase], along)
            for phase in each.taps
        ]
        values = np.stack(by_phase, done)
    with np.errstate(over="ignore"):
        return values.astype(dtype)


def with_new_filter(
    op: Structured, image: View, axes: Sequence[Phased], values: np.ndarray
) -> ir.Value:
    """The result of `op`, from a contraction that has the loops of `axes`."""
    extents, (_, image_axes), (weights, filter_axes) = dict(op.extents), *op.inputs
    low, high = [axis.low for axis in image.axes], [axis.high for axis in image.axes]
    read = [dict(terms) for terms in image_axes]
    phases: dict[str, dict[str, int]] = {}  # the loops that follow each pixel loop
    for each in axes:
        phases[each.pixel] = {loop: n for loop, n in each.loops.items() if n > 1}
        extents |= {each.pixel: extents[each.pixel] // each.step, each.tap: len(each.taps[0])}
        extents |= phases[each.pixel]
        read[each.axis] |= {next(iter(each.loops)): 1} if each.runs > 1 else {}
        end = each.shift + maps.span(read[each.axis], extents)
        low[each.axis], high[each.axis] = (
            -each.shift,
            max(fixed(end - image.axes[each.axis].extent), 0),
        )
    bare = views.build_view(View(image.base, [Axis(a.extent, a.stride) for a in image.axes]))
    padded = pads.build_pad(bare, dma.Padding(low, high, dma.Mode.CONSTANT, image.fill))
    filter_axes = [
        *maps.identity(loop for loops in phases.values() for loop in loops),
        *filter_axes,
    ]
    bits = values.view(f"i{values.itemsize}").reshape([maps.span(t, extents) for t in filter_axes])
    new_filter = constants.build_constant(bits, weights.type.element_type)
    return build(op, extents, phases, (padded, read), (new_filter, filter_axes))


def spread_steps(op: Structured) -> dict[int, int]:
    """The distance between elements along each axis with zeros, if those can be skipped."""
    image, axes = views.views_of(op.inputs[0][0], padded=True)[0], op.inputs[0][1]
    steps = {number: axis.interior + 1 for number, axis in enumerate(image.axes) if axis.interior}

    def has_whole_phases(axis: int) -> bool:
        pixel = min(axes[axis], default="")
        is_pixel = pixel.startswith("p") and axes[axis][pixel] == 1
        return is_pixel and op.extents[pixel] % steps[axis] == 0

    return steps if edit.is_zero(image.fill) and all(map(has_whole_phases, steps)) else {}


def with_zeros(op: Structured, steps: Mapping[int, int]) -> ir.Value:
    (image, axes), extents = op.inputs[0], dict(op.extents)
    read, phases = list(axes), {}
    for axis, step in steps.items():
        pixel, phase = min(axes[axis]), f"s{axis}"
        read[axis], phases[pixel] = {**axes[axis], pixel: step, phase: 1}, {phase: step}
        extents |= {pixel: extents[pixel] // step, phase: step}
    return build(op, extents, phases, (image, read), op.inputs[1])


def build(
    op: Structured,
    extents: Mapping[str, int],
    phases: Mapping[str, Mapping[str, int]],
    *factors: maps.Access,
) -> ir.Value:
    """The result of `op`, from a product of `factors` whose `phases` follow their pixel loops."""
    groups = [
        [terms, *maps.identity(phases.get(min(terms, default=""), ()))] for terms in op.output[1]
    ]
    written, element = sum(groups, []), op.op.result.type.element_type
    empty = shapes.empty([maps.span(terms, extents) for terms in written], element)
    result = maps.generic(
        sorted(extents, key=loop_order),
        factors,
        (linalg.fill(edit.zero(element), outs=[empty]), written),
        lambda *terms: edit.inline(op.body, terms),
    ).result
    numbers = iter(range(len(written)))
    return tensor.collapse_shape(
        op.op.result.type, result, [[next(numbers) for _ in g] for g in groups]
    )
