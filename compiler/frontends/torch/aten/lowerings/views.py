"""Reshapes, transposes, slices, joins and pads. A view is a value like any other."""

from collections.abc import Sequence
from typing import Any

import torch

import padc.ops  # noqa: F401 (it defines the circular pad and its backward)
from padc.dialects import dma
from padc.frontends.primitives import arithmetic, indexing, padding, reductions, views
from padc.frontends.primitives.dtypes import BOOL, Unsupported
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Size, Tensor, map_elements, tabulate
from padc.frontends.torch.aten.table import Expected, aten, lowers

PAD_MODES = {
    getattr(aten, f"{name}_pad{rank}d"): mode
    for name, mode in (("reflection", dma.Mode.REFLECT), ("replication", dma.Mode.REPLICATE))
    for rank in (1, 2, 3)
}


@lowers(aten.alias, aten.clone, aten.detach, aten.lift_fresh, aten.lift_fresh_copy, linear=True)
def identity(_: Expected, x: Tensor) -> Tensor:
    return x


@lowers(aten._neg_view, linear=True)
def negated(_: Expected, x: Tensor) -> Tensor:
    return -x


@lowers(aten.view.default, aten._unsafe_view, aten._reshape_alias, aten.squeeze, linear=True)
@lowers(aten.unsqueeze, linear=True)
def reshape(expected: Expected, x: Tensor, *_: Any) -> Tensor:
    return views.reshape(x, expected.shape)


@lowers(aten.view.dtype)
def reinterpret(expected: Expected, x: Tensor, _: Any) -> Tensor:
    if x.dtype.itemsize != expected.dtype.itemsize:
        raise Unsupported(f"{x.dtype} and {expected.dtype} differ in width")
    if BOOL in (x.dtype, expected.dtype):
        return x.astype("u1" if x.dtype == BOOL else BOOL)
    return map_elements(lambda element: element.view(expected.dtype), x)


@lowers(aten.expand, linear=True)
def expand(expected: Expected, x: Tensor, *_: Any, implicit: bool = False) -> Tensor:
    return views.broadcast_to(x, expected.shape)


@lowers(aten.permute, linear=True)
def permute(_: Expected, x: Tensor, order: list[int]) -> Tensor:
    return views.transpose(x, order)


