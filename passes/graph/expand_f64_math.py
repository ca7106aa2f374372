"""The transcendental functions in f64, from arithmetic alone.

IREE's cpu runtime has no f64 library: `math.tanh` does not link, and `math.erf` has f32's accuracy.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith
from iree.compiler.dialects import math as mlir_math

from padc.passes.support import edit

# ln 2 in two parts. The first has few enough bits that its product with an exponent is exact.
LN2_HIGH, LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
MANTISSA_BITS, BIAS = 52, 1023
ERF_SATURATES = 6.0  # from here on, erf rounds to 1


class Real:
    """An f64 value, with operators."""

    def __init__(self, value: "Real | ir.Value | float") -> None:
        if isinstance(value, int | float):
            value = arith.constant(ir.F64Type.get(), float(value))
        self.value: ir.Value = value.value if isinstance(value, Real) else value

    def __add__(self, other: "Real | float") -> "Real":
        return Real(arith.addf(self.value, Real(other).value))

    def __sub__(self, other: "Real | float") -> "Real":
        return Real(arith.subf(self.value, Real(other).value))

    def __mul__(self, other: "Real | float") -> "Real":
        return Real(arith.mulf(self.value, Real(other).value))

    def __truediv__(self, other: "Real | float") -> "Real":
        return Real(arith.divf(self.value, Real(other).value))

    def __abs__(self) -> "Real":
        return Real(mlir_math.absf(self.value))

    def __lt__(self, other: "Real | float") -> ir.Value:
        return arith.cmpf(arith.CmpFPredicate.OLT, self.value, Real(other).value)

    def __gt__(self, other: "Real | float") -> ir.Value:
        return arith.cmpf(arith.CmpFPredicate.OGT, self.value, Real(other).value)

    def equals(self, other: "Real | float") -> ir.Value:
        return arith.cmpf(arith.CmpFPredicate.OEQ, self.value, Real(other).value)

    def with_sign_of(self, other: "Real") -> "Real":
        return Real(mlir_math.copysign(self.value, other.value))


def expand_f64_math(module: ir.Operation) -> None:
    """Rewrite f64 exp, expm1, log, log1p, tanh and erf as polynomials, right to about 1e-15."""
    for op in edit.find(module, tuple(EXPANSIONS)):
        if isinstance(op.result.type, ir.F64Type):
            with ir.InsertionPoint(op), op.location:
                edit.replace(op, EXPANSIONS[type(op)](Real(op.operands[0])).value)


def choose(condition: ir.Value, then: Real | float, otherwise: Real | float) -> Real:
    return Real(arith.select(condition, Real(then).value, Real(otherwise).value))


def polynomial(x: Real, coefficients: Sequence[float]) -> Real:
    """The polynomial in `x` with `coefficients`, of which the first is the constant term."""
    *lower, leading = coefficients
    return functools.reduce(lambda total, term: total * x + term, reversed(lower), Real(leading))


def integer(number: int) -> ir.Value:
    return arith.constant(ir.IntegerType.get_signless(64), number)


def power_of_two(exponent: ir.Value) -> Real:
    bits = arith.shli(arith.addi(exponent, integer(BIAS)), integer(MANTISSA_BITS))
    return Real(arith.bitcast(ir.F64Type.get(), bits))


def small_expm1(x: Real) -> Real:
    """Taylor's series, for |x| up to ln 2 / 2."""
    return x * polynomial(x, [1 / math.factorial(n) for n in range(1, 14)])


def exp(x: Real) -> Real:
    """2^k * exp(x - k ln 2). The power comes in two halves, so that each is a normal number."""
    bounded = choose(x < 710, choose(x > -746, x, -746), 710)
    rounded = bounded * (1 / math.log(2)) + Real(0.5).with_sign_of(bounded)
    k = arith.fptosi(ir.IntegerType.get_signless(64), rounded.value)
    whole, half = Real(arith.sitofp(ir.F64Type.get(), k)), arith.shrsi(k, integer(1))
    near_one = small_expm1(bounded - whole * LN2_HIGH - whole * LN2_LOW) + 1
    result = near_one * power_of_two(half) * power_of_two(arith.subi(k, half))
    return choose(x.equals(x), result, x)


def expm1(x: Real) -> Real:
    return choose(abs(x) < math.log(2) / 2, small_expm1(x), exp(x) - 1)


def tanh(x: Real) -> Real:
    t = expm1(abs(x) * -2)
    return (t / (t + 2)).with_sign_of(x)


def log(x: Real) -> Real:
    """k ln 2 + 2 atanh((m - 1) / (m + 1)), where x is 2^k * m and m lies within sqrt 2 of 1."""
    f64, tiny = ir.F64Type.get(), x < 2.0**-1000
    bits = arith.bitcast(ir.IntegerType.get_signless(64), choose(tiny, x * 2.0**64, x).value)
    lowest = integer(int(np.float64(math.sqrt(0.5)).view(np.int64)))
    k = arith.shrsi(arith.subi(bits, lowest), integer(MANTISSA_BITS))
    m = Real(arith.bitcast(f64, arith.subi(bits, arith.shli(k, integer(MANTISSA_BITS)))))
    whole, s = Real(arith.sitofp(f64, k)) - choose(tiny, 64, 0), (m - 1) / (m + 1)
    series = s * polynomial(s * s, [2 / n for n in range(1, 23, 2)])
    result = choose(x < math.inf, whole * LN2_LOW + series + whole * LN2_HIGH, x)
    return choose(x > 0, result, choose(x.equals(0), -math.inf, math.nan))


def log1p(x: Real) -> Real:
    """log(1 + x), times a quotient that undoes the rounding of 1 + x."""
    u = x + 1
    return choose(u.equals(1), x, choose(u < math.inf, log(u) * (x / (u - 1)), u))


def erf(x: Real) -> Real:
    size, square = abs(x), x * x
    taylor = [(-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(18)]
    near = x * polynomial(square, taylor) * (2 / math.sqrt(math.pi))
    fit = scaled_erfc()
    offset, scale = map(float, fit.mapparms())
    tail = exp(square * -1) * polynomial(Real(scale) / (size + 2) + offset, list(fit.coef))
    far = choose(size > ERF_SATURATES, 1, Real(1) - tail)
    return choose(size < 1, near, far.with_sign_of(x))


@functools.cache
def scaled_erfc() -> np.polynomial.Polynomial:
    """exp(x^2) erfc(x) from 1 on, as a polynomial in 1 / (x + 2)."""
    domain = [1 / (ERF_SATURATES + 2), 1 / 3]
    exact = np.vectorize(lambda u: math.exp((1 / u - 2) ** 2) * math.erfc(1 / u - 2))
    fit = np.polynomial.Chebyshev.interpolate(exact, 15, domain)
    return np.polynomial.Polynomial(np.polynomial.chebyshev.cheb2poly(fit.coef), domain)


EXPANSIONS: dict[type, Callable[[Real], Real]] = {
    mlir_math.ExpOp: exp,
    mlir_math.ExpM1Op: expm1,
    mlir_math.LogOp: log,
    mlir_math.Log1pOp: log1p,
    mlir_math.TanhOp: tanh,
    mlir_math.ErfOp: erf,
}
