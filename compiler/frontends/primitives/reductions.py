"""Sums, products and extrema along any axes, and the normalisations that are made of them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from padc.frontends.primitives import arithmetic, functions, views
from padc.frontends.primitives.dtypes import BOOL, INT32, INT64, UINT64, bounds, is_float, wide
from padc.frontends.primitives.loops import in_passes, repeat
from padc.frontends.primitives.scalar import Number, Scalar
from padc.frontends.primitives.tensor import (
    Size,
    Tensor,
    constant,
    filled,
    full,
    is_empty,
    map_elements,
    stored,
    tabulate,
    volume,
)
from padc.passes.support import maps

Axes = Sequence[int] | None  # None stands for all
Combine = Callable[[Scalar, Scalar], Scalar]

SCAN_RADIX = 8


def axes_of(x: Tensor, axes: Axes) -> list[int]:
    if axes is None or not x.ndim:
        return list(range(x.ndim))
    return sorted({views.axis_of(x, axis) for axis in axes})


def reduce(x: Tensor, axes: Axes, keepdims: bool, combine: Combine, start: Number) -> Tensor:
    """Fold `combine`, which must be associative, over `axes` in the type of `x`."""
    reduced = axes_of(x, axes)
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    shape = [x.shape[axis] for axis in kept]
    final = [1 if axis in reduced else n for axis, n in enumerate(x.shape)] if keepdims else shape
    if is_empty(x.shape):
        return full(final, start, x.dtype)
    if all(x.shape[axis] == 1 for axis in reduced):
        return views.reshape(x, final)
    if x.known is not None:
        return views.reshape(constant(reduce_constant(x.known, reduced, combine)), final)
    if x.dtype in (INT64, UINT64):  # On a GPU, IREE fails to fuse narrower operands.
        x = stored(x)
    op = maps.generic(
        range(x.ndim),
        [(x.value, maps.identity(range(x.ndim)))],
        (filled(shape, Scalar.of(start, x.dtype)), maps.identity(kept)),
        lambda element, total: combine(Scalar(element, x.dtype), Scalar(total, x.dtype)).value,
    )
    return views.reshape(Tensor(op.result, x.dtype, shape), final)


def reduce_constant(elements: np.ndarray, axes: Sequence[int], combine: Combine) -> np.ndarray:
    """Combine the two halves of each axis until one element is left."""
    for axis in axes:
        while half := elements.shape[axis] // 2:
            first, second, odd = np.split(elements, [half, 2 * half], axis)
            pairs: Any = combine(Scalar(first), Scalar(second)).known
            elements = np.concatenate([pairs, odd], axis)
    return elements


def widened(x: Tensor) -> Tensor:
    return x.astype(wide(x.dtype))


def sum(x: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    return reduce(widened(x), axes, keepdims, operator.add, 0).astype(x.dtype)


def prod(x: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    return reduce(widened(x), axes, keepdims, operator.mul, 1).astype(x.dtype)


def amax(x: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """NaN if any element is. Of booleans, whether any is true."""
    if x.dtype == BOOL:  # IREE reduces vectors of i1 wrongly, or not at all.
        return reduce(x.astype(INT32), axes, keepdims, arithmetic.maximum, 0).astype(BOOL)
    return reduce(x, axes, keepdims, arithmetic.maximum, bounds(x.dtype)[0])


def amin(x: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """NaN if any element is. Of booleans, whether all are true."""
    if x.dtype == BOOL:
        return ~amax(~x, axes, keepdims)
    return reduce(x, axes, keepdims, arithmetic.minimum, bounds(x.dtype)[1])


def count_of(x: Tensor, axes: Axes) -> Size:
    return volume([x.shape[axis] for axis in axes_of(x, axes)])


def divided(totals: Tensor, count: Size | float) -> Tensor:
    divisor = Scalar.of(count).astype(totals.dtype)
    if is_float(totals.dtype):
        return totals / divisor
    return arithmetic.truncating_divide(totals, divisor)


def mean(x: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    return divided(sum(widened(x), axes, keepdims), count_of(x, axes)).astype(x.dtype)


def moments(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the elements less the mean, and the variance, in at least f32 and with every axis.

    The variance is taken about the mean, so that a large mean does not cancel it.
    """
    x = widened(x)
    centre = mean(x, axes, keepdims=True)
    centred = x - centre
    return centre, centred, mean(centred * centred, axes, keepdims=True)


def place_of(extremum: Tensor, x: Tensor, axis: int, keepdims: bool, last: bool = False) -> Tensor:
    """The first or `last` index along `axis` at which `x` is its `extremum`, or is NaN."""
    axis = views.axis_of(x, axis)
    extent = x.shape[axis]
    dtype = INT32 if isinstance(extent, int) and extent < 2**31 else INT64

    def candidate(at: list[Scalar], element: Scalar, best: Scalar) -> Scalar:
        is_found = arithmetic.equal(element, best) | arithmetic.isnan(element)
        return arithmetic.where(is_found, at[axis], 0 if last else extent - 1).astype(dtype)

    candidates = tabulate(x.shape, candidate, x, extremum)
    return (amax if last else amin)(candidates, [axis], keepdims).astype(INT64)


def argmax(x: Tensor, axis: int, keepdims: bool = False, last: bool = False) -> Tensor:
    return place_of(amax(x, [axis], keepdims=True), x, axis, keepdims, last)


def argmin(x: Tensor, axis: int, keepdims: bool = False, last: bool = False) -> Tensor:
    return place_of(amin(x, [axis], keepdims=True), x, axis, keepdims, last)


def softmax(x: Tensor, axis: int) -> Tensor:
    wide_x = widened(x)
    weights = functions.exp(wide_x - amax(wide_x, [axis], keepdims=True))
    return (weights / sum(weights, [axis], keepdims=True)).astype(x.dtype)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    wide_x = widened(x)
    shifted = wide_x - amax(wide_x, [axis], keepdims=True)
    total = sum(functions.exp(shifted), [axis], keepdims=True)
    return (shifted - functions.log(total)).astype(x.dtype)


def logsumexp(x: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    wide_x = widened(x)
    most = amax(wide_x, axes, keepdims=True)
    most = map_elements(lambda m: arithmetic.where(arithmetic.isinf(m), 0, m), most)
    total = sum(functions.exp(wide_x - most), axes, keepdims)
    return (functions.log(total) + views.reshape(most, total.shape)).astype(x.dtype)


def scan(x: Tensor, axis: int, combine: Combine) -> Tensor:
    """Each element, combined with all those before it along `axis`, in at least f32.

    A pass joins `SCAN_RADIX` runs, so the work is parallel and rounding grows only with the passes.
    """
    if not x.ndim:
        return x
    axis, totals = views.axis_of(x, axis), widened(x)
    extent = x.shape[axis]

    def joined(runs: Tensor, length: Any) -> Tensor:
        def element(at: list[Scalar]) -> Scalar:
            def join_run(number: Scalar, total: Scalar) -> list[Scalar]:
                end = at[axis] - (number + 1) * length
                earlier = runs.read(*views.replaced(at, axis, arithmetic.maximum(end, 0)))
                return [arithmetic.where(end < 0, total, combine(earlier, total))]

            return repeat(SCAN_RADIX - 1, [runs.read(*at)], join_run)[0]

        return tabulate(runs.shape, element)

    return in_passes(totals, extent, SCAN_RADIX, joined).astype(x.dtype)
