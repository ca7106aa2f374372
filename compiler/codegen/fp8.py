"""Casts from and to 8-bit floats as integer arithmetic, for a kernel's scalars and vectors.

LLVM has no such types. IREE's stand-in for the cpu gets NaN and overflow wrong, and it has none
for cuda.
"""

from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith

from padc.passes.support import edit

MANTISSA_BITS, BIAS, INFINITY = 23, 127, 0x7F800000  # of f32
SIGN, NAN = 0x80, 0x7F  # of both formats
MOVES = ("arith.bitcast", "arith.constant", "arith.select")


@dataclass(frozen=True)
class Format:
    mantissa_bits: int
    bias: int
    overflow: int  # the first bit pattern that is not finite

    @property
    def dropped_bits(self) -> int:
        return MANTISSA_BITS - self.mantissa_bits

    @property
    def smallest(self) -> float:
        return 2.0 ** (1 - self.bias - self.mantissa_bits)


FORMATS = {"f8E4M3FN": Format(3, 7, NAN), "f8E5M2": Format(2, 15, 0x7C)}


def is_used_in(kernel: ir.OpView) -> bool:
    """A kernel has far fewer ops than its lowering, which is not worth a walk if it has none."""
    values = (x for op in edit.find(kernel, ir.OpView) for x in [*op.operands, *op.results])
    return any(map(format_of, values))


def expand(root: ir.Operation | ir.OpView) -> None:
    """Make all arithmetic in `root` that takes or gives an 8-bit float work in f32."""
    for op in edit.find(root, ir.OpView):
        name = op.operation.name
        computes = name.startswith(("arith.", "math.")) and name not in MOVES
        if computes and any(map(format_of, [*op.operands, *op.results])):
            with ir.InsertionPoint(op), op.location:
                edit.replace(op, in_f32(op))


def in_f32(op: ir.OpView) -> ir.Value:
    operands = [widen(value) if format_of(value) else value for value in op.operands]
    kind = like(op.result, ir.F32Type.get()) if format_of(op.result) else op.result.type
    if isinstance(op, arith.ExtFOp | arith.TruncFOp):
        result = edit.convert_float(operands[0], kind)
    else:
        result = edit.copy_op(op, operands).result
        result.set_type(kind)
    return narrow(result, op.result.type) if format_of(op.result) else result


def widen(value: ir.Value) -> ir.Value:
    form, f32 = FORMATS[str(edit.element_of(value.type))], like(value, ir.F32Type.get())
    byte = arith.extui(like(value, integer(32)), arith.bitcast(like(value, integer(8)), value))
    size = arith.andi(byte, number(byte, NAN))
    moved = arith.shli(size, number(byte, form.dropped_bits))
    bits = arith.addi(moved, number(byte, BIAS - form.bias << MANTISSA_BITS))
    bits = arith.select(below(size, form.overflow), bits, arith.ori(moved, number(byte, INFINITY)))
    steps = arith.sitofp(f32, size)
    subnormal = arith.bitcast(byte.type, arith.mulf(steps, number(steps, form.smallest)))
    bits = arith.select(below(size, 1 << form.mantissa_bits), subnormal, bits)
    sign = arith.shli(arith.andi(byte, number(byte, SIGN)), number(byte, 24))
    return arith.bitcast(f32, arith.ori(bits, sign))


def narrow(value: ir.Value, kind: ir.Type) -> ir.Value:
    """Round an f32 to the nearest, and ties to even."""
    form = FORMATS[str(edit.element_of(kind))]
    bits = arith.bitcast(like(value, integer(32)), value)
    size, dropped = arith.andi(bits, number(bits, 2**31 - 1)), number(bits, form.dropped_bits)
    odd = arith.andi(arith.shrui(size, dropped), number(bits, 1))
    offset = (1 << form.dropped_bits - 1) - 1 - (BIAS - form.bias << MANTISSA_BITS)
    byte = arith.shrui(arith.addi(arith.addi(size, odd), number(bits, offset)), dropped)
    # The last place of this number is the smallest step, so adding it does the rounding.
    anchor = number(value, form.smallest * 2**MANTISSA_BITS)
    rounded = arith.addf(arith.bitcast(value.type, size), anchor)
    subnormal = arith.subi(*(arith.bitcast(bits.type, each) for each in (rounded, anchor)))
    byte = arith.select(below(size, BIAS + 1 - form.bias << MANTISSA_BITS), subnormal, byte)
    byte = arith.minui(byte, number(bits, form.overflow))
    byte = arith.select(below(size, INFINITY + 1), byte, number(bits, NAN))
    sign = arith.andi(arith.shrui(bits, number(bits, 24)), number(bits, SIGN))
    return arith.bitcast(kind, arith.trunci(like(value, integer(8)), arith.ori(byte, sign)))


def format_of(value: ir.Value) -> Format | None:
    return FORMATS.get(str(edit.element_of(value.type)))


def integer(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def like(model: ir.Value, element: ir.Type) -> ir.Type:
    """`element`, with as many lanes as `model`."""
    is_vector = isinstance(model.type, ir.VectorType)
    return ir.VectorType.get(model.type.shape, element) if is_vector else element


def number(model: ir.Value, constant: float) -> ir.Value:
    """`constant` in the type of `model`."""
    width = model.type.shape[0] if isinstance(model.type, ir.VectorType) else 1
    return edit.splat(arith.constant(edit.element_of(model.type), constant), width)


def below(value: ir.Value, bound: int) -> ir.Value:
    return arith.cmpi(arith.CmpIPredicate.ult, value, number(value, bound))
