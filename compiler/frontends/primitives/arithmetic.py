"""Exact elementwise ops, on tensors, scalars and sizes alike."""

import math as host_math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from iree.compiler.dialects import arith, math

from padc.frontends.primitives import scalar
from padc.frontends.primitives.dtypes import BOOL, FLOAT64, is_float, is_signed, wide
from padc.frontends.primitives.scalar import Operand, Scalar, alike, apply
from padc.frontends.primitives.tensor import elementwise

where = elementwise(scalar.where)
equal = elementwise(scalar.equal)
maximum = elementwise(scalar.maximum)
minimum = elementwise(scalar.minimum)

QUOTIENT_BITS = 50  # that one step of `fmod` takes off, so that an f64 holds the quotient exactly


def in_f32(function: Callable[..., Scalar]) -> Callable[..., Any]:
    """Lift a function of floats of one type. Narrow ones are widened, and the result is rounded."""

    def widened(*operands: Operand) -> Scalar:
        dtype = alike(*operands)[0].dtype
        given = (Scalar.of(x, wide(dtype)).astype(wide(dtype)) for x in operands)
        return function(*given).astype(dtype)

    widened.__name__, widened.__doc__ = function.__name__, function.__doc__
    return elementwise(widened)


def float_op(fold: Callable[..., Any], build: Callable[..., Any]) -> Callable[..., Any]:
    """An op of the math dialect, and its counterpart in NumPy."""
    return in_f32(lambda *operands: apply(fold, *operands, real=build))


def rounding(fold: Callable[..., Any], build: Callable[..., Any]) -> Callable[..., Any]:
    of_floats = float_op(fold, build)
    return lambda x: of_floats(x) if is_float(x.dtype) else x


floor = rounding(np.floor, math.floor)
ceil = rounding(np.ceil, math.ceil)
sqrt = float_op(np.sqrt, math.sqrt)
rsqrt = float_op(lambda x: 1 / np.sqrt(x), math.rsqrt)
copysign = float_op(np.copysign, math.copysign)
fma = float_op(lambda a, b, c: np.longdouble(1) * a * b + c, math.fma)


@elementwise
def absolute(x: Scalar) -> Scalar:
    if is_float(x.dtype):
        return apply(np.abs, x, real=math.absf)
    return maximum(x, -x) if is_signed(x.dtype) else x


@elementwise
def trunc(x: Scalar) -> Scalar:
    return copysign(floor(absolute(x)), x) if is_float(x.dtype) else x


@elementwise
def round_even(x: Scalar) -> Scalar:
    """To the nearest whole number, and a tie to the even one."""
    if not is_float(x.dtype):
        return x
    size = absolute(x.astype(wide(x.dtype)))
    anchor = 2.0 ** np.finfo(size.dtype).nmant  # Its last place is 1, so adding it rounds.
    return copysign(where(size < anchor, size + anchor - anchor, size).astype(x.dtype), x)


@elementwise
def isnan(x: Scalar) -> Scalar:
    return ~equal(x, x)


@elementwise
def isinf(x: Scalar) -> Scalar:
    if not is_float(x.dtype):
        return Scalar.of(False)
    return equal(absolute(x.astype(wide(x.dtype))), host_math.inf)


@elementwise
def signbit(x: Scalar) -> Scalar:
    return (x.view(f"i{x.dtype.itemsize}") if is_float(x.dtype) else x) < 0


@elementwise
def sign(x: Scalar) -> Scalar:
    """1 or -1, and else `x` itself: a zero or a NaN."""
    return where(x > 0, 1, where(x < 0, -1, x))


@elementwise
def relu(x: Scalar) -> Scalar:
    """In the form that the targets know. A NaN stays one."""
    if not is_float(x.dtype):
        return maximum(x, 0)

    def is_kept(a: Any, zero: Any) -> Any:
        return arith.cmpf(arith.CmpFPredicate.UGT, a, zero)

    return where(apply(lambda a, zero: ~(a <= zero), x, 0, real=is_kept, result=BOOL), x, 0)


