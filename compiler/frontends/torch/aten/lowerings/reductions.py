"""Sums, extrema, norms, softmax and scans."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from padc.frontends.primitives import arithmetic, functions, reductions, views
from padc.frontends.primitives.dtypes import BOOL, wide
from padc.frontends.primitives.reductions import widened
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Tensor, full, map_elements, tabulate
from padc.frontends.torch.aten.table import Expected, aten, lowers


def axes_of(dim: int | Sequence[int] | None) -> list[int] | None:
    """To most reductions, an empty list means all the axes."""
    return [dim] if isinstance(dim, int) else list(dim or ()) or None


def reducing(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The operand is first cast to the result's type, which a `dtype` argument has decided."""

    def lower(expected: Expected, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        return reduce(x.astype(expected.dtype), axes_of(dim), keepdim)

    return lower


lowers(aten.sum, linear=True)(reducing(reductions.sum))
lowers(aten.mean, linear=True)(reducing(reductions.mean))
lowers(aten.prod)(reducing(reductions.prod))
lowers(aten.amax, aten.max.default)(reducing(reductions.amax))
lowers(aten.amin, aten.min.default)(reducing(reductions.amin))
lowers(aten.logsumexp)(reducing(reductions.logsumexp))


@lowers(aten.any)
def any_of(_: Expected, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return reductions.amax(x.astype(BOOL), [dim] if isinstance(dim, int) else dim, keepdim)


def register_extremum(with_place: Any, place_alone: Any, extremum: Callable[..., Tensor]) -> None:
    @lowers(with_place)
    def lower(
        expected: Expected, x: Tensor, dim: int | None = None, keepdim: bool = False
    ) -> list[Tensor]:
        if dim is None or not x.ndim:
            x, dim = views.reshape(x, [x.size]), 0
        best = extremum(x, [dim], keepdims=True)
        place = reductions.place_of(best, x, dim, keepdims=True)
        return [views.reshape(y, expected.shape) for y in (best, place)]

    lowers(place_alone)(lambda *arguments: lower(*arguments)[1])


register_extremum(aten.max.dim, aten.argmax, reductions.amax)
register_extremum(aten.min.dim, aten.argmin, reductions.amin)


@lowers(aten.var_mean.correction)
def variance_and_mean(
    expected: Expected, x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> list[Tensor]:
    """With the reduced axes last, it has the form that one kernel takes in one pass."""
    reduced = reductions.axes_of(x, axes_of(dim))
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    x, axes = widened(views.transpose(x, [*kept, *reduced])), range(len(kept), x.ndim)
    mean = reductions.mean(x, axes, keepdims=True)
    centred = x - mean
    count = Scalar.of(reductions.count_of(x, axes)).astype(x.dtype)
    freedom = arithmetic.maximum(count - (1 if correction is None else correction), 0)
    variance = reductions.sum(centred * centred, axes) / freedom
    return [views.reshape(y, expected.shape) for y in (variance, mean)]


@lowers(aten.var.correction)
def variance(*arguments: Any, **options: Any) -> Tensor:
    return variance_and_mean(*arguments, **options)[0]


@lowers(aten.std.correction)
def deviation(*arguments: Any, **options: Any) -> Tensor:
    return arithmetic.sqrt(variance(*arguments, **options))


@lowers(aten.linalg_vector_norm)
def vector_norm(
    expected: Expected, x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False
) -> Tensor:
    axes, sizes = axes_of(dim), arithmetic.absolute(x.astype(wide(expected.dtype)))
    if math.isinf(order):
        return (reductions.amax if order > 0 else reductions.amin)(sizes, axes, keepdim)
    if order == 0:
        return reductions.sum((~arithmetic.equal(sizes, 0)).astype(sizes.dtype), axes, keepdim)
    return functions.power(reductions.sum(functions.power(sizes, order), axes, keepdim), 1 / order)


@lowers(aten._cdist_forward)
def distances(expected: Expected, a: Tensor, b: Tensor, order: float, _: Any) -> Tensor:
    differences = views.unsqueeze(widened(a), -2) - views.unsqueeze(widened(b), -3)
    return vector_norm(expected, differences, order, -1)


@lowers(aten._softmax)
def softmax(expected: Expected, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return reductions.softmax(x.astype(expected.dtype), dim)


@lowers(aten._log_softmax)
def log_softmax(expected: Expected, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return reductions.log_softmax(x.astype(expected.dtype), dim)


@lowers(aten._native_batch_norm_legit_no_training)
def batch_norm(
    _: Expected,
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Tensor,
    variance: Tensor,
    __: float,
    eps: float,
) -> list[Tensor]:
    dtype = wide(x.dtype)
    inverse = arithmetic.rsqrt(variance.astype(dtype) + eps)
    scale = inverse if weight is None else inverse * weight.astype(dtype)
    shift = full([], 0, dtype) if bias is None else bias
    by_channel = (views.along(y.astype(dtype), 1, x.ndim) for y in (mean, scale, shift))
    y = map_elements(
        lambda x, m, s, b: ((x.astype(dtype) - m) * s + b).astype(x.dtype), x, *by_channel
    )
    return [y, mean, inverse]


def scanning(combine: reductions.Combine) -> Callable[..., Tensor]:
    return lambda expected, x, dim: reductions.scan(x.astype(expected.dtype), dim, combine)


lowers(aten.cumsum, linear=True)(scanning(operator.add))
lowers(aten.cumprod)(scanning(operator.mul))
lowers(aten.logcumsumexp, aten._logcumsumexp)(scanning(functions.logaddexp))


def running(extremum: reductions.Combine) -> Callable[..., list[Tensor]]:
    """The place is that of the latest element which equals the extremum so far."""

    def lower(_: Expected, x: Tensor, dim: int) -> list[Tensor]:
        def candidate(at: list[Scalar], element: Scalar, best: Scalar) -> Scalar:
            is_best = arithmetic.equal(element, best) | arithmetic.isnan(element)
            return arithmetic.where(is_best, at[dim] if at else 0, 0)

        values = reductions.scan(x, dim, extremum)
        return [
            values,
            reductions.scan(tabulate(x.shape, candidate, x, values), dim, arithmetic.maximum),
        ]

    return lower


lowers(aten.cummax)(running(arithmetic.maximum))
lowers(aten.cummin)(running(arithmetic.minimum))
