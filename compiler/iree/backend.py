"""IREE's share of the work: the ops that padc left, LLVM, the host code and the `.vmfb`."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, util

from padc import cache, targets
from padc.dialects import dma
from padc.frontends.program import Program, recorded_tf32, reporting
from padc.iree import call_plan, command_list, entry_points, executables, host_program, vmfb
from padc.iree.executables import UNVERIFIED
from padc.iree.iree_compile import run_iree, run_phases
from padc.iree.workarounds import (
    alignment,
    empty_launches,
    fused_gathers,
    host_loops,
    ownership,
    sliced_gathers,
)
from padc.passes.support import constants, edit, reflection
from padc.runtime.signature import MAIN, MAIN_INTO, Kernel, Manifest
from padc.support import fingerprint
from padc.targets.cpu import machine
from padc.targets.cpu.walk import add_walk

FLAGS = [
    "--iree-input-demote-f64-to-f32=false",
    "--iree-input-demote-i64-to-i32=false",
    "--iree-opt-const-eval=false",  # it compiles every constant expression a second time
    "--iree-flow-inline-constants-max-byte-length=0",  # llvm-cpu fails on an inline bf16 constant
]


@dataclass(frozen=True)
class Declared:
    """The kernels that a program only declares."""

    # Waits for their code, and gives it as `executables.define` takes it.
    code: Callable[[], Mapping[str, bytes]] = dict
    # A digest of them, the compiler and the device. Without it, the cache is not used.
    digest: str | None = None


def compile(
    program: Program,
    target: str,
    dump_to: str | os.PathLike[str] | None = None,
    declared: Declared | None = None,
) -> memoryview:
    """The `.vmfb` of `program`, which holds nothing that stock IREE does not know.

    This uses the program up, to free its weights.
    """
    with reporting(program.module.context), constants.outside(program.weights):
        constants.move_outside(program.module.operation)
    declared, key = declared or Declared(), None
    if declared.digest:
        text = program.module.operation.get_asm(binary=True)
        key = fingerprint.digest([declared.digest, text, repr(program.signature)])
    if not (weightless := cache.load(cache.MODULES, key)):
        weightless = compile_weightless(program, target, dump_to, declared)
        cache.store(cache.MODULES, key, weightless)
    return vmfb.insert_weights(weightless, program.weights)


def compile_weightless(
    program: Program, target: str, dump_to: str | os.PathLike[str] | None, declared: Declared
) -> bytes:
    """A `.vmfb` that has a mark in place of each weight."""
    chosen = targets.of(program.module.operation, target)
    on_cpu, is_static = chosen.cpu, all(value.static for value in program.signature.inputs)
    has_open_sizes = chosen.fusion.open_sizes and not is_static
    module, flags = translate_all(program, target, dump_to, declared)
    with reporting(module.context):
        # Once the kernels are translated, the size of every launch is known.
        if MAIN_INTO in ir.SymbolTable(module.operation):
            is_listed = command_list.record(module)
        else:
            is_listed = bool(has_open_sizes) and call_plan.record(module)
            if chosen.fusion.open_sizes and not is_listed:
                is_listed = host_program.record(module)
        if is_listed and on_cpu:
            add_walk(module)
        vmfb.mark_weights(module)
    return run_iree(module, *flags, "--compile-from=executable-targets", UNVERIFIED)


def translate_all(
    program: Program, target: str, dump_to: str | os.PathLike[str] | None, declared: Declared
) -> tuple[ir.Module, list[str]]:
    """A new module after IREE's phase `executable-targets`, and the flags for the later phases."""
    chosen = targets.of(program.module.operation, target)
    flags = [*FLAGS, *chosen.iree_flags]
    if dump_to is not None:  # The kernels are then linked, so their assembly is one file.
        flags.append(f"--iree-hal-dump-executable-intermediates-to={dump_to}")
        flags.append(f"--iree-hal-dump-executable-binaries-to={dump_to}")
    elif chosen.object_suffix:
        flags.append("--iree-hal-link-executables=false")
    module = prepare(program, target, flags, dump_to)
    has_own_kernels = any(isinstance(op, flow.ExecutableOp) for op in module.body)
    with reporting(module.context):
        verify = [] if has_own_kernels else [UNVERIFIED]
        module = run_phases(module, "flow", "executable-targets", *flags, *verify)
        if chosen.after_translation:
            chosen.after_translation(module.operation)
        executables.define(module, declared.code())
    return module, flags


def prepare(
    program: Program,
    target: str,
    flags: Sequence[str],
    dump_to: str | os.PathLike[str] | None = None,
) -> ir.Module:
    """A new module after IREE's flow phase, with an artifact's manifest and entry points."""
    chosen = targets.of(program.module.operation, target)
    with reporting(dma.new_context()):
        module = form_dispatches(program.module, flags)
        main = ir.SymbolTable(module.operation)[MAIN]
        signature = replace(program.signature, unread=unread_inputs(main))
        offload = chosen.offload
        if offload is None:
            entry_points.add_main_into(main, signature)
        found = [kernel_of(dispatch) for dispatch in edit.find(main, flow.DispatchOp)]
        prefixes = tuple(f"padc_{kind}" for kind in recorded_tf32(program.module))
        tf32 = chosen.has_tf32 and any(kernel.name.startswith(prefixes) for kernel in found)
        needs = machine.needs(chosen.cpu) if chosen.cpu else None
        manifest = Manifest(target, signature, found, tf32, needs)
        reflection.add(main, manifest.to_reflection())
        if offload and offload.link:
            offload.link(module, dump_to)
    return module


def form_dispatches(module: ir.Module, flags: Sequence[str]) -> ir.Module:
    """A new module, in the current context, after IREE's flow phase: its dispatches are final."""
    with reporting(module.context):
        inline_fp8(module)
    formed = run_phases(module, "start", "flow", *flags)
    drop_barriers(formed)
    for dispatch in edit.find(formed.operation, flow.DispatchOp):
        if kernel_of(dispatch).by == "padc":
            alignment.align_buffers(dispatch)
    fused_gathers.read_through_producers(formed)
    sliced_gathers.read_whole_tensors(formed)
    ownership.protect_borrowed(formed)
    host_loops.mend(formed)
    empty_launches.skip(formed)
    return formed


def drop_barriers(module: ir.Module) -> None:
    """Having kept tensors from being fused or hoisted, they would only split a call's commands."""
    for barrier in edit.find(module.operation, util.OptimizationBarrierOp, host_only=True):
        if [isinstance(kind, ir.RankedTensorType) for kind in barrier.results.types] == [True]:
            edit.replace(barrier, barrier.operands[0])


def inline_fp8(module: ir.Module) -> None:
    """IREE cannot write a resource of 8-bit floats to the `.vmfb`, but can a dense attribute."""
    for op in edit.find(module.operation, arith.ConstantOp, host_only=True):
        element = edit.element_of(op.type)
        is_fp8 = isinstance(element, ir.FloatType) and element.width == 8
        if is_fp8 and constants.is_resource(op.value) and constants.weight_number(op.value) is None:
            bits = constants.read_bits(op.result)
            op.attributes["value"] = ir.DenseElementsAttr.get(bits, type=op.type)


def unread_inputs(main: ir.OpView) -> tuple[int, ...]:
    arguments = main.regions[0].blocks[0].arguments
    return tuple(number for number, argument in enumerate(arguments) if not edit.users(argument))


def kernel_of(dispatch: ir.OpView) -> Kernel:
    executable, *_, export = dispatch.attributes["entry_points"][0].value
    return Kernel(executable, "padc") if executable.startswith("padc_") else Kernel(export, "iree")
