"""The types of 8 bits or fewer that the primitives lack: int4, float4, the fnuz floats and so on.

As in NumPy, each element has a byte to itself. Such a tensor can only be converted.
"""

import math
from typing import Any

import ml_dtypes
import numpy as np

from padc.frontends.primitives import arithmetic, indexing
from padc.frontends.primitives.arithmetic import where
from padc.frontends.primitives.dtypes import ELEMENT_TYPES, FLOAT32, INT32, is_float
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Tensor, constant, map_elements

BYTE = np.dtype("uint8")
F32_MANTISSA_BITS, F32_BIAS = 23, 127


def is_narrow(dtype: Any) -> bool:
    return np.dtype(dtype).name not in ELEMENT_TYPES and np.dtype(dtype).itemsize == 1


def storage_type(dtype: Any) -> np.dtype:
    return BYTE if is_narrow(dtype) else np.dtype(dtype)


def from_storage(x: Tensor, dtype: Any) -> Tensor:
    """The same bits, as `dtype`."""
    if x.dtype == dtype:
        return x
    return Tensor(x.value, dtype, x.shape) if x.known is None else constant(x.known.view(dtype))


def to_storage(x: Tensor) -> Tensor:
    return from_storage(x, storage_type(x.dtype))


def decode(x: Tensor) -> Tensor:
    """`x` in a type that the primitives have, and which holds each of its values."""
    if not is_narrow(x.dtype):
        return x
    values = (
        np.arange(256, dtype=BYTE).view(x.dtype).astype(FLOAT32 if is_float(x.dtype) else INT32)
    )
    return indexing.take(constant(values), to_storage(x), 0)


def encode(x: Tensor, dtype: np.dtype, saturate: bool, round_mode: str = "up") -> Tensor:
    """`x` as a narrow type."""

    def code(element: Scalar) -> Scalar:
        if not is_float(dtype):
            return integer_code(element, dtype)
        if ml_dtypes.finfo(dtype).nmant:
            return float_code(element.astype(FLOAT32), dtype, saturate)
        return exponent_code(element.astype(FLOAT32), saturate, round_mode)

    return from_storage(map_elements(lambda element: code(element).astype(BYTE), x), dtype)


def integer_code(x: Scalar, dtype: np.dtype) -> Scalar:
    """An integer wraps round. A float that is out of range gives 0, as in NumPy."""
    limits = ml_dtypes.iinfo(dtype)
    if is_float(x.dtype):
        x = x.astype(FLOAT32)
        x = where((x > limits.min - 1) & (x < limits.max + 1), x, 0)
    return x.astype(INT32) & (1 << limits.bits) - 1


def float_code(x: Scalar, dtype: np.dtype, saturate: bool) -> Scalar:
    """The bits of the nearest value of `dtype`, which has no infinity."""
    limits = ml_dtypes.finfo(dtype)
    largest, nan, overflow, minus_zero = (
        np.array([limits.max, math.nan, math.inf, -0.0], FLOAT32).astype(dtype).view(BYTE).tolist()
    )
    size = arithmetic.minimum(arithmetic.absolute(x), 2.0 * float(limits.max))
    exponent = arithmetic.maximum((size.view(INT32) >> F32_MANTISSA_BITS) - F32_BIAS, limits.minexp)
    last_place = ((exponent + (F32_BIAS - limits.nmant)) << F32_MANTISSA_BITS).view(FLOAT32)
    # The leading bit of the mantissa, and a carry out of it, both count up the exponent.
    mantissa = arithmetic.round_even(size / last_place).astype(INT32)
    code = ((exponent - limits.minexp) << limits.nmant) + mantissa
    code = where(code > largest, largest if saturate else overflow, code)
    negative = where(code > 0, code | 1 << limits.bits - 1, minus_zero)
    return where(arithmetic.isnan(x), nan, where(arithmetic.signbit(x), negative, code))


def exponent_code(x: Scalar, saturate: bool, round_mode: str) -> Scalar:
    """The bits of a float8_e8m0, which is only an exponent."""
    bits, unit = arithmetic.absolute(x).view(INT32), 1 << F32_MANTISSA_BITS
    code = (
        bits + {"up": unit - 1, "nearest": unit // 2, "down": 0}[round_mode]
    ) >> F32_MANTISSA_BITS
    return where(arithmetic.isnan(x), 255, arithmetic.minimum(code, 254 if saturate else 255))
