"""Normalisations, rewritten during export."""

from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten


def group_norm(
    x: torch.Tensor,
    groups: int,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:
    """IREE's own sums in f64, which it cannot compile for cuda. Row by row, f32 is enough."""
    if not x.numel():
        return NotImplemented

    def mean(rows: torch.Tensor) -> torch.Tensor:
        return rows.mean(-1, keepdim=True).mean(-2, keepdim=True)

    wide = torch.promote_types(x.dtype, torch.float32)
    rows = x.to(wide).reshape(len(x), groups, -1, x.shape[-1] if x.ndim > 2 else 1)
    centre = mean(rows)
    scale = torch.rsqrt(mean((rows - centre) * (rows - centre)) + eps)
    y = ((rows - centre) * scale).reshape(*x.shape[:2], -1)
    y = y if weight is None else y * weight.to(wide)[:, None]
    y = y if bias is None else y + bias.to(wide)[:, None]
    return y.reshape(x.shape).to(x.dtype)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {aten.group_norm.default: group_norm}
