"""HIVM runs on the host's processor, through the vendor's own conversion to upstream MLIR."""

from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith, func, memref

from padc.codegen import executable
from padc.passes.support import dispatch, edit
from padc.passes.support.index import Int
from padc.targets.ascend import hivm, vendor


def emulate_hivm(module: ir.Operation) -> None:
    """Replace each kernel in HIVM by an executable for the host, with a workgroup for each core.

    A kernel that `bishengir-compile` refuses is an error.
    """
    for kernel in hivm.entries(module):
        name, holder = kernel.name.value, dispatch.executable_of(kernel) or kernel
        vendor.compile(name, kernel.get_asm(use_local_scope=True))
        kinds = [(kind.shape[0], kind.element_type) for kind in kernel.type.inputs]
        roles = [executable.READ_ONLY] * (len(kinds) - 1) + [executable.WRITTEN]
        take_block_index_as_argument(kernel)
        converted = ir.Module.parse(vendor.to_loops(name, kernel.get_asm(use_local_scope=True)))
        (function,) = converted.body
        emulation = Emulation(function, kernel.attributes[hivm.BLOCK_DIM].value)
        with ir.InsertionPoint(holder), kernel.location:
            executable.build_source(name, emulation, kinds, roles)
        edit.erase(holder)


def take_block_index_as_argument(kernel: func.FuncOp) -> None:
    """The vendor's conversion knows of one core only."""
    block = kernel.entry_block
    core = block.add_argument(ir.IntegerType.get_signless(64), kernel.location)
    for op in edit.find_named(kernel, hivm.BLOCK_INDEX):
        edit.replace(op, core)
    signature = ir.FunctionType.get([argument.type for argument in block.arguments], [])
    kernel.attributes["function_type"] = ir.TypeAttr.get(signature)


@dataclass(frozen=True)
class Emulation:
    """Emits the body of `function`, which is a kernel after the vendor's conversion."""

    function: func.FuncOp
    workers: int

    def attributes(self) -> dict[str, ir.Attribute]:
        return {"translation_info": executable.no_pipeline()}

    def build(self, bindings: Sequence[ir.Value], worker: Int) -> None:
        function = self.function
        edit.run_upstream(function, "iree-codegen-memrefcopy-to-linalg,convert-linalg-to-loops")
        for op in edit.find(function, memref.DimOp):  # IREE cannot lower one.
            with ir.InsertionPoint(op):
                sizes = memref.ExtractStridedMetadataOp(op.source).sizes
                edit.replace(op, sizes[op.index.owner.value.value])
        for argument, binding in zip(function.arguments, bindings):
            binding.set_type(argument.type)
        for argument, value in zip(function.arguments, [*bindings, worker.cast(64)]):
            argument.replace_all_uses_with(value)
        share_buffers(function)
        for op in edit.find(function, memref.AllocOp):
            if str(op.result.type.element_type) == "i1":
                keep_in_bytes(op)
            else:
                edit.replace(op, local_buffer(op.result.type))
        for op in list(function.entry_block)[:-1]:
            ir.InsertionPoint.current.block.append(op)


def share_buffers(function: func.FuncOp) -> None:
    """The conversion broadcasts each scalar operand to a new buffer. Take a dead one instead."""
    ops = edit.find(function, (memref.AllocOp, memref.LoadOp, memref.StoreOp))
    place = {op.operation: number for number, op in enumerate(ops)}
    busy_until: dict[ir.Value, int] = {}
    for op in edit.find(function, memref.AllocOp):
        uses = [place.get(user.operation) for user in edit.users(op.result)]
        if None in uses:  # It has a view.
            continue
        dead = (
            buffer
            for buffer, end in busy_until.items()
            if end < place[op.operation]
            and (buffer.type, buffer.owner.operation.block) == (op.result.type, op.operation.block)
        )
        buffer = next(dead, op.result)
        busy_until[buffer] = max(filter(None, uses), default=0)
        if buffer != op.result:
            op.result.replace_all_uses_with(buffer)
    for op in edit.find(function, memref.AllocOp):
        if not edit.is_used(op):
            edit.erase(op)


def local_buffer(kind: ir.MemRefType) -> ir.Value:
    """Memory of the worker's own. Its stack is smaller than a unified buffer."""
    space = ir.Attribute.parse("#iree_codegen.workgroup_local")
    local = ir.MemRefType.get(kind.shape, kind.element_type, memory_space=space)
    return memref.memory_space_cast(kind, memref.alloc(local, [], [], alignment=64))


def keep_in_bytes(mask: memref.AllocOp) -> None:
    """IREE cannot place bits in local memory. A mask is flat, and is only loaded and stored."""
    kind, byte = mask.result.type, ir.IntegerType.get_signless(8)
    buffer = local_buffer(ir.MemRefType.get(kind.shape, byte))
    for op in edit.users(mask.result):
        with ir.InsertionPoint(op):
            if isinstance(op, memref.LoadOp):
                edit.replace(op, arith.trunci(kind.element_type, memref.load(buffer, op.indices)))
            else:
                memref.store(arith.extui(byte, op.value), buffer, op.indices)
                edit.erase(op)
    edit.erase(mask)
