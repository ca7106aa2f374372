"""The sine and its kin, whose arguments are reduced exactly however large they are.

A float is m * 2^e with a whole m. Of the bits of 1 / 2π, those before the e-th add only whole turns
to its product with that float, so the next 64 or 192 give the fraction of a turn. This is the
reduction of Payne and Hanek, with no branch and no table in memory.
"""

import functools
import math

import numpy as np

from padc.frontends.primitives.arithmetic import (
    absolute,
    equal,
    fma,
    in_f32,
    signbit,
    where,
)
from padc.frontends.primitives.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT64
from padc.frontends.primitives.functions import polynomial
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import elementwise

ROUNDER = 1.5 * 2**23  # A sum with it is whole in f32, and has that number in its last bits.
WORDS = 19  # of 64 bits of 1 / 2π, which reach past the largest exponent of an f64


@functools.cache
def words_of_a_turn() -> list[int]:
    """The bits of 1 / 2π after a word of zeros, from Machin's formula for π."""
    one = 1 << 64 * (WORDS + 1)

    def arccot(x: int) -> int:
        return sum((-1) ** n * (one // x ** (2 * n + 1) // (2 * n + 1)) for n in range(16 * WORDS))

    bits = (one << 64 * WORDS) // (8 * (4 * arccot(5) - arccot(239)))
    return [bits >> 64 * word & 2**64 - 1 for word in range(WORDS, -1, -1)]


def fraction_of_a_turn(size: Scalar) -> tuple[Scalar, Scalar]:
    """The fraction of a turn in an angle of at least 1/2: whole units of 2^-64, and a float rest.

    An f64 needs the rest, since it can lie within a few units of a multiple of π / 2.
    """
    limits = np.finfo(size.dtype)
    bits = size.view(f"u{size.dtype.itemsize}").astype(UINT64)
    mantissa = bits & (1 << limits.nmant) - 1 | 1 << limits.nmant
    start = (bits >> limits.nmant) - (limits.maxexp - 1 + limits.nmant - 64)
    words, shift = words_of_a_turn(), start & 63

    def word(offset: int) -> Scalar:
        chosen = Scalar.of(words[offset], UINT64)
        for number in range(1, (limits.maxexp - limits.nmant + 63) // 64 + 1):
            chosen = where(start >= 64 * number, np.uint64(words[number + offset]), chosen)
        return chosen

    def window(first: Scalar, second: Scalar) -> Scalar:
        return first << shift | second >> 1 >> 63 - shift

    second = word(1)
    fraction = mantissa * window(word(0), second)
    if size.dtype != FLOAT64:
        return fraction, Scalar.of(0, size.dtype)
    third, half = word(2), 2**32 - 1
    middle, last = window(second, third), window(third, word(3))
    # The high word of `mantissa * middle`, from the products of their halves.
    (a, b), (c, d) = ((x >> 32, x & half) for x in (mantissa, middle))
    cross = a * d + (b * d >> 32)
    high = a * c + (cross >> 32) + (b * c + (cross & half) >> 32)
    rest = (mantissa * middle).astype(FLOAT64)
    rest += mantissa.astype(FLOAT64) * last.astype(FLOAT64) * 2.0**-64
    return fraction + high, rest * 2.0**-64


def reduced(x: Scalar) -> tuple[Scalar, Scalar]:
    """The nearest number of quarter turns, and the angle beyond them."""
    size = absolute(x)
    fraction, rest = fraction_of_a_turn(size)
    quarters = (fraction + (1 << 61) >> 62).astype(INT32)
    units = (fraction << 2).view(INT64).astype(x.dtype)
    angle = (units + rest * 4 if x.dtype == FLOAT64 else units) * (math.pi / 2 * 2.0**-64)
    angle = where(size < math.inf, where(signbit(x), -angle, angle), math.nan)
    is_small = size < math.pi / 4
    return where(is_small, 0, where(signbit(x), -quarters, quarters)), where(is_small, x, angle)


def short_range_sine(x: Scalar, extra_quarters: int) -> Scalar:
    """The sine of an f32 in the range of f16, plus no quarter turn or one.

    Half turns are taken off, by π in two parts, and each changes the sign.
    """
    head = float(np.float32(math.pi))
    halves = fma(x, 1 / math.pi, 0.5) if extra_quarters else x * (1 / math.pi)
    rounded = halves + ROUNDER
    taken = rounded - ROUNDER - 0.5 if extra_quarters else rounded - ROUNDER
    angle = fma(taken, head - math.pi, fma(taken, -head, x))
    square, series = angle * angle, Scalar.of(-1 / math.factorial(11), FLOAT32)
    for n in reversed(range(5)):
        series = fma(series, square, (-1) ** n / math.factorial(2 * n + 1))
    return ((angle * series).view(INT32) ^ rounded.view(INT32) << 31).view(FLOAT32)


def sine(quarters: Scalar, angle: Scalar) -> Scalar:
    """Of `angle`, which is at most π / 4, plus so many quarter turns."""
    terms, square = 9 if angle.dtype == FLOAT64 else 5, angle * angle
    odd, even = (
        polynomial(square, [(-1) ** n / math.factorial(2 * n + first) for n in range(terms)])
        for first in (1, 0)
    )
    size = where(equal(quarters & 1, 0), angle * odd, even)
    return where(equal(quarters & 2, 0), size, -size)


def shifted_sine(x: Scalar, extra_quarters: int) -> Scalar:
    @in_f32
    def of_wide(wide: Scalar) -> Scalar:
        if x.dtype == np.float16:
            return short_range_sine(wide, extra_quarters)
        quarters, angle = reduced(wide)
        return sine(quarters + extra_quarters, angle)

    return of_wide(x)


@elementwise
def sin(x: Scalar) -> Scalar:
    return shifted_sine(x, 0)


@elementwise
def cos(x: Scalar) -> Scalar:
    return shifted_sine(x, 1)


@in_f32
def tan(x: Scalar) -> Scalar:
    quarters, angle = reduced(x)
    return sine(quarters, angle) / sine(quarters + 1, angle)