@elementwise
def clip(x: Operand, least: Operand | None, most: Operand | None) -> Scalar:
    """`most` wins if the bounds cross. A NaN among the three gives NaN."""
    sides = (least, Scalar.__lt__, scalar.maximum), (most, Scalar.__gt__, scalar.minimum)
    for bound, passes, extremum in sides:
        if bound is not None:
            x, bound = alike(x, bound)
            if scalar.polynomials_of(x, bound):
                x = extremum(x, bound)
            else:
                x = where(where(isnan(bound), True, passes(x, bound)), bound, x)
    return Scalar.of(x)


@elementwise
def saturate(x: Scalar, dtype: np.dtype) -> Scalar:
    """A float as `dtype`, with the nearest finite value for one that is out of its range."""
    limits = ml_dtypes.finfo(dtype) if is_float(dtype) else np.iinfo(dtype)
    return clip(x.astype(wide(x.dtype)), float(limits.min), float(limits.max)).astype(dtype)


@elementwise
def shift_left(x: Operand, bits: Operand) -> Scalar:
    """Any number of `bits`: one that is negative, or the width or more, shifts every bit out."""
    x, bits = alike(x, bits)
    return where((bits >= 0) & (bits < 8 * x.dtype.itemsize), x << bits, 0)


@elementwise
def shift_right(x: Operand, bits: Operand) -> Scalar:
    """Any number of `bits`: one that is negative, or the width or more, shifts every bit out."""
    x, bits = alike(x, bits)
    return where((bits >= 0) & (bits < 8 * x.dtype.itemsize), x >> bits, where(x < 0, -1, x * 0))


@elementwise
def truncating_divide(a: Operand, b: Operand) -> Scalar:
    a, b = alike(a, b)
    return trunc(a / b) if is_float(a.dtype) else scalar.truncating_divide(a, b)


@elementwise
def fmod(a: Operand, b: Operand) -> Scalar:
    """The exact remainder, with the sign of `a`.

    Floats take a long division in f64. It has no branch, so that it can be part of any kernel.
    """
    a, b = alike(a, b)
    if not is_float(a.dtype):
        return a - scalar.truncating_divide(a, b) * b
    if a.known is not None and b.known is not None:
        return apply(np.fmod, a, b, real=arith.remf)
    limits = ml_dtypes.finfo(a.dtype)
    rest, divisors = absolute(a.astype(FLOAT64)), [absolute(b.astype(FLOAT64))]
    for _ in range((limits.maxexp - limits.minexp + limits.nmant) // QUOTIENT_BITS):
        divisors.append(divisors[-1] * 2.0**QUOTIENT_BITS)
    for divisor in reversed(divisors):
        left = fma(-floor(rest / divisor), divisor, rest)
        rest = where(rest < divisor, rest, where(left < 0, left + divisor, left))
    return copysign(rest.astype(a.dtype), a)


def signs_differ(rest: Scalar, divisor: Scalar) -> Scalar:
    return ~equal(rest, 0) & ((rest < 0) ^ (divisor < 0))


@elementwise
def remainder(a: Operand, b: Operand) -> Scalar:
    """The remainder with the sign of `b`, as Python's."""
    a, b = alike(a, b)
    rest = fmod(a, b)
    return where(signs_differ(rest, b), rest + b, rest)


@elementwise
def floor_divide(a: Operand, b: Operand) -> Scalar:
    """As Python's: the quotient that goes with `remainder`."""
    a, b = alike(a, b)
    if not is_float(a.dtype):
        return a // b
    rest = fmod(a, b)
    quotient = (a - rest) / b
    quotient = round_even(where(signs_differ(rest, b), quotient - 1, quotient))
    return where(equal(b, 0), a / b, where(equal(quotient, 0), copysign(quotient, a / b), quotient))
