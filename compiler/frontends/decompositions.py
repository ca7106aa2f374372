"""The torch ops that are rewritten during export. Pads and convolutions stay whole."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._prims_common import canonicalize_dims

from padc.dialects import dma
from padc.errors import Error
from padc.frontends import fx_math, fx_norms, fx_recurrences
from padc.frontends.fx_layouts import PAD_GRADIENTS
from padc.frontends.windows import per_axis

aten = torch.ops.aten

# Torch's own decompositions, of everything but a core of ops.
STANDARD: dict[Any, Callable[..., Any]] = torch.export.default_decompositions().materialize()
# Its second result is not what the op gives.
del STANDARD[aten._scaled_dot_product_flash_attention_for_cpu.default]

# Ops that IREE does not lower, and that `of_unknown_ops` does not find.
UNLOWERED = [
    aten.fill,
    aten.log_sigmoid_forward,
    aten.xlogy,
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
]
# Ops that IREE lowers wrongly: for large arguments, zeros or NaN, in f16, or outside the image.
MISLOWERED = [aten.binary_cross_entropy_with_logits, aten.threshold, aten.grid_sampler_2d]
MISLOWERED_COMPOSITES = [
    aten.cosine_similarity,
    aten.grid_sampler,
    aten.kl_div,
    aten.log_sigmoid,
    aten.rms_norm,
]

E4M3_SATURATES = not torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).float().isnan()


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
        options = stride, padding, dilation, groups
        return convolution(x.unsqueeze(0), weight, bias, *options).squeeze(0)
    rank = weight.ndim - 2
    stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
    if padding == "same":
        totals = [gap * (taps - 1) for gap, taps in zip(dilation, weight.shape[2:])]
        amounts = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
        x = aten.constant_pad_nd(x, amounts)
    padding = per_axis([0] if isinstance(padding, str) else padding, rank)
    return aten.convolution(x, weight, bias, stride, padding, dilation, False, [0] * rank, groups)


def transposed_convolution(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    output_padding: Sequence[int] = (0,),
    groups: int = 1,
    dilation: Sequence[int] = (1,),
) -> torch.Tensor:
    if x.ndim < weight.ndim:
        options = stride, padding, output_padding, groups, dilation
        return transposed_convolution(x.unsqueeze(0), weight, bias, *options).squeeze(0)
    stride, padding, dilation, extra = (
        per_axis(given, weight.ndim - 2) for given in (stride, padding, dilation, output_padding)
    )
    return aten.convolution(x, weight, bias, stride, padding, dilation, True, extra, groups)


def scaled_product(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
    scale_result: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> torch.Tensor:
    """`torch._scaled_mm`, with a scale for each tensor or for each row and column."""
    product = aten.mm(a.float(), b.float()) * scale_a * scale_b
    product = product if bias is None else product + bias
    if scale_result is not None and (out_dtype or a.dtype).itemsize == 1:
        raise Error("torch._scaled_mm is not supported with both scale_result and an fp8 result")
    return product.to(out_dtype or a.dtype)


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """One matrix product, whatever the rank of `x`. The weight's transpose then folds."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    product = aten.mm(rows, torch.atleast_2d(weight).t())
    return (product if bias is None else product + bias).view(*x.shape[:-1], *weight.shape[:-1])


