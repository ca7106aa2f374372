"""Gathers, scatters, and the ops that sort or select elements."""

import operator
from collections.abc import Callable, Sequence

import numpy as np

from padc.frontends.onnx.ops import operands
from padc.frontends.onnx.ops.host import moves_elements
from padc.frontends.onnx.ops.operands import require, require_choice
from padc.frontends.onnx.ops.table import lowers
from padc.frontends.primitives import arithmetic, control, indexing, reductions, sorting, views
from padc.frontends.primitives.arithmetic import equal, where
from padc.frontends.primitives.dtypes import BOOL, INT32, INT64, is_float
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import (
    Size,
    Tensor,
    constant,
    full,
    tabulate,
    volume,
)

MAX_ASSIGNED_PLACES = 1 << 20  # `assign` keeps a table with an entry for each.

COMBINERS: dict[str, reductions.Combine | None] = {
    "none": None,
    "add": operator.add,
    "mul": operator.mul,
    "max": arithmetic.maximum,
    "min": arithmetic.minimum,
}


@lowers("Gather")
@moves_elements
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    """Constant indices that count up one by one make a slice, which kernels can read in place."""
    axis = views.axis_of(x, axis)
    extent, known = x.shape[axis], indices.known
    if known is not None and known.size and x.known is None:
        indexing.require_within(indices, extent)
        first, count = int(known.flat[0]), known.size
        if (np.diff(known.ravel()) == 1).all() and not first < 0 < first + count:
            part = views.narrow(x, axis, first + extent if first < 0 else first, count)
            return views.reshape(part, views.replaced(x.shape, axis, *known.shape))
    return indexing.take(x, indices, axis)


