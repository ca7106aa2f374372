"""The ops that move elements and compute none: reshapes, transposes, slices, joins and pads."""

import collections
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from iree.compiler.dialects import linalg, tensor

from padc.dialects import dma
from padc.frontends.primitives.arithmetic import clip, equal, maximum, where
from padc.frontends.primitives.checks import require
from padc.frontends.primitives.dtypes import Unsupported
from padc.frontends.primitives.polynomials import Polynomial, Symbol
from padc.frontends.primitives.scalar import Number, OpenSize, Scalar
from padc.frontends.primitives.tensor import (
    Shape,
    Size,
    Tensor,
    broadcast_shapes,
    compute,
    constant,
    empty,
    full,
    is_empty,
    is_static,
    mixed,
    settled,
    show,
    stored,
    tabulate,
    tensor_type,
    volume,
)
from padc.passes.support import edit, pads


def axis_of(x: Tensor, axis: int, extra: int = 0) -> int:
    """`axis` counted from the front, among the axes of `x` and so many `extra` ones."""
    rank = x.ndim + extra
    if not -max(rank, 1) <= axis < max(rank, 1):
        raise Unsupported(f"{x} has no axis {axis}")
    return axis % max(rank, 1)


def replaced(items: Sequence[Any], axis: int, *new: Any) -> list[Any]:
    """`items`, with the `new` ones in the place of that for `axis`."""
    return [*items[:axis], *new, *items[axis + 1 :]]


def nothing(shape: Any, dtype: np.dtype) -> Tensor:
    """The tensor of an empty `shape`."""
    return constant(np.empty(shape, dtype))


def reshape(x: Tensor, shape: Shape) -> Tensor:
    """One size may be -1."""
    shape = list(settled(shape))
    if -1 in shape:
        missing = missing_size(x.shape, [size for size in shape if size != -1])
        shape = list(settled(replaced(shape, shape.index(-1), missing)))
    if is_static([*x.shape, *shape]) and x.size != volume(shape):
        raise Unsupported(f"it cannot reshape {x} to {show(shape)}")
    if tuple(shape) == x.shape:
        return x
    if x.known is not None and is_static(shape):
        return constant(x.known.reshape(shape))  # type: ignore[arg-type]
    if is_empty(shape):
        return nothing(shape, x.dtype)
    if (groups := matching_groups(x.shape, shape)) is None:
        return regroup_checked(x, shape)
    return regroup(x, shape, groups)


def regroup(x: Tensor, shape: Shape, groups: Sequence[tuple[list[int], list[int]]]) -> Tensor:
    """Join the old axes of each group, and split that into its new axes."""
    value = x.value
    if len(groups) < x.ndim:
        joined = [volume([x.shape[axis] for axis in old]) for old, _ in groups]
        value = tensor.collapse_shape(tensor_type(joined, x.dtype), value, [a for a, _ in groups])
        if len(groups) == len(shape):  # The passes know each size as this product.
            shape = [product if product == n else n for product, n in zip(joined, shape)]
    if len(groups) < len(shape):
        sizes, static = edit.split(mixed(shape))
        kind = tensor_type(shape, x.dtype)
        value = tensor.expand_shape(kind, value, [new for _, new in groups], sizes, static)
    return Tensor(value, x.dtype, shape)


def regroup_checked(x: Tensor, shape: Shape) -> Tensor:
    """A reshape whose sizes can be compared only when the model runs.

    The axes at either end that keep their sizes stay out of it.
    """
    most = min(x.ndim, len(shape)) - 1
    front = next((n for n in range(most) if x.shape[n] != shape[n]), most)
    back = next((n for n in range(most - front) if x.shape[-1 - n] != shape[-1 - n]), most - front)
    old, new = range(front, x.ndim - back), range(front, len(shape) - back)
    own, wanted = volume(x.shape[front : old.stop]), volume(shape[front : new.stop])
    if most < 0 or isinstance(own, int) or isinstance(wanted, int):
        return regroup_flat(x, shape)
    require(equal(own, wanted), "as many elements in both", f"a reshape of {x} to {show(shape)}")
    groups = [
        *(([n], [n]) for n in range(front)),
        (list(old), list(new)),
        *(([old.stop + n], [new.stop + n]) for n in range(back)),
    ]
    return regroup(x, shape, groups)


