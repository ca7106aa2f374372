"""Quantisation, and the ops on quantised tensors: ONNX's own, and those of ONNX Runtime.

Products are of the integers less their zero points, and accumulate exactly in 32 bits. Any other op
works on the real numbers, between a dequantisation and a quantisation.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from padc.frontends.onnx.ops import (
    casts,
    elementwise,
    narrow_types,
    normalisations,
    recurrent,
    windows,
)
from padc.frontends.onnx.ops.operands import dtype_of, require
from padc.frontends.onnx.ops.products import transposed
from padc.frontends.onnx.ops.table import MICROSOFT, lowers
from padc.frontends.primitives import (
    arithmetic,
    functions,
    indexing,
    products,
    quantisation,
    reductions,
    views,
)
from padc.frontends.primitives.arithmetic import equal, where
from padc.frontends.primitives.dtypes import FLOAT32, INT32, is_float, wide
from padc.frontends.primitives.tensor import Tensor, constant, map_elements

UINT8, INT16 = np.dtype("uint8"), np.dtype("int16")


def spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point for all of `x`, each slice or each block, ready to broadcast."""
    parameter = narrow_types.decode(parameter)
    if parameter.size == 1:
        return views.reshape(parameter, [])
    axis = views.axis_of(x, axis)
    if block_size:
        return indexing.take(parameter, views.arange(x.shape[axis]) // block_size, axis)
    return views.along(parameter, axis, x.ndim)


def rounded(x: Tensor, zero: Tensor | None, dtype: np.dtype) -> Tensor:
    """The nearest integers to `x`, plus the zero point, held within the range of `dtype`."""
    limits = ml_dtypes.iinfo(dtype)
    held = wide(x.dtype) if narrow_types.is_narrow(dtype) else dtype
    return casts.convert(quantisation.quantise(x, zero, limits.min, limits.max, held), dtype)


@lowers("QuantizeLinear")
@lowers("QuantizeLinear", domain=MICROSOFT)
def quantise(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Tensor:
    dtype = zero.dtype if zero is not None else dtype_of(output_dtype) if output_dtype else UINT8
    divisor = spread(scale, x, axis, block_size)
    working = (
        dtype_of(precision) if precision else divisor.dtype if is_float(divisor.dtype) else FLOAT32
    )
    quotient = x.astype(working) / divisor.astype(working)
    offset = None if zero is None else spread(zero, x, axis, block_size)
    if not is_float(dtype):
        return rounded(quotient, offset, dtype)
    if offset is not None:
        quotient = quotient + offset.astype(working)
    return casts.convert(quotient, dtype, bool(saturate))


@lowers("DequantizeLinear")
@lowers("DequantizeLinear", domain=MICROSOFT)
def dequantise(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    factor = spread(scale, x, axis, block_size)
    dtype = dtype_of(output_dtype) if output_dtype else factor.dtype
    offsets = None if zero is None else spread(zero, x, axis, block_size)
    return quantisation.dequantise(narrow_types.decode(x), factor, offsets, dtype)


@lowers("DynamicQuantizeLinear")
def quantise_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The range always holds zero. If it holds nothing else, the scale is 1."""
    least = arithmetic.minimum(reductions.amin(x), 0)
    span = arithmetic.maximum(reductions.amax(x), 0) - least
    scale = map_elements(lambda width: where(equal(width, 0), 1, width / 255), span)
    zero = rounded(-least / scale, None, UINT8)
    return quantise(x, scale, zero), scale, zero


def centred(x: Tensor, zero: Tensor | None) -> Tensor:
    """`x` less its zero point, in a type that holds the difference."""
    dtype = FLOAT32 if is_float(x.dtype) else INT16 if x.dtype.itemsize == 1 else INT32
    if zero is None:
        return narrow_types.decode(x).astype(dtype)
    codes, offsets = narrow_types.decode(x), narrow_types.decode(zero)
    return map_elements(lambda a, b: a.astype(dtype) - b.astype(dtype), codes, offsets)


def by_row(parameter: Tensor | None) -> Tensor | None:
    """A vector of parameters for a product's left operand has one for each row."""
    is_vector = parameter is not None and parameter.ndim == 1
    if not is_vector:
        return parameter
    return views.reshape(parameter, [] if parameter.size == 1 else [-1, 1])  # type: ignore[arg-type, union-attr]


@lowers("MatMulInteger")
def integer_product(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return products.matmul_accumulators(centred(a, by_row(a_zero)), centred(b, b_zero))


@lowers("ConvInteger")
def integer_convolution(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    image = centred(x, None if x_zero is None else spread(x_zero, x, 1))
    filters = centred(weight, None if w_zero is None else spread(w_zero, weight, 0))
    return windows.convolution_accumulators(image, filters, None, **attributes)


def requantised(totals: Tensor, scales: Sequence[Any], y_scale: Tensor, y_zero: Tensor) -> Tensor:
    """The accumulators of a product whose operands have `scales`, in the result's quantisation."""
    factors: list[Any] = [*scales, by_row(y_scale)]
    first, second, last = (scale.astype(FLOAT32) for scale in factors)
    real = totals.astype(FLOAT32) * (first * second / last)
    if is_float(y_zero.dtype):
        return casts.convert(real + casts.convert(y_zero, FLOAT32), y_zero.dtype)
    return rounded(real, by_row(y_zero), y_zero.dtype)


@lowers("QLinearMatMul")
def quantised_product(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    totals = integer_product(a, b, a_zero, b_zero)
    return requantised(totals, (by_row(a_scale), b_scale), y_scale, y_zero)


def channels_first(function: Callable[[Tensor], Tensor], x: Tensor, channels_last: int) -> Tensor:
    """`function` of an image with its channels first, for one that may have them last."""
    return (
        views.moveaxis(function(views.moveaxis(x, -1, 1)), 1, -1) if channels_last else function(x)
    )


@lowers("QLinearConv")
@lowers("QLinearConv", domain=MICROSOFT)
def quantised_convolution(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Tensor:
    def convolve(image: Tensor) -> Tensor:
        totals = integer_convolution(image, weight, x_zero, w_zero, **attributes)
        totals = totals if bias is None else totals + views.along(bias, 1, x.ndim)
        return requantised(totals, (by_row(x_scale), spread(w_scale, totals, 1)), y_scale, y_zero)

    return channels_first(convolve, x, channels_last)


@lowers("QGemm", domain=MICROSOFT)
def quantised_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    totals = integer_product(transposed(a, transA), transposed(b, transB), a_zero, b_zero)
    totals = totals if c is None else totals + c
    if y_scale is None or y_zero is None:
        return totals.astype(FLOAT32) * (a_scale * alpha * b_scale)
    return requantised(totals, (a_scale * alpha, b_scale), y_scale, y_zero)


@lowers("MatMulIntegerToFloat", domain=MICROSOFT)
def real_product(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    scale = a_scale.astype(FLOAT32) * b_scale.astype(FLOAT32)
    return normalisations.affine(
        integer_product(a, b, a_zero, b_zero).astype(FLOAT32), scale, bias
    ).astype(a_scale.dtype)


@lowers("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_product(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    integers, scale, zero = quantise_dynamically(a)
    return real_product(integers, b, scale, b_scale, zero, b_zero, bias)


@lowers("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    biases: Tensor | None,
    lengths: Tensor | None,
    state: Tensor | None,
    memory: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """The whole input is quantised at once, and the state on each step."""

    def real_weights(weights: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        step, offset = (views.reshape(p, [weights.shape[0], 1, -1]) for p in (scale, zero))
        return views.swapaxes(centred(weights, offset).astype(FLOAT32) * step, 1, 2)

    def product(rows: Tensor, weights: Tensor) -> Tensor:
        return recurrent.times_transpose(dequantise(*quantise_dynamically(rows)), weights)

    kind = recurrent.lstm_kind(peepholes, input_forget, product)
    weights = [real_weights(w, w_scale, w_zero), real_weights(r, r_scale, r_zero), biases]
    return recurrent.run_layer(kind, x, weights, lengths, [state, memory], **attributes)


@lowers("MatMulNBits", domain=MICROSOFT)
def product_with_packed_weights(
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """The weights are unpacked at compile time, and the product is always of floats."""
    require(groups is None, "no g_idx")
    require(bits in (2, 4, 8) and packed.known is not None, "constant weights of 2, 4 or 8 bits")
    blocks = -(-K // block_size)

    def unpacked(x: Any, count: int) -> Tensor:
        fields = x.known.reshape(N, -1, 1) >> np.arange(0, 8, bits, dtype=UINT8) & (1 << bits) - 1
        return constant(fields.reshape(N, -1)[:, :count])

    if zeros is None:
        zeros = constant(np.full((N, blocks), 1 << bits - 1))
    elif zeros.dtype == UINT8:
        require(zeros.known is not None, "constant zero points")
        zeros = unpacked(zeros, blocks)
    steps, offsets = (views.reshape(p, [N, blocks]) for p in (scales, zeros))
    weights = dequantise(unpacked(packed, K), steps, offsets, block_size=block_size)
    total = recurrent.times_transpose(a, weights)
    return (total if bias is None else total + bias.astype(total.dtype)).astype(a.dtype)


def like(x: Tensor, real: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """`real`, quantised to the type of `x`."""
    return quantise(real, scale, constant(0, x.dtype) if zero is None else zero)


def register_unary(op: str, function: Callable[..., Tensor]) -> None:
    @lowers(op, domain=MICROSOFT)
    def lowering(
        x: Tensor,
        scale: Tensor,
        zero: Tensor | None,
        y_scale: Tensor,
        y_zero: Tensor | None = None,
        *,
        channels_last: int = 0,
        **attributes: Any,
    ) -> Tensor:
        real = channels_first(
            functools.partial(function, **attributes), dequantise(x, scale, zero), channels_last
        )
        return like(x, real, y_scale, y_zero)


def register_binary(op: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @lowers(op, domain=MICROSOFT)
    def lowering(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        y_scale: Tensor,
        y_zero: Tensor | None = None,
    ) -> Tensor:
        real = function(dequantise(a, a_scale, a_zero), dequantise(b, b_scale, b_zero))
        return like(a, real, y_scale, y_zero)


def softmax(x: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    if opset < 13:
        return normalisations.over_the_rest(reductions.softmax, x, axis)
    return reductions.softmax(x, axis)


register_binary("QLinearAdd", Tensor.__add__)
register_binary("QLinearMul", Tensor.__mul__)
register_unary("QLinearAveragePool", windows.average_pool)
register_unary("QLinearGlobalAveragePool", windows.global_average_pool)
register_unary(
    "QLinearLeakyRelu", lambda x, alpha=0.01: map_elements(elementwise.leaky_relu, x, alpha)
)
register_unary("QLinearSigmoid", functions.sigmoid)
register_unary("QLinearSoftmax", softmax)


@lowers("QLinearConcat", domain=MICROSOFT)
def quantised_concat(y_scale: Tensor, y_zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    parts = map(dequantise, triples[::3], triples[1::3], triples[2::3])
    return views.concat([quantise(part, y_scale, y_zero) for part in parts], axis)


@lowers("QLinearWhere", domain=MICROSOFT)
def quantised_where(condition: Tensor, *operands: Tensor) -> Tensor:
    real = where(condition, dequantise(*operands[:3]), dequantise(*operands[3:6]))
    return quantise(real, *operands[6:])
