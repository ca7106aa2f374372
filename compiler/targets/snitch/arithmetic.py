"""What the cluster's FPU lacks, from what it has: no division, no library, no 64-bit integers.

f32 goes through f64. `exp`, `tanh` and the logistic function have versions with no comparison and
no integer, since the core stalls for each value that it takes from the FPU.
"""

import functools
import math
from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm
from iree.compiler.dialects import math as mlir_math

from padc.passes.graph import expand_f64_math as shared
from padc.passes.graph.expand_f64_math import Real, choose, integer
from padc.passes.support import edit
from padc.targets.snitch import instructions

ROUNDER = 1.5 * 2.0**52  # A sum with it is rounded to a whole number.
# Less the bits of a number, these are the bits of its reciprocal: within 6%, and for 0 and inf.
RECIPROCAL_GUESS, RECIPROCAL_OF_LIMIT = 0x7FDE6238 << 32, 0x7FF << 52
NEWTON_STEPS = 4
UNDERFLOW = -709  # exp of it is subnormal
HUGE = 1e308
WORD = 2.0**32
NEGATIONS = {
    int(arith.CmpFPredicate[unordered]): arith.CmpFPredicate[ordered]
    for unordered, ordered in dict(UGT="OLE", UGE="OLT", ULT="OGE", ULE="OGT", UNE="OEQ").items()
}


def expand(root: ir.OpView) -> None:
    """Rewrite the ops in `root` that the cluster cannot run."""
    for op in edit.find(root, arith.DivFOp):
        if (exponent := logistic_exponent(op)) is not None:
            in_f64(op, logistic, [exponent])
    erase_dead_arithmetic(root)
    while found := edit.find(root, tuple(FUNCTIONS)):  # One may be written with another.
        for op in found:
            in_f64(op, FUNCTIONS[type(op)], op.operands)
    for op in edit.find(root, tuple(CONVERSIONS)):
        if "i64" in (str(op.operands[0].type), str(op.result.type)):
            with ir.InsertionPoint(op), op.location:
                edit.replace(op, CONVERSIONS[type(op)](op.operands[0], op.result.type))
    for op in edit.find(root, arith.SelectOp):
        if str(op.result.type) in ("f32", "f64"):
            with ir.InsertionPoint(op), op.location:
                edit.replace(op, select(*op.operands))
    erase_dead_arithmetic(root)


def erase_dead_arithmetic(root: ir.OpView) -> None:
    for op in reversed(edit.find_named(root, "arith.", "math.")):
        if not edit.is_used(op):
            edit.erase(op)


