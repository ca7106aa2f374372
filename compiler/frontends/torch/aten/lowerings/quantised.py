"""The ops of `quantized_decomposed`, which torch's exported quantised models are written in."""

from typing import Any

import numpy as np
import torch
import torch.ao.quantization.fx._decomposed  # noqa: F401 (it defines the ops)

from padc.frontends.primitives import arithmetic, quantisation, reductions, views
from padc.frontends.primitives.dtypes import FLOAT64, INT32, wide
from padc.frontends.primitives.tensor import Tensor, constant
from padc.frontends.torch.aten.table import Expected, lowers

ops = torch.ops.quantized_decomposed


def single(parameter: Tensor | float, dtype: np.dtype) -> Tensor:
    """The scale or the zero point of a whole tensor."""
    given = parameter if isinstance(parameter, Tensor) else constant(parameter)
    return views.reshape(given, []).astype(dtype)


def by_channel(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    return views.along(parameter, views.axis_of(x, axis), x.ndim)


@lowers(ops.quantize_per_tensor.default, ops.quantize_per_tensor.tensor)
def quantise(
    expected: Expected, x: Tensor, scale: Any, zero: Any, least: int, most: int, *_: Any
) -> Tensor:
    x = reductions.widened(x)
    steps = x * (1 / single(scale, FLOAT64)).astype(x.dtype)
    return quantisation.quantise(steps, single(zero, INT32), least, most, expected.dtype)


@lowers(ops.quantize_per_channel.default)
def quantise_by_channel(
    expected: Expected,
    x: Tensor,
    scale: Tensor,
    zero: Tensor,
    axis: int,
    least: int,
    most: int,
    *_: Any,
) -> Tensor:
    dtype = np.promote_types(wide(x.dtype), wide(scale.dtype))
    steps = x.astype(dtype) * by_channel(1 / scale, x, axis).astype(dtype)
    return quantisation.quantise(steps, by_channel(zero, x, axis), least, most, expected.dtype)


@lowers(ops.dequantize_per_tensor.default, ops.dequantize_per_tensor.tensor)
def dequantise(
    expected: Expected, codes: Tensor, scale: Any, zero: Any, *_: Any, out_dtype: Any = None
) -> Tensor:
    step = single(scale, wide(expected.dtype))
    return quantisation.dequantise(codes, step, single(zero, INT32), expected.dtype)


@lowers(ops.dequantize_per_channel.default)
def dequantise_by_channel(
    expected: Expected,
    codes: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    axis: int,
    *_: Any,
    out_dtype: Any = None,
) -> Tensor:
    step = by_channel(scale, codes, axis).astype(wide(expected.dtype))
    offset = None if zero is None else by_channel(zero, codes, axis).astype(INT32)
    return quantisation.dequantise(codes, step, offset, expected.dtype)


def range_of(x: Tensor) -> list[Tensor]:
    """The least and the greatest of zero and the elements."""
    ends = arithmetic.minimum(reductions.amin(x), 0), arithmetic.maximum(reductions.amax(x), 0)
    return [views.reshape(end, [1]) for end in ends]


@lowers(ops.choose_qparams.tensor)
def choose_parameters(
    _: Expected, x: Tensor, least: int, most: int, smallest: float, *dtype: Any
) -> list[Tensor]:
    low, high = range_of(x)
    scale = arithmetic.maximum(reductions.widened((high - low) / (most - least)), smallest)
    zero = least - arithmetic.round_even(reductions.widened(low) / scale)
    return [scale, arithmetic.clip(zero, least, most)]


@lowers(ops.choose_qparams_symmetric.tensor)
def choose_symmetric_parameters(
    _: Expected, x: Tensor, least: int, most: int, smallest: float, dtype: torch.dtype
) -> list[Tensor]:
    low, high = range_of(x)
    scale = reductions.widened(arithmetic.maximum(-low, high) / ((most - least) / 2))
    return [arithmetic.maximum(scale, smallest), constant([128 * (dtype is torch.uint8)])]