@lowers(aten.slice.Tensor, linear=True)
def slice_axis(
    expected: Expected, x: Tensor, axis: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    first, count = views.slice_range(x.shape[axis], start, end, step)
    is_named = expected.shape[axis] is not None  # or else this slice defines the size
    return views.narrow(x, axis, first, expected.shape[axis] if is_named else count, step)


@lowers(aten.select.int, linear=True)
def select(_: Expected, x: Tensor, axis: int, at: Size) -> Tensor:
    return views.select(x, axis, at)


@lowers(aten.split_with_sizes, linear=True)
def split(_: Expected, x: Tensor, sizes: list[Size], axis: int = 0) -> list[Tensor]:
    return views.split(x, axis, sizes)


@lowers(aten.slice_scatter, linear=True)
def slice_scatter(
    _: Expected,
    x: Tensor,
    part: Tensor,
    axis: int = 0,
    start: Any = None,
    end: Any = None,
    step: int = 1,
) -> Tensor:
    first, _count = views.slice_range(x.shape[axis], start, end, step)
    return views.insert(x, part.astype(x.dtype), axis, first, step)


@lowers(aten.select_scatter, linear=True)
def select_scatter(_: Expected, x: Tensor, part: Tensor, axis: int, at: Size) -> Tensor:
    first = arithmetic.where(at < 0, at + x.shape[axis], at)
    return views.insert(x, views.unsqueeze(part.astype(x.dtype), axis), axis, first)


@lowers(aten.cat, linear=True)
def cat(expected: Expected, parts: list[Tensor], axis: int = 0) -> Tensor:
    """Torch skips a piece of shape [0], whatever the rank of the others."""
    return views.concat([x.astype(expected.dtype) for x in parts if x.shape != (0,)], axis)


@lowers(aten.flip, linear=True)
def flip(_: Expected, x: Tensor, axes: list[int]) -> Tensor:
    return views.flip(x, axes)


@lowers(aten.repeat, linear=True)
def repeat(_: Expected, x: Tensor, repeats: list[Size]) -> Tensor:
    return views.tile(views.reshape(x, [*[1] * (len(repeats) - x.ndim), *x.shape]), repeats)


@lowers(aten.diagonal.default, linear=True)
def diagonal(
    expected: Expected, x: Tensor, offset: int = 0, first: int = 0, second: int = 1
) -> Tensor:
    starts = {first % x.ndim: max(-offset, 0), second % x.ndim: max(offset, 0)}

    def element(at: list[Scalar]) -> Scalar:
        others = iter(at)
        return x.read(*(at[-1] + starts[n] if n in starts else next(others) for n in range(x.ndim)))

    return tabulate(expected.shape, element)


@lowers(aten.diagonal_scatter, linear=True)
def diagonal_scatter(
    _: Expected, x: Tensor, part: Tensor, offset: int = 0, first: int = 0, second: int = 1
) -> Tensor:
    axes = first % x.ndim, second % x.ndim
    if not part.size:
        return x

    def element(at: list[Scalar], kept: Scalar) -> Scalar:
        others = [i for axis, i in enumerate(at) if axis not in axes]
        along = arithmetic.minimum(arithmetic.minimum(at[first], at[second]), part.shape[-1] - 1)
        written = part.read(*others, along).astype(x.dtype)
        return arithmetic.where(arithmetic.equal(at[second] - at[first], offset), written, kept)

    return tabulate(x.shape, element, x)


@lowers(aten.unfold, linear=True)
def unfold(expected: Expected, x: Tensor, axis: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return views.reshape(x, expected.shape)
    axis %= x.ndim
    return tabulate(
        expected.shape, lambda at: x.read(*views.replaced(at[:-1], axis, at[axis] * step + at[-1]))
    )


@lowers(aten.unfold_backward, linear=True)
def overlap_add(
    _: Expected, frames: Tensor, shape: list[int], axis: int, size: int, step: int
) -> Tensor:
    """Each element is the sum of the frames that cover it."""
    if not shape:
        return views.reshape(frames, [])
    axis %= len(shape)

    def term(at: list[Scalar]) -> Scalar:
        frame = at[axis] // step - at[-1]
        return indexing.read_or(
            frames, [*views.replaced(at[:-1], axis, frame), at[axis] - frame * step], 0
        )

    return reductions.sum(tabulate([*shape, -(-size // step)], term), [-1])


@lowers(aten.as_strided, linear=True)
def as_strided(
    _: Expected, storage: Tensor, shape: list[int], strides: list[int], offset: int
) -> Tensor:
    """The importer passes the storage under the operand, as a vector."""
    return indexing.take(storage, addresses(shape, strides, offset), 0)


@lowers(aten.as_strided_scatter, linear=True)
def as_strided_scatter(
    _: Expected, storage: Tensor, part: Tensor, shape: list[int], strides: list[int], offset: int
) -> Tensor:
    """The importer passes the storage, and takes the operand's view of the result."""
    return indexing.scatter(storage, [addresses(shape, strides, offset)], part)


def addresses(shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return tabulate(shape, lambda at: sum((i * step for i, step in zip(at, strides)), offset))


@lowers(aten.pad, linear=True)
def pad(
    _: Expected, x: Tensor, amounts: list[Size], mode: str = "constant", value: Any = None
) -> Tensor:
    return padding.pad_as_torch(
        x, amounts, dma.Mode(mode), Scalar.of(0 if value is None else value)
    )


@lowers(aten.constant_pad_nd, linear=True)
def constant_pad(expected: Expected, x: Tensor, amounts: list[Size], value: Any = 0) -> Tensor:
    return pad(expected, x, amounts, "constant", value)


def register_pad(op: Any, gradient_op: Any, mode: dma.Mode) -> None:
    lowers(op, linear=True)(lambda _, x, amounts: padding.pad_as_torch(x, amounts, mode))
    lowers(gradient_op)(lambda _, dy, x, amounts: padding.pad_gradient(dy, x.shape, amounts, mode))


for op, mode in PAD_MODES.items():
    register_pad(op, getattr(aten, f"{op.__name__}_backward"), mode)
register_pad(torch.ops.padc.circular_pad, torch.ops.padc.circular_pad_backward, dma.Mode.CIRCULAR)
