"""Special functions, from their series and continued fractions. They are worked out in f64."""

import math
from collections.abc import Callable
from typing import Any

from padc.frontends.primitives.arithmetic import (
    absolute,
    copysign,
    equal,
    floor,
    isinf,
    sqrt,
    where,
)
from padc.frontends.primitives.dtypes import FLOAT64
from padc.frontends.primitives.functions import erf, exp, log, log1p, polynomial
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import elementwise
from padc.frontends.primitives.trigonometry import sin, tan

BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ..
SHIFT = 10  # Stirling's series is exact to an f64 from here on.


def in_f64(function: Callable[[Scalar], Scalar]) -> Callable[..., Any]:
    return elementwise(lambda x: function(x.astype(FLOAT64)).astype(x.dtype))


@in_f64
def erfc(x: Scalar) -> Scalar:
    """From 2 on, Laplace's continued fraction keeps the digits that 1 - erf(x) would lose."""
    fraction = x
    for n in range(60, 0, -1):
        fraction = x + n / 2 / fraction
    return where(x > 2, exp(-x * x) / (fraction * math.sqrt(math.pi)), 1 - erf(x))


@in_f64
def erfinv(x: Scalar) -> Scalar:
    """Winitzki's estimate, then Newton's steps: on erf near 0, and on log erfc in the tails."""
    size, a = absolute(x), 0.147
    logarithm = log1p(-size) + log1p(size)
    middle = logarithm / 2 + 2 / (math.pi * a)
    y = sqrt(absolute(sqrt(middle * middle - logarithm / a) - middle))
    for _ in range(3):
        tail, slope = erfc(y), exp(-y * y) * (2 / math.sqrt(math.pi))
        y = y + where(size < 0.5, size - erf(y), (log(tail) - log1p(-size)) * tail) / slope
    return copysign(where(equal(size, 1), math.inf, y), x)


@in_f64
def lgamma(x: Scalar) -> Scalar:
    """Stirling's series, `SHIFT` further on. An argument below 1/2 is reflected."""
    positive = where(x < 0.5, 1 - x, x)
    is_small = positive < SHIFT
    z, product = where(is_small, positive + SHIFT, positive), positive
    for n in range(1, SHIFT):
        product = product * (positive + n)
    terms = [b / (2 * n * (2 * n - 1)) for n, b in enumerate(BERNOULLI, 1)]
    stirling = (
        (z - 0.5) * log(z) - z + math.log(2 * math.pi) / 2 + polynomial(1 / (z * z), terms) / z
    )
    result = where(is_small, stirling - log(product), stirling)
    reflected = log(math.pi / absolute(sin((x - floor(x + 0.5)) * math.pi))) - result
    return where(isinf(x), math.inf, where(x < 0.5, reflected, result))


@in_f64
def digamma(x: Scalar) -> Scalar:
    """The derivative of `lgamma`, in the same way."""
    positive = where(x < 0, 1 - x, x)
    z = positive + SHIFT
    terms = [0, *(b / (2 * n) for n, b in enumerate(BERNOULLI, 1))]
    result = log(z) - 0.5 / z - polynomial(1 / (z * z), terms)
    for n in range(SHIFT):
        result = result - 1 / (positive + n if n else positive)
    reflected = result - math.pi / tan((x - floor(x + 0.5)) * math.pi)
    return where(x < 0, where(equal(x, floor(x)), math.nan, reflected), result)


@in_f64
def i0(x: Scalar) -> Scalar:
    """The modified Bessel function, of which a Kaiser window is made."""
    size = absolute(x)
    near = polynomial(size * size / 4, [1 / math.factorial(n) ** 2 for n in range(45)])
    terms = [math.prod(range(1, 2 * n, 2)) ** 2 / math.factorial(n) for n in range(16)]
    root = exp(size / 2)
    far = root / sqrt(size * (2 * math.pi)) * polynomial(0.125 / size, terms) * root
    return where(size < 20, near, far)