def regroup_flat(x: Tensor, shape: Shape) -> Tensor:
    """Any reshape at all, by way of a vector."""
    rows, columns = list(range(x.ndim)), list(range(len(shape)))
    flat = regroup(x, [x.size], [(rows, [0])] if rows else [])
    length = volume(shape)
    if isinstance(length, Scalar):
        who = f"a reshape of {x} to {show(shape)}"
        require(equal(flat.shape[0], length), "as many elements in both", who)
    flat = Tensor(edit.cast_to(flat.value, tensor_type([length], x.dtype)), x.dtype, [length])
    if isinstance(length, Scalar) and is_static(x.shape):
        flat = stored(flat)  # On a GPU, IREE fails on a loop with both a static and a dynamic size.
    return regroup(flat, shape, [([0], columns)] if columns else [])


def missing_size(shape: Shape, others: Shape) -> Size:
    """The size that gives `others` the volume of `shape`. Dynamic sizes in both cancel."""
    rest, divisors = list(shape), []
    for size in others:
        if isinstance(size, Scalar) and size in rest:
            rest.remove(size)
        else:
            divisors.append(size)
    divisor, static = volume(divisors), volume([size for size in rest if isinstance(size, int)])
    if isinstance(divisor, int) and isinstance(static, int) and static % max(divisor, 1) == 0:
        dynamic = [size for size in rest if isinstance(size, Scalar)]
        return volume([*dynamic, static // max(divisor, 1)])
    return volume(rest) // divisor


def matching_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]] | None:
    """The shortest runs of axes of each shape that are known to hold the same elements."""
    symbols: dict[Size, Symbol] = collections.defaultdict(Symbol)

    def factor(size: Size) -> Polynomial:
        """A zero counts as a symbol, so that it hides no other size."""
        if isinstance(size, OpenSize):
            return size.polynomial
        return Polynomial.of(symbols[size] if isinstance(size, Scalar) or not size else int(size))

    def contents(sizes: Shape) -> Polynomial:
        return functools.reduce(operator.mul, map(factor, sizes), Polynomial.of(1))

    if contents(old) != contents(new):
        return None
    if not old or not new:
        return []
    ends = {contents(new[:end]): end for end in range(len(new) - 1, 0, -1)}
    cuts = [(0, 0)]
    for end in range(1, len(old)):
        other = ends.get(contents(old[:end]), 0)
        if other > cuts[-1][1]:
            cuts.append((end, other))
    cuts.append((len(old), len(new)))
    return [(list(range(a, b)), list(range(c, d))) for (a, c), (b, d) in zip(cuts, cuts[1:])]


def unsqueeze(x: Tensor, axis: int) -> Tensor:
    axis = axis_of(x, axis, extra=1)
    return reshape(x, [*x.shape[:axis], 1, *x.shape[axis:]])


def squeeze(x: Tensor, *axes: int) -> Tensor:
    dropped = {axis_of(x, axis) for axis in axes}
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """The elements of `x` along `axis` of a tensor of `rank`, to be broadcast along the others."""
    return reshape(x, [x.size, *[1] * (rank - 1 - axis % rank)])


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    """Axis `order[i]` of `x` is axis `i` of the result."""
    order = [axis_of(x, axis) for axis in order]
    if sorted(order) != list(range(x.ndim)):
        raise Unsupported(f"{order} is no order of the axes of {x}")
    if order == sorted(order):
        return x
    if x.known is not None:
        return constant(x.known.transpose(order))
    shape = [x.shape[axis] for axis in order]
    moved = linalg.transpose(x.value, outs=[empty(shape, x.dtype)], permutation=order)
    return Tensor(moved.result[0], x.dtype, shape)


def moveaxis(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(x.ndim) if axis != axis_of(x, source)]
    order.insert(axis_of(x, destination), axis_of(x, source))
    return transpose(x, order)


def swapaxes(x: Tensor, first: int, second: int) -> Tensor:
    swapped = {axis_of(x, first): second, axis_of(x, second): first}
    return transpose(x, [swapped.get(axis, axis) for axis in range(x.ndim)])


def broadcast_to(x: Tensor, shape: Shape) -> Tensor:
    """`x`, broadcast against `shape`."""
    shape = broadcast_shapes(shape, x.shape)
    if [size for size in shape if size != 1] == [size for size in x.shape if size != 1]:
        return reshape(x, shape)
    if (uniform := x.uniform) is not None:
        return full(shape, uniform)
    return compute(shape, lambda element: element, [x], indexed=False)


