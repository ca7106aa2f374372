"""A contraction of dequantised codes with a constant filter, as one of integers.

    sum((x - z) * s * w)    ->    (sum(x * q) - z * sum(q)) * (s * t),  where w = q * t

The sums wrap round in 32 bits, so they are exact if the final one fits.
"""

from collections.abc import Sequence

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, linalg

from padc.passes.graph.quantisation import dequantised, parameters
from padc.passes.graph.quantisation.dequantised import Dequantised
from padc.passes.graph.quantisation.parameters import build_map, uniform
from padc.passes.support import edit, maps, shapes
from padc.passes.support.edit import int_type
from padc.passes.support.kernel import fused_factors, is_contraction, is_reduction
from padc.passes.support.maps import Structured
from padc.passes.support.shapes import shape_of

LARGEST_WEIGHT = 255  # of 8 bits, less a zero point
# How far a weight may lie from a multiple of its scale: the error of a few roundings to f32.
ROUNDING = 2.0**-21
SAMPLE = 8  # So many weights of a channel rule out most scales.


class Declined(Exception):
    """The image is quantised, but the product has no integer form."""


def fold_product(op: Structured, is_signed: bool) -> ir.Value | None:
    """The result of `op`, if its image is quantised. Those codes get the sign `is_signed`."""
    if not is_contraction(op) or not edit.is_zero(edit.constant_fill(op.output[0])):
        return None
    (image, _), (weights, filter_axes) = op.inputs
    is_real = op.output[0].type.element_type == ir.F32Type.get() and fused_factors(op) is not None
    casts = integer_casts(op)
    if not (is_real or casts) or not all(map(shapes.is_known, op.op.operands)):
        return None
    x = dequantised.trace(image, padded=True)
    if casts and image.type.element_type.width == 8:
        x = Dequantised(image, casts[0] is arith.ExtSIOp, np.array(0), None, int_type(32))
    elif casts and casts[0] is not arith.ExtSIOp:
        return None
    if x is None or not x.is_narrow:
        return None
    if not x.is_per_tensor:
        raise Declined("its image has more than one scale or zero point")
    if (elements := parameters.elements_of(weights)) is None:
        raise Declined("its filter is not constant")
    if casts and casts[1] is arith.ExtUIOp:
        elements = elements.view(f"u{elements.itemsize}")
    elements = np.broadcast_to(elements, weights.type.shape)
    reduced = tuple(n for n, terms in enumerate(filter_axes) if any(map(is_reduction, terms)))
    found = as_integers(elements, reduced) if is_real else (elements.astype(np.int32), None)
    if found is None or not spans_8_bits(found[0], reduced):
        raise Declined("its filter is not integers of 8 bits, times a scale for each channel")
    codes, filter_scale = found
    if is_real and may_overflow(x, codes, reduced):
        raise Declined("its sums could overflow 32 bits")
    if x.is_signed != is_signed:
        x = x.flipped(dequantised.flip(x.codes))
    totals = build_sums(op, x, codes, reduced)
    if filter_scale is None:
        return totals
    scale = parameters.aligned(filter_scale, filter_axes, op.output[1])
    scale = scale * x.scale.flat[0] if isinstance(x.scale, np.ndarray) else scale
    real = Dequantised(totals, True, np.zeros_like(scale, int), scale, x.element).build()
    if isinstance(x.scale, ir.Value):
        return build_map([real, x.scale], x.element, arith.mulf)
    return real


def integer_casts(op: Structured) -> list[type] | None:
    """The ops that widen the image and the filter, if `op` adds up their products in 32 bits."""
    total, (*factors, accumulator) = edit.yielded(op.body).owner, op.body.arguments
    if not isinstance(total, arith.AddIOp) or total.result.type != int_type(32):
        return None
    if total.lhs != accumulator or not isinstance(term := total.rhs.owner, arith.MulIOp):
        return None
    casts = [value.owner for value in term.operands]
    if not all(isinstance(cast, arith.ExtSIOp | arith.ExtUIOp) for cast in casts):
        return None
    by_source = {cast.in_: type(cast) for cast in casts}
    return [by_source[factor] for factor in factors] if set(by_source) == set(factors) else None


