"""NVIDIA's approximate instructions, for results that do not need the exact ones."""

from collections.abc import Callable
from functools import reduce
from math import e, isclose, log2, pi, sqrt

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, math

from padc.passes.support import edit
from padc.passes.support.edit import f32
from padc.targets.gpu.rewrites import by_lanes, replace_in_f32, scalar

# erf(x / √2) is tanh(x * p(x²)) to within 1e-4, and a GELU to within 3e-5, with these coefficients
# of p. They are a minimax fit. Past `ERF_SATURATES`, tanh is 1 and p would turn round.
ERF_AS_TANH = 0.79756984, 0.036965042, -0.00034636326
ERF_SATURATES = 36.0
# erfc(x) is t * p(t) * exp(-x²) to within 1.5e-7, for t = 1 / (1 + x * `ERFC_SCALE`) and these
# coefficients of p (Abramowitz and Stegun, 7.1.26). Below `SMALL_ERF`, erf's own series is closer.
ERFC_FACTORS = 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429
ERFC_SCALE, SMALL_ERF = 0.3275911, 2.0**-4
GELU_SCALE, GELU_CUBE = sqrt(2 / pi), 0.044715  # the constants of a GELU that is defined by tanh
DENSITY_SCALE = 1 / sqrt(2 * pi)
SMALL_EXPONENT = 2.0**-4  # Below it, exp(x) - 1 loses bits, and three terms of its series do not.


def divide_without_branches(kernel: ir.OpView) -> None:
    """Divide to within 2 ulp. An exact division branches, so two cannot overlap in one thread."""
    replace_in_f32(kernel, arith.DivFOp, lambda a, b: call("llvm.nvvm.div.full", a, b))


def approximate_exp(kernel: ir.OpView, *, flushes: bool = False) -> None:
    """Compute `exp` and `expm1` to about 17 bits, which is enough for a result of 16."""

    def exp(x: ir.Value) -> ir.Value:
        power = arith.mulf(x, f32(log2(e)))
        return normal_exp2(power) if flushes else call("llvm.nvvm.ex2.approx", power)

    def expm1(x: ir.Value) -> ir.Value:
        series = arith.mulf(x, math.fma(x, math.fma(x, f32(1 / 6), f32(0.5)), f32(1)))
        is_small = arith.cmpf(arith.CmpFPredicate.OLT, math.absf(x), f32(SMALL_EXPONENT))
        power = normal_exp2(arith.mulf(x, f32(log2(e))))
        return arith.select(is_small, series, arith.subf(power, f32(1)))

    replace_in_f32(kernel, math.ExpOp, exp)
    replace_in_f32(kernel, math.ExpM1Op, expm1)


def approximate_erf(kernel: ir.OpView) -> None:
    """Compute `erf` to about 17 bits and with no division."""

    def erf(x: ir.Value) -> ir.Value:
        size, square = math.absf(x), arith.mulf(x, x)
        t = call("llvm.nvvm.rcp.approx.ftz.f", math.fma(size, f32(ERFC_SCALE), f32(1)))
        factor = reduce(lambda total, n: math.fma(total, t, n), map(f32, reversed(ERFC_FACTORS)))
        gauss = normal_exp2(arith.mulf(square, f32(-log2(e))))
        large = math.copysign(math.fma(arith.negf(arith.mulf(factor, t)), gauss, f32(1)), x)
        small = arith.mulf(x, math.fma(square, f32(-2 / 3 / sqrt(pi)), f32(2 / sqrt(pi))))
        return arith.select(arith.cmpf(arith.CmpFPredicate.OLT, size, f32(SMALL_ERF)), small, large)

    replace_in_f32(kernel, math.ErfOp, erf)


def approximate_activations(kernel: ir.OpView) -> None:
    """Compute each activation whose result is at once rounded to 16 bits with the hardware's tanh.

    That is right to 11 bits or more. A value that stays in f32 might have its error magnified.
    """
    for op in edit.find(kernel, arith.TruncFOp):
        source, result = (edit.element_of(value.type) for value in (op.in_, op.out))
        if str(source) != "f32" or result.width != 16:
            continue
        with ir.InsertionPoint(op), op.location:
            if found := read_activation(op.in_):
                x, build = found
                op.operands[0] = by_lanes(build, x)
            elif operands := read_gelu_gradient(op.in_):
                gradient, x = operands
                op.operands[0] = arith.mulf(gradient, by_lanes(gelu_slope, x))


def read_activation(y: ir.Value) -> tuple[ir.Value, Callable[[ir.Value], ir.Value]] | None:
    """The argument of the activation that gives `y`, and how to approximate it."""
    if isinstance(y.owner, math.TanhOp):
        return y.owner.operand, tanh
    if isinstance(y.owner, math.ErfOp):
        return y.owner.operand, lambda x: erf_over_root_two(arith.mulf(x, f32(sqrt(2))))
    if (x := sigmoid_of(y)) is not None:
        return x, sigmoid
    if not isinstance(y.owner, arith.MulFOp):
        return None
    x, gate = y.owner.operands
    if edit.same(sigmoid_of(gate), x):
        return x, lambda x: gated(x, tanh(arith.mulf(x, f32(0.5))))
    odd = beside(beside(gate, arith.MulFOp, 0.5), arith.AddFOp, 1)
    if odd is None or not isinstance(odd.owner, math.ErfOp | math.TanhOp):
        return None
    if isinstance(odd.owner, math.ErfOp):
        is_gelu = edit.same(beside(odd.owner.operand, arith.MulFOp, sqrt(0.5)), x)
        return (x, lambda x: gated(x, erf_over_root_two(x))) if is_gelu else None
    return (x, gelu_by_tanh) if is_gelu_cubic(odd.owner.operand, x) else None


