"""The parts of norms in training that torch leaves whole, or decomposes so that they fuse badly."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from padc.frontends.torch.decompositions.norms import is_empty, widened

aten = torch.ops.aten


def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> Any:
    """As in eager torch, it is a factor and an offset for each image's channel.

    An epilogue can read those, where it could not divide its channels into groups.
    """
    if is_empty(x):
        return NotImplemented
    members = channels // groups
    rows = widened(x).reshape(batch, groups, members * pixels)
    variance, mean = torch.var_mean(rows, 2, correction=0, keepdim=True)
    scale = torch.rsqrt(variance + eps)
    factor = scale if weight is None else scale * weight.view(groups, members)
    offset = -mean * factor if bias is None else bias.view(groups, members) - mean * factor

    def by_channel(numbers: Tensor) -> Tensor:
        return numbers.expand(batch, groups, members).reshape(batch, channels, *[1] * (x.ndim - 2))

    y = widened(x) * by_channel(factor) + by_channel(offset)
    kind = (x if weight is None else weight).dtype
    return y.to(x.dtype), mean.squeeze(2).to(kind), scale.squeeze(2).to(kind)


def layer_norm_backward(
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> Any:
    """One pair of sums for the parameters, and one `rows` kernel for the input.

    The second mean of a row takes in the first, which changes nothing as `centred` adds up to
    zero. It makes the two one chain of ops.
    """
    if is_empty(x):
        return NotImplemented
    rank = x.ndim - len(shape)
    across, along = list(range(rank)), list(range(rank, x.ndim))
    dy, scale, centred = widened(gradient), widened(scale), widened(x) - widened(mean)

    def of_parameter(terms: Tensor, parameter: Tensor | None, is_wanted: bool) -> Tensor | None:
        if parameter is None or not is_wanted:
            return None
        return (terms.sum(across) if across else terms.clone()).to(parameter.dtype)

    def row_mean(terms: Tensor) -> Tensor:
        return terms.sum(along, keepdim=True) / prod(shape)

    of_bias = of_parameter(dy, bias, wanted[2])
    of_weight = of_parameter(dy * centred * scale, weight, wanted[1])
    weighted = dy if weight is None else dy * widened(weight)
    weighted = weighted - row_mean(weighted)
    of_x = (weighted - centred * (row_mean(weighted * centred) * scale * scale)) * scale
    return of_x.to(x.dtype) if wanted[0] else None, of_weight, of_bias


def weight_norm_backward(
    gradient: Tensor, direction: Tensor, length: Tensor, norm: Tensor, axis: int
) -> tuple[Tensor, Tensor]:
    """The gradients of `direction * length / norm`, whose norms run along all but `axis`."""
    dw, v = widened(gradient), widened(direction)
    others = [n for n in range(v.ndim) if n != axis]
    of_length = ((dw * v).sum(others, keepdim=True) if others else dw * v) / norm
    of_direction = (dw - v * (of_length / norm)) * (length / norm)
    return of_direction.to(direction.dtype), of_length.to(length.dtype)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._weight_norm_interface_backward.default: weight_norm_backward,
    aten.native_group_norm.default: group_norm,
    aten.native_layer_norm_backward.default: layer_norm_backward,
}
