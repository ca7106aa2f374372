"""Constants, shapes, and the ops that rearrange elements."""

import functools
from collections.abc import Sequence
from typing import Any

from padc.frontends.onnx.ops import axes as axis_lists
from padc.frontends.onnx.ops import host, operands
from padc.frontends.onnx.ops.host import moves_elements
from padc.frontends.onnx.ops.operands import Integers, require, require_choice, sizes
from padc.frontends.onnx.ops.table import Value, lowers
from padc.frontends.primitives import arithmetic, views
from padc.frontends.primitives.arithmetic import equal, maximum, where
from padc.frontends.primitives.dtypes import FLOAT32, INT64, is_float, wide
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import (
    Size,
    Tensor,
    constant,
    full,
    is_empty,
    is_static,
    tabulate,
    volume,
)


@lowers("Constant")
def literal(**attributes: Any) -> Tensor:
    ((name, value),) = attributes.items()
    types = {"float": FLOAT32, "int": INT64, "string": object}
    if isinstance(value, Tensor):
        return value
    return constant(value, types[name.removeprefix("value_").removesuffix("s")])


@lowers("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    extents = sizes(shape)
    require(all(n >= 0 for n in extents if isinstance(n, int)), "sizes that are not negative")
    return full(extents, operands.scalar(constant(0, FLOAT32) if value is None else value))


@lowers("EyeLike")
def eye_like(x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    element = operands.dtype_of(dtype) if dtype else x.dtype
    return tabulate(x.shape, lambda at: equal(at[0] + k, at[1]).astype(element))


@lowers("Range")
def count_up(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    dtype = wide(start.dtype)
    first, end, step = (operands.scalar(x.astype(dtype)) for x in (start, limit, delta))
    require(~equal(step, 0), "a step that is not zero")
    if first.is_number(0) and step.is_number(1) and end.is_index:
        count = end if getattr(limit, "are_sizes", False) else maximum(end, 0)
    else:
        steps = (
            arithmetic.ceil((end - first) / step) if is_float(dtype) else -((first - end) // step)
        )
        count = maximum(steps.astype(INT64), 0)

    def element(at: list[Scalar]) -> Scalar:
        return (first + at[0].astype(dtype) * step).astype(start.dtype)

    return tabulate([operands.as_size(count)], element)


@lowers("Identity")
def identity(x: Value = None) -> Value:
    return x


@lowers("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    extents = x.shape[start:end]
    return host.assemble(extents, [len(extents)], are_sizes=True)


@lowers("Size")
def size_of(x: Tensor) -> Tensor:
    return host.assemble([x.size], [], are_sizes=True)


@lowers("Reshape")
@moves_elements
def reshape(x: Tensor, shape: Integers, *, allowzero: int = 0) -> Tensor:
    """A 0 keeps the input's size, and a -1 takes what is left."""
    given = operands.scalars(shape)
    extents = list(map(operands.as_size, given))
    # A size that is computed from other sizes alone is taken to be neither.
    unknown = [n.known is None and not n.is_index for n in given]
    for axis, kept in enumerate(() if allowzero else x.shape[: len(extents)]):
        if extents[axis] == 0:
            extents[axis] = kept
        elif unknown[axis]:
            extents[axis] = where(equal(extents[axis], 0), kept, extents[axis])
    is_valid = extents.count(-1) < 2 and all(n >= -1 for n in extents if isinstance(n, int))
    require(is_valid, "a shape with no negative size but one -1")
    if any(unknown) and -1 not in extents:
        rest = x.size // volume([where(n < 0, 1, n) for n in extents])
        extents = [where(n < 0, rest, n) if is_new else n for n, is_new in zip(extents, unknown)]
        require(equal(volume(extents), x.size), f"a shape with as many elements as {x}")
    return views.reshape(x, extents)


@lowers("Flatten")
@moves_elements
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    require(-x.ndim <= axis <= x.ndim, f"an axis of {x}, not {axis}")
    return views.reshape(x, [volume(x.shape[:axis]), volume(x.shape[axis:])])


@lowers("Squeeze")
@moves_elements
def squeeze(x: Tensor, axes: Integers | None = None) -> Tensor:
    if axes is not None and (listed := axis_lists.from_front(axes, x.ndim)):
        return views.reshape(x, axis_lists.without(x.shape, list(dict.fromkeys(listed))))
    for extent in x.shape:
        if isinstance(extent, Scalar):  # The rank must be known now.
            require(~equal(extent, 1), "its axes to be listed, if an open size is 1")
    return views.reshape(x, [extent for extent in x.shape if extent != 1])


@lowers("Unsqueeze")
@moves_elements
def unsqueeze(x: Tensor, axes: Integers) -> Tensor:
    listed = axis_lists.from_front(axes, x.ndim + len(sizes(axes)))
    require(len(set(listed)) == len(listed), "axes that differ")
    return views.reshape(x, axis_lists.with_ones(x.shape, listed))


@lowers("Transpose")
@moves_elements
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return views.transpose(x, perm or range(x.ndim)[::-1])


@lowers("Expand")
@moves_elements
def expand(x: Tensor, shape: Tensor) -> Tensor:
    """Unlike in an elementwise op, a size that is not static may turn out to be 1 and stretch."""
    wanted = sizes(shape)
    wanted = [1] * (x.ndim - len(wanted)) + wanted
    x = views.reshape(x, [1] * (len(wanted) - x.ndim) + list(x.shape))
    extents, may_stretch = [], []
    for own, other in zip(x.shape, wanted):
        if own == other or 1 in (own, other):
            extents.append(other if own == 1 else own)
        else:
            require(equal(own, other) | equal(own, 1) | equal(other, 1), f"a shape that {x} fits")
            static = [n for n in (own, other) if isinstance(n, int)]
            extents.append(static[0] if static else where(equal(other, 1), own, other))
        may_stretch.append(isinstance(own, Scalar) and extents[-1] is not own)
    if not any(may_stretch):
        return views.broadcast_to(x, extents)
    return tabulate(
        extents, lambda at: x.read(*(where(equal(n, 1), 0, i) for n, i in zip(x.shape, at)))
    )


@lowers("Tile", since=6)
@moves_elements
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = sizes(repeats)
    require(len(counts) == x.ndim, f"a count for each axis of {x}")
    if is_static([*counts, *x.shape]):
        return views.tile(x, counts)
    extents = [volume(pair) for pair in zip(counts, x.shape)]
    return tabulate(extents, lambda at: x.read(*(i % n for i, n in zip(at, x.shape))))


@lowers("Concat")
@functools.partial(moves_elements, sources=None)
def concat(*parts: Tensor, axis: int = 1) -> Tensor:
    return views.concat(parts, axis)


@lowers("Split")
@moves_elements
def split(
    x: Tensor, split: Integers | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> tuple[Tensor, ...]:
    """Without sizes, the parts are equal but for the last, which may be smaller."""
    extent, parts = x.shape[views.axis_of(x, axis)], [] if split is None else sizes(split)
    if not parts:
        each = (extent + (outputs - 1)) // outputs
        parts = [*[each] * (outputs - 1), extent - each * (outputs - 1)]
    else:
        require(equal(sum(parts), extent), f"sizes that add up to axis {axis} of {x}")
    require(all(n >= 0 for n in parts if isinstance(n, int)), "sizes that are not negative")
    if is_empty(x.shape):
        axis = views.axis_of(x, axis)
        return tuple(full(views.replaced(x.shape, axis, n), 0, x.dtype) for n in parts)
    return tuple(views.split(x, axis, parts))


@lowers("Slice")
@moves_elements
def slice_axes(
    x: Tensor,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Tensor:
    firsts = sizes(starts)
    listed = axis_lists.from_front(range(len(firsts)) if axes is None else axes, x.ndim)
    strides: Any = [1] * len(firsts) if steps is None else sizes(steps)
    for stride in strides:
        require(equal(equal(stride, 0), False), "steps that are not zero")
    firsts = axis_lists.by_axis(firsts, listed, [0] * x.ndim)
    lasts = axis_lists.by_axis(sizes(ends), listed, [2**63 - 1] * x.ndim)
    strides = axis_lists.by_axis(strides, listed, [1] * x.ndim)
    ranges = list(map(slice_range, x.shape, firsts, lasts, strides))
    firsts, counts = [first for first, _ in ranges], [count for _, count in ranges]
    if is_static(strides) and min(strides, default=1) > 0:
        return views.extract(
            x, firsts, counts, [1 if n == 1 else k for n, k in zip(counts, strides)]
        )
    if x.known is not None and is_static([*firsts, *counts, *strides]):
        for axis, (first, count, step) in enumerate(zip(firsts, counts, strides)):
            x = views.narrow(x, axis, first, count, step)
        return x
    return tabulate(
        counts, lambda at: x.read(*(a + i * step for a, i, step in zip(firsts, at, strides)))
    )


def slice_range(extent: Size, start: Size, end: Size, step: Size) -> tuple[Size, Size]:
    """The first index and the count of a slice, whose `step` may be negative or unknown."""
    if isinstance(step, int):  # Backwards, a start before the first element is held to that.
        return views.slice_range(extent, start if step > 0 else maximum(start, -extent), end, step)
    last = where(step > 0, extent, extent - 1)
    start = arithmetic.clip(where(start < 0, start + extent, start), 0, last)
    end = arithmetic.clip(where(end < 0, end + extent, end), where(step > 0, 0, -1), last)
    return start, maximum(-((start - end) // step), 0)


@lowers("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require_choice("mode", mode, ("DCR", "CRD"))
    (batch, depth, height, width), block = x.shape, [blocksize] * 2
    channels = depth // blocksize**2
    if mode == "DCR":
        parts, order = [*block, channels], [0, 3, 4, 1, 5, 2]
    else:
        parts, order = [channels, *block], [0, 1, 4, 2, 5, 3]
    moved = views.transpose(views.reshape(x, [batch, *parts, height, width]), order)
    return views.reshape(moved, [batch, channels, height * blocksize, width * blocksize])


@lowers("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require_choice("mode", mode, ("DCR", "CRD"))
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = views.reshape(x, [batch, channels, rows, blocksize, columns, blocksize])
    moved = views.transpose(blocks, [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4])
    return views.reshape(moved, [batch, channels * blocksize**2, rows, columns])


@lowers("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    def element(at: list[Scalar], kept: Scalar, diagonal: Scalar) -> Scalar:
        offset = at[-1] - at[-2]
        return where(offset >= diagonal if upper else offset <= diagonal, kept, 0)

    return tabulate(x.shape, element, x, constant(0) if k is None else views.reshape(k, []))


@lowers("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    def element(at: list[Scalar], length: Scalar) -> Scalar:
        time, length = at[time_axis], arithmetic.minimum(length, x.shape[time_axis])
        return x.read(*views.replaced(at, time_axis, where(time < length, length - 1 - time, time)))

    return tabulate(x.shape, element, views.along(lengths, batch_axis, x.ndim))
