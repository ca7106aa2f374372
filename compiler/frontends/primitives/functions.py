"""The transcendental functions, right for arguments of any size.

IREE's polynomials serve for `exp`, `expm1`, `log`, `log1p`, `tanh` and `erf`. The others are built
here from those and from arithmetic, with no branch, so that they can be part of any kernel.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
from iree.compiler.dialects import math as mlir_math

from padc.frontends.primitives.arithmetic import (
    absolute,
    copysign,
    equal,
    float_op,
    floor,
    in_f32,
    isinf,
    isnan,
    maximum,
    minimum,
    rsqrt,
    signbit,
    sqrt,
    where,
)
from padc.frontends.primitives.dtypes import FLOAT32, FLOAT64, INT32, INT64, is_float, is_signed
from padc.frontends.primitives.scalar import Operand, Scalar, alike, apply
from padc.frontends.primitives.tensor import elementwise
from padc.passes.graph.expand_f64_math import LN2_HIGH, LN2_LOW

MULTIPLIED_POWERS = 8  # A whole power up to this one is a few products.

exp = float_op(np.exp, mlir_math.exp)
expm1 = float_op(np.expm1, mlir_math.expm1)
tanh = float_op(np.tanh, mlir_math.tanh)
erf = float_op(np.vectorize(math.erf, otypes=[float]), mlir_math.erf)


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """The constant term comes first."""
    *lower, leading = map(float, coefficients)
    start = Scalar.of(leading, x.dtype)
    return functools.reduce(lambda total, term: total * x + term, reversed(lower), start)


@in_f32
def log(x: Scalar) -> Scalar:
    if x.dtype == FLOAT64:
        return apply(np.log, x, real=mlir_math.log)
    is_subnormal = x < np.finfo(FLOAT32).tiny  # IREE takes it for the least normal number.
    scaled = apply(np.log, where(is_subnormal, x * 2.0**32, x), real=mlir_math.log)
    return where(is_subnormal, scaled - 32 * math.log(2), scaled)


@in_f32
def log1p(x: Scalar) -> Scalar:
    """The quotient undoes the rounding of 1 + x."""
    u = x + 1
    return where(equal(u, 1), x, where(u < math.inf, log(u) * (x / (u - 1)), log(u)))


@in_f32
def log2(x: Scalar) -> Scalar:
    """Exact for a power of two, whose logarithm is often rounded up or down next."""
    result = log(x) * (1 / math.log(2))
    fraction = x.view(f"i{x.dtype.itemsize}") & (1 << np.finfo(x.dtype).nmant) - 1
    return where(equal(fraction, 0), floor(result + 0.5), result)


@in_f32
def sigmoid(x: Scalar) -> Scalar:
    return 1 / (exp(-x) + 1)


@in_f32
def softplus(x: Scalar) -> Scalar:
    """log(1 + exp(x)), which does not overflow."""
    return maximum(x, 0) + log1p(exp(-absolute(x)))


@in_f32
def logaddexp(a: Scalar, b: Scalar) -> Scalar:
    gap = where(equal(a, b), 0, absolute(a - b))  # Equal infinities have no difference.
    return maximum(a, b) + log1p(exp(-gap))


@in_f32
def gelu(x: Scalar) -> Scalar:
    return x * ((erf(x * math.sqrt(0.5)) + 1) * 0.5)


@in_f32
def gelu_tanh(x: Scalar) -> Scalar:
    return x * ((tanh((x * x * x * 0.044715 + x) * math.sqrt(2 / math.pi)) + 1) * 0.5)


@in_f32
def sinh(x: Scalar) -> Scalar:
    size = absolute(x)
    grown, root = expm1(size), exp(size * 0.5)
    return copysign(where(size < 20, (grown + grown / (grown + 1)) * 0.5, root * 0.5 * root), x)


@in_f32
def cosh(x: Scalar) -> Scalar:
    root = exp(absolute(x) * 0.5)  # exp(x) would overflow a little before the result does.
    return root * 0.5 * root + 0.5 / (root * root)


@in_f32
def asinh(x: Scalar) -> Scalar:
    size, square = absolute(x), x * x
    near = log1p(size + square / (sqrt(square + 1) + 1))
    return copysign(where(size > 2.0**28, log(size) + math.log(2), near), x)


@in_f32
def acosh(x: Scalar) -> Scalar:
    above = x - 1
    near = where(x < 1, math.nan, log1p(above + sqrt(above * (x + 1))))
    return where(x > 2.0**28, log(x) + math.log(2), near)


@in_f32
def atanh(x: Scalar) -> Scalar:
    return (log1p(x) - log1p(-x)) * 0.5


@functools.cache
def arctangent_series(degree: int) -> list[float]:
    """atan(x) / x for |x| up to 1, as a polynomial in x^2."""
    fit = np.polynomial.Chebyshev.interpolate(lambda u: np.arctan(u**0.5) / u**0.5, degree, [0, 1])
    return list(fit.convert(kind=np.polynomial.Polynomial, domain=[0, 1]).coef)


@in_f32
def atan2(y: Scalar, x: Scalar) -> Scalar:
    """As C's, for zeros of either sign and infinities too."""
    across, up = absolute(x), absolute(y)
    low, high = minimum(across, up), maximum(across, up)
    ratio = where(equal(high, 0), 0, where(isinf(low), 1, low / high))
    series = arctangent_series(20 if x.dtype == FLOAT64 else 9)
    angle = ratio * polynomial(ratio * ratio * 2 - 1, series)
    angle = where(up > across, math.pi / 2 - angle, angle)
    return copysign(where(signbit(x), math.pi - angle, angle), y)


