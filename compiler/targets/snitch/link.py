"""The cluster's kernels become one rv32 ELF file, which host code launches through an import."""

import os

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import flow, func, hal, memref, util

from padc.errors import Error
from padc.iree.iree_compile import run_iree
from padc.passes.support import edit, index, reflection
from padc.runtime import files
from padc.runtime.signature import MAIN
from padc.runtime.snitch import abi, elf, host
from padc.runtime.snitch.schedule import CONSTANTS, SCHEDULE
from padc.targets.snitch import startup
from padc.targets.snitch.schedule import Scheduler, size_of

ELF = "snitch.elf"
FLAGS = [
    "--compile-mode=hal-executable",
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-triple=riscv32-unknown-elf",
    "--iree-llvmcpu-target-cpu=generic-rv32",
    "--iree-llvmcpu-target-cpu-features=+m,+a,+f,+d",
    "--iree-llvmcpu-target-abi=ilp32d",
    # LLVM knows no latencies of this core, and would undo the order that the lowering has chosen.
    "--enable-misched=false",
    "--pre-RA-sched=source",
]
ADD_TO_SP = 0x10113  # `addi sp, sp`, less its immediate
IMPORTS = {
    host.BIND: "(!hal.buffer_view) -> ()",
    host.LAUNCH: "(!util.buffer, !util.buffer, i64, i64) -> !hal.buffer",
}


def link(module: ir.Module, dump_to: str | os.PathLike[str] | None) -> None:
    """Take padc's executables out of `module`, and launch them where it dispatches them.

    %y, %l1 = flow.dispatch @kernel(%x)    ->    call @snitch.bind(export %x)
                                                 %y = import call @snitch.launch(elf, "kernel", ..)

    The same launches are recorded as a schedule, from which the runtime can link a program.
    """
    main = ir.SymbolTable(module.operation)[MAIN]
    scheduler = Scheduler(main)
    reflection.add(main, {SCHEDULE: scheduler.schedule.to_json()})
    found = edit.find(module.operation, hal.ExecutableSourceOp)
    executables = {op.sym_name.value: op for op in found if op.sym_name.value.startswith("padc_")}
    if scheduler.schedule.host_ops and not executables:
        return
    with ir.InsertionPoint(module.body):
        file = run_iree(merged([*executables.values(), startup.build()]), *FLAGS)
    require_small_frames(file)
    if dump_to is not None:
        files.write(files.make_folder(dump_to) / ELF, file)
    with ir.InsertionPoint.at_block_begin(module.body):
        for name, kind in IMPORTS.items():
            signature = ir.TypeAttr.get(ir.Type.parse(kind))
            util.FuncOp(f"{host.MODULE}.{name}", signature, sym_visibility="private")
    code = ir.DenseElementsAttr.get(np.frombuffer(file, np.int8))
    for dispatch in edit.find(module.operation, flow.DispatchOp):
        if (name := dispatch.entry_points[0].value[0]) in executables:
            with ir.InsertionPoint(dispatch), dispatch.location:
                edit.replace(dispatch, launch(dispatch, code, name))
    if not scheduler.schedule.host_ops:
        with ir.InsertionPoint(module.body):
            export_constants(code, scheduler.constants)


def require_small_frames(file: bytes) -> None:
    """Refuse a kernel that would overrun its stack, and so write to another core's unnoticed."""
    (text,) = (each for each in elf.Reader(file).sections if each.flags & elf.HOLDS_CODE)
    words = np.frombuffer(file, np.int32, text.size // 4, text.offset)
    frame = -int((words[words & 0xFFFFF == ADD_TO_SP] >> 20).min(initial=0))
    if frame > abi.FRAME_BYTES:
        needs = f"needs {frame} bytes of stack, but a core has {abi.FRAME_BYTES}"
        raise Error(
            f"a kernel for snitch {needs}: its elementwise ops hold too many values at once"
        )


def merged(executables: list[hal.ExecutableSourceOp]) -> ir.Module:
    """A new module, to which the first executable moves with the functions of all."""
    module, (first, *rest) = ir.Module.create(), executables
    *_, inner, _ = first.body.blocks[0].operations
    for ordinal, executable in enumerate(rest, 1):
        for export in edit.find(executable, hal.ExecutableExportOp):
            export.attributes["ordinal"] = ir.IntegerAttr.get(ir.IndexType.get(), ordinal)
            export.move_before(inner)
        for symbol in edit.find(executable, (func.FuncOp, memref.GlobalOp)):
            inner.regions[0].blocks[0].append(symbol)
        edit.erase(executable)
    first.attributes["sym_name"] = ir.StringAttr.get(host.MODULE)
    first.attributes["sym_visibility"] = ir.StringAttr.get("public")
    module.body.append(first)
    return module


def launch(dispatch: flow.DispatchOp, code: ir.Attribute, kernel: str) -> ir.Value:
    view, data = ir.Type.parse("!hal.buffer_view"), ir.Type.parse("!util.buffer")
    for argument in dispatch.arguments:
        call(host.BIND, hal.tensor_export(view, argument, argument.type, []))
    constants = [util.buffer_constant(x, results=[data]) for x in (code, ir.StringAttr.get(kernel))]
    sizes = [index.constant(size_of(x), ir.IntegerType.get_signless(64)) for x in dispatch.results]
    result = dispatch.results[0].type
    return hal.tensor_import(result, call(host.LAUNCH, *constants, *sizes).result, result, [])


def export_constants(code: ir.Attribute, constants: list[ir.Value]) -> None:
    """Add the entry point that gives the runtime what goes into a program."""
    view, data = ir.Type.parse("!hal.buffer_view"), ir.Type.parse("!util.buffer")
    kind = ir.TypeAttr.get(ir.FunctionType.get([], [data, *[view] * len(constants)]))
    function = util.FuncOp(CONSTANTS, kind, sym_visibility="public")

    def remade(value: ir.Value) -> ir.Value:
        return edit.copy_op(value.owner, list(map(remade, value.owner.operands))).results[0]

    with ir.InsertionPoint(function.body.blocks.append()):
        views = [hal.tensor_export(view, remade(value), value.type, []) for value in constants]
        util.return_([util.buffer_constant(code, results=[data]), *views])


def call(name: str, *operands: ir.Value) -> ir.OpView:
    results = ir.Type.parse(IMPORTS[name]).results
    return util.CallOp(results, f"{host.MODULE}.{name}", list(operands))
