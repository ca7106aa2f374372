"""A lowered kernel as an IREE executable: its bindings, its grid, and the dispatches of it."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Protocol

from iree.compiler import ir
from iree.compiler.dialects import flow, func, hal

from padc.codegen.lowering import Lowering
from padc.codegen.memory import BASE_ALIGNMENT
from padc.dialects.diagnostics import IRError
from padc.passes.support import dispatch, edit, index
from padc.passes.support.index import Int
from padc.passes.support.kernel import L1_BYTES, kernels

READ_ONLY = '#hal.pipeline.binding<storage_buffer, "ReadOnly|Indirect">'
WRITTEN = "#hal.pipeline.binding<storage_buffer, Indirect>"


class Emitter(Protocol):
    """What an executable's function is built from."""

    @property
    def workers(self) -> int: ...

    def attributes(self) -> dict[str, ir.Attribute]: ...

    def build(self, bindings: Sequence[ir.Value], worker: Int) -> None: ...


def no_pipeline(options: str = "") -> ir.Attribute:
    """The mark that makes IREE hand a function to LLVM as it is."""
    pipeline = "pipeline = #iree_codegen.no_pipeline"
    return ir.Attribute.parse(f"#iree_codegen.translation_info<{pipeline} {options}>")


def lower_kernels(
    module: ir.Operation, lowering: Callable[[func.FuncOp], Lowering]
) -> list[ir.OpView]:
    """Replace each bufferized kernel by an executable that `lowering` builds."""
    calls, executables = dispatch.dispatches(module), []
    for kernel in kernels(module, bufferized=True):
        if L1_BYTES not in kernel.attributes:
            raise IRError(kernel, "has no plan for L1: run --plan-l1 first")
        holder, name = dispatch.executable_of(kernel) or kernel, kernel.name.value
        with ir.InsertionPoint(holder), kernel.location:
            lowered = lowering(kernel)
            executable = build_executable(name, lowered)
        for call in calls.get(name, []) if lowered.scratch_bytes else ():
            add_scratch(call, lowered.scratch_bytes)
        edit.erase(holder)
        edit.run_upstream(executable, "cse")
        executables.append(executable)
    return executables


def build_executable(name: str, lowering: Lowering) -> ir.OpView:
    kinds = [(prod(a.type.shape), a.type.element_type) for a in lowering.kernel.arguments]
    roles = [READ_ONLY] * (len(kinds) - 1) + [WRITTEN]
    if lowering.scratch_bytes:
        kinds.append((lowering.scratch_bytes, ir.IntegerType.get_signless(8)))
        roles.append(WRITTEN)
    return build_source(name, lowering, kinds, roles)


def build_source(
    name: str, lowering: Emitter, kinds: Sequence[tuple[int, ir.Type]], roles: Sequence[str]
) -> ir.OpView:
    """An executable with a flat binding for each of `kinds`: so many cells of such a type."""
    layout = ir.Attribute.parse(
        f"#hal.pipeline.layout<bindings = [{', '.join(roles)}], flags = Indirect>"
    )
    executable = hal.ExecutableSourceOp(name, sym_visibility="private")
    with ir.InsertionPoint(executable.body.blocks.append()):
        export = hal.ExecutableExportOp(
            name, layout, ordinal=ir.IntegerAttr.get(ir.IndexType.get(), 0)
        )
        with ir.InsertionPoint(export.workgroup_count.blocks.append(ir.Type.parse("!hal.device"))):
            hal.return_([index.constant(count) for count in (lowering.workers, 1, 1)])
        inner = ir.Operation.create("builtin.module", regions=1)
        hal.ExecutableSourceEndOp()
    function = func.FuncOp(name, ([], []), ip=ir.InsertionPoint(inner.regions[0].blocks.append()))
    for key, attribute in lowering.attributes().items():
        function.attributes[key] = attribute
    with ir.InsertionPoint(function.add_entry_block()):
        bindings = [
            binding(layout, n, *kind, role) for n, (kind, role) in enumerate(zip(kinds, roles))
        ]
        worker = hal.InterfaceWorkgroupIDOp(0, upper_bound=lowering.workers).result
        lowering.build(bindings, Int.of(worker))
        func.return_([])
    return executable


def binding(layout: ir.Attribute, number: int, size: int, element: ir.Type, role: str) -> ir.Value:
    space = ir.Attribute.parse("#hal.descriptor_type<storage_buffer>")
    kind = ir.MemRefType.get([size], element, memory_space=space)
    op = hal.InterfaceBindingSubspanOp(kind, layout, number, [], alignment=BASE_ALIGNMENT)
    flags = 3 if role == READ_ONLY else 2  # the bits of ReadOnly and Indirect
    op.attributes["descriptor_flags"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), flags)
    return op.result


def add_scratch(call: flow.DispatchOp, size: int) -> None:
    """Give `call` a second result that nothing reads, which IREE allocates as a transient."""
    scratch = ir.RankedTensorType.get([size], ir.IntegerType.get_signless(8))
    with ir.InsertionPoint(call), call.location:
        results = [call.result.type, scratch]
        wider = flow.DispatchOp(results, [], call.entry_points, list(call.arguments), [], [])
    edit.replace(call, wider.results[0])
