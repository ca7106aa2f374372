"""From the torch dialect to linalg: IREE's lowering, less the ops that padc lowers itself."""

from iree.compiler import ir

from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.frontends import (
    entry,
    recurrences,
    torch_convolutions,
    torch_fills,
    torch_pads,
    torch_unsigned,
)
from padc.frontends.onnx_ops import operators
from padc.frontends.program import warn_unvouched
from padc.passes.support import edit

# Not decomposed on the way from ONNX: the pads, and the ops that IREE lowers whole.
KEPT = (
    "aten.pad",
    "aten.flatten.using_ints",
    "aten.unflatten.int",
    "aten.adaptive_avg_pool1d",
    "aten.adaptive_avg_pool2d",
    "aten.adaptive_max_pool1d",
)


def lower(module: ir.Module) -> None:
    """Leave linalg on tensors, with a `func.func @main`."""
    to_linalg(module)
    entry.make_main(module)


def to_linalg(module: ir.Module) -> None:
    unvouched = []
    if operators.operators_in(module):
        unvouched = operators.capture(module)
        kept = ",".join(KEPT)
        edit.run_upstream(
            module.operation, f"torch-onnx-to-torch-backend-pipeline{{backend-legal-ops={kept}}}"
        )
    torch_unsigned.widen(module)
    torch_pads.capture(module)
    torch_convolutions.capture(module)
    torch_fills.capture(module)
    recurrences.capture(module)
    for op in edit.find_named(module.operation, "torch.operator"):
        raise IRError(op, f"{op.attributes['name']} has no lowering to linalg")
    for op in edit.find_named(module.operation, "torch.aten.grid_sampler"):
        raise IRError(op, "has no lowering to linalg that is right outside the image")
    edit.erase_unused(module.operation)
    dma.verify(module.operation)
    edit.run_upstream(module.operation, "torch-to-iree{emit-async-entry-points=false}")
    for op in edit.find_named(module.operation, "torch.aten."):
        raise IRError(op, "has no lowering to linalg")
    for op_type, place in unvouched:
        warn_unvouched(op_type, place)