def arange(count: Size) -> Tensor:
    return tabulate([count], lambda at: at[0])


def extract(x: Tensor, offsets: Shape, sizes: Shape, steps: Sequence[int] | None = None) -> Tensor:
    """A box within `x`, whose `steps` are positive."""
    offsets, sizes, steps = settled(offsets), settled(sizes), steps or [1] * x.ndim
    if is_empty(sizes):
        return nothing(sizes, x.dtype)
    if tuple(sizes) == x.shape and all(offset == 0 for offset in offsets):
        return x
    if x.known is not None and is_static([*offsets, *sizes]):
        axes = zip(offsets, sizes, steps)
        return constant(x.known[tuple(slice(a, a + n * step, step) for a, n, step in axes)])
    (starts, static_starts), (extents, static_extents) = map(
        edit.split, map(mixed, (offsets, sizes))
    )
    kind = tensor_type(sizes, x.dtype)
    part = tensor.extract_slice(
        kind, x.value, starts, extents, [], static_starts, static_extents, list(steps)
    )
    return Tensor(part, x.dtype, sizes)


def narrow(x: Tensor, axis: int, start: Size, count: Size, step: int = 1) -> Tensor:
    """`count` elements along `axis`, all within it. A negative `step` runs backwards."""
    axis = axis_of(x, axis)
    if step < 0:
        lowest = maximum(start + (count - 1) * step, 0)
        return flip(narrow(x, axis, lowest, count, -step), [axis])
    offsets, steps = replaced([0] * x.ndim, axis, start), replaced([1] * x.ndim, axis, step)
    return extract(
        x, offsets, replaced(x.shape, axis, count), [1] * x.ndim if count == 1 else steps
    )


