"""What the hook does with a module: padc's usual steps, keeping the functions as they are named."""

from collections.abc import Callable

from iree.compiler import ir
from iree.compiler.dialects import flow, util

from padc import frontends, pipeline, targets
from padc.dialects import dma
from padc.dialects.diagnostics import listen_to_remarks, source_line
from padc.frontends import make_safe, mlir
from padc.frontends.mlir import torch_dialect
from padc.frontends.program import reporting
from padc.iree import backend
from padc.options import Options
from padc.passes.support import edit, reflection
from padc.runtime.signature import MAIN, Kernel, Manifest
from padc.runtime.snitch.host import FROM_PLUGIN
from padc.targets.target import record_cpu

# IREE's own way to linalg, for the dialects that padc has no front end for.
INPUT_PIPELINES = {
    ("stablehlo.", "chlo.", "vhlo."): "iree-stablehlo-input-transformation-pipeline",
    ("tosa.",): "iree-tosa-input-transformation-pipeline",
}
Listener = Callable[[ir.Location, str], None]


def lower(module: ir.Module, options: Options) -> tuple[ir.Module, list[str]]:
    """`module` with its dispatches formed, and a line for each one and for each declined op."""
    declined: list[str] = []

    def on_remark(location: ir.Location, text: str) -> None:
        declined.append(f"padc.declined {source_line(location)}: {text}")

    to_linalg(module)
    if targets.get(options.target).offload:
        formed, kernels = lower_to_artifact(module, options, on_remark)
    else:
        run_steps(module, options, on_remark)
        formed = backend.form_dispatches(module, backend.FLAGS)
        kernels = list(map(backend.kernel_of, edit.find(formed.operation, flow.DispatchOp)))
    return formed, [f"{kernel.by}.{kernel.name}" for kernel in kernels] + declined


def run_steps(module: ir.Module, options: Options, on_remark: Listener) -> None:
    listen_to_remarks(module.context, on_remark)
    record_cpu(module.operation, options.cpu)
    pipeline.run(module, options.target)
    if "hal.device.targets" in module.operation.attributes:
        forget_device(module)


def lower_to_artifact(
    module: ir.Module, options: Options, on_remark: Listener
) -> tuple[ir.Module, list[Kernel]]:
    """For a device that only padc's runtime can drive, the module gets `main` and a manifest."""
    program = frontends.import_model(mlir.MlirSource(edit.bytecode_of(module.operation), "model"))
    with reporting(program.module.context):
        run_steps(program.module, options, on_remark)
    formed = backend.prepare(program, options.target, backend.FLAGS)
    main = ir.SymbolTable(formed.operation)[MAIN]
    with formed.context:
        reflection.add(main, {FROM_PLUGIN: ""})
    return formed, Manifest.from_reflection(reflection.read(main)).kernels


def to_linalg(module: ir.Module) -> None:
    mlir.require_known_ops(module)
    dma.verify(module.operation)
    if edit.find_named(module.operation, "torch."):
        torch_dialect.warn_of_unvouched(module)
        torch_dialect.to_linalg(module)
    for prefixes, name in INPUT_PIPELINES.items():
        if edit.find_named(module.operation, *prefixes):
            edit.run_upstream(module.operation, name)
    make_safe(module)


def forget_device(module: ir.Module) -> None:
    """Drop the device of the flags: the module has named one that IREE has no flag for."""
    for op in edit.find(module.operation, util.GlobalOp):
        if str(op.attributes["type"]) == "!hal.device":
            edit.erase(op)
    del module.operation.attributes["stream.affinity.default"]
