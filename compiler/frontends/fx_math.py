"""Torch ops that IREE lowers to a library call that it lacks, not at all, or wrongly for NaN."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from padc.frontends.fx_norms import widened

aten = torch.ops.aten


def logarithm(base: int, x: torch.Tensor) -> torch.Tensor:
    wide = widened(x) if x.is_floating_point() else x
    return (wide.log() / math.log(base)).to(torch.result_type(x, 1.0))


def is_finite(x: torch.Tensor) -> Any:
    if x.is_complex():
        return NotImplemented
    return x.abs() < math.inf if x.is_floating_point() else x == x


def log_sum_exp(x: torch.Tensor, axes: list[int], keepdim: bool = False) -> Any:
    if not (x.is_floating_point() and x.numel()):
        return NotImplemented
    wide = widened(x)
    most = wide.amax(axes, keepdim=True)
    most = torch.where(most.abs() == math.inf, 0.0, most)
    total = (wide - most).exp().sum(axes, keepdim)
    return (total.log() + most.reshape(total.shape)).to(x.dtype)


def top(x: torch.Tensor, k: int, axis: int = -1, largest: bool = True, *_: Any, **__: Any) -> Any:
    """As in torch, a NaN is greater than any number."""
    if not (x.is_floating_point() and x.ndim):
        return NotImplemented
    keys = torch.where(x != x, math.inf, x.clamp(max=torch.finfo(x.dtype).max))
    places = keys.sort(axis, descending=largest).indices.narrow(axis, 0, k)
    return x.gather(axis, places), places


def batched(pool: Any, x: torch.Tensor, *options: Any, **named: Any) -> Any:
    return NotImplemented if x.ndim > 3 else pool(x.unsqueeze(0), *options, **named).squeeze(0)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.log10.default: partial(logarithm, 10),
    aten.log2.default: lambda x: logarithm(2, x) if x.dtype is torch.float64 else NotImplemented,
    aten.isfinite.default: is_finite,
    aten.logsumexp.default: log_sum_exp,
    aten.topk.default: top,
    aten.avg_pool2d.default: partial(batched, aten.avg_pool2d),
    aten.max_pool2d.default: partial(batched, aten.max_pool2d),
}
