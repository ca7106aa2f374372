"""IREE's share of the work: the ops that padc left, LLVM, the host code and the `.vmfb`.

IREE runs as the `iree-compile` of its wheel, because some of the flags are global to a process.
"""

import io
import os
import re

from iree.compiler import ir, tools

from padc import entry_points, targets
from padc.dialects import dma
from padc.errors import Error
from padc.frontends.program import Program, find, reporting
from padc.runtime.signature import MAIN, Kernel, Manifest

FLAGS = [
    "--iree-input-demote-f64-to-f32=false",
    "--iree-input-demote-i64-to-i32=false",
    "--iree-opt-const-eval=false",  # it compiles every constant expression a second time
    "--iree-flow-inline-constants-max-byte-length=0",  # llvm-cpu fails on an inline bf16 constant
]


def compile(program: Program, target: str, dump_to: str | os.PathLike[str] | None = None) -> bytes:
    """The `.vmfb` of `program`, which holds nothing that stock IREE does not know."""
    flags = [*FLAGS, *targets.iree_flags(target)]
    if dump_to is not None:
        flags.append(f"--iree-hal-dump-executable-intermediates-to={dump_to}")
        flags.append(f"--iree-hal-dump-executable-binaries-to={dump_to}")
    # The dispatches are final after the flow phase, so that is where they are listed.
    flow = run_iree(program.module, *flags, "--compile-to=flow", "--emit-mlir-bytecode")
    with reporting(dma.new_context()):
        module = ir.Module.parse(flow)
        main = ir.SymbolTable(module.operation)[MAIN]
        entry_points.add_main_into(main, program.signature)
        manifest = Manifest(target, program.signature, kernels(main))
        reflection = {entry.name: entry.attr for entry in main.attributes["iree.reflection"]}
        reflection |= {k: ir.StringAttr.get(v) for k, v in manifest.to_reflection().items()}
        main.attributes["iree.reflection"] = ir.DictAttr.get(reflection)
    return run_iree(module, *flags, "--compile-from=flow")


def kernels(function: ir.OpView) -> list[Kernel]:
    found = []
    for dispatch in find(function, "flow.dispatch"):
        executable, *_, export = dispatch.attributes["entry_points"][0].value
        ours = executable.startswith("padc_")
        found.append(Kernel(executable, "padc") if ours else Kernel(export, "iree"))
    return found


def run_iree(module: ir.Module, *flags: str) -> bytes:
    bytecode = io.BytesIO()
    module.operation.write_bytecode(bytecode)
    try:
        return tools.compile_str(bytecode.getvalue(), input_type="none", extra_args=flags)
    except tools.CompilerToolError as error:
        first = re.search(r"^.*\berror: .*$", str(error), re.MULTILINE | re.IGNORECASE)
        cause = first[0] if first else "iree-compile crashed"
        raise Error(f"IREE cannot compile the model: {cause}") from error
