"""Reads the work in `main` as `call_plan` does, where it has loads and branches too.

IREE frees a buffer only if it can tell its owner. Here an allocation may take the place of any
that is no longer live.
"""

import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith, cf, hal, stream, util

from padc.iree import call_plan, command_list
from padc.iree.call_plan import Number
from padc.iree.command_list import NotStatic
from padc.passes.support import edit, reflection
from padc.runtime import commands, integers
from padc.runtime.commands import Command, Launch
from padc.runtime.host_program import (
    ALLOCATE,
    BRANCH,
    BUFFER,
    CHECK,
    COMPARE,
    FLOAT,
    GIVEN,
    LOAD,
    PREDICATES,
    PROGRAM,
    RETURN,
    HostProgram,
    Segment,
)
from padc.runtime.signature import MAIN
from padc.support.integer_ops import bits, is_integer

FLOAT_FORMATS = {"f32": "fi", "f64": "dq"}  # of `struct`: the float, and an integer of its size
# Host code that does no work here. Commands run in program order, so nothing waits for a timepoint.
IGNORED = (
    hal.BufferViewAssertOp,
    hal.ElementTypeOp,
    hal.EncodingTypeOp,
    stream.ResourceDeallocaOp,
    stream.TimepointImmediateOp,
    stream.TimepointJoinOp,
)


class Resource(NamedTuple):
    """An address, within the allocation from `start` to `end`. An input or a constant has none."""

    address: Any
    start: Any = 0
    end: Any = 0


def record(module: ir.Module) -> bool:
    """Note the program on `main`, if each of its ops has a place there. Kernels are translated."""
    symbols = ir.SymbolTable(module.operation)
    function = symbols[MAIN]
    edit.run_upstream(module, call_plan.LOWER_GRIDS)
    reader = Reader(symbols, function)
    try:
        program = reader.read(list(function.regions[0].blocks))
    except NotStatic:
        return False
    if not reader.has_launch:
        return False
    reflection.add(function, {PROGRAM: program.to_json(lambda number: number.step)})
    with ir.InsertionPoint(module.body):
        command_list.export_constants(reader.constants)
    return True


def is_memory(value: ir.Value) -> bool:
    return str(value.type).startswith("!stream.resource") or call_plan.is_tensor(value)


def is_number(value: ir.Value) -> bool:
    return is_integer(value.type) or str(value.type) in FLOAT_FORMATS


def float_operator(op: ir.OpView) -> str | None:
    """The name of the step for `op`, if that takes or gives floats and there is such a step."""
    values, name = [*op.operands, *op.results], op.operation.name.partition(".")[2]
    if not all(map(is_number, values)) or all(is_integer(value.type) for value in values):
        return None
    if isinstance(op, arith.CmpFOp):
        predicate = arith.CmpFPredicate(op.predicate.value).name.lower()
        return COMPARE + predicate if predicate in PREDICATES else None
    has_whole_bytes = all(bits(value.type) in (8, 16, 32, 64) for value in values)
    return name if name == "select" or (name in FLOAT and has_whole_bytes) else None


def live_at_allocations(blocks: Sequence[ir.Block]) -> dict[ir.Value, list[ir.Value]]:
    """For each allocated resource, the earlier ones that are used after it is made."""
    found: dict[ir.Value, list[ir.Value]] = {}
    entering: dict[ir.Block, dict[ir.Value, None]] = {block: {} for block in blocks}

    def grows(block: ir.Block) -> bool:
        ops = list(block.operations)
        live = {value: None for target in ops[-1].successors for value in entering[target]}
        for op in reversed(ops):
            for result in op.results:
                live.pop(result, None)
            if isinstance(op, stream.ResourceAllocaOp):
                found[op.results[0]] = list(live)
            if not isinstance(op, IGNORED):
                live |= dict.fromkeys(filter(is_memory, op.operands))
        for argument in block.arguments:
            live.pop(argument, None)
        before, entering[block] = entering[block], live
        return len(live) > len(before)

    while sum(map(grows, reversed(blocks))):
        pass
    return found


