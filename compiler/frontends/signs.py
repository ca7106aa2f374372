"""Keeps negative numbers from the functions that IREE computes by a logarithm.

Its power of a negative base is NaN, and its asinh and acosh of a large negative number cancel.
"""

from collections.abc import Callable
from math import inf, nan

from iree.compiler import ir
from iree.compiler.dialects import arith, math

from padc.passes.support import edit

Is = arith.CmpFPredicate


def split_off(module: ir.Operation) -> None:
    kinds = tuple(REWRITES)
    if any(isinstance(op.result.type, ir.RankedTensorType) for op in edit.find(module, kinds)):
        edit.run_upstream(module, "convert-elementwise-to-linalg")
    for op in edit.find(module, kinds, host_only=True):
        if isinstance(op.result.type, ir.FloatType):
            with ir.InsertionPoint(op), op.location:
                edit.replace(op, REWRITES[type(op)](*op.operands))


def power(x: ir.Value, y: ir.Value) -> ir.Value:
    """As C's `pow`."""
    if isinstance(y.owner, arith.ConstantOp) and y.owner.value.value % 1:
        return math.powf(x, y)  # A negative base is to give NaN.
    zero, half, one, least, undefined = (
        arith.constant(x.type, n) for n in (0.0, 0.5, 1.0, -inf, nan)
    )
    size = math.absf(x)
    is_one = arith.ori(arith.cmpf(Is.OEQ, y, zero), arith.cmpf(Is.OEQ, size, one))
    result = arith.select(is_one, one, math.powf(size, y))
    is_odd = arith.cmpf(Is.OEQ, fraction(arith.mulf(y, half)), half)
    result = arith.select(is_odd, math.copysign(result, x), result)
    is_negative = arith.andi(arith.cmpf(Is.OLT, x, zero), arith.cmpf(Is.OGT, x, least))
    is_whole = arith.cmpf(Is.OEQ, math.floor(y), y)
    return arith.select(is_negative, arith.select(is_whole, result, undefined), result)


def fraction(x: ir.Value) -> ir.Value:
    return arith.subf(x, math.floor(x))


def asinh(x: ir.Value) -> ir.Value:
    return math.copysign(math.asinh(math.absf(x)), x)


def acosh(x: ir.Value) -> ir.Value:
    is_outside = arith.cmpf(Is.OLT, x, edit.zero(x.type))
    return arith.select(is_outside, arith.constant(x.type, nan), math.acosh(x))


REWRITES: dict[type, Callable[..., ir.Value]] = {
    math.PowFOp: power,
    math.AsinhOp: asinh,
    math.AcoshOp: acosh,
}
