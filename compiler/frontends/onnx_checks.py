"""Refuses the ONNX ops of which IREE would ignore a part, and so give wrong numbers."""

from iree.compiler import ir

from padc.dialects.diagnostics import IRError
from padc.frontends import torch_values as values
from padc.passes.support import edit

# An operand by its number, or an attribute by its name, and what the error calls it.
IGNORED: dict[str, dict[int | str, str]] = {
    "onnx.LSTM": {4: "sequence_lens", 7: "peepholes"},
    "onnx.RNN": {4: "sequence_lens", "clip": "clip"},
}


def require_nothing_ignored(module: ir.Module) -> None:
    for op in edit.find_named(module.operation, "torch.operator"):
        given = {number for number, x in enumerate(op.operands) if not values.is_none(x)}
        for part, what in IGNORED.get(values.name_of(op), {}).items():
            if part in given or f"torch.onnx.{part}" in op.attributes:
                raise IRError(op, f"{op.attributes['name']} has no lowering to linalg with {what}")