def select(condition: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
    """The FPU's comparisons are ordered. To negate one, the core would have to wait for it."""
    comparison = condition.owner
    if isinstance(comparison, arith.CmpFOp) and comparison.predicate.value in NEGATIONS:
        ordered = NEGATIONS[comparison.predicate.value]
        with ir.InsertionPoint(comparison):
            condition = arith.cmpf(ordered, comparison.lhs, comparison.rhs)
        then, otherwise = otherwise, then
    return instructions.select(condition, then, otherwise)


def in_f64(op: ir.OpView, function: Callable[..., Real], operands: Sequence[ir.Value]) -> None:
    with ir.InsertionPoint(op), op.location:
        result = function(*(Real(edit.convert_float(x, ir.F64Type.get())) for x in operands))
        edit.replace(op, edit.convert_float(result.value, op.result.type))


def logistic_exponent(op: arith.DivFOp) -> ir.Value | None:
    """y, if `op` is 1 / (1 + exp(y))."""
    total = op.rhs.owner
    if not is_one(op.lhs) or not isinstance(total, arith.AddFOp):
        return None
    power = (total.rhs if is_one(total.lhs) else total.lhs).owner
    adds_one = is_one(total.lhs) or is_one(total.rhs)
    return power.operand if adds_one and isinstance(power, mlir_math.ExpOp) else None


def is_one(value: ir.Value) -> bool:
    return isinstance(value.owner, arith.ConstantOp) and value.owner.value.value == 1


def i32() -> ir.Type:
    return ir.IntegerType.get_signless(32)


def i64() -> ir.Type:
    return ir.IntegerType.get_signless(64)


def fma(a: Real | float, b: Real | float, c: Real | float) -> Real:
    return Real(mlir_math.fma(*(Real(x).value for x in (a, b, c))))


def negated(x: Real) -> Real:
    return Real(arith.negf(x.value))


def at_least(x: Real, bound: float) -> Real:
    """A NaN becomes `bound`, here and in `at_most`."""
    return Real(llvm.intr_maxnum(x.value, Real(bound).value))


def at_most(x: Real, bound: float) -> Real:
    return Real(llvm.intr_minnum(x.value, Real(bound).value))


def polynomial(x: Real, coefficients: Sequence[float]) -> Real:
    *lower, leading = coefficients
    return functools.reduce(lambda total, term: fma(total, x, term), lower[::-1], Real(leading))


def clamped(x: Real, low: float, high: float) -> Real:
    """`x` within bounds that are more than 2 apart. A NaN becomes an infinity.

    The two orders of clamping differ only for a NaN, and there their difference overflows.
    """
    low_first, high_first = at_most(at_least(x, low), high), at_least(at_most(x, high), low)
    return fma(low_first - high_first, HUGE, low_first)


def rounded(x: Real, scale: float) -> Real:
    """The whole number that is nearest to `x` times `scale`."""
    return fma(x, scale, ROUNDER) - ROUNDER


def power_of_two(exponent: Real) -> Real:
    """2 to a whole `exponent`. The exponent just below the normal ones gives zero.

    The low word of a sum with `ROUNDER` is the other term as an integer. Here that is the
    power's high word.
    """
    unit = 2.0 ** (shared.MANTISSA_BITS - 32)
    bits = arith.bitcast(i64(), fma(exponent, unit, ROUNDER + shared.BIAS * unit).value)
    return Real(arith.bitcast(ir.F64Type.get(), arith.shli(bits, integer(32))))


def reduced(x: Real) -> tuple[Real, Real]:
    """k and q, where exp(x) is 2^k * (1 + q). For an infinite `x`, q is NaN."""
    k = rounded(x, 1 / math.log(2))
    rest = fma(k, -shared.LN2_LOW, fma(k, -shared.LN2_HIGH, x))
    series = polynomial(rest, [1 / math.factorial(n) for n in range(1, 13)])
    return k, rest * series


def exp(x: Real) -> Real:
    """The power comes in two halves, so that each is a normal number."""
    k, q = reduced(clamped(x, -746, 710))
    half = rounded(k, 0.5)
    first, second = power_of_two(half), power_of_two(k - half)
    return fma(q, first, first) * second


def tanh(x: Real) -> Real:
    """t / (t + 2), where t is expm1(-2|x|)."""
    k, q = reduced(clamped(abs(x) * -2, UNDERFLOW, 0))
    power = power_of_two(k)
    t = fma(q, power, power - 1)
    return (t * small_reciprocal(t + 2)).with_sign_of(x)


def logistic(y: Real) -> Real:
    """1 / (1 + exp(y)), as 1 / (1 + t) or t / (1 + t), where t is exp(-|y|)."""
    k, q = reduced(clamped(negated(abs(y)), UNDERFLOW, 0))
    power = power_of_two(k)
    t = fma(q, power, power)
    numerator = llvm.intr_maxnum(t.value, Real(1).with_sign_of(negated(y)).value)
    return Real(numerator) * small_reciprocal(t + 1)


def small_reciprocal(x: Real) -> Real:
    """1 / x for x from 1 to 2, by Newton's iteration from the best linear guess."""
    return refine(x, fma(x, -8 / 17, 24 / 17))[0]


def refine(x: Real, inverse: Real) -> tuple[Real, Real]:
    """Newton's steps towards 1 / x, and the error before the last."""
    for _ in range(NEWTON_STEPS):
        error = fma(negated(x), inverse, 1)
        inverse = fma(inverse, error, inverse)
    return inverse, error


def divide(a: Real, b: Real) -> Real:
    """a / b. Both are scaled first if 1 / b would not be a normal number."""
    if (divisor := known(b.value)) is not None and 2.0**-1000 <= abs(divisor) <= 2.0**1000:
        is_power_of_two = abs(math.frexp(divisor)[0]) == 0.5
        return (
            a * (1 / divisor) if is_power_of_two else quotient(a, Real(divisor), Real(1 / divisor))
        )
    scale = choose(abs(b) < 2.0**-1000, 2.0**100, choose(abs(b) > 2.0**1000, 2.0**-100, 1))
    a, b = a * scale, b * scale
    bits = arith.bitcast(i64(), b.value)
    guess, of_limit = (
        Real(arith.bitcast(ir.F64Type.get(), arith.subi(integer(constant), bits)))
        for constant in (RECIPROCAL_GUESS, RECIPROCAL_OF_LIMIT)
    )
    inverse, error = refine(b, guess)
    return quotient(a, b, choose(abs(error) < 1, inverse, of_limit))


def known(value: ir.Value) -> float | None:
    """The number, if `value` is a constant or a widened one."""
    op = value.owner.in_.owner if isinstance(value.owner, arith.ExtFOp) else value.owner
    return op.value.value if isinstance(op, arith.ConstantOp) else None


def quotient(a: Real, b: Real, inverse: Real) -> Real:
    """The remainder of the product with `inverse` corrects its rounding."""
    rough = a * inverse
    exact = fma(fma(negated(b), rough, a), inverse, rough)
    return choose(exact.equals(exact), exact.with_sign_of(rough), rough)


def to_float(value: ir.Value, kind: ir.Type) -> ir.Value:
    high, low = (arith.trunci(i32(), x) for x in (arith.shrsi(value, integer(32)), value))
    f64 = ir.F64Type.get()
    total = fma(Real(arith.sitofp(f64, high)), WORD, Real(arith.uitofp(f64, low)))
    return edit.convert_float(total.value, kind)


def to_integer(value: ir.Value, kind: ir.Type) -> ir.Value:
    x = Real(edit.convert_float(value, ir.F64Type.get()))
    high = arith.fptoui(i32(), (abs(x) * (1 / WORD)).value)
    low = arith.fptoui(i32(), fma(Real(arith.uitofp(x.value.type, high)), -WORD, abs(x)).value)
    size = arith.ori(arith.shli(arith.extui(kind, high), integer(32)), arith.extui(kind, low))
    return arith.select(x < 0, arith.subi(integer(0), size), size)


FUNCTIONS: dict[type, Callable[..., Real]] = {
    **shared.EXPANSIONS,
    mlir_math.ExpOp: exp,
    mlir_math.TanhOp: tanh,
    arith.DivFOp: divide,
}
CONVERSIONS: dict[type, Callable[[ir.Value, ir.Type], ir.Value]] = {
    arith.SIToFPOp: to_float,
    arith.FPToSIOp: to_integer,
}
