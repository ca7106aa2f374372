"""The torch ops that are rewritten during export. Pads and convolutions stay whole."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import get_decompositions

aten = torch.ops.aten


def convolution(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> torch.Tensor:
    """Any `convNd` as an `aten.convolution` with a batch axis and a number for each axis."""
    if x.ndim < weight.ndim:
        return convolution(x.unsqueeze(0), weight, bias, stride, padding, dilation, groups)[0]
    rank = weight.ndim - 2
    stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
    if padding == "same":
        totals = [gap * (taps - 1) for gap, taps in zip(dilation, weight.shape[2:])]
        amounts = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
        x = aten.constant_pad_nd(x, amounts)
    padding = per_axis([0] if isinstance(padding, str) else padding, rank)
    return aten.convolution(x, weight, bias, stride, padding, dilation, False, [0] * rank, groups)


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """One matrix product, whatever the rank of `x`. The weight's transpose then folds."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    product = aten.mm(rows, torch.atleast_2d(weight).t())
    return (product if bias is None else product + bias).view(*x.shape[:-1], *weight.shape[:-1])


def adaptive_average(x: torch.Tensor, size: Sequence[int]) -> Any:
    """A plain pooling, where all the windows have one size. Narrow floats are summed in f32."""
    size = per_axis(size, 2)
    if not all(size) or any(extent % count for extent, count in zip(x.shape[-2:], size)):
        return NotImplemented
    window = [extent // count for extent, count in zip(x.shape[-2:], size)]
    wide = torch.promote_types(x.dtype, torch.float32)
    return aten.avg_pool2d(x.to(wide), window, window).to(x.dtype)


def per_axis(values: Sequence[int], rank: int) -> list[int]:
    return list(values) * rank if len(values) == 1 else list(values)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **get_decompositions([aten.gru.input, aten.lstm.input, aten.fill, aten.unsafe_split]),
    aten.gru_cell.default: torch.export.default_decompositions()[aten.gru_cell.default],
    aten.linear.default: linear,
    aten.adaptive_avg_pool2d.default: adaptive_average,
    **{
        overload: convolution
        for op in (aten.conv1d, aten.conv2d, aten.conv3d)
        for overload in (op.default, op.padding)
    },
}
