"""Attention and its gradients, written out as the products that `form-kernels` fuses again."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from padc.frontends.torch.decompositions.norms import is_empty, widened

aten = torch.ops.aten


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Two products round a softmax, in at least f32."""
    if dropout_p or is_empty(key):
        return NotImplemented
    q, k, v = map(widened, (query, key, value))
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = torch.where(causal_mask(q, k), scores, -math.inf)
    return weighted_mean(masked(scores, attn_mask), v)[0].to(query.dtype)


def causal_mask(q: Tensor, k: Tensor) -> Tensor:
    rows, columns = (torch.arange(x.shape[-2], device=x.device) for x in (q, k))
    return columns <= rows[:, None]


def masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return scores
    return scores + (torch.where(mask, 0.0, -math.inf) if mask.dtype is torch.bool else mask)


def weighted_mean(scores: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With each row's maximum and total. As in torch, a query that sees no key gives zeros."""
    most = scores.amax(-1, keepdim=True)
    weights = (scores - torch.where(most == -math.inf, 0.0, most)).exp()
    total = weights.sum(-1, keepdim=True)
    return weights @ v / torch.where(total == 0, 1.0, total), most, total


def in_order_of(model: Tensor, y: Tensor) -> Tensor:
    """`y` with its heads and queries laid out as those of `model` are, as torch's kernels do."""
    order = [*sorted(range(y.ndim - 1), key=lambda axis: -model.stride()[axis]), y.ndim - 1]
    stored = y.to(model.dtype).permute(order).contiguous()
    return stored.permute([order.index(axis) for axis in range(y.ndim)])


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """The attention, and for each query the logarithm of its softmax's divisor."""
    y, most, total = weighted_mean(masked(widened(q) @ widened(k).mT * scale, mask), widened(v))
    return in_order_of(q, y), most + total.log()


def backward(
    gradient: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    y: Tensor,
    log_totals: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `q`, `k` and `v`. Each computes the weights again, with its own rows."""
    shifts = torch.where(log_totals == -math.inf, math.inf, log_totals)
    means = (widened(gradient) * y).sum(-1, keepdim=True) * scale

    def scaled_product(rows: Tensor, columns: Tensor) -> Tensor:
        return widened(rows) @ widened(columns).mT * scale

    by_query = (masked(scaled_product(q, k), mask) - shifts).exp()
    of_q = (by_query * (scaled_product(gradient, v) - means)).to(k.dtype) @ k
    turned = None if mask is None else torch.atleast_2d(mask).mT
    by_key = (masked(scaled_product(k, q), turned) - shifts.mT).exp()
    of_k = (by_key * (scaled_product(v, gradient) - means.mT)).to(q.dtype) @ q
    of_v = by_key.to(gradient.dtype) @ gradient
    return in_order_of(q, of_q), in_order_of(k, of_k), in_order_of(v, of_v)


def as_operator(name: str, function: Callable[..., Any]) -> Any:
    """AOTAutograd keeps an operator whole, and so saves none of its scores."""

    def without_autocast(*args: Any) -> Any:
        with torch.autocast(args[0].device.type, enabled=False):
            return function(*args)

    schema = torch.library.infer_schema(function, mutates_args=())
    op = torch.library.custom_op(f"padc::{name}", without_autocast, mutates_args=(), schema=schema)
    op.register_fake(without_autocast)
    return getattr(torch.ops.padc, name).default


FORWARD, BACKWARD = as_operator("attention", forward), as_operator("attention_backward", backward)

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: attention,
    FORWARD: forward,
    BACKWARD: backward,
}
