"""Reads an op of the dialect `arith` as a step of `padc.runtime.integers`."""

from iree.compiler import ir
from iree.compiler.dialects import arith

from padc.runtime import integers


def is_integer(kind: ir.Type) -> bool:
    return isinstance(kind, ir.IndexType | ir.IntegerType)


def bits(kind: ir.Type) -> int:
    return getattr(kind, "width", 64)


def signed_value(op: arith.ConstantOp) -> int:
    """A true `i1` is -1."""
    return -int(bool(op.value)) if bits(op.type) == 1 else int(op.value.value)


def operator_of(op: ir.OpView) -> tuple[str, int, int] | None:
    """Its name, and the bits of its operands and of its result. None if no step can be `op`."""
    name = op.operation.name.removeprefix("arith.")
    if isinstance(op, arith.CmpIOp):
        name = arith.CmpIPredicate(op.predicate.value).name
    is_known = name in integers.SIGNED or name in integers.UNSIGNED
    if not (is_known and is_integer(op.result.type)):
        return None
    return name, bits(op.operands[-1].type), bits(op.result.type)
