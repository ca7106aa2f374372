"""A batch norm in training mode and its backward, each as one pair of sums and one map.

All arithmetic on the channels' statistics follows from those sums, so their kernel does it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

from padc.frontends.torch.decompositions.norms import affine, widened

aten = torch.ops.aten

FORWARD = aten._native_batch_norm_legit_functional.default
BACKWARD = aten.native_batch_norm_backward.default
BY_TORCH = get_decompositions([FORWARD, BACKWARD])


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    is_training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """Torch's own rounds the saved statistics to the type of `x` on the host."""
    if not is_training:
        return BY_TORCH[FORWARD](x, weight, bias, running_mean, running_var, False, momentum, eps)
    shape, count = by_channel(x), x.numel() // x.shape[1]
    variance, mean = torch.var_mean(widened(x), other_axes(x), correction=0)
    scale = torch.rsqrt(variance + eps)
    y = affine((widened(x) - mean.view(shape)) * scale.view(shape), weight, bias, shape)

    def updated(old: Tensor, new: Tensor) -> Tensor:
        return (new * momentum + widened(old) * (1 - momentum)).to(old.dtype)

    unbiased = variance * count / (count - 1)
    return y.to(x.dtype), mean, scale, updated(running_mean, mean), updated(running_var, unbiased)


def backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    mean: Tensor,
    scale: Tensor,
    is_training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> Any:
    if not is_training:
        statistics = running_mean, running_var, mean, scale
        return BY_TORCH[BACKWARD](gradient, x, weight, *statistics, False, eps, wanted)
    shape, count = by_channel(x), x.numel() // x.shape[1]
    dy, mean, scale = map(widened, (gradient, mean, scale))
    centred = widened(x) - mean.view(shape)
    total, products = (terms.sum(other_axes(x)) for terms in (dy, dy * centred))
    of_weight = products * scale
    slope, offset = of_weight * scale / count, total / count
    of_x = (dy - centred * slope.view(shape) - offset.view(shape)) * scale.view(shape)
    kind = (x if weight is None else weight).dtype
    results = affine(of_x, weight, None, shape).to(x.dtype), of_weight.to(kind), total.to(kind)
    return tuple(y if is_wanted else None for y, is_wanted in zip(results, [True, *wanted[1:]]))


def by_channel(x: Tensor) -> list[int]:
    return [-1, *[1] * (x.ndim - 2)]


def other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {FORWARD: forward, BACKWARD: backward}
