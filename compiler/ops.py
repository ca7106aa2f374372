"""The torch operators that padc adds. They run in eager torch too."""

from typing import Any

import torch
from torch._prims_common import suggest_memory_format


@torch.library.custom_op("padc::circular_pad_backward", mutates_args=())
def circular_pad_backward(
    gradient: torch.Tensor, x: torch.Tensor, padding: list[int]
) -> torch.Tensor:
    """The gradient of `F.pad(x, padding, "circular")`, for which torch has no operator.

    The arguments are those of `torch.ops.aten.reflection_pad2d_backward`.
    """
    result = empty_gradient(gradient, x, padding)
    total = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
    for number, (low, high) in enumerate(zip(padding[::2], padding[1::2])):
        axis = x.ndim - 1 - number
        first, kept = max(-low, 0), x.shape[axis] + min(low, 0) + min(high, 0)
        elements = torch.arange(total.shape[axis], device=x.device)
        shape = [*total.shape[:axis], x.shape[axis], *total.shape[axis + 1 :]]
        sources = first + (elements - max(low, 0)) % kept
        total = total.new_zeros(shape).index_add_(axis, sources, total)
    return result.copy_(total)


@circular_pad_backward.register_fake
def empty_gradient(gradient: torch.Tensor, x: torch.Tensor, padding: list[int]) -> torch.Tensor:
    padded = torch.nn.functional.pad(x.to("meta"), padding, "circular").shape
    if gradient.shape != padded:
        raise ValueError(f"expected a gradient of {list(padded)}, but got {list(gradient.shape)}")
    return torch.empty_like(x, dtype=gradient.dtype, memory_format=suggest_memory_format(x))


@torch.library.custom_op("padc::circular_pad", mutates_args=())
def circular_pad(x: torch.Tensor, padding: list[int]) -> torch.Tensor:
    """`F.pad(x, padding, "circular")`, which autograd would see as copies of slices."""
    return torch.nn.functional.pad(x, padding, "circular")


def keep_operands(ctx: Any, inputs: tuple[torch.Tensor, list[int]], output: torch.Tensor) -> None:
    ctx.shape, ctx.padding = inputs[0].shape, inputs[1]


def unpad(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
    blank = gradient.new_empty(context.shape)
    return circular_pad_backward(gradient, blank, context.padding), None


circular_pad.register_fake(lambda x, padding: torch.nn.functional.pad(x, padding, "circular"))
circular_pad.register_autograd(unpad, setup_context=keep_operands)
