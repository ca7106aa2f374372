"""Reads all that IREE's host code does, as it loads a model and in a call, as lists of commands.

An artifact leaves the loading to IREE's runtime, which a library does not have.
"""

from dataclasses import dataclass, field

import iree.runtime as rt
import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import cf, hal, stream, util

from padc.errors import Error
from padc.iree import command_list, vmfb
from padc.iree.command_list import NotStatic, constant
from padc.iree.iree_compile import run_iree
from padc.passes.support import edit
from padc.passes.support.constants import Weight
from padc.runtime import arrays, devices
from padc.runtime.commands import Command, Place
from padc.runtime.signature import MAIN_INTO

SCRATCH_SIZE = "iree.abi.transients.size.constant"
# Their result is the memory of their first operand.
VIEWS = (hal.BufferViewBufferOp, stream.TensorImportOp)
NO_WORK = (
    *command_list.BOOKKEEPING,
    stream.ResourceDeallocaOp,
    stream.TimepointImmediateOp,
    util.GlobalStoreOp,
)


@dataclass
class Plan:
    """The commands' buffers are numbered, from the inputs and the results of `main_into` on."""

    setup: list[Command] = field(default_factory=list)  # run once, before any call
    call: list[Command] = field(default_factory=list)
    allocated: dict[int, int] = field(default_factory=dict)  # the size of each such buffer
    stored: dict[int, memoryview] = field(default_factory=dict)  # the bytes of each constant


def refusal(cause: str) -> Error:
    return Error(f"the model cannot be a library: {cause}")


def read(module: ir.Module, weights: list[Weight]) -> Plan:
    """The plan of a module whose kernels are translated. This empties `weights`."""
    symbols = ir.SymbolTable(module.operation)
    function = symbols[MAIN_INTO]
    tracer = Tracer(symbols, function)
    *arguments, scratch = tracer.body.arguments
    for argument in arguments:
        tracer.new_buffer(argument)
    plan = tracer.plan
    scratch_bytes = function.attributes["iree.reflection"][SCRATCH_SIZE].value
    plan.allocated[tracer.new_buffer(scratch)] = scratch_bytes
    for op in module.body:
        if isinstance(op, util.InitializerOp):
            plan.setup += tracer.trace(op.regions[0].blocks[0])
    if edit.find(function, util.GlobalStoreOp):
        raise refusal("it writes to a global variable of MLIR")
    plan.call = tracer.trace(tracer.body)
    plan.stored = dict(zip(tracer.literals, contents(list(tracer.literals.values()), weights)))
    return plan


class Tracer(command_list.Reader):
    """Follows host code forwards, and knows the place of each buffer and resource that it met."""

    def __init__(self, symbols: ir.SymbolTable, function: ir.OpView) -> None:
        super().__init__(symbols, function)
        self.plan, self.buffer_count = Plan(), 0
        self.places: dict[ir.Value, Place] = {}
        self.globals: dict[str, Place] = {}
        self.literals: dict[int, ir.OpView] = {}

    def new_buffer(self, value: ir.Value) -> int:
        self.places[value] = self.buffer_count, 0
        self.buffer_count += 1
        return self.buffer_count - 1

    def place(self, resource: ir.Value, offset: ir.Value | None = None) -> Place:
        if resource not in self.places:
            raise NotStatic
        buffer, start = self.places[resource]
        return buffer, start + (0 if offset is None else constant(offset))

    def forward(self, sources: ir.OpOperandList, targets: ir.OpResultList) -> None:
        pairs = zip(sources, targets)
        self.places |= {new: self.places[old] for old, new in pairs if old in self.places}

    def trace(self, block: ir.Block) -> list[Command]:
        commands = []
        for op in block.operations:
            try:
                commands += self.host_work(op)
            except NotStatic:
                cause = f"its host code has a {op.operation.name} that is known only as it runs"
                raise refusal(cause) from None
        return commands

    def host_work(self, op: ir.OpView) -> list[Command]:
        match op:
            case stream.CmdExecuteOp():
                self.forward(op.resource_operands, op.body.blocks[0].arguments)
                return self.work(op)
            case cf.BranchOp():
                return self.enter(op.successors[0], op.operands)
            case cf.CondBranchOp() if isinstance(op.condition.owner, stream.ResourceTryMapOp):
                # A constant is used where it lies, so the mapping always succeeds.
                return self.enter(op.successors[0], op.trueDestOperands)
            case util.BufferConstantOp():
                self.literals[self.new_buffer(op.result)] = op
            case stream.ResourceAllocOp() | stream.ResourceAllocaOp():
                self.plan.allocated[self.new_buffer(op.results[0])] = constant(op.storage_size)
            case stream.ResourceTryMapOp() | stream.ResourceSubviewOp():
                self.places[op.results[-1]] = self.place(op.source, op.source_offset)
            case stream.TimepointAwaitOp():
                self.forward(op.resource_operands, op.results)
            case util.GlobalStoreOp() if op.operands[0] in self.places:
                self.globals[op.attributes["global"].value] = self.places[op.operands[0]]
            case util.GlobalLoadOp() if op.attributes["global"].value in self.globals:
                self.places[op.result] = self.globals[op.attributes["global"].value]
            case _ if isinstance(op, (*VIEWS, util.OptimizationBarrierOp)):
                self.forward(op.operands, op.results)
            case _ if not isinstance(op, NO_WORK):
                raise NotStatic
        return []

    def enter(self, block: ir.Block, operands: ir.OpOperandList) -> list[Command]:
        self.forward(operands, block.arguments)
        return self.trace(block)


def contents(literals: list[ir.OpView], weights: list[Weight]) -> list[memoryview]:
    """The bytes of each `util.buffer.constant`, from a module that only returns them."""
    if not literals:
        return []
    module = ir.Module.create()
    kind = ir.TypeAttr.get(ir.FunctionType.get([], [op.result.type for op in literals]))
    function = util.FuncOp("contents", kind, ip=ir.InsertionPoint(module.body))
    with ir.InsertionPoint(function.body.blocks.append()):
        util.return_([op.operation.clone().result for op in literals])
    vmfb.mark_weights(module)
    compiled = vmfb.insert_weights(run_iree(module, "--compile-from=hal"), weights)
    loaded = rt.VmModule.wrap_buffer(
        devices.instance(), arrays.dense(np.frombuffer(compiled, np.uint8))
    )
    results = rt.VmVariantList(len(literals))
    context = rt.VmContext(devices.instance(), [loaded])
    context.invoke(loaded.lookup_function("contents"), rt.VmVariantList(0), results)
    # The buffers point into the module, which is freed on return.
    return [memoryview(bytes(results.get_as_object(n, rt.VmBuffer))) for n in range(len(literals))]