def as_integers(
    weights: np.ndarray, reduced: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray] | None:
    """Small integers, and a scale for each output channel, whose products are `weights`.

    The importers evaluate what depends on constants alone, so a quantised filter arrives as floats.
    """
    order = [axis for axis in range(weights.ndim) if axis not in reduced] + list(reduced)
    peaks = np.abs(weights).max(reduced, keepdims=True).astype(np.float64)
    if not np.isfinite(peaks).all():
        return None
    rows = weights.transpose(order).reshape(peaks.size, -1)
    scales, pending = np.ones(peaks.size), np.flatnonzero(peaks)

    def are_multiples(numbers: np.ndarray, steps: np.ndarray) -> np.ndarray:
        quotients = numbers / steps[:, None]
        return (np.abs(quotients - np.rint(quotients)) <= np.abs(quotients) * ROUNDING).all(1)

    for largest in range(1, LARGEST_WEIGHT + 1):
        if not pending.size:
            break
        scales[pending] = peaks.flat[pending] / largest
        likely = pending[are_multiples(rows[pending, :SAMPLE], scales[pending])]
        if likely.size:
            pending = np.setdiff1d(pending, likely[are_multiples(rows[likely], scales[likely])])
    if pending.size:
        return None
    scale = scales.reshape(peaks.shape)
    return np.rint(weights / scale).astype(np.int32), scale


def may_overflow(x: Dequantised, weights: np.ndarray, reduced: tuple[int, ...]) -> bool:
    zero = uniform(x.zero)
    largest = LARGEST_WEIGHT if zero is None else max(abs(code - zero) for code in x.limits)
    return int(np.abs(weights).sum(reduced, np.int64).max()) * largest >= 1 << 31


def spans_8_bits(weights: np.ndarray, reduced: tuple[int, ...]) -> bool:
    """Whether each channel's weights, and zero, lie within 256 successive integers."""
    spans = weights.max(reduced, initial=0) - weights.min(reduced, initial=0)
    return spans.max() <= LARGEST_WEIGHT


def build_sums(
    op: Structured, x: Dequantised, weights: np.ndarray, reduced: tuple[int, ...]
) -> ir.Value:
    """The sums of `(x.codes - x.zero) * weights`.

    Dot products take signed weights of 8 bits. A channel whose weights lie outside that range is
    shifted into it, and the shift times the sum of the image's window is taken off again.
    """
    i32, filter_axes, axes = int_type(32), op.inputs[1][1], op.output[1]
    has_dot_products = "k" in op.loops and op.extents.get("c", 1) > 1
    least, most = weights.min(reduced, keepdims=True), weights.max(reduced, keepdims=True)
    shifts = (np.maximum(-128 - least, 0) - np.maximum(most - 127, 0)) * has_dot_products
    stored = (weights + shifts).astype(np.int8 if has_dot_products else np.int16)

    def less_product(total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        return arith.subi(total, arith.muli(x.widen(a, i32), b))

    def by_channel(array: np.ndarray) -> np.ndarray:
        return parameters.aligned(array, filter_axes, axes).astype(np.int32)

    if shifts.any():
        shape = [1 if "k" in terms else n for terms, n in zip(filter_axes, weights.shape)]
        one_filter, one_channel = ([{} if "k" in t else t for t in x] for x in (filter_axes, axes))
        windows = build_contraction(op, x, np.ones(shape, np.int8), one_filter, one_channel)
    # It comes second, since the later of two contractions takes the epilogue.
    totals = build_contraction(op, x, stored, filter_axes, axes)
    if shifts.any():
        totals = build_map([totals, windows, by_channel(shifts)], i32, less_product)
    sums = weights.sum(reduced, np.int64, keepdims=True)
    if isinstance(x.zero, ir.Value):
        zero = dequantised.reshaped(x.zero, x.codes, totals)
        return build_map([totals, zero, by_channel(sums)], i32, less_product)
    if (offsets := by_channel(sums * -int(x.zero.flat[0]))).any():
        return build_map([totals, offsets], i32, arith.addi)
    return totals


def build_contraction(
    op: Structured,
    x: Dequantised,
    weights: np.ndarray,
    filter_axes: Sequence[maps.Terms],
    axes: Sequence[maps.Terms],
) -> ir.Value:
    """`op` on the codes of `x` and `weights`, without any loop that `axes` lack."""
    i32, image_axes = int_type(32), op.inputs[0][1]
    shape = [size if terms else 1 for size, terms in zip(shape_of(op.op.result), axes)]
    start = linalg.fill(edit.zero(i32), outs=[shapes.empty(shape, i32)])
    loops = [loop for loop in op.loops if is_reduction(loop) or loop in maps.loops_in(axes)]

    def accumulate(code: ir.Value, weight: ir.Value, total: ir.Value) -> ir.Value:
        return arith.addi(total, arith.muli(x.widen(code, i32), arith.extsi(i32, weight)))

    inputs = [(x.codes, image_axes), (parameters.build_constant(weights), filter_axes)]
    return maps.generic(loops, inputs, (start, axes), accumulate).result
