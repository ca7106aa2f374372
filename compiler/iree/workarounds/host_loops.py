"""Mends the loops and branches of the host code, before IREE gives their tensors memory.

- IREE packs several tensors into one allocation, and forgets the offset of one that an `scf` op
  carries, which then reads its neighbour. Such ops become blocks, whose arguments keep theirs.
- IREE may find late that a carried size is constant, and leave a `tensor.cast` that it refuses.
"""

from iree.compiler import ir
from iree.compiler.dialects import scf, tensor, util

from padc.passes.support import edit


def mend(module: ir.Module) -> None:
    """`module` is past IREE's flow phase, so that its functions hold only host code."""
    for function in module.body.operations:
        if not isinstance(function, util.FuncOp):
            continue
        if edit.find(function, tensor.CastOp):
            edit.run_upstream(function, "iree-flow-convert-to-flow")
        if edit.find(function, (scf.ForOp, scf.IfOp, scf.WhileOp)):
            edit.run_upstream(function, "convert-scf-to-cf")