def added_product(
    multiply: Callable[..., torch.Tensor],
    x: torch.Tensor,
    *factors: torch.Tensor,
    beta: float = 1,
    alpha: float = 1,
) -> Any:
    """With a `beta` of 0, `x` may be memory that was never written. IREE would keep its NaNs."""
    return NotImplemented if beta else multiply(*factors) * alpha


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Two products round a softmax, in at least f32. IREE's own is over ten times slower.

    As in torch, a query that is masked from every key gives zeros.
    """
    if dropout_p or not key.numel():
        return NotImplemented
    q, k, v = map(fx_norms.widened, (query, key, value))
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        rows, columns = (torch.arange(size, device=q.device) for size in scores.shape[-2:])
        scores = torch.where(columns <= rows[:, None], scores, -math.inf)
    if attn_mask is not None:
        is_bool = attn_mask.dtype is torch.bool
        scores = scores + (torch.where(attn_mask, 0.0, -math.inf) if is_bool else attn_mask)
    most = scores.amax(-1, keepdim=True)
    weights = (scores - torch.where(most == -math.inf, 0.0, most)).exp()
    total = weights.sum(-1, keepdim=True)
    return (weights @ v / torch.where(total == 0, 1.0, total)).to(query.dtype)


def adaptive_average(x: torch.Tensor, size: Sequence[int]) -> Any:
    """A plain pooling, where all the windows have one size. Narrow floats are summed in f32."""
    size = per_axis(size, 2)
    if not all(size) or any(extent % count for extent, count in zip(x.shape[-2:], size)):
        return NotImplemented
    window = [extent // count for extent, count in zip(x.shape[-2:], size)]
    return aten.avg_pool2d(fx_norms.widened(x), window, window).to(x.dtype)


def clamp(x: torch.Tensor, least: float | None = None, most: float | None = None) -> Any:
    """IREE's clamp turns a NaN into a bound."""
    if not x.is_floating_point():
        return NotImplemented
    if any(bound is not None and math.isnan(bound) for bound in (least, most)):
        return x + math.nan
    x = x if least is None else torch.where(x < least, least, x)
    return x if most is None else torch.where(x > most, most, x)


def extreme(beats: Callable[..., torch.Tensor], a: torch.Tensor, b: torch.Tensor) -> Any:
    """IREE's maximum and minimum drop a NaN of their second operand."""
    if not (a.is_floating_point() and b.is_floating_point()):
        return NotImplemented
    return torch.where(beats(a, b), a, torch.where(beats(b, a) | (a == b), b, a + b))


def place_of(
    extremum: Callable[..., torch.Tensor],
    x: torch.Tensor,
    dim: int | None = None,
    keepdim: bool = False,
) -> Any:
    """IREE's argmax and argmin pass over a NaN, where torch's stop at the first."""
    if not (x.is_floating_point() and x.numel() and x.ndim):
        return NotImplemented
    found = (x == extremum(x, () if dim is None else dim, keepdim=True)) | (x != x)
    return found.int().argmax(dim, keepdim)


def extreme_and_place(
    extremum: Callable[..., torch.Tensor], x: torch.Tensor, dim: int, keepdim: bool = False
) -> Any:
    place = place_of(extremum, x, dim, keepdim)
    return place if place is NotImplemented else (extremum(x, dim, keepdim), place)


def clamp_between(
    x: torch.Tensor, least: torch.Tensor | None = None, most: torch.Tensor | None = None
) -> torch.Tensor:
    x = x if least is None else torch.maximum(x, least)
    return x if most is None else torch.minimum(x, most)


