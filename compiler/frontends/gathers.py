"""Keeps a lookup within its table, where the index comes from the model's inputs.

Device code cannot raise, and IREE drops its assertions. As in JAX, a bad index reads NaN.

                                    %cell = tensor.extract %table[minui(%i, size - 1)]
%y = tensor.extract %table[%i]  ->  %y = arith.select (%i <u size), %cell, NaN
"""

import math

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from padc.frontends import sizes
from padc.passes.support import edit, index
from padc.passes.support.index import Condition


def bound_indices(module: ir.Operation) -> None:
    for op in edit.find(module, tensor.ExtractOp, host_only=True):
        indices = op.indices if sizes.in_scalar_code(op) else []
        if axes := [axis for axis, at in enumerate(indices) if follows_inputs(at)]:
            with ir.InsertionPoint(op), op.location:
                edit.replace(op, bounded(op, axes))


def bounded(op: tensor.ExtractOp, axes: list[int]) -> ir.Value:
    """An integer has no NaN, so it is the last of its axis."""
    indices = list(op.indices)
    inside: list[Condition] = []
    for axis in axes:
        last = (sizes.extent(op.tensor, axis) - 1).value
        inside.append(arith.cmpi(arith.CmpIPredicate.ule, indices[axis], last))
        indices[axis] = arith.minui(indices[axis], last)
    cell = tensor.extract(op.tensor, indices)
    if not isinstance(cell.type, ir.FloatType):
        return cell
    return arith.select(index.all_of(*inside), cell, arith.constant(cell.type, math.nan))


def follows_inputs(value: ir.Value) -> bool:
    """Whether `value` may depend on more than constants, sizes and a kernel's own position."""
    waiting, seen = [value], {value}
    while waiting:
        owner, sources = (value := waiting.pop()).owner, []
        if isinstance(value, ir.BlockArgument):
            if isinstance(owner.owner, linalg.GenericOp):
                sources = [owner.owner.operands[value.arg_number]]
            elif not isinstance(owner.owner, tensor.GenerateOp | tensor.PadOp):
                return True
        elif not isinstance(owner, tensor.DimOp):
            sources = [x for op in edit.find(owner, ir.OpView) for x in op.operands]
        waiting += set(sources) - seen
        seen.update(sources)
    return False
