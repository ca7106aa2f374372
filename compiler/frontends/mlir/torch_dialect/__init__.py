"""From the torch dialect to linalg: IREE's lowering, less the ops that padc lowers itself."""

import re

from iree.compiler import ir

from padc.dialects import dma
from padc.dialects.diagnostics import IRError, source_line
from padc.frontends.mlir import entry
from padc.frontends.mlir.torch_dialect import convolutions, fills, pads, unsigned
from padc.frontends.onnx.ops import operators
from padc.frontends.primitives import recurrences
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


# The ATen ops that padc lowers itself on this route, or whose lowering by IREE its tests check.
VOUCHED = re.compile(
    r"(reflection|replication)_pad[123]d(_backward)?|pad|constant_pad_nd|conv2d|convolution(_backward)?"
    r"|linear|mm|addmm|matmul|add|sub|mul|relu|sigmoid|tanh|max_pool2d|clone|cat|stack"
    r"|view|reshape|flatten|(un)?squeeze|t|transpose|permute|slice|select|split|chunk"
)


def lower(module: ir.Module) -> None:
    """Leave linalg on tensors, with a `func.func @main`."""
    to_linalg(module)
    entry.make_main(module)


def warn_of_unvouched(module: ir.Module) -> None:
    """Name each kind of ATen op that is not among the `VOUCHED`, where it first stands."""
    places: dict[str, str] = {}
    for op in edit.find_named(module.operation, "torch.aten."):
        gives_tensor = any("tensor" in str(kind) for kind in op.results.types)
        if gives_tensor and not VOUCHED.fullmatch(op.name.split(".")[2]):
            places.setdefault(op.name.removeprefix("torch."), source_line(op.location))
    for name, place in places.items():
        warn_unvouched(name, place)


def to_linalg(module: ir.Module) -> None:
    unvouched = []
    if operators.operators_in(module):
        unvouched = operators.capture(module)
        kept = ",".join(KEPT)
        edit.run_upstream(
            module.operation, f"torch-onnx-to-torch-backend-pipeline{{backend-legal-ops={kept}}}"
        )
    unsigned.widen(module)
    pads.capture(module)
    convolutions.capture(module)
    fills.capture(module)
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
