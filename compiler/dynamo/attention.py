"""An attention that needs gradients, in a form that padc's kernels take.

Where it can, the backward computes the weights again, and no scores are ever in memory. Other
attentions store their weights, if those are not much larger than the keys, or else stay in torch.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from padc import targets
from padc.dynamo import placement
from padc.frontends.torch.decompositions import attention
from padc.frontends.torch.decompositions.norms import widened
from padc.passes.fusion.attention import WIDEST_GRADIENT

KEYS_PER_CHANNEL = 4  # at most, in a short attention


class Attentions(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        is_attention = function is F.scaled_dot_product_attention and torch.is_grad_enabled()
        y = for_training(*args, **(kwargs or {})) if is_attention else None
        return function(*args, **(kwargs or {})) if y is None else y


def for_training(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """None for an attention that is left to torch."""
    factors, device = [query, key, value], query.device.type
    (keys, channels), mask = key.shape[-2:], attn_mask
    has_one_batch = all(
        statically_known_true(sym_eq(x.shape[:-2], key.shape[:-2])) for x in factors
    )
    if dropout_p or not has_one_batch or not any(x.requires_grad for x in factors):
        return None
    if not isinstance(channels, int) or any(statically_known_true(x.numel() == 0) for x in factors):
        return None
    if device not in placement.TARGETS or (mask is not None and mask.requires_grad):
        return None
    is_short = statically_known_true(keys <= KEYS_PER_CHANNEL * channels)
    if is_causal and not is_short:  # Torch's kernels skip the half that is masked.
        return None
    if torch.is_autocast_enabled(device):
        narrow = torch.get_autocast_dtype(device)
        factors = [x if x.dtype is torch.float64 else x.to(narrow) for x in factors]
    is_fused = has_kernels(*factors)
    if not (is_fused or is_short):
        return None
    mask = attention.causal_mask(query, key) if is_causal else mask
    form = Recomputing if is_fused else Storing
    return form.apply(*factors, mask, channels**-0.5 if scale is None else scale)


def has_kernels(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether `form-kernels` fuses the attention and each of its gradients."""
    policy = targets.get(q.device.type).fusion
    fewest = max(policy.attention_queries, 2)
    return (
        8 * q.itemsize <= policy.attention_bits
        and statically_known_true(v.shape[-1] == k.shape[-1])
        and 1 < k.shape[-1] <= WIDEST_GRADIENT
        and not any(statically_known_true(x.shape[-2] < fewest) for x in (q, k))
    )


class Recomputing(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float
    ) -> Tensor:
        y, log_totals = attention.FORWARD(q, k, v, mask, scale)
        context.save_for_backward(q, k, v, mask, y, log_totals)
        context.scale = scale
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *attention.BACKWARD(gradient, *context.saved_tensors, context.scale), None, None


class Storing(torch.autograd.Function):
    """As in torch's fused kernels, each factor has the type of the query, and each sum is wider."""

    @staticmethod
    def forward(
        context: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float
    ) -> Tensor:
        scores = product(q, k.mT) * scale
        if mask is not None:
            is_bool = mask.dtype is torch.bool
            scores = torch.where(mask, scores, -math.inf) if is_bool else scores + mask
        most = scores.amax(-1, keepdim=True)
        powers = (scores - torch.where(most == -math.inf, 0.0, most)).exp()
        total = powers.sum(-1, keepdim=True)
        weights = (powers / torch.where(total == 0, 1.0, total)).to(q.dtype)
        context.save_for_backward(q, k, v, weights)
        context.scale = scale
        return product(weights, v).to(q.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, weights = context.saved_tensors
        of_weights = product(gradient, v.mT)
        mean = (of_weights * weights).sum(-1, keepdim=True)
        of_scores = (weights * (of_weights - mean) * context.scale).to(q.dtype)
        found = product(of_scores, k), product(of_scores.mT, q), product(weights.mT, gradient)
        return *(x.to(q.dtype) for x in found), None, None


def product(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return widened(a) @ widened(b)
