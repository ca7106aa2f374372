"""IREE's share of the work: the ops that padc left, LLVM, the host code and the `.vmfb`.

IREE runs as the `iree-compile` of its wheel, because some of the flags are global to a process.
"""

import io
import os
import re
from collections.abc import Sequence
from dataclasses import replace

from iree.compiler import ir, tools
from iree.compiler.dialects import arith, flow

from padc import alignment, command_list, entry_points, targets
from padc.dialects import dma
from padc.errors import Error
from padc.frontends.program import Program, find, recorded_tf32, reporting
from padc.passes.support import constants, edit
from padc.runtime.signature import MAIN, MAIN_INTO, Kernel, Manifest
from padc.targets.cpu import machine
from padc.targets.cpu.walk import add_walk

FLAGS = [
    "--iree-input-demote-f64-to-f32=false",
    "--iree-input-demote-i64-to-i32=false",
    "--iree-opt-const-eval=false",  # it compiles every constant expression a second time
    "--iree-flow-inline-constants-max-byte-length=0",  # llvm-cpu fails on an inline bf16 constant
]


class IreeError(Error):
    """`iree-compile` failed on `source`, with `flags`."""

    def __init__(self, message: str, source: bytes = b"", flags: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.source, self.flags = source, flags


def compile(program: Program, target: str, dump_to: str | os.PathLike[str] | None = None) -> bytes:
    """The `.vmfb` of `program`, which holds nothing that stock IREE does not know."""
    chosen = targets.get(target, machine.recorded_cpu(program.module.operation))
    flags = [*FLAGS, *chosen.iree_flags]
    if dump_to is not None:
        flags.append(f"--iree-hal-dump-executable-intermediates-to={dump_to}")
        flags.append(f"--iree-hal-dump-executable-binaries-to={dump_to}")
    with reporting(program.module.context):
        inline_fp8(program.module)
    # The dispatches are final after the flow phase, so that is where they are listed.
    formed = run_iree(program.module, *flags, "--compile-to=flow", "--emit-mlir-bytecode")
    with reporting(dma.new_context()):
        module = ir.Module.parse(formed)
        main = ir.SymbolTable(module.operation)[MAIN]
        for dispatch in edit.find(module.operation, flow.DispatchOp):
            if kernel_of(dispatch).by == "padc":
                alignment.align_buffers(dispatch)
        signature = replace(program.signature, unread=unread_inputs(main))
        offload = chosen.offload
        if offload is None:
            entry_points.add_main_into(main, signature)
        found = [kernel_of(dispatch) for dispatch in find(main, "flow.dispatch")]
        prefixes = tuple(f"padc_{kind}" for kind in recorded_tf32(program.module))
        tf32 = target == "cuda" and any(kernel.name.startswith(prefixes) for kernel in found)
        needs = machine.needs(chosen.cpu) if chosen.cpu else None
        manifest = Manifest(target, signature, found, tf32, needs)
        reflection = {entry.name: entry.attr for entry in main.attributes["iree.reflection"]}
        reflection |= {k: ir.StringAttr.get(v) for k, v in manifest.to_reflection().items()}
        main.attributes["iree.reflection"] = ir.DictAttr.get(reflection)
        if offload:
            offload.link(module, dump_to)
    if MAIN_INTO not in ir.SymbolTable(module.operation):
        return run_iree(module, *flags, "--compile-from=flow")
    # Once the kernels are translated, the size of every launch is known. From here on the module
    # travels as text, because bytecode drops the weights that IREE has packed.
    translated = run_iree(module, *flags, "--compile-from=flow", "--compile-to=executable-targets")
    with reporting(dma.new_context()):
        module = ir.Module.parse(translated)
        if command_list.record(module) and target == "cpu":
            add_walk(module)
    return run_iree(module, *flags, "--compile-from=executable-targets", as_text=True)


def inline_fp8(module: ir.Module) -> None:
    """IREE cannot write a resource of 8-bit floats to the `.vmfb`, but can a dense attribute."""
    for op in edit.find(module.operation, arith.ConstantOp, host_only=True):
        element = edit.element_of(op.type)
        is_fp8 = isinstance(element, ir.FloatType) and element.width == 8
        if is_fp8 and constants.is_resource(op.value):
            bits = constants.read_bits(op.result)
            op.attributes["value"] = ir.DenseElementsAttr.get(bits, type=op.type)


def unread_inputs(main: ir.OpView) -> tuple[int, ...]:
    arguments = main.regions[0].blocks[0].arguments
    return tuple(number for number, argument in enumerate(arguments) if not edit.users(argument))


def kernel_of(dispatch: ir.OpView) -> Kernel:
    executable, *_, export = dispatch.attributes["entry_points"][0].value
    return Kernel(executable, "padc") if executable.startswith("padc_") else Kernel(export, "iree")


def run_iree(module: ir.Module, *flags: str, as_text: bool = False) -> bytes:
    source = io.BytesIO()
    if as_text:
        module.operation.print(file=source, binary=True, enable_debug_info=True)
    else:
        module.operation.write_bytecode(source)
    try:
        return tools.compile_str(source.getvalue(), input_type="none", extra_args=flags)
    except tools.CompilerToolError as error:
        first = re.search(r"^.*\berror: .*$", str(error), re.MULTILINE | re.IGNORECASE)
        cause = first[0] if first else "iree-compile crashed"
        message = f"IREE cannot compile the model: {cause}"
        raise IreeError(message, source.getvalue(), ["--iree-input-type=none", *flags]) from error
