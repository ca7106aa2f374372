"""Normalisations and resizing, rewritten during export into forms that fuse well."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from math import prod
from typing import Any

import sympy
import torch
from torch._decomp import get_decompositions
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true

from padc.errors import Error
from padc.frontends.torch.export.guards import unguarded

aten = torch.ops.aten

NEAREST = [
    getattr(aten, f"{name}{rank}d").vec
    for name in ("upsample_nearest", "_upsample_nearest_exact")
    for rank in (1, 2, 3)
]
# Torch's own decompositions, which take any sizes.
BY_GATHERS = get_decompositions([*NEAREST, aten.upsample_bilinear2d.vec])


def widened(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def is_empty(x: torch.Tensor) -> bool:
    """Whether `x` has no element whatever its open sizes are. Asking adds no guard."""
    return statically_known_true(x.numel() == 0)


def standardised(x: torch.Tensor, axes: list[int], eps: float) -> torch.Tensor:
    """The variance is taken about the mean, so that a large mean does not cancel it."""
    centred = x - x.mean(axes, keepdim=True)
    return centred * torch.rsqrt((centred * centred).mean(axes, keepdim=True) + eps)


def affine(
    y: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, shape: Sequence[int]
) -> torch.Tensor:
    y = y if weight is None else y * weight.to(y.dtype).reshape(shape)
    return y if bias is None else y + bias.to(y.dtype).reshape(shape)


def group_norm(
    x: torch.Tensor,
    groups: int,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:
    if is_empty(x):
        return NotImplemented
    size = x.shape[1] // groups * prod(x.shape[2:])
    y = standardised(widened(x).reshape(x.shape[0], groups, size), [2], eps).reshape(x.shape)
    return affine(y, weight, bias, [-1, *[1] * (x.ndim - 2)]).to(x.dtype)


def instance_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    if running_mean is None or running_var is None:
        return group_norm(x, x.shape[1], weight, bias, eps)
    if use_input_stats:
        raise Error("an instance norm changes its statistics as it runs: call .eval() first")
    shape = [-1, *[1] * (x.ndim - 2)]
    centred = widened(x) - widened(running_mean).reshape(shape)
    y = centred * torch.rsqrt(widened(running_var) + eps).reshape(shape)
    return affine(y, weight, bias, shape).to(x.dtype)


def layer_norm(
    x: torch.Tensor,
    shape: Sequence[int],
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:
    if is_empty(x):
        return NotImplemented
    y = standardised(widened(x), list(range(-len(shape), 0)), eps)
    return affine(y, weight, bias, shape).to(x.dtype)


def whole_factors(
    x: torch.Tensor, size: Sequence[int] | None, scales: Sequence[float] | None
) -> list[int] | None:
    factors: Sequence[float | None] = scales or list(map(ratio, size or [], x.shape[2:]))
    whole = not is_empty(x) and all(factor and factor == int(factor) for factor in factors)
    return [int(factor) for factor in factors] if whole else None  # type: ignore[arg-type]


def ratio(new: Any, old: Any) -> float | None:
    """None if it depends on an open size."""
    if isinstance(new, int) and isinstance(old, int):
        return new / max(old, 1)
    above, below = (n.node.expr if isinstance(n, torch.SymInt) else n for n in (new, old))
    quotient = sympy.cancel(above / below)
    return float(quotient) if quotient.is_Number else None


def spread(x: torch.Tensor) -> torch.Tensor:
    """`x`, with an axis of one element after each spatial axis."""
    with unguarded():
        return x.reshape(*x.shape[:2], *(n for size in x.shape[2:] for n in (size, 1)))


def gathered(elements: torch.Tensor, x: torch.Tensor, factors: Sequence[int]) -> torch.Tensor:
    """The upsampling of `x`, from `elements` that broadcast to its spread form."""
    pairs = list(zip(x.shape[2:], factors))
    elements = elements.expand(*x.shape[:2], *(n for pair in pairs for n in pair))
    with unguarded():
        y = elements.reshape(*x.shape[:2], *map(prod, pairs))
        return y.contiguous(memory_format=suggest_memory_format(x))


def nearest(
    op: Any, x: torch.Tensor, size: Sequence[int] | None, scales: Sequence[float] | None
) -> Any:
    """By whole factors it is a broadcast, and no gather."""
    factors = whole_factors(x, size, scales)
    return BY_GATHERS[op](x, size, scales) if factors is None else gathered(spread(x), x, factors)


def bilinear(
    x: torch.Tensor, size: Sequence[int] | None, align_corners: bool, scales: Sequence[float] | None
) -> Any:
    """By whole factors, each element mixes four of its source's nine neighbours, with no gather."""
    factors = whole_factors(x, size, scales)
    if factors == [1, 1]:
        return x.clone()
    if align_corners or factors is None or min(factors) < 2 or not x.is_floating_point():
        return BY_GATHERS[aten.upsample_bilinear2d.vec](x, size, align_corners, scales)
    padded, (height, width) = aten.pad(x, [1] * 4, "replicate"), x.shape[2:]
    shape = *x.shape[:2], height, factors[0], width, factors[1]
    near = {
        (i, j): widened(spread(padded[:, :, i : i + height, j : j + width]).expand(shape))
        for i, j in product(range(3), repeat=2)
    }
    # How far each new element lies from the middle of its source element.
    down, right = (
        (torch.arange(n, dtype=near[0, 0].dtype, device=x.device) + 0.5) / n - 0.5 for n in factors
    )

    def mix(elements: Sequence[torch.Tensor], offset: torch.Tensor) -> torch.Tensor:
        other = torch.where(offset < 0, elements[0], elements[2])
        return elements[1] * (1 - offset.abs()) + other * offset.abs()

    rows = [mix([near[i, j] for j in range(3)], right.expand(shape)) for i in range(3)]
    return gathered(mix(rows, down[:, None, None].expand(shape)).to(x.dtype), x, factors)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.group_norm.default: group_norm,
    aten.instance_norm.default: instance_norm,
    aten.layer_norm.default: layer_norm,
    aten.upsample_bilinear2d.vec: bilinear,
    **{op: partial(nearest, op) for op in NEAREST},
}
