"""A lowered kernel as an IREE executable: its bindings, its grid, and the dispatches of it."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Protocol

from iree.compiler import ir
from iree.compiler.dialects import flow, func, hal

from padc.codegen import open_sizes
from padc.codegen.lowering import Lowering
from padc.codegen.memory import BASE_ALIGNMENT
from padc.dialects.diagnostics import IRError
from padc.passes.support import dispatch, edit
from padc.passes.support.index import Int
from padc.passes.support.kernel import L1_BYTES, kernels, result_count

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
        for call in calls.get(name, []):
            if lowered.scratch_bytes or lowered.flag_words:
                call = add_private_buffers(call, lowered)
            if lowered.sizes:
                open_sizes.pass_as_constants(call, len(lowered.sizes))
        edit.erase(holder)
        edit.run_upstream(executable, "cse")
        executables.append(executable)
    return executables


def build_executable(name: str, lowering: Lowering) -> ir.OpView:
    """IREE binds the inputs, then the flags, which are tied, then the results and the scratch."""
    shaped = [argument.type for argument in lowering.buffer_arguments] + private_buffers(lowering)
    read_only = len(lowering.buffer_arguments) - result_count(lowering.kernel)
    if lowering.flag_words:
        shaped.insert(read_only, shaped.pop(len(lowering.buffer_arguments)))
    kinds = [
        (prod(kind.shape) if kind.has_static_shape else open_sizes.ANY_LENGTH, kind.element_type)
        for kind in shaped
    ]
    roles = [READ_ONLY] * read_only + [WRITTEN] * (len(kinds) - read_only)
    return build_source(name, lowering, kinds, roles, lowering if lowering.sizes else None)


def private_buffers(lowering: Lowering) -> list[ir.RankedTensorType]:
    """The flags and the scratch memory, where there are any."""
    sizes = (lowering.flag_words, 64), (lowering.scratch_bytes, 8)
    return [
        ir.RankedTensorType.get([size], ir.IntegerType.get_signless(bits))
        for size, bits in sizes
        if size
    ]


def build_source(
    name: str,
    lowering: Emitter,
    kinds: Sequence[tuple[int, ir.Type]],
    roles: Sequence[str],
    sized: Lowering | None = None,
) -> ir.OpView:
    """An executable with a flat binding for each of `kinds`: so many elements of such a type."""
    count = len(sized.sizes) if sized else 0
    fields = f"constants = {open_sizes.WORDS * count}, bindings = [{', '.join(roles)}]"
    layout = ir.Attribute.parse(f"#hal.pipeline.layout<{fields}, flags = Indirect>")
    executable = hal.ExecutableSourceOp(name, sym_visibility="private")
    with ir.InsertionPoint(executable.body.blocks.append()):
        export = hal.ExecutableExportOp(
            name, layout, ordinal=ir.IntegerAttr.get(ir.IndexType.get(), 0)
        )
        workload = [ir.Type.parse("!hal.device"), *[ir.IndexType.get()] * count]
        with ir.InsertionPoint(block := export.workgroup_count.blocks.append(*workload)):
            workers = sized.count_workers(list(block.arguments)[1:]) if sized else lowering.workers
            hal.return_([Int.of(n).value for n in (workers, 1, 1)])
        inner = ir.Operation.create("builtin.module", regions=1)
        hal.ExecutableSourceEndOp()
    function = func.FuncOp(name, ([], []), ip=ir.InsertionPoint(inner.regions[0].blocks.append()))
    for key, attribute in lowering.attributes().items():
        function.attributes[key] = attribute
    with ir.InsertionPoint(function.add_entry_block()):
        bindings = [
            binding(layout, n, *kind, role) for n, (kind, role) in enumerate(zip(kinds, roles))
        ]
        worker = hal.InterfaceWorkgroupIDOp(0, upper_bound=lowering.workers or None).result
        if sized:
            sized.take_sizes(open_sizes.load(layout, count))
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


def add_private_buffers(call: flow.DispatchOp, lowering: Lowering) -> flow.DispatchOp:
    """Give `call` further results that nothing reads, which IREE allocates as transients."""
    operands, private = list(call.arguments), private_buffers(lowering)
    results = [*call.results.types, *private]
    dims = list(call.argument_dims), list(call.result_dims)
    with ir.InsertionPoint(call), call.location:
        if lowering.flag_words:
            zero = edit.zero(private[0].element_type)
            operands.append(flow.TensorSplatOp(private[0], zero, []).result)
        wider = flow.DispatchOp(results, [], call.entry_points, operands, *dims)
    if lowering.flag_words:
        ties = [-1] * len(results)
        ties[len(call.results)] = len(operands) - 1
        numbers = [ir.IntegerAttr.get(ir.IndexType.get(), tie) for tie in ties]
        wider.attributes["tied_operands"] = ir.ArrayAttr.get(numbers)
    for old, new in zip(call.results, wider.results):
        old.replace_all_uses_with(new)
    edit.erase(call)
    return wider
