"""Conversions between element types."""

import numpy as np

from padc.frontends.onnx.ops import host, narrow_types
from padc.frontends.onnx.ops.operands import dtype_of, require, require_choice
from padc.frontends.onnx.ops.table import lowers
from padc.frontends.primitives import arithmetic
from padc.frontends.primitives.dtypes import BOOL, FLOAT32, is_float
from padc.frontends.primitives.tensor import Tensor, map_elements


def convert(x: Tensor, dtype: np.dtype, saturate: bool = True, round_mode: str = "up") -> Tensor:
    """`saturate` applies only to floats of 8 bits, and `round_mode` only to float8_e8m0."""
    require(x.dtype != object, "numbers: padc has no strings")
    require_choice("round_mode", round_mode, ("up", "down", "nearest"))
    if x.dtype == dtype:
        return x
    x = narrow_types.decode(x)
    if narrow_types.is_narrow(dtype):
        return narrow_types.encode(x, dtype, saturate, round_mode)
    if saturate and is_float(dtype) and dtype.itemsize == 1:
        return map_elements(lambda a: arithmetic.saturate(a.astype(FLOAT32), dtype), x)
    if dtype in host.TYPES and host.holds(x):
        return host.map_on_host(lambda element: host.converted(element, dtype), x)
    return x.astype(dtype)


@lowers("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, dtype_of(to), bool(saturate), round_mode)


@lowers("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, like.dtype, bool(saturate), round_mode)


@lowers("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of(to)
    require(x.dtype.itemsize == dtype.itemsize, f"a type as wide as {x.dtype}, not {dtype}")
    if BOOL in (x.dtype, dtype):
        return x.astype(dtype)
    return map_elements(lambda element: element.view(dtype), x)
