"""Reading the operands and attributes that steer an op, and checking them."""

from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401 (gives NumPy the names of the narrow types)
import numpy as np

from padc.frontends.onnx.ops import host
from padc.frontends.primitives import data_sizes
from padc.frontends.primitives.checks import require
from padc.frontends.primitives.dtypes import INT64, is_float
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Size, Tensor, is_static

# An attribute in older opsets, and an operand in newer ones.
Integers: TypeAlias = Tensor | Sequence[int]

# NumPy's name for each of ONNX's element types, in the order of their codes from 1.
ELEMENT_TYPES = """
    float32 uint8 int8 uint16 int16 int32 int64 object bool float16 float64 uint32 uint64 complex64
    complex128 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4 int4
    float4_e2m1fn float8_e8m0fnu uint2 int2 float6_e2m3fn float6_e3m2fn
""".split()  # noqa: SIM905


def dtype_of(code: int) -> np.dtype:
    require(0 < code <= len(ELEMENT_TYPES), "a known element type")
    require(ELEMENT_TYPES[code - 1] != "object", "numbers: padc has no strings")
    return np.dtype(ELEMENT_TYPES[code - 1])


def require_choice(name: str, given: Any, choices: Collection[Any]) -> None:
    require(given in choices, f"a {name} of {' or '.join(map(str, choices))}, not {given}")


def require_rank(x: Tensor, rank: int, what: str) -> None:
    require(x.ndim == rank, f"{what} of rank {rank}, not {x}")


def scalars(given: Tensor | Sequence[Any]) -> list[Scalar]:
    if not isinstance(given, Tensor):
        return list(map(Scalar.of, given))
    require(is_static(given.shape), f"an operand of a static length, not {given}")
    return host.elements_of(given)


def as_size(x: Scalar) -> Size:
    if x.known is not None:
        return int(x.known)
    return data_sizes.size_of(host.converted(x, INT64) if is_float(x.dtype) else x)


def sizes(given: Integers) -> list[Size]:
    """Each element as a number, or else as a scalar that is known when the model runs."""
    return list(map(as_size, scalars(given)))


def size(given: Tensor | int) -> Size:
    return as_size(scalar(given))


def scalar(given: Tensor | float) -> Scalar:
    """The one element of a tensor of any rank."""
    if not isinstance(given, Tensor):
        return Scalar.of(given)
    require(given.size == 1 or not is_static(given.shape), f"one number, not {given}")
    return given.read(*[0] * given.ndim)


def integers(given: Integers, what: str) -> list[int]:
    numbers = sizes(given)
    require(is_static(numbers), f"{what} to be constant")
    return numbers  # type: ignore[return-value]


def integer(given: Tensor | int, what: str) -> int:
    return integers(given if isinstance(given, Tensor) else [given], what)[0]


def static(extent: Size, what: str) -> int:
    require(isinstance(extent, int), f"{what} to be static: example inputs may fix it")
    return extent  # type: ignore[return-value]
