"""Torch's pads and their gradients. Their amounts come in pairs, from the last axis back."""

from padc.dialects import dma
from padc.frontends.primitives import arithmetic, views
from padc.frontends.primitives.dtypes import Unsupported
from padc.frontends.primitives.scalar import Number, Scalar
from padc.frontends.primitives.tensor import (
    Shape,
    Size,
    Tensor,
    full,
    is_empty,
    is_static,
    mixed,
    tensor_type,
)


def by_axis(amounts: Shape, rank: int) -> tuple[list[Size], list[Size]]:
    """The low amount and the high amount of each axis."""
    if len(amounts) % 2 or len(amounts) > 2 * rank:
        raise Unsupported(f"it has {len(amounts)} amounts for {rank} axes")
    complete = [*amounts, *[0] * (2 * rank - len(amounts))]
    return complete[-2::-2], complete[::-2]


def pad_as_torch(x: Tensor, amounts: Shape, mode: dma.Mode, fill: Scalar | Number = 0) -> Tensor:
    """A negative amount crops. A circular pad wraps round the rest; the others read the whole."""
    low, high = by_axis(amounts, x.ndim)
    if mode == dma.Mode.CONSTANT:
        return views.pad(x, low, high, mode, fill)
    crops = [[arithmetic.minimum(n, 0) for n in side] for side in (low, high)]
    pads = [[arithmetic.maximum(n, 0) for n in side] for side in (low, high)]
    if mode == dma.Mode.CIRCULAR:
        return views.pad(views.pad(x, crops[0], crops[1]), pads[0], pads[1], mode)
    return views.pad(views.pad(x, pads[0], pads[1], mode), crops[0], crops[1])


def pad_gradient(gradient: Tensor, shape: Shape, amounts: Shape, mode: dma.Mode) -> Tensor:
    """That of the pad of a tensor of `shape`."""
    if not is_static([*shape, *amounts]):
        raise Unsupported("the gradient of a pad needs static sizes")
    if is_empty(gradient.shape):
        return full(shape, 0, gradient.dtype)
    if not any(amounts):
        return gradient
    low, high = map(mixed, by_axis(amounts, len(shape)))
    op = dma.UnpadOp(
        tensor_type(shape, gradient.dtype), gradient.value, dma.Padding(low, high, mode)
    )
    return Tensor(op.result, gradient.dtype, shape)
