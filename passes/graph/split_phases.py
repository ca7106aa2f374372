"""A strided transposed convolution becomes plain ones, which multiply no zeros between elements."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from math import gcd, prod

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import linalg, tensor

from padc.dialects import dma
from padc.passes.graph import phase_filters
from padc.passes.support import edit, maps, pads, shapes, views
from padc.passes.support.kernel import is_contraction, reduction_length
from padc.passes.support.maps import Structured
from padc.passes.support.shapes import shape_of
from padc.passes.support.symbolic import fixed, is_open
from padc.passes.support.views import Axis, View


@dataclass(frozen=True)
class Spread:
    """An axis of the image with zeros between its elements, and the loops along it."""

    axis: int
    pixel: str
    tap: str
    step: int  # from one element to the next
    low: int
    dilation: int

    @property
    def tap_step(self) -> int:
        """From one tap that meets an element to the next."""
        return self.step // gcd(self.step, self.dilation)

    @property
    def phase_dilation(self) -> int:
        """From one element that an output reads to the next."""
        return self.dilation // gcd(self.step, self.dilation)


@dataclass(frozen=True)
class Phases:
    """The outputs `q * step + phase`, for successive phases that read the same elements.

    Those are `taps` elements from `q + shift` on. The first phase meets them from the tap `first`.
    A short or dilated filter may leave phases with no tap, whose outputs are zeros.
    """

    phase: int  # the first
    count: int
    taps: int
    shift: int
    first: int


def split_phases(
    module: ir.Operation,
    *,
    least_cells: int = 0,
    least_saved: int = 0,
    open_sizes: bool = False,
    ample_saved: int = 0,
) -> None:
    """Rewrite a convolution of an image with interior zeros as one for each run of phases.

        y[o] = sum of spread(x)[o + r] * w[r]  ->  y0[q] = sum of x[q + j] * w[2j]
                                                   y1[q] = sum of x[q + j + 1] * w[2j + 1]
                                                   y = interleave(y0, y1)

    Interleaving is a pass over the result. So this is done only if that has `least-cells`
    elements, and each of them is spared `least-saved` products. Unless `ample-saved` is 0, a
    smaller result will do if it is spared so many products in all.
    """
    for found in edit.find(module, linalg.GenericOp, host_only=True):
        if maps.LOOPS not in found.attributes or not is_contraction(op := Structured.read(found)):
            continue
        takes = shapes.is_known if open_sizes else views.is_static
        if (
            "k" not in op.loops
            or not all(map(takes, found.operands))
            or not views.is_static(op.inputs[1][0])
        ):
            continue
        image = views.views_of(op.inputs[0][0], padded=True)[0]
        spreads = spreads_of(op, image)
        products = reduction_length(op)
        saved = products - products / prod(spread.step for spread in spreads)
        cells = shapes.likely(views.num_elements(found.result))
        is_large = cells >= least_cells or 0 < ample_saved <= cells * saved
        if spreads and saved >= least_saved and is_large:
            with ir.InsertionPoint(found), found.location:
                edit.replace(found, Splitter(op, image, spreads).build())
    edit.erase_unused(module)


def spreads_of(op: Structured, image: View) -> list[Spread]:
    """The axes to split: none, unless the zeros add nothing."""
    total = edit.yielded(op.body).owner
    is_sum = total.name == "arith.addf" and getattr(total.rhs.owner, "name", "") == "arith.mulf"
    starts_at_zero = edit.is_zero(edit.constant_fill(op.output[0]))
    if not (is_sum and starts_at_zero and edit.is_zero(image.fill)):
        return []
    found = []
    for number, (axis, terms) in enumerate(zip(image.axes, op.inputs[0][1])):
        pixel, tap, step = min(terms, default=""), max(terms, default=""), axis.interior + 1
        slides = len(terms) == 2 and terms[pixel] == 1 and (pixel[0], tap[0]) == ("p", "r")
        if axis.interior and not slides:
            return []
        if axis.interior and is_open(op.extents[pixel] - axis.size):  # The pads would be dynamic.
            return []
        if axis.interior:
            found.append(Spread(number, pixel, tap, step, axis.low, terms[tap]))
    is_broadcast = any(axis.extent > 1 and not axis.stride for axis in image.axes)
    return [] if is_broadcast else found


class Splitter:
    def __init__(self, op: Structured, image: View, spreads: Sequence[Spread]) -> None:
        self.op, self.image, self.spreads, self.extents = op, image, spreads, op.extents
        self.places = {s.pixel: (self.extents[s.pixel] + s.step - 1) // s.step for s in spreads}
        # A part of the result has an axis for the phase of each spread, just before that of `k`.
        self.k_axis = list(op.output[1]).index({"k": 1})

    def build(self) -> ir.Value:
        runs = list(map(self.runs, self.spreads))
        live = [[run for run in each if run.taps] for each in runs]
        is_sparse = all([run.count for run in each] == [1] for each in live)
        if is_sparse and views.is_static(self.op.op.result):
            return self.spread_out([run for (run,) in live])
        parts, spreads, axes = self.joined([]), self.spreads, self.op.output[1]
        phase_axes = {spread.pixel: self.k_axis + n for n, spread in enumerate(spreads)}
        groups = [
            [n + len(spreads) * (n >= self.k_axis), *(phase_axes[p] for p in t if p in phase_axes)]
            for n, t in enumerate(axes)
        ]
        order = sum(groups, [])
        shape = [prod(shape_of(parts)[axis] for axis in group) for group in groups]
        whole = tensor.collapse_shape(
            shapes.tensor_type(shape, parts.type.element_type),
            views.build_transpose(parts, order),
            [list(map(order.index, group)) for group in groups],
        )
        return pads.build_crop(whole, shape_of(self.op.op.result))

    def spread_out(self, chosen: Sequence[Phases]) -> ir.Value:
        """The result, if only one phase has taps. The others are a pad's zeros."""
        shape, axes = self.op.op.result.type.shape, self.op.output[1]
        low, high, interior = ([0] * len(shape) for _ in range(3))
        for spread, run in zip(self.spreads, chosen):
            axis = list(axes).index({spread.pixel: 1})
            last = run.phase + (self.places[spread.pixel] - 1) * spread.step
            low[axis], high[axis], interior[axis] = (
                run.phase,
                shape[axis] - 1 - last,
                spread.step - 1,
            )
        zero = edit.zero(self.op.op.result.type.element_type)
        padding = dma.Padding(low, high, dma.Mode.CONSTANT, zero, interior=interior)
        return pads.build_pad(self.convolve(chosen), padding)

    def joined(self, chosen: list[Phases]) -> ir.Value:
        """The part with the `chosen` phases of the first spreads, and all those of the rest."""
        if chosen and not chosen[-1].taps:
            return self.zeros(chosen)
        if len(chosen) == len(self.spreads):
            return self.with_phase_axes(self.convolve(chosen), chosen)
        parts = [self.joined([*chosen, run]) for run in self.runs(self.spreads[len(chosen)])]
        if len(parts) == 1:
            return parts[0]
        axis, shape = self.k_axis + len(chosen), parts[0].type.shape
        shape[axis] = self.spreads[len(chosen)].step
        kind = ir.RankedTensorType.get(shape, parts[0].type.element_type)
        return tensor.ConcatOp(kind, axis, parts).result

    def runs(self, spread: Spread) -> list[Phases]:
        def alone(phase: int) -> Phases:
            taps = range(self.extents[spread.tap])
            for tap in taps:
                shift, beyond = divmod(phase + tap * spread.dilation - spread.low, spread.step)
                if not beyond:
                    return Phases(phase, 1, len(taps[tap :: spread.tap_step]), shift, tap)
            return Phases(phase, 1, 0, 0, 0)

        alike = groupby(map(alone, range(spread.step)), lambda one: (one.taps, one.shift))
        return [replace(run[0], count=len(run)) for run in (list(run) for _, run in alike)]

    def zeros(self, chosen: Sequence[Phases]) -> ir.Value:
        extents, element = {**self.extents, **self.places}, self.op.op.result.type.element_type
        shape = [maps.span(terms, extents) for terms in self.op.output[1]]
        others = [spread.step for spread in self.spreads[len(chosen) :]]
        shape[self.k_axis : self.k_axis] = [*(run.count for run in chosen), *others]
        return linalg.fill(edit.zero(element), outs=[shapes.empty(shape, element)])

    def convolve(self, chosen: Sequence[Phases]) -> ir.Value:
        op, count = self.op, prod(run.count for run in chosen)
        extents = {**self.extents, **self.places, "k": count * self.extents["k"]}
        extents |= {spread.tap: run.taps for spread, run in zip(self.spreads, chosen)}
        shape = [maps.span(terms, extents) for terms in op.output[1]]
        element, read = op.op.result.type.element_type, list(op.inputs[0][1])
        for spread in self.spreads:
            read[spread.axis] = {spread.pixel: 1, spread.tap: spread.phase_dilation}
        return maps.generic(
            op.loops,
            [
                (self.padded_image(chosen), read),
                (self.filter(chosen), op.inputs[1][1]),
            ],
            (linalg.fill(edit.zero(element), outs=[shapes.empty(shape, element)]), op.output[1]),
            lambda *terms: edit.inline(op.body, terms),
        ).result

    def with_phase_axes(self, result: ir.Value, chosen: Sequence[Phases]) -> ir.Value:
        counts, shape = [run.count for run in chosen], shape_of(result)
        at, more = self.k_axis, len(counts)
        groups = [[n + more * (n > at)] for n in range(len(shape))]
        groups[at] = list(range(at, at + more + 1))
        shape[at : at + 1] = *counts, self.extents["k"]
        return views.build_expand(result, groups, shape)

    def padded_image(self, chosen: Sequence[Phases]) -> ir.Value:
        axes = self.image.axes
        low, high = [axis.low for axis in axes], [axis.high for axis in axes]
        for spread, run in zip(self.spreads, chosen):
            end = self.places[spread.pixel] + run.shift + (run.taps - 1) * spread.phase_dilation
            beyond = fixed(end - axes[spread.axis].extent)
            low[spread.axis], high[spread.axis] = -run.shift, max(beyond, 0)
        bare = views.build_view(View(self.image.base, [Axis(a.extent, a.stride) for a in axes]))
        return pads.build_pad(bare, dma.Padding(low, high, dma.Mode.CONSTANT, self.image.fill))

    def filter(self, chosen: Sequence[Phases]) -> ir.Value:
        """The taps of each phase, with the phases as the outer part of the output channel."""
        weights, axes = self.op.inputs[1]
        if all(self.extents[spread.tap] == 1 for spread in self.spreads):
            return weights
        tables = {}
        for spread, run in zip(self.spreads, chosen):
            phase, tap = np.indices([run.count, run.taps])
            tables[list(axes).index({spread.tap: 1})] = tap * spread.tap_step + run.first - phase
        return phase_filters.build(weights, tables, list(axes).index({"k": 1}))