def slice_range(
    extent: Size, start: Size | None, stop: Size | None, step: int
) -> tuple[Size, Size]:
    """The first index and the count of a slice, by Python's rules."""
    start, stop = settled([start, stop])  # type: ignore[assignment, list-item]
    first, last = (0, extent) if step > 0 else (-1, extent - 1)

    def bounded(bound: Size | None, default: Size) -> Size:
        if isinstance(bound, int) and abs(bound) >= 2**31 - 1 and not isinstance(extent, int):
            return last if bound > 0 else first  # An exporter's way to say "to the end".
        if bound is None or (bound == 0 and step > 0):
            return default if bound is None else 0
        return clip(where(bound < 0, bound + extent, bound), first, last)

    start, stop = (
        bounded(start, first if step > 0 else last),
        bounded(stop, last if step > 0 else first),
    )
    if (*settled([start, stop]), step) == (0, extent, 1):
        return 0, extent
    distance = stop - start if step > 0 else start - stop
    start, count = settled([start, maximum((distance + (abs(step) - 1)) // abs(step), 0)])
    return start, count


def slice_axis(
    x: Tensor, axis: int, start: Size | None, stop: Size | None, step: int = 1
) -> Tensor:
    """`x[start:stop:step]` along `axis`."""
    return narrow(x, axis, *slice_range(x.shape[axis_of(x, axis)], start, stop, step), step)


def select(x: Tensor, axis: int, at: Size) -> Tensor:
    """`x[at]` along `axis`."""
    at = where(at < 0, at + x.shape[axis_of(x, axis)], at)
    return squeeze(narrow(x, axis, at, 1), axis)


def split(x: Tensor, axis: int, sizes: Shape) -> list[Tensor]:
    starts = [sum(sizes[:number]) for number in range(len(sizes))]
    return [narrow(x, axis, start, size) for start, size in zip(starts, sizes)]


def insert(x: Tensor, part: Tensor, axis: int, start: Size, step: int = 1) -> Tensor:
    """`x`, with `part` in the place of a slice along `axis`."""
    axis = axis_of(x, axis)
    count = part.shape[axis]
    if count == 0 or is_empty(x.shape):
        return x
    if part.shape == x.shape:
        return part
    if step > 1 and count != 1:

        def element(at: list[Scalar], kept: Scalar) -> Scalar:
            offset = at[axis] - start
            is_hit = (offset >= 0) & (offset < count * step) & equal(offset % step, 0)
            source = replaced(at, axis, clip(offset // step, 0, count - 1))
            return where(is_hit, part.read(*source), kept)

        return tabulate(x.shape, element, x)
    starts, static_starts = edit.split(mixed(replaced([0] * x.ndim, axis, start)))
    extents, static_extents = edit.split(mixed(part.shape))
    whole = tensor.insert_slice(
        part.value, x.value, starts, extents, [], static_starts, static_extents, [1] * x.ndim
    )
    return Tensor(whole, x.dtype, x.shape)


def flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    flipped = {axis_of(x, axis) for axis in axes if x.ndim and x.shape[axis_of(x, axis)] != 1}
    if x.known is not None:
        return constant(np.flip(x.known, tuple(flipped)))

    def backwards(axis: int) -> Tensor:
        """The indices along `axis`. Read from a tensor, they make the flip a kernel's lookup."""
        last = x.shape[axis] - 1
        return along(tabulate([last + 1], lambda at: last - at[0]), axis, x.ndim)

    def element(at: list[Scalar], *indices: Scalar) -> Scalar:
        chosen = dict(zip(flipped, indices))
        return x.read(*(chosen.get(axis, i) for axis, i in enumerate(at)))

    return tabulate(x.shape, element, *map(backwards, flipped)) if flipped else x


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    axis = axis_of(parts[0], axis)
    parts = [part for part in parts if part.ndim <= axis or part.shape[axis] != 0] or parts[:1]
    sections = [replaced(part.shape, axis, 1) for part in parts]
    common = broadcast_shapes(*sections)
    for part, section in zip(parts, sections):
        differs = any(
            isinstance(a, int) and a != b for a, b in zip(section, common) if isinstance(b, int)
        )
        if differs or (part.ndim, part.dtype) != (len(common), parts[0].dtype):
            raise Unsupported(f"it cannot join {', '.join(map(str, parts))} along axis {axis}")
    if len(parts) == 1:
        return parts[0]
    if all(part.known is not None for part in parts):
        return constant(np.concatenate([part.known for part in parts], axis))  # type: ignore[misc]
    shape = replaced(common, axis, sum(part.shape[axis] for part in parts))
    joined = tensor.concat(tensor_type(shape, parts[0].dtype), axis, [part.value for part in parts])
    return Tensor(joined, parts[0].dtype, shape)


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def tile(x: Tensor, repeats: Shape) -> Tensor:
    """`x`, repeated so many times along each axis."""
    pairs = list(zip(repeats, x.shape))
    spread = reshape(x, [size for _, extent in pairs for size in (1, extent)])
    repeated = broadcast_to(spread, [size for pair in pairs for size in pair])
    return reshape(repeated, [volume(pair) for pair in pairs])


def pad(
    x: Tensor,
    low: Shape,
    high: Shape,
    mode: dma.Mode = dma.Mode.CONSTANT,
    fill: Scalar | Number = 0,
    interior: Sequence[int] = (),
) -> Tensor:
    """Pad by an amount for each side of each axis.

    In constant mode an amount may be negative, which crops, and `interior` fills lie between the
    elements. The other modes take amounts that are not negative, and wrap round at most once.
    """
    low, high = settled(low), settled(high)
    if all(amount == 0 for amount in [*low, *high, *interior]):
        return x
    if mode.reads_source:
        require_enough(x, low, high, mode)
    gaps = interior or [0] * x.ndim
    spread = [n + maximum(n - 1, 0) * gap if gap else n for n, gap in zip(x.shape, gaps)]
    shape = settled([n + (before + after) for before, n, after in zip(low, spread, high)])
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise Unsupported(f"it cannot pad {x} by {show(low)} and {show(high)}")
    if is_empty(shape) or is_empty(x.shape):
        return full(shape, fill, x.dtype)
    value = None if mode.reads_source else Scalar.of(fill, x.dtype).astype(x.dtype).value
    padding = dma.Padding(mixed(low), mixed(high), mode, value, interior=list(interior))
    return Tensor(pads.build_pad(x.value, padding, tensor_type(shape, x.dtype)), x.dtype, shape)


def require_enough(x: Tensor, low: Shape, high: Shape, mode: dma.Mode) -> None:
    """An open axis must have the elements that a pad in `mode` reads."""
    for axis, (before, extent, after) in enumerate(zip(low, x.shape, high)):
        if (
            isinstance(extent, Scalar)
            and is_static([before, after])
            and (most := max(before, after))
        ):
            least = {dma.Mode.REFLECT: most + 1, dma.Mode.CIRCULAR: most}.get(mode, 1)
            require(
                extent >= least,
                f"{least} or more elements on axis {axis} for a {mode} pad of {most}",
            )
