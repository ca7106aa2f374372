"""Lists the work in `main_into`, so that the runtime can give it to torch's stream or threads.

IREE's runtime has a stream and threads of its own, and a call through it waits for both.
"""

from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, hal, stream, util

from padc.passes.support import edit, index, reflection
from padc.runtime.commands import COMMANDS, MAIN_CONSTANTS, Command, Copy, Fill, Launch, to_json
from padc.runtime.signature import MAIN_INTO

# Host code that does no work of its own.
BOOKKEEPING = (
    arith.ConstantOp,
    hal.BufferLengthOp,
    hal.BufferViewBufferOp,
    stream.ResourceSubviewOp,
    stream.TensorExportOp,
    stream.TensorImportOp,
    stream.TimepointAwaitOp,
    stream.TimepointJoinOp,
    util.GlobalLoadOp,
    util.OptimizationBarrierOp,
    util.ReturnOp,
)


class NotStatic(Exception):
    """The work depends on something that is known only during a call."""


def record(module: ir.Module) -> bool:
    """Note the list on `main_into`, if it has one. IREE's kernels must be translated by now."""
    symbols = ir.SymbolTable(module.operation)
    function = symbols[MAIN_INTO]
    reader = Reader(symbols, function)
    try:
        commands = [command for op in reader.body.operations for command in reader.host_work(op)]
    except NotStatic:
        return False
    if not any(isinstance(command, Launch) for command in commands):
        return False
    reflection.add(function, {COMMANDS: to_json(commands)})
    with ir.InsertionPoint(module.body):
        export_constants(reader.constants)
    return True


class Reader:
    def __init__(self, symbols: ir.SymbolTable, function: ir.OpView) -> None:
        self.symbols, self.body = symbols, function.regions[0].blocks[0]
        self.constants: dict[ir.Value, int] = {}  # each loaded global, with its size
        self.buffers: list[ir.Value] = list(self.body.arguments)  # those before the constants

    def number(self, value: ir.Value) -> Any:
        return constant(value)

    def unsigned(self, value: ir.Value) -> Any:
        """A kernel's number or a fill's pattern, as its bits."""
        return self.number(value) % 2**value.type.width

    def grid(self, count: ir.Block, workload: list[ir.Value]) -> list[Any]:
        return list(map(constant, count.operations[-1].operands))

    def host_work(self, op: ir.OpView) -> list[Command]:
        if isinstance(op, BOOKKEEPING):
            return []
        if not isinstance(op, stream.CmdExecuteOp):
            raise NotStatic
        for resource, size in zip(op.resource_operands, op.resource_operand_sizes):
            if isinstance(resource.owner, util.GlobalLoadOp):
                self.constants[resource] = constant(size)
        return self.work(op)

    def work(self, op: ir.OpView) -> list[Command]:
        match op:
            case stream.CmdExecuteOp() | stream.CmdConcurrentOp() | stream.CmdSerialOp():
                return [command for inner in op.body.blocks[0] for command in self.work(inner)]
            case stream.CmdDispatchOp():
                return [self.launch(op)]
            case stream.CmdFillOp():
                target, bits = self.place(op.target, op.target_offset), op.value.type.width
                count = self.number(op.target_length) * 8 // bits
                return [Fill([target], bits, self.unsigned(op.value), count)]
            case stream.CmdCopyOp():
                ends = (op.target, op.target_offset), (op.source, op.source_offset)
                return [Copy([self.place(*end) for end in ends], self.number(op.length))]
            case stream.YieldOp() | stream.CmdFlushOp() | stream.CmdInvalidateOp():
                return []
        raise NotStatic

    def launch(self, op: stream.CmdDispatchOp) -> Launch:
        executable, variant, name = op.entry_points[0].value
        export = ir.SymbolTable(ir.SymbolTable(self.symbols[executable])[variant])[name]
        x, y, z = self.grid(export.workgroup_count.blocks[0], list(op.workload))
        threads, rows, planes = (size.value for size in export.workgroup_size)
        shared = export.workgroup_local_memory
        return Launch(
            name,
            (x, y, z),
            (threads, rows, planes),
            0 if shared is None else shared.value,
            [self.place(*binding) for binding in zip(op.resources, op.resource_offsets)],
            list(map(self.unsigned, op.uniform_operands)),
        )

    def place(self, resource: ir.Value, offset: ir.Value | None = None) -> tuple[int, int]:
        """Follow `resource` back to one of the `buffers` or to a constant."""
        start = 0 if offset is None else self.number(offset)
        while resource not in self.buffers:
            match resource.owner:
                case ir.Block() as block:
                    resource = block.owner.resource_operands[resource.arg_number]
                case util.GlobalLoadOp() if resource in self.constants:
                    return len(self.buffers) + list(self.constants).index(resource), start
                case stream.TensorImportOp() | hal.BufferViewBufferOp() as op:
                    resource = op.operands[0]
                case stream.TimepointAwaitOp() as op:
                    resource = op.resource_operands[resource.result_number]
                case stream.ResourceSubviewOp() as op:
                    resource, start = op.source, start + self.number(op.source_offset)
                case _:
                    raise NotStatic
        return self.buffers.index(resource), start


def constant(value: ir.Value) -> int:
    if not edit.is_constant(value):
        raise NotStatic
    return int(value.owner.value.value)


def export_constants(constants: dict[ir.Value, int]) -> None:
    view, byte = ir.Type.parse("!hal.buffer_view"), ir.IntegerType.get_signless(8)
    kind = ir.TypeAttr.get(ir.FunctionType.get([], [view] * len(constants)))
    function = util.FuncOp(MAIN_CONSTANTS, kind, sym_visibility="public")
    with ir.InsertionPoint(function.body.blocks.append()):
        util.return_(
            [
                stream.tensor_export(
                    view,
                    loaded.owner.operation.clone().result,
                    ir.RankedTensorType.get([size], byte),
                    [],
                    index.constant(size),
                )
                for loaded, size in constants.items()
            ]
        )
