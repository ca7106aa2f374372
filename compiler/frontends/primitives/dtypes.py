"""NumPy's types, which have a sign, and the MLIR element types that hold them."""

import ml_dtypes
import numpy as np
from iree.compiler import ir

from padc.errors import Error

BOOL, INT32, INT64, UINT64 = map(np.dtype, ("bool", "int32", "int64", "uint64"))
FLOAT32, FLOAT64 = np.dtype("float32"), np.dtype("float64")

FLOATS = {
    "float8_e4m3fn": "f8E4M3FN",
    "float8_e5m2": "f8E5M2",
    "bfloat16": "bf16",
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
}
ELEMENT_TYPES = {
    "bool": "i1",
    "complex64": "complex<f32>",
    "complex128": "complex<f64>",
    **FLOATS,
    **{f"{sign}int{bits}": f"i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
# An MLIR integer has no sign, and is taken as signed.
DTYPES = {spelling: name for name, spelling in reversed(ELEMENT_TYPES.items())} | {"index": "int64"}


class Unsupported(Error):
    """An op has no lowering for these operands. The importer adds which op it is, and where."""


def element_type(dtype: np.dtype) -> ir.Type:
    if dtype.name not in ELEMENT_TYPES:
        raise Unsupported(f"padc has no type {dtype.name}")
    return ir.Type.parse(ELEMENT_TYPES[dtype.name])


def dtype_of(element: ir.Type) -> np.dtype:
    if str(element) not in DTYPES:
        raise Unsupported(f"padc has no type {element}")
    return np.dtype(DTYPES[str(element)])


def is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name


def is_signed(dtype: np.dtype) -> bool:
    """Whether `dtype` is a signed integer."""
    return dtype.kind == "i"


def wide(dtype: np.dtype) -> np.dtype:
    """The type to compute and accumulate in: f32 for a narrower float, and else `dtype` itself."""
    return FLOAT32 if is_float(dtype) and dtype.itemsize < 4 else dtype


def bounds(dtype: np.dtype) -> tuple[float, float]:
    """The least and the greatest value: the infinities, for a float that has them."""
    if dtype == BOOL:
        return False, True
    if not is_float(dtype):
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    has_infinity = bool(np.isinf(np.float32(np.inf).astype(dtype)))
    greatest = np.inf if has_infinity else float(ml_dtypes.finfo(dtype).max)
    return -greatest, greatest
