"""Lowers fills of unsigned integers, which IREE folds to a constant that it then refuses."""

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from padc.frontends.mlir.torch_dialect import torch_values as values
from padc.passes.support import edit

# The number of the operand that holds the value.
FILLS = {"torch.aten.full": 1, "torch.aten.full_like": 1, "torch.aten.new_full": 2}


def capture(module: ir.Module) -> None:
    for op in edit.find_named(module.operation, *FILLS):
        if op.name in FILLS and values.is_unsigned(op.result) and values.is_static(op.result):
            number, kind = (
                values.constant(op.operands[FILLS[op.name]]),
                values.builtin_type(op.result),
            )
            if number is not None:
                with ir.InsertionPoint(op), op.location:
                    element = arith.constant(kind.element_type, int(number))
                    values.replace(
                        op, linalg.fill(element, outs=[tensor.empty(kind.shape, element.type)])
                    )