def read_gelu_gradient(y: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """`g` and `x`, if `y` is `g * (Φ(x) + x * φ(x))`, where Φ is the normal distribution."""
    slope = y.owner.rhs.owner if isinstance(y.owner, arith.MulFOp) else None
    if not (isinstance(slope, arith.AddFOp) and isinstance(slope.rhs.owner, arith.MulFOp)):
        return None
    x, density = slope.rhs.owner.operands
    odd = beside(beside(slope.lhs, arith.MulFOp, 0.5), arith.AddFOp, 1)
    power = beside(density, arith.MulFOp, DENSITY_SCALE)
    if odd is None or power is None:
        return None
    if not (isinstance(odd.owner, math.ErfOp) and isinstance(power.owner, math.ExpOp)):
        return None
    square = beside(power.owner.operand, arith.MulFOp, -0.5)
    if square is None or not isinstance(square.owner, arith.MulFOp):
        return None
    arguments = [*square.owner.operands, beside(odd.owner.operand, arith.MulFOp, sqrt(0.5))]
    return (y.owner.lhs, x) if all(edit.same(each, x) for each in arguments) else None


def sigmoid_of(y: ir.Value) -> ir.Value | None:
    """`x`, if `y` is `1 / (exp(-x) + 1)`."""
    if not (isinstance(y.owner, arith.DivFOp) and is_number(y.owner.lhs, 1)):
        return None
    power = beside(y.owner.rhs, arith.AddFOp, 1)
    if power is None or not isinstance(power.owner, math.ExpOp):
        return None
    negation = power.owner.operand.owner
    return negation.operand if isinstance(negation, arith.NegFOp) else None


def is_gelu_cubic(y: ir.Value, x: ir.Value) -> bool:
    """Whether `y` is `(x * x * x * 0.044715 + x) * √(2 / π)`."""
    total = beside(y, arith.MulFOp, GELU_SCALE)
    if total is None or not isinstance(total.owner, arith.AddFOp) or total.owner.rhs != x:
        return False
    power = beside(total.owner.lhs, arith.MulFOp, GELU_CUBE)
    for _ in range(2):
        if power is None or not isinstance(power.owner, arith.MulFOp) or power.owner.rhs != x:
            return False
        power = power.owner.lhs
    return edit.same(power, x)


def beside(value: ir.Value | None, kind: type, number: float) -> ir.Value | None:
    """The left operand, if `value` is the result of a `kind` whose right operand is `number`."""
    if value is None or not isinstance(value.owner, kind):
        return None
    left, right = value.owner.operands  # type: ignore[attr-defined]
    return left if is_number(right, number) else None


def is_number(value: ir.Value, number: float) -> bool:
    constant = scalar(value).owner
    is_float = isinstance(constant, arith.ConstantOp) and isinstance(constant.value, ir.FloatAttr)
    return is_float and isclose(constant.value.value, number, rel_tol=1e-7)


def gated(x: ir.Value, gate: ir.Value) -> ir.Value:
    """`x * (gate + 1) / 2`"""
    half = arith.mulf(x, f32(0.5))
    return math.fma(half, gate, half)


def erf_over_root_two(x: ir.Value) -> ir.Value:
    square = arith.minnumf(arith.mulf(x, x), f32(ERF_SATURATES))
    first, second, third = map(f32, ERF_AS_TANH)
    return tanh(arith.mulf(x, math.fma(square, math.fma(square, third, second), first)))


def gelu_slope(x: ir.Value) -> ir.Value:
    gauss = normal_exp2(arith.mulf(arith.mulf(x, x), f32(-log2(e) / 2)))
    below = math.fma(erf_over_root_two(x), f32(0.5), f32(0.5))
    return math.fma(arith.mulf(x, gauss), f32(DENSITY_SCALE), below)


def gelu_by_tanh(x: ir.Value) -> ir.Value:
    factor = math.fma(arith.mulf(x, x), f32(GELU_SCALE * GELU_CUBE), f32(GELU_SCALE))
    return gated(x, tanh(arith.mulf(x, factor)))


def sigmoid(x: ir.Value) -> ir.Value:
    """Not by tanh, so that a small result keeps its bits."""
    power = normal_exp2(arith.mulf(x, f32(-log2(e))))
    return call("llvm.nvvm.rcp.approx.ftz.f", arith.addf(power, f32(1)))


def tanh(x: ir.Value) -> ir.Value:
    return llvm.inline_asm(x.type, [x], "tanh.approx.f32 $0, $1;", "=f,f")


def normal_exp2(x: ir.Value) -> ir.Value:
    """A power of two in one instruction, which gives zero in place of a subnormal number."""
    return call("llvm.nvvm.ex2.approx.ftz", x)


def call(intrinsic: str, *operands: ir.Value) -> ir.Value:
    return llvm.CallIntrinsicOp(operands[0].type, intrinsic, list(operands), [], []).result
