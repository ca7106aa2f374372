"""Sorts, and the ops that pick from a sorted axis."""

import operator
from typing import Any

from padc.frontends.primitives import arithmetic, indexing, reductions, sorting, views
from padc.frontends.primitives.dtypes import INT32, INT64, Unsupported
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Size, Tensor, full, tabulate
from padc.frontends.torch.aten.table import Expected, aten, lowers, promoted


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


@lowers(aten._unique2)
def unique(_: Expected, x: Tensor, *options: Any, **named: Any) -> list[Tensor]:
    """The distinct values in order, the place among them of each element, and their counts."""
    flat = views.reshape(x, [x.size])
    order = sorting.argsort(flat, 0)
    values, runs, counts = runs_of(indexing.take(flat, order, 0))
    return [values, views.reshape(indexing.scatter(runs, [order], runs), x.shape), counts]


@lowers(aten.unique_consecutive)
def unique_consecutive(
    _: Expected,
    x: Tensor,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: Any = None,
) -> list[Tensor]:
    if dim is not None and x.ndim > 1:
        raise Unsupported("padc compares elements, and not the slices along an axis")
    values, runs, counts = runs_of(views.reshape(x, [x.size]))
    return [values, views.reshape(runs, x.shape), counts]


def runs_of(x: Tensor) -> list[Tensor]:
    """The value of each run of equal elements, each element's run, and each run's length."""

    def is_first(at: list[Scalar], element: Scalar) -> Scalar:
        return (at[0] < 1) | ~arithmetic.equal(element, x.read(arithmetic.maximum(at[0] - 1, 0)))

    firsts = tabulate(x.shape, is_first, x)
    starts = indexing.true_places(firsts)
    lengths = tabulate(
        starts.shape,
        lambda at, start: indexing.read_or(starts, [at[0] + 1], x.size) - start,
        starts,
    )
    return [
        indexing.take(x, starts, 0),
        reductions.scan(firsts.astype(INT64), 0, operator.add) - 1,
        lengths,
    ]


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