@lowers("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    operands.require_rank(indices, x.ndim, "indices")
    for other, (count, extent) in enumerate(zip(indices.shape, x.shape)):
        if other != views.axis_of(x, axis):
            require(count <= extent, f"indices no larger than {x}, but along its axis")
    return indexing.take_along(x, indices, axis)


def coordinates(indices: Tensor) -> list[Tensor]:
    """A tensor for each place along the last axis of `indices`."""
    depth = operands.static(indices.shape[-1], "the last size of its indices")
    return [views.select(indices, -1, number) for number in range(depth)]


@lowers("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batch = [
        views.along(views.arange(extent), axis, indices.ndim - 1)
        for axis, extent in enumerate(x.shape[:batch_dims])
    ]
    chosen = [*batch, *coordinates(indices)]
    require(len(chosen) <= x.ndim, f"indices for at most the axes of {x}")
    return indexing.gather(x, 0, chosen)


def scattered(scatter: Callable[..., Tensor], x: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """`scatter(x, updates, combine)` for one of ONNX's reductions."""
    require_choice("reduction", reduction, [*COMBINERS, "mean"])
    if reduction != "mean":
        return scatter(x, updates, COMBINERS[reduction])
    dtype = reductions.widened(x).dtype if is_float(x.dtype) else INT64
    totals = scatter(x.astype(dtype), updates.astype(dtype), operator.add)
    counts = scatter(full(x.shape, 1, dtype), full(updates.shape, 1, dtype), operator.add)
    return (totals / counts if is_float(dtype) else totals // counts).astype(x.dtype)


@lowers("Scatter", "ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    def scatter(old: Tensor, new: Tensor, combine: reductions.Combine | None) -> Tensor:
        return indexing.scatter_along(old, indices, new, axis, combine)

    return scattered(scatter, x, updates, reduction)


@lowers("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    chosen = coordinates(indices)
    require(len(chosen) <= x.ndim, f"indices for at most the axes of {x}")
    if not chosen:  # Each update is of the whole tensor.
        first = full([*indices.shape[:-1], 1], 0)
        return views.squeeze(
            scatter_nd(views.unsqueeze(x, 0), first, updates, reduction=reduction), 0
        )
    places = volume(x.shape[: len(chosen)])
    is_small = isinstance(places, int) and places <= MAX_ASSIGNED_PLACES
    if reduction == "none" and indices.known is not None and is_small:
        return assign(x, chosen, updates)

    def scatter(old: Tensor, new: Tensor, combine: reductions.Combine | None) -> Tensor:
        return indexing.scatter(old, chosen, new, combine)

    return scattered(scatter, x, updates, reduction)


def assign(x: Tensor, indices: Sequence[Tensor], updates: Tensor) -> Tensor:
    """A scatter by constant indices, as exporters write `x[a:b] = y`, done as a gather."""
    depth, count = len(indices), operands.static(indices[0].size, "its indices")
    for i, extent in zip(indices, x.shape):
        indexing.require_within(i, extent)
    if not count:
        return x
    sources = np.full(x.shape[:depth], -1, INT32)  # type: ignore[type-var]
    sources[tuple(np.ravel(i.known) for i in indices)] = np.arange(count)  # type: ignore[arg-type]
    rows = views.reshape(updates, [count, *x.shape[depth:]])

    def element(at: list[Scalar], kept: Scalar, source: Scalar) -> Scalar:
        return where(source < 0, kept, rows.read(arithmetic.maximum(source, 0), *at[depth:]))

    aligned = constant(sources.reshape(*sources.shape, *[1] * (x.ndim - depth)))
    return tabulate(x.shape, element, x, aligned)


@lowers("TensorScatter")
def update_cache(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    mode: str = "linear",
    axis: int = -2,
) -> Tensor:
    require_choice("mode", mode, ("linear", "circular"))
    axis = views.axis_of(cache, axis)

    def element(at: list[Scalar], kept: Scalar, start: Scalar) -> Scalar:
        place = at[axis] - start
        place = place % cache.shape[axis] if mode == "circular" else place
        return indexing.read_or(update, views.replaced(at, axis, place), kept)

    first = constant(0) if starts is None else views.along(starts, 0, cache.ndim)
    return tabulate(cache.shape, element, cache, first)


@lowers("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    axis, classes = views.axis_of(indices, axis, extra=1), operands.size(depth.astype(INT64))

    def element(at: list[Scalar], chosen: Scalar, off: Scalar, on: Scalar) -> Scalar:
        return where(equal(indexing.wrapped(chosen, classes), at[axis]), on, off)

    column = views.unsqueeze(indices, axis)
    shape = views.replaced(column.shape, axis, classes)
    return tabulate(shape, element, column, views.select(values, 0, 0), views.select(values, 0, 1))


@lowers("NonZero")
def non_zero(x: Tensor) -> Tensor:
    places = indexing.true_places(x.astype(BOOL))
    return views.stack(indexing.unravel(places, x.shape or [1]), 0)


@lowers("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if axis is None:
        x, axis = views.reshape(x, [x.size]), 0
    within = views.slice_axis(condition, 0, 0, x.shape[axis])
    return indexing.take(x, indexing.true_places(within), axis)


@lowers("TopK")
def top_k(
    x: Tensor, k: Tensor | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    count = operands.size(k)
    require((count >= 0) & (count <= x.shape[axis]), f"a k within axis {axis} of {x}")
    if count == 1 and largest:
        places = reductions.argmax(x, axis, keepdims=True)
    else:
        places = views.narrow(sorting.argsort(x, axis, descending=bool(largest)), axis, 0, count)
    return indexing.take_along(x, places, axis), places


@lowers("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    """The distinct slices, where each first occurs, which one each slice is, and their counts."""
    if axis is None:
        x, axis = views.reshape(x, [x.size]), 0
    count, moved = x.shape[axis], views.moveaxis(x, axis, 0)
    rows = views.reshape(moved, [count, volume(moved.shape[1:])])
    order = sort_rows(rows)
    ranked = indexing.take(rows, order, 0)

    def differs(at: list[Scalar], element: Scalar) -> Scalar:
        before = ranked.read(arithmetic.maximum(at[0] - 1, 0), at[1])
        are_nan = arithmetic.isnan(element) & arithmetic.isnan(before)
        return equal(at[0], 0) | ~(equal(element, before) | are_nan)

    is_first = reductions.amax(tabulate(ranked.shape, differs, ranked), [1])
    starts = indexing.true_places(is_first)
    counts = tabulate(
        starts.shape, lambda at, start: indexing.read_or(starts, [at[0] + 1], count) - start, starts
    )
    firsts = indexing.take(order, starts, 0)
    groups = reductions.scan(is_first.astype(INT64), 0, operator.add) - 1
    inverse = indexing.scatter(full([count], 0), [order], groups)
    if not sorted:
        as_met = sorting.argsort(firsts, 0)
        firsts, counts = indexing.take(firsts, as_met, 0), indexing.take(counts, as_met, 0)
        inverse = indexing.take(sorting.argsort(as_met, 0), inverse, 0)
    return indexing.take(x, firsts, axis), firsts, inverse, counts


def sort_rows(rows: Tensor) -> Tensor:
    """The order of a matrix's rows: a stable sort by each column, from the last to the first."""

    def by_column(column: Size, states: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        (order,) = states
        keys = tabulate(order.shape, lambda _, row: rows.read(row, column), order)
        return [indexing.take(order, sorting.argsort(keys, 0), 0)], []

    (order,), _ = control.scan(
        rows.shape[1], [views.arange(rows.shape[0])], by_column, backwards=True
    )
    return order
