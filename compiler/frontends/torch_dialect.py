"""From the torch dialect to linalg: IREE's lowering, with the pads taken out of its hands."""

from iree.compiler import ir

from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.frontends import entry, torch_pads
from padc.frontends.program import find, run_passes


def lower(module: ir.Module) -> None:
    torch_pads.capture(module)
    run_passes(module, "torch-to-iree{emit-async-entry-points=false}")
    for op in find(module.operation, "torch.aten.", "torch.operator"):
        raise IRError(op, "has no lowering to linalg")
    entry.make_main(module)
    dma.verify(module.operation)
