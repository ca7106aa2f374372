"""Lookups, scatters and masks."""

import operator
from collections.abc import Sequence
from typing import Any

from padc.frontends.primitives import arithmetic, indexing, reductions, sorting, views
from padc.frontends.primitives.dtypes import BOOL, INT32, INT64, bounds, is_float, wide
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Tensor, broadcast_shapes, full
from padc.frontends.torch.aten.table import Expected, aten, lowers

COMBINERS: dict[str | None, Any] = {
    None: None,
    "sum": operator.add,
    "add": operator.add,
    "mean": operator.add,
    "prod": operator.mul,
    "multiply": operator.mul,
    "amax": arithmetic.maximum,
    "amin": arithmetic.minimum,
}

Indices = Sequence[Tensor | None]


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (BOOL, "uint8")


def without_masks(indices: Indices) -> list[Tensor | None]:
    """A mask stands for the coordinates of its true elements."""
    result: list[Tensor | None] = []
    for index in indices:
        if index is not None and is_mask(index):
            result += indexing.unravel(indexing.true_places(index.astype(BOOL)), index.shape)
        else:
            result.append(index)
    return result


def indexed_axes(x: Tensor, indices: Indices) -> tuple[list[Tensor], list[int], int]:
    """The index tensors, an order with their axes first, and where NumPy puts their result."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    are_adjacent = axes[-1] - axes[0] < len(axes)
    order = [*axes, *(axis for axis in range(x.ndim) if axis not in axes)]
    return [index for index in indices if index is not None], order, axes[0] if are_adjacent else 0


@lowers(aten.index.Tensor, aten._unsafe_index, linear=True)
def index(_: Expected, x: Tensor, indices: Indices) -> Tensor:
    given, order, first = indexed_axes(x, without_masks(indices))
    return indexing.gather(x if first else views.transpose(x, order), first, given)


@lowers(aten.index_put, aten._unsafe_index_put, linear=True)
def index_put(
    _: Expected, x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False
) -> Tensor:
    values = values.astype(x.dtype)
    given, order, first = indexed_axes(x, indices)
    if len(given) == 1 and is_mask(given[0]):
        return masked_put(x, given[0].astype(BOOL), first, values, accumulate)
    given, order, first = indexed_axes(x, without_masks(indices))
    moved, common = views.transpose(x, order), broadcast_shapes(*(i.shape for i in given))
    values = with_rank(values, x.ndim - len(given) + len(common))
    end = first + len(common)
    values = views.transpose(values, [*range(first, end), *range(first), *range(end, values.ndim)])
    result = indexing.scatter(moved, given, values, operator.add if accumulate else None)
    return views.transpose(result, [order.index(axis) for axis in range(x.ndim)])


def with_rank(x: Tensor, rank: int) -> Tensor:
    """Add or drop leading axes of one element."""
    return views.reshape(x, [*[1] * (rank - x.ndim), *x.shape[max(x.ndim - rank, 0) :]])


def masked_put(x: Tensor, mask: Tensor, axis: int, values: Tensor, accumulate: bool) -> Tensor:
    """`x[:, .., mask] = values`, with no size that depends on the data."""
    before, after = x.shape[:axis], x.shape[axis + mask.ndim :]
    flat = views.reshape(x, [*before, mask.size, *after])
    values = with_rank(values, flat.ndim)
    if values.shape[axis] == 0:
        return x
    if values.shape[axis] != 1:
        values = indexing.take(values, trues_before(mask), axis)
    chosen = views.along(mask, axis, flat.ndim)
    return views.reshape(
        arithmetic.where(chosen, flat + values if accumulate else values, flat), x.shape
    )


def trues_before(mask: Tensor) -> Tensor:
    """For each true element of the flat mask, how many are before it."""
    ones = views.reshape(mask, [mask.size]).astype(INT64)
    return arithmetic.maximum(reductions.scan(ones, 0, operator.add) - 1, 0)


@lowers(aten.masked_scatter, linear=True)
def masked_scatter(expected: Expected, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = (views.broadcast_to(y, expected.shape) for y in (x, mask))
    return masked_put(x, mask, 0, views.reshape(source, [source.size]), accumulate=False)


@lowers(aten.masked_select, linear=True)
def masked_select(_: Expected, x: Tensor, mask: Tensor) -> Tensor:
    x, mask = views.broadcast_to(x, mask.shape), views.broadcast_to(mask, x.shape)
    return indexing.take(views.reshape(x, [x.size]), indexing.true_places(mask), 0)


@lowers(aten.nonzero)
def nonzero(_: Expected, x: Tensor) -> Tensor:
    places = indexing.true_places(x.astype(BOOL))
    if not x.ndim:
        return full([*places.shape, 0], 0, INT64)
    return views.stack(indexing.unravel(places, x.shape), 1)


@lowers(aten.index_select, linear=True)
def index_select(expected: Expected, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    return views.reshape(indexing.take(with_rank(x, max(x.ndim, 1)), indices, dim), expected.shape)


@lowers(aten.embedding)
def embedding(_: Expected, table: Tensor, indices: Tensor, *options: Any) -> Tensor:
    return indexing.take(table, indices, 0)


@lowers(aten.gather, linear=True)
def gather(
    expected: Expected, x: Tensor, dim: int, indices: Tensor, sparse_grad: bool = False
) -> Tensor:
    rank = max(x.ndim, 1)
    return views.reshape(
        indexing.take_along(with_rank(x, rank), with_rank(indices, rank), dim), expected.shape
    )


@lowers(aten.scatter, aten.scatter_reduce)
def scatter(
    expected: Expected,
    x: Tensor,
    dim: int,
    indices: Tensor,
    source: Any,
    reduce: str | None = None,
    include_self: bool = True,
) -> Tensor:
    if indices.size == 0:
        return x
    rank = max(x.ndim, 1)
    x, indices = with_rank(x, rank), with_rank(indices, rank)
    if isinstance(source, Tensor):
        source = views.extract(with_rank(source, rank), [0] * rank, indices.shape)
    else:
        source = full([], Scalar.of(source), x.dtype)

    def scattered(start: Tensor, updates: Tensor, combine: Any) -> Tensor:
        return indexing.scatter_along(start, indices, updates, dim, combine)

    if not include_self:
        least, greatest = bounds(x.dtype)
        neutral = {"amax": least, "amin": greatest, "prod": 1}.get(reduce or "", 0)
        x = scattered(x, full([], neutral, x.dtype), None)
    result = scattered(x.astype(wide(x.dtype)), source, COMBINERS[reduce])
    if reduce == "mean":
        counts = scattered(full(x.shape, include_self, INT32), full([], 1, INT32), operator.add)
        divisors = arithmetic.maximum(counts, 1).astype(result.dtype)
        result = result / divisors if is_float(result.dtype) else result // divisors
    return views.reshape(result, expected.shape)


@lowers(aten.scatter_add)
def scatter_add(expected: Expected, x: Tensor, dim: int, indices: Tensor, source: Tensor) -> Tensor:
    return scatter(expected, x, dim, indices, source, "sum")


@lowers(aten.index_reduce)
def index_reduce(
    expected: Expected,
    x: Tensor,
    dim: int,
    indices: Tensor,
    source: Tensor,
    reduce: str,
    **options: Any,
) -> Tensor:
    spread = views.broadcast_to(views.along(indices, dim, max(x.ndim, 1)), source.shape)
    return scatter(expected, x, dim, spread, source, reduce, **options)


@lowers(aten.take, linear=True)
def take(_: Expected, x: Tensor, indices: Tensor) -> Tensor:
    return indexing.take(views.reshape(x, [x.size]), indices, 0)


@lowers(aten.put, linear=True)
def put(
    _: Expected, x: Tensor, indices: Tensor, source: Tensor, accumulate: bool = False
) -> Tensor:
    flat, updates = views.reshape(x, [x.size]), views.reshape(source, indices.shape)
    result = indexing.scatter(flat, [indices], updates, operator.add if accumulate else None)
    return views.reshape(result, x.shape)


@lowers(aten.repeat_interleave.Tensor)
def repeated_indices(_: Expected, repeats: Tensor, output_size: Any = None) -> Tensor:
    ends = reductions.scan(repeats.astype(INT64), 0, operator.add)
    count = Scalar(ends.read(ends.shape[0] - 1).index) if output_size is None else output_size
    return sorting.search_sorted(ends, views.arange(count), right=True)
