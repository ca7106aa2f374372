"""Casts from i64 to f64, which on rv32 go through memory.

LLVM's way is two integer stores and an `fld`. The FPU has a port to memory of its own, so on the
cluster that load can overtake the stores.
"""

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, memref

from padc.codegen.memory import Buffer
from padc.passes.support import edit, index
from padc.targets.snitch import instructions


def lower(function: ir.OpView) -> None:
    """Rewrite those casts in `function` as assembly whose accesses stay in order."""
    f64, i32 = ir.F64Type.get(), ir.IntegerType.get_signless(32)
    casts = [op for op in edit.find(function, arith.BitcastOp) if op.result.type == f64]
    if not casts:
        return
    with ir.InsertionPoint.at_block_begin(function.entry_block):
        # Two words on the stack. The low half of the first stays zero.
        words = memref.alloca(ir.MemRefType.get([2], f64), [], [], alignment=8)
        start = instructions.address(Buffer.dense(words, [2])).cast(32)
        (scratch,) = instructions.assembly(
            ["fsd $2, 0($0)"], ["=r", "0", "f"], [start, edit.zero(f64)], [i32]
        )
    for op in casts:
        with ir.InsertionPoint(op), op.location:
            if (source := low_word_moved_up(op.in_)) is not None:
                lines, constraints = "fsw $2, 4($1)\nfld $0, 0($1)", "=f,r,f"
                operands = [source]
            else:
                lines, constraints = "sw $2, 8($1)\nsw $3, 12($1)\nfence\nfld $0, 8($1)", "=f,r,r,r"
                high = arith.shrui(op.in_, index.constant(32, op.in_.type))
                operands = [arith.trunci(i32, op.in_), arith.trunci(i32, high)]
            edit.replace(op, llvm.InlineAsmOp(f64, [scratch, *operands], lines, constraints).res)


def low_word_moved_up(bits: ir.Value) -> ir.Value | None:
    """x, if `bits` are those of the f64 x shifted left by 32. The FPU can do that alone."""
    shift = bits.owner
    if not (isinstance(shift, arith.ShLIOp) and edit.is_constant(shift.rhs)):
        return None
    cast = shift.lhs.owner
    return (
        cast.in_
        if shift.rhs.owner.value.value == 32 and isinstance(cast, arith.BitcastOp)
        else None
    )