def saturating_cast(x: torch.Tensor, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """MLIR's cast to e4m3 overflows to NaN. So does torch 2.11's, but later ones saturate."""
    if dtype is not torch.float8_e4m3fn or x.dtype is dtype or not E4M3_SATURATES:
        return NotImplemented
    most, wide = torch.finfo(dtype).max, x if x.dtype is torch.float64 else x.float()
    return torch.ops.prims.convert_element_type(clamp(wide, -most, most), dtype)


def pad_gradient(gradient: torch.Tensor, x: torch.Tensor, padding: Sequence[int]) -> Any:
    """That of an empty batch. The others stay whole."""
    return NotImplemented if gradient.numel() else torch.zeros_like(x)


def convolution_gradients(
    gradient: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *options: Any
) -> Any:
    """Those of an empty batch. The others stay whole."""
    if gradient.numel():
        return NotImplemented
    zeros = torch.zeros_like(x), torch.zeros_like(weight), x.new_zeros(gradient.shape[1])
    return tuple(y if wanted else None for y, wanted in zip(zeros, options[-1]))


def diagonal_scatter(
    x: torch.Tensor, cells: torch.Tensor, offset: int = 0, first: int = 0, second: int = 1
) -> torch.Tensor:
    """What a write to a diagonal becomes. IREE does not lower it."""
    matrices, above = x.movedim((first, second), (-2, -1)), max(-offset, 0)
    rows, columns = (torch.arange(size, device=x.device) for size in matrices.shape[-2:])
    by_row = aten.constant_pad_nd(cells, [above, len(rows) - above - cells.shape[-1]])
    result = torch.where(columns - rows[:, None] == offset, by_row.unsqueeze(-1), matrices)
    return result.movedim((-2, -1), (first, second))


def variance_and_mean(
    x: torch.Tensor, axes: Sequence[int] | None = None, keepdim: bool = False, **options: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """IREE's own sums in f64, which it cannot compile for cuda."""
    variance = aten.var.correction(x, axes, keepdim=keepdim, **options)
    return variance, aten.mean.dim(x, axes, keepdim)


def squeeze(x: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
    """IREE has it only for one axis."""
    for axis in sorted(canonicalize_dims(x.ndim, axes), reverse=True):
        x = x.squeeze(axis)
    return x


def of_unknown_ops() -> dict[Any, Callable[..., Any]]:
    """Torch's own decompositions of the ops that IREE's torch dialect lacks."""
    context = dma.new_context()
    context.load_all_available_dialects()
    return {
        op: decomposition
        for op, decomposition in STANDARD.items()
        if not context.is_registered_operation(f"torch.{op.name().replace('::', '.')}")
    }


# IREE lowers few of these, and some wrongly: its leaky_relu_backward is not the gradient.
GRADIENTS: dict[Any, Callable[..., Any]] = {
    op: decomposition
    for op, decomposition in STANDARD.items()
    if "_backward" in str(op) and op.overloadpacket not in PAD_GRADIENTS
}

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **of_unknown_ops(),
    **GRADIENTS,
    **get_decompositions(UNLOWERED + MISLOWERED),
    **{op.default: STANDARD[op.default] for op in MISLOWERED_COMPOSITES},
    aten.addmm.default: partial(added_product, aten.mm),
    aten.baddbmm.default: partial(added_product, aten.bmm),
    aten.argmax.default: partial(place_of, torch.amax),
    aten.argmin.default: partial(place_of, torch.amin),
    aten.max.dim: partial(extreme_and_place, torch.amax),
    aten.min.dim: partial(extreme_and_place, torch.amin),
    aten.var_mean.correction: variance_and_mean,
    aten.squeeze.dims: squeeze,
    **fx_math.DECOMPOSITIONS,
    **fx_norms.DECOMPOSITIONS,
    **fx_recurrences.DECOMPOSITIONS,
    aten.__and__.Tensor: aten.bitwise_and,
    aten.linear.default: linear,
    aten.scaled_dot_product_attention.default: attention,
    aten._to_copy.default: saturating_cast,
    aten.diagonal_scatter.default: diagonal_scatter,
    aten.convolution_backward.default: convolution_gradients,
    **{op.default: pad_gradient for op in PAD_GRADIENTS},
    aten.clamp.default: clamp,
    aten.clip.default: lambda x, least=None, most=None: aten.clamp(x, least, most),
    aten.clamp.Tensor: clamp_between,
    aten.maximum.default: partial(extreme, torch.gt),
    aten.minimum.default: partial(extreme, torch.lt),
    aten.relu6.default: lambda x: aten.clamp(x, 0, 6),
    aten.clamp_min.default: clamp,
    aten.clamp_max.default: lambda x, most: clamp(x, None, most),
    aten.hardtanh.default: lambda x, least=-1.0, most=1.0: clamp(x, least, most),
    aten._scaled_mm.default: scaled_product,
    aten.conv_transpose1d.default: transposed_convolution,
    aten.conv_transpose2d.input: transposed_convolution,
    aten.conv_transpose3d.input: transposed_convolution,
    aten.adaptive_avg_pool2d.default: adaptive_average,
    **{
        overload: convolution
        for op in (aten.conv1d, aten.conv2d, aten.conv3d)
        for overload in (op.default, op.padding)
    },
}
