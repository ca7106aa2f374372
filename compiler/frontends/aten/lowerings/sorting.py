"""Sorts, and the ops that pick from a sorted axis."""

from typing import Any

from padc.frontends.aten.table import Expected, aten, lowers, promoted
from padc.frontends.primitives import arithmetic, indexing, reductions, sorting, views
from padc.frontends.primitives.dtypes import INT32, INT64
from padc.frontends.primitives.tensor import Size, Tensor, full


def with_values(x: Tensor, places: Tensor, axis: int, expected: Expected) -> list[Tensor]:
    return [
        views.reshape(y, expected.shape) for y in (indexing.take_along(x, places, axis), places)
    ]


def at_least_1d(x: Tensor) -> Tensor:
    return x if x.ndim else views.reshape(x, [1])


@lowers(aten.sort.default)
def sort(expected: Expected, x: Tensor, dim: int = -1, descending: bool = False) -> list[Tensor]:
    x = at_least_1d(x)
    return with_values(x, sorting.argsort(x, dim, descending), dim, expected)


@lowers(aten.sort.stable)
def stable_sort(expected: Expected, x: Tensor, *, stable: Any, **options: Any) -> list[Tensor]:
    return sort(expected, x, **options)


@lowers(aten.topk)
def top(
    expected: Expected, x: Tensor, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Tensor]:
    x = at_least_1d(x)
    return with_values(x, views.narrow(sorting.argsort(x, dim, largest), dim, 0, k), dim, expected)


@lowers(aten.kthvalue)
def kth(
    expected: Expected, x: Tensor, k: int, dim: int = -1, keepdim: bool = False
) -> list[Tensor]:
    x = at_least_1d(x)
    return with_values(x, views.narrow(sorting.argsort(x, dim), dim, k - 1, 1), dim, expected)


def register_median(op: Any, skips_nan: bool) -> None:
    @lowers(op.dim)
    def along(expected: Expected, x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
        """The NaNs sort last, so the first of them follows the numbers."""
        x = at_least_1d(x)
        numbers = reductions.sum((~arithmetic.isnan(x)).astype(INT32), [dim], keepdims=True)
        numbers = numbers.astype(INT64)
        rank = arithmetic.maximum(numbers - 1, 0) // 2
        if not skips_nan:
            rank = arithmetic.where(numbers < x.shape[dim], numbers, rank)
        return with_values(
            x, indexing.take_along(sorting.argsort(x, dim), rank, dim), dim, expected
        )

    @lowers(op.default)
    def of_all(expected: Expected, x: Tensor) -> Tensor:
        if x.size == 0:
            return full([], float("nan"), x.dtype)
        return along(expected, views.reshape(x, [x.size]), 0)[0]


register_median(aten.median, skips_nan=False)
register_median(aten.nanmedian, skips_nan=True)


@lowers(aten.searchsorted)
def search(
    _: Expected,
    boundaries: Tensor,
    x: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    dtype = promoted(boundaries, x)
    x = x.astype(dtype) if isinstance(x, Tensor) else full([], x, dtype)
    if sorter is not None:
        boundaries = indexing.take_along(boundaries, sorter, -1)
    return sorting.search_sorted(boundaries.astype(dtype), x, right or side == "right")


@lowers(aten.bucketize)
def bucketize(expected: Expected, x: Any, boundaries: Tensor, **options: Any) -> Tensor:
    return search(expected, boundaries, x, **options)