class Reader(call_plan.Reader):
    def __init__(self, symbols: ir.SymbolTable, function: ir.OpView) -> None:
        super().__init__(symbols, function)
        self.resources: dict[ir.Value, Resource] = {}
        self.shapes: dict[ir.Value, list[Any]] = {}  # of the tensors that are exported
        self.listed: list[integers.Step] = []  # the steps of the segments that have ended
        self.segments: list[Segment] = []
        self.pending: list[Command] = []
        self.faults: dict[int, str] = {}  # of the conditions that this segment checks
        self.has_launch = False

    def read(self, blocks: Sequence[ir.Block]) -> HostProgram:
        if not all(map(call_plan.is_tensor, self.body.arguments)):
            raise NotStatic
        self.live = live_at_allocations(blocks)
        self.first_segments, count = {}, 0
        for block in blocks:
            self.first_segments[block] = count
            count += 1 + sum(isinstance(op, stream.ResourceLoadOp) for op in block.operations)
        for argument in self.body.arguments:
            self.resources[argument] = Resource(Number(self, BUFFER, argument.arg_number))
        for argument in (argument for block in blocks[1:] for argument in block.arguments):
            if is_number(argument):
                self.numbers[argument] = self.given()
            elif str(argument.type).startswith("!stream.resource"):
                self.resources[argument] = Resource(self.given(), self.given(), self.given())
        for op in (op for block in blocks for op in block.operations):
            self.read_op(op)
        return HostProgram(self.listed, self.segments)

    def given(self) -> Number:
        return Number(self, GIVEN, len(self.steps))

    def step_of(self, number: Number | int) -> int:
        return (Number(self, integers.CONSTANT, number) if isinstance(number, int) else number).step

    def end_segment(self, *end: Any) -> None:
        """Later segments work their numbers out anew, since this one may not have run."""
        self.listed += list(self.steps)[len(self.listed) :]
        self.steps = {
            step if step[0] == integers.CONSTANT else (number,): number
            for step, number in self.steps.items()
        }
        self.segments.append(Segment(len(self.steps), commands.to_fields(self.pending), end))
        self.pending, self.faults = [], {}

    def read_op(self, op: ir.OpView) -> None:
        match op:
            case stream.CmdExecuteOp():
                self.pending += self.work(op)
                self.has_launch |= any(isinstance(command, Launch) for command in self.pending)
            case cf.AssertOp():
                condition = self.step_of(self.number(op.arg))
                Number(self, CHECK, condition, self.faults.setdefault(condition, op.msg.value))
            case stream.ResourceLoadOp() if is_number(op.result):
                loaded, size = self.given(), edit.element_bytes(op.result.type)
                address = self.address(op.source, op.source_offset)
                self.end_segment(LOAD, address, size, loaded)
                self.numbers[op.result] = self.apply("trunci", [loaded], 64, bits(op.result.type))
            case cf.BranchOp():
                self.end_segment(BRANCH, 1, self.edge(op.successors[0], op.destOperands))
            case cf.CondBranchOp():
                taken = self.edge(op.successors[0], op.trueDestOperands)
                other = self.edge(op.successors[1], op.falseDestOperands)
                self.end_segment(BRANCH, self.number(op.condition), taken, other)
            case util.ReturnOp():
                self.end_segment(RETURN, *map(self.result, op.operands))
            case _ if not isinstance(op, IGNORED):
                if not op.results or op.regions:
                    raise NotStatic
                for result in op.results:
                    self.define(result)

    def define(self, value: ir.Value) -> None:
        if is_number(value):
            self.numbers[value] = self.compute(value.owner, self.numbers)
        elif is_memory(value):
            self.resources[value] = self.locate(value)
        elif str(value.type) != "!stream.timepoint":
            raise NotStatic

    def number(self, value: ir.Value) -> Any:
        if value not in self.numbers and not edit.is_constant(value):
            raise NotStatic
        return self.evaluate(value, self.numbers)

    def unsigned(self, value: ir.Value) -> Any:
        """The runtime cuts it to its bits as it writes it."""
        return self.number(value)

    def evaluate(self, value: ir.Value, known: dict[ir.Value, Number | int]) -> Number | int:
        if value in known or not edit.is_constant(value) or is_integer(value.type):
            return known[value] if value in known else super().evaluate(value, known)
        return self.compute(value.owner, known)

    def compute(self, op: Any, known: dict[ir.Value, Number | int]) -> Number | int:
        if isinstance(op, ir.Block) or len(op.results) != 1:
            raise NotStatic
        kind = op.results[0].type
        if isinstance(op, arith.ConstantOp) and (formats := FLOAT_FORMATS.get(str(kind))):
            return int(struct.unpack(formats[1], struct.pack(formats[0], op.value.value))[0])
        is_cast = isinstance(op, arith.IndexCastOp | arith.IndexCastUIOp | arith.BitcastOp)
        if isinstance(op, util.OptimizationBarrierOp) or (
            is_cast and bits(op.in_.type) == bits(kind)
        ):
            return self.evaluate(op.operands[0], known)
        if isinstance(op, hal.BufferViewDimOp) and op.buffer_view not in list(self.body.arguments):
            raise NotStatic
        if name := float_operator(op):
            operands = [self.evaluate(operand, known) for operand in op.operands]
            return self.apply(name, operands, bits(op.operands[-1].type), bits(kind))
        return super().compute(op, known)

    def resource(self, value: ir.Value) -> Resource:
        while isinstance(value.owner, ir.Block) and isinstance(
            value.owner.owner, stream.CmdExecuteOp
        ):
            value = value.owner.owner.resource_operands[value.arg_number]
        if value not in self.resources:
            raise NotStatic
        return self.resources[value]

    def locate(self, value: ir.Value) -> Resource:
        match op := value.owner:
            case stream.ResourceAllocaOp():
                size, live = self.number(op.storage_size), map(self.resource, self.live[value])
                taken = dict.fromkeys((x.start.step, x.end.step) for x in live if x.start)
                ends = [step for pair in taken for step in pair]
                start = Number(self, ALLOCATE, len(self.steps), self.step_of(size), *ends)
                return Resource(start, start, start + size)
            case util.GlobalLoadOp():
                self.constants[value] = constant_size(value)
                number = len(self.body.arguments) + len(self.constants) - 1
                return Resource(Number(self, BUFFER, number))
            case stream.ResourceSubviewOp():
                address = self.address(op.source, op.source_offset)
                return self.resource(op.source)._replace(address=address)
            case stream.TensorExportOp():
                shape = edit.mixed(op.source_encoding.value.shape, op.source_encoding_dims)
                self.shapes[value] = [n if isinstance(n, int) else self.number(n) for n in shape]
                return self.resource(op.source)
            case stream.TensorImportOp():
                return self.resource(op.source)
            case stream.TimepointAwaitOp() | util.OptimizationBarrierOp():
                return self.resource(op.operands[value.result_number])
            case arith.SelectOp():
                condition, sides = self.number(op.condition), map(self.resource, op.operands[1:])
                return Resource(*(self.apply("select", [condition, *x]) for x in zip(*sides)))
        raise NotStatic

    def place(self, resource: ir.Value, offset: ir.Value | None = None) -> tuple[Any, Any]:
        return self.resource(resource).address, 0 if offset is None else self.number(offset)

    def address(self, resource: ir.Value, offset: ir.Value) -> Any:
        return self.resource(resource).address + self.number(offset)

    def edge(self, block: ir.Block, operands: Iterable[ir.Value]) -> list[Any]:
        def parts(value: ir.Value) -> Sequence[Any]:
            if is_number(value):
                return [self.number(value)]
            return self.resource(value) if is_memory(value) else []

        given, passed = (sum(map(list, map(parts, x)), []) for x in (block.arguments, operands))
        return [self.first_segments[block], given, passed]

    def result(self, view: ir.Value) -> Any:
        """IREE returns an unchanged argument as it came."""
        if view in list(self.body.arguments):
            return self.resource(view).address, view.arg_number
        if view not in self.shapes:
            raise NotStatic
        return self.resource(view).address, self.shapes[view]


def constant_size(resource: ir.Value) -> int:
    """The bytes of a loaded global, as some op that uses it gives them."""
    for op in edit.users(resource):
        if isinstance(op, stream.CmdExecuteOp):
            number = list(op.resource_operands).index(resource)
            return command_list.constant(op.resource_operand_sizes[number])
    raise NotStatic
