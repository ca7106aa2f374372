"""What export rewrites: every op that torch or padc can decompose, unless padc lowers it itself."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import get_decompositions

from padc.errors import Error
from padc.frontends.primitives.convolutions import per_axis
from padc.frontends.torch.aten import lowerings  # noqa: F401 (it fills the table)
from padc.frontends.torch.aten.table import LOWERINGS, aten, overloads
from padc.frontends.torch.decompositions import attention, composites, norms, recurrences

Table = dict[Any, Callable[..., Any]]

# Torch's own decompositions, of everything but a core of ops.
STANDARD: Table = torch.export.default_decompositions().materialize()
# Its second result is not what the op gives.
del STANDARD[aten._scaled_dot_product_flash_attention_for_cpu.default]

# Ops that torch can decompose too, but leaves whole by default.
FURTHER = """_addmm_activation _batch_norm_no_update _batch_norm_with_update_functional
_native_batch_norm_legit _native_batch_norm_legit_functional addmv arange as_strided_copy dist
istft lcm narrow_copy native_batch_norm
native_dropout native_group_norm native_layer_norm permute_copy tril_indices triu_indices
unbind_copy upsample_bicubic2d upsample_bilinear2d upsample_nearest2d upsample_trilinear3d
view_copy"""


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


def of_prims() -> Table:
    """Some of torch's decompositions give `prims` ops, each of which has a definition in ATen."""
    ops = [op for op in vars(torch._prims).values() if isinstance(op, torch._ops.OpOverload)]
    return {op: op.impl_aten for op in ops if hasattr(op, "impl_aten")}


def less_what_is_lowered(table: Table) -> Table:
    return {op: rewrite for op, rewrite in table.items() if op not in LOWERINGS}


GRADIENTS = less_what_is_lowered({op: f for op, f in STANDARD.items() if "_backward" in str(op)})

DECOMPOSITIONS: Table = {
    **less_what_is_lowered(STANDARD),
    **less_what_is_lowered(
        get_decompositions(list(overloads(*(getattr(aten, name) for name in FURTHER.split()))))
    ),
    **of_prims(),
    **attention.DECOMPOSITIONS,
    **composites.DECOMPOSITIONS,
    **norms.DECOMPOSITIONS,
    **recurrences.DECOMPOSITIONS,
    aten.linear.default: linear,
    aten._scaled_mm.default: scaled_product,
    aten.conv_transpose1d.default: transposed_convolution,
    aten.conv_transpose2d.input: transposed_convolution,
    aten.conv_transpose3d.input: transposed_convolution,
    **{
        overload: convolution
        for op in (aten.conv1d, aten.conv2d, aten.conv3d)
        for overload in (op.default, op.padding)
    },
}
