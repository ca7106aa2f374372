"""Replaces the scalar ops that IREE gets wrong far from zero, or lacks, by padc's own forms."""

from collections.abc import Callable
from math import log

from iree.compiler import ir
from iree.compiler.dialects import arith, math

from padc.frontends.primitives import arithmetic, functions, special, trigonometry
from padc.frontends.primitives.dtypes import DTYPES
from padc.frontends.primitives.scalar import Scalar
from padc.passes.support import edit

REWRITES: dict[type, Callable[..., Scalar]] = {
    arith.RemFOp: arithmetic.fmod,
    math.AcosOp: functions.acos,
    math.AcoshOp: functions.acosh,
    math.AsinOp: functions.asin,
    math.AsinhOp: functions.asinh,
    math.AtanOp: functions.atan,
    math.Atan2Op: functions.atan2,
    math.AtanhOp: functions.atanh,
    math.CosOp: trigonometry.cos,
    math.CoshOp: functions.cosh,
    math.ErfcOp: special.erfc,
    math.Log10Op: lambda x: functions.log(x) / log(10),
    math.Log2Op: functions.log2,
    math.PowFOp: functions.power,
    math.SinOp: trigonometry.sin,
    math.SinhOp: functions.sinh,
    math.TanOp: trigonometry.tan,
}


def rewrite(module: ir.Operation) -> None:
    kinds = tuple(REWRITES)
    if any(isinstance(op.result.type, ir.RankedTensorType) for op in edit.find(module, kinds)):
        edit.run_upstream(module, "convert-elementwise-to-linalg")
    for op in edit.find(module, kinds, host_only=True):
        if str(op.result.type) in DTYPES:
            with ir.InsertionPoint(op), op.location:
                edit.replace(op, REWRITES[type(op)](*map(scalar_of, op.operands)).value)


def scalar_of(value: ir.Value) -> Scalar:
    """A constant is known as one, so that a square is a product."""
    x, owner = Scalar(value), value.owner
    return Scalar.of(owner.value.value, x.dtype) if isinstance(owner, arith.ConstantOp) else x
