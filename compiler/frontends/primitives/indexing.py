"""Gathers and scatters. A negative index counts from the end, and none leaves its tensor."""

from collections.abc import Callable, Sequence

from iree.compiler import ir

from padc.frontends.primitives import arithmetic, data_sizes, reductions, views
from padc.frontends.primitives.dtypes import BOOL, INT32, INT64, Unsupported, element_type, wide
from padc.frontends.primitives.loops import repeat
from padc.frontends.primitives.scalar import Number, Scalar
from padc.frontends.primitives.tensor import (
    Shape,
    Size,
    Tensor,
    broadcast_shapes,
    constant,
    full,
    is_empty,
    map_elements,
    tabulate,
    volume,
)


def wrapped(at: Scalar, extent: Size) -> Scalar:
    at = at.astype(INT64)
    return arithmetic.where(at < 0, at + extent, at)


def require_within(indices: Tensor, extent: Size) -> None:
    """Constant indices are checked now. The others are bounded as the model runs."""
    known = indices.known
    if known is not None and known.size and isinstance(extent, int):
        for worst in (int(known.min()), int(known.max())):
            if not -extent <= worst < extent:
                raise Unsupported(f"index {worst} is out of range for an axis of {extent}")


def read_or(x: Tensor, at: Sequence[Size], default: Scalar | Number) -> Scalar:
    """`x.read`, or `default` outside `x`."""
    is_inside, nearest = Scalar.of(True), []
    for i, extent in zip(at, x.shape):
        is_inside = is_inside & (i >= 0) & (i < extent)
        nearest.append(arithmetic.clip(i, 0, extent - 1))
    return arithmetic.where(is_inside, x.read(*nearest), default)


def gather(x: Tensor, axis: int, indices: Sequence[Tensor]) -> Tensor:
    """NumPy's `x[:, .., i, j]`: the indices broadcast, and replace the axes from `axis` on."""
    common, after = broadcast_shapes(*(i.shape for i in indices)), x.shape[axis + len(indices) :]
    shape = [*x.shape[:axis], *common, *after]
    for i, extent in zip(indices, x.shape[axis:]):
        require_within(i, extent)
    if is_empty(x.shape):
        return full(shape, 0, x.dtype)
    if x.known is not None and all(i.known is not None for i in indices):
        return constant(x.known[(slice(None),) * axis + tuple(i.known for i in indices)])

    def element(at: list[Scalar], *chosen: Scalar) -> Scalar:
        picked = map(wrapped, chosen, x.shape[axis:])
        return x.read(*at[:axis], *picked, *at[axis + len(common) :])

    aligned = [views.reshape(i, [*i.shape, *[1] * len(after)]) for i in indices]
    return tabulate(shape, element, *aligned)


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """As NumPy's `take`."""
    return gather(x, views.axis_of(x, axis), [indices])


def take_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """As torch's `gather`: the result has the shape of `indices`."""
    axis = views.axis_of(x, axis)
    require_within(indices, x.shape[axis])
    if is_empty(x.shape):
        return full(indices.shape, 0, x.dtype)

    def element(at: list[Scalar], chosen: Scalar) -> Scalar:
        return x.read(*views.replaced(at, axis, wrapped(chosen, x.shape[axis])))

    return tabulate(indices.shape, element, indices)


def scatter(
    x: Tensor, indices: Sequence[Tensor], updates: Tensor, combine: reductions.Combine | None = None
) -> Tensor:
    """NumPy's `x[i, j] = updates` on a copy, or else `combine(old, update)` in at least f32.

    The updates are applied in order, and one whose index is out of range is dropped.
    """
    leading, rest = x.shape[: len(indices)], x.shape[len(indices) :]
    common = broadcast_shapes(*(i.shape for i in indices))
    for i, extent in zip(indices, leading):
        require_within(i, extent)
    if is_empty(x.shape) or is_empty(common):
        return x
    rows, columns, count = volume(leading), volume(rest), volume(common)

    def row_of(*chosen: Scalar) -> Scalar:
        row, is_inside = Scalar.of(0), Scalar.of(True)
        for i, extent in zip(map(wrapped, chosen, leading), leading):
            row, is_inside = row * extent + i, is_inside & (i >= 0) & (i < extent)
        return arithmetic.where(is_inside, row, -1)  # `safe_indices` drops it

    dtype = INT32 if x.dtype == BOOL else x.dtype if combine is None else wide(x.dtype)
    table = views.reshape(x.astype(dtype), [rows, columns])
    targets = views.reshape(map_elements(row_of, *indices), [count])
    updates = views.broadcast_to(updates.astype(dtype), [*common, *rest])
    table = scatter_rows(table, targets, views.reshape(updates, [count, columns]), combine)
    return views.reshape(table, x.shape).astype(x.dtype)


def scatter_rows(
    table: Tensor, rows: Tensor, updates: Tensor, combine: reductions.Combine | None
) -> Tensor:
    attributes = {
        "dimension_map": ir.DenseI64ArrayAttr.get([0]),
        "unique_indices": ir.BoolAttr.get(False),
    }
    operands = [updates.value, rows.value, table.value]
    op = ir.Operation.create(
        "iree_linalg_ext.scatter", [table.value.type], operands, attributes, regions=1
    )
    block = op.regions[0].blocks.append(*[element_type(table.dtype)] * 2)
    with ir.InsertionPoint(block):
        update, old = (Scalar(argument, table.dtype) for argument in block.arguments)
        new = update if combine is None else combine(old, update)
        ir.Operation.create("iree_linalg_ext.yield", [], [new.value])
    return Tensor(op.result, table.dtype, table.shape)


def scatter_along(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int,
    combine: reductions.Combine | None = None,
) -> Tensor:
    """As torch's `scatter`. `updates` broadcast to the shape of `indices`."""
    ramps = [views.along(views.arange(n), number, x.ndim) for number, n in enumerate(indices.shape)]
    return scatter(x, views.replaced(ramps, views.axis_of(x, axis), indices), updates, combine)


def first_true(count: Size, is_reached: Callable[[Scalar], Scalar]) -> Scalar:
    """By bisection, the first of `count` indices from which `is_reached` holds, or else `count`."""

    def halve(_: Scalar, low: Scalar, high: Scalar) -> list[Scalar]:
        middle = (low + high) >> 1
        goes_left = (low >= high) | is_reached(arithmetic.minimum(middle, count - 1))
        return [
            arithmetic.where(goes_left, low, middle + 1),
            arithmetic.where(goes_left, middle, high),
        ]

    steps = count.bit_length() if isinstance(count, int) else arithmetic.where(count > 0, 40, 0)
    return repeat(steps, [Scalar.of(0), Scalar.of(count)], halve)[0]


def true_places(mask: Tensor) -> Tensor:
    """The row-major indices at which `mask` is true. How many they are depends on the data."""
    flat = views.reshape(mask, [mask.size])
    if flat.known is not None:
        return constant(flat.known.nonzero()[0])
    ones = flat.astype(INT64)
    counts = reductions.scan(ones, 0, Scalar.__add__)
    total = data_sizes.size_of(reductions.sum(ones).read())
    return tabulate([total], lambda at: first_true(flat.size, lambda i: counts.read(i) > at[0]))


def unravel(places: Tensor, shape: Shape) -> list[Tensor]:
    """The coordinates of row-major indices."""
    return [
        map_elements(lambda i, axis=axis: i // volume(shape[axis + 1 :]) % shape[axis], places)
        for axis in range(len(shape))
    ]