@in_f32
def atan(x: Scalar) -> Scalar:
    return atan2(x, 1.0)


@in_f32
def asin(x: Scalar) -> Scalar:
    return atan2(x, sqrt((1 - x) * (1 + x)))


@in_f32
def acos(x: Scalar) -> Scalar:
    return atan2(sqrt((1 - x) * (1 + x)), x)


@in_f32
def hypot(a: Scalar, b: Scalar) -> Scalar:
    """sqrt(a^2 + b^2), whose squares do not overflow."""
    low, high = minimum(absolute(a), absolute(b)), maximum(absolute(a), absolute(b))
    ratio = where(equal(high, 0), 0, low / high)
    return where(isinf(a) | isinf(b), math.inf, high * sqrt(ratio * ratio + 1))


@elementwise
def power(x: Operand, y: Operand) -> Scalar:
    """As C's `pow`. Of integers, a negative power is 0 unless the base is 1 or -1."""
    base, exponent = alike(x, y)
    return real_power(x, y) if is_float(base.dtype) else integer_power(base, exponent)


@in_f32
def real_power(x: Scalar, y: Scalar) -> Scalar:
    if x.known is not None and y.known is not None:
        return apply(np.power, x, y, real=mlir_math.powf)
    for whole in range(-MULTIPLIED_POWERS, MULTIPLIED_POWERS + 1):
        if y.is_number(whole):
            return repeated_product(x, whole) if whole >= 0 else repeated_product(1 / x, -whole)
    if y.is_number(0.5) or y.is_number(-0.5):
        return sqrt(x) if y.is_number(0.5) else rsqrt(x)
    size = absolute(x)
    # The logarithm's rounding grows in the result, so a whole exponent needs f64 to be exact.
    precise = x.dtype if y.known is not None and (y.known != np.floor(y.known)).all() else FLOAT64
    if x.dtype == FLOAT64:
        result = power_in_two_parts(size, y)
    else:
        result = exp(y.astype(precise) * log(size.astype(precise))).astype(x.dtype)
    result = where(equal(y, 0) | equal(x, 1) | (equal(size, 1) & ~isnan(y)), 1, result)
    is_whole, is_odd = equal(floor(y), y), equal(y * 0.5 - floor(y * 0.5), 0.5)
    is_undefined = (x < 0) & ~isinf(x) & ~is_whole
    return where(is_undefined, math.nan, where(is_odd, copysign(result, x), result))


def power_in_two_parts(x: Scalar, y: Scalar) -> Scalar:
    """exp(y log x) in f64, for x >= 0.

    The exponent reaches 710, and its rounding error would become the result's relative error. So
    it is formed as a sum of two numbers, from products that are exact.
    """
    log_high, log_low = log_in_two_parts(x)
    y_high = leading_bits(y)
    high, low = y_high * log_high, (y - y_high) * log_high + y * log_low
    rough = y * where(equal(x, 0), -math.inf, where(x < math.inf, log_high, x))
    is_in_range = absolute(rough) < 800
    exponent = where(is_in_range, high + low, rough)
    return exp(exponent) * (where(is_in_range, low - (exponent - high), 0) + 1)


def log_in_two_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """The logarithm of a positive, finite f64, as its `leading_bits` and the rest.

    With x = 2^k m and s = (m - 1) / (m + 1), it is k ln 2 + 2 atanh(s).
    """
    is_subnormal = x < np.finfo(FLOAT64).tiny
    bits = where(is_subnormal, x * 2.0**64, x).view(INT64)
    shift = (bits - int(np.float64(math.sqrt(0.5)).view(INT64))) >> 52
    m = (bits - (shift << 52)).view(FLOAT64)
    k = shift.astype(INT32).astype(FLOAT64)
    k = where(is_subnormal, k - 64, k)
    s = (m - 1) / (m + 1)
    s_high, divisor_high = leading_bits(s), leading_bits(m + 1)
    divisor_low = m - (divisor_high - 1)
    s_low = (m - 1 - s_high * divisor_high - s_high * divisor_low) / (m + 1)
    series = s * s * s * polynomial(s * s, [2 / n for n in range(3, 25, 2)])
    rest = series + (s_low * 2 + k * LN2_LOW)
    high = leading_bits(k * LN2_HIGH + s_high * 2 + rest)
    return high, k * LN2_HIGH - high + s_high * 2 + rest


def leading_bits(x: Scalar) -> Scalar:
    """The first 26 bits of an f64. The product of two such numbers is exact."""
    return (x.view(INT64) & -(1 << 27)).view(FLOAT64)


def repeated_product(x: Scalar, count: int) -> Scalar:
    if count < 2:
        return x if count else Scalar.of(1, x.dtype)
    half = repeated_product(x, count // 2)
    return half * half * x if count % 2 else half * half


def integer_power(x: Scalar, y: Scalar) -> Scalar:
    if y.known is not None and not y.known.ndim and y.known >= 0:
        return repeated_product(x, int(y.known))
    result, square = Scalar.of(1, x.dtype), x
    for bit in range(8 * x.dtype.itemsize - is_signed(x.dtype)):
        result, square = where(equal(y >> bit & 1, 1), result * square, result), square * square
    return where((y < 0) & ~equal(absolute(x), 1), 0, result)
