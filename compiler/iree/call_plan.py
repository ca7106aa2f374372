"""Reads the work in `main` as `command_list` does, where its numbers follow the inputs' sizes."""

import json
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, cf, hal, stream, util

from padc.iree import command_list
from padc.iree.command_list import NotStatic
from padc.passes.support import edit, reflection
from padc.runtime import commands, integers
from padc.runtime.commands import Command, Launch
from padc.runtime.plan import PLAN, STEP, Plan
from padc.runtime.signature import MAIN
from padc.support.integer_ops import is_integer, operator_of, signed_value

# Host code that does no work of its own. The runtime checks the types of the inputs itself.
BOOKKEEPING = (
    hal.BufferViewAssertOp,
    hal.BufferViewDimOp,
    hal.ElementTypeOp,
    hal.EncodingTypeOp,
    stream.ResourceAllocaOp,
    stream.ResourceDeallocaOp,
    util.AlignOp,
)
# IREE gives the grids of its own GPU kernels as affine maps.
LOWER_GRIDS = "hal.executable(hal.executable.variant(hal.executable.export(lower-affine)))"


def record(module: ir.Module) -> bool:
    """Note the plan on `main`, unless its work depends on the data. Kernels must be translated."""
    symbols = ir.SymbolTable(module.operation)
    function = symbols[MAIN]
    end = function.regions[0].blocks[0].operations[-1]
    takes_tensors = all(map(is_tensor, [*function.regions[0].blocks[0].arguments, *end.operands]))
    if len(function.regions[0].blocks) > 1 or not takes_tensors:
        return False
    edit.run_upstream(module, LOWER_GRIDS)
    reader = Reader(symbols, function)
    try:
        work = [command for op in reader.body.operations for command in reader.host_work(op)]
        call = {
            "commands": commands.to_fields(work),
            "allocates": [(reader.number(op.storage_size), lasts(op)) for op in reader.allocations],
            "results": list(map(reader.result, end.operands)),
            "checks": reader.checks,
        }
    except NotStatic:
        return False
    if not any(isinstance(command, Launch) for command in work):
        return False
    template = json.dumps(call, default=lambda number: {STEP: number.step})
    reflection.add(function, {PLAN: Plan(list(reader.steps), template).to_json()})
    with ir.InsertionPoint(module.body):
        command_list.export_constants(reader.constants)
    return True


def is_tensor(value: ir.Value) -> bool:
    return str(value.type) == "!hal.buffer_view"


def lasts(allocation: stream.ResourceAllocaOp) -> bool:
    return "transient" not in str(allocation.results[0].type)


class Number:
    """The value of a step. Arithmetic on it adds a step."""

    def __init__(self, reader: "Reader", *step: Any) -> None:
        self.reader, self.step = reader, reader.steps.setdefault(step, len(reader.steps))

    def apply(self, name: str, other: "Number | int") -> "Number":
        return self.reader.apply(name, [self, other])

    def __add__(self, other: "Number | int") -> "Number":
        return self.apply("addi", other) if other else self

    __radd__ = __add__

    def __mul__(self, other: "Number | int") -> "Number":
        return self.apply("muli", other)

    def __floordiv__(self, other: "Number | int") -> "Number":
        return self.apply("floordivsi", other)

    def __mod__(self, other: int) -> "Number":
        return self + self // other * -other

    def __deepcopy__(self, memo: object) -> "Number":
        return self


class Reader(command_list.Reader):
    def __init__(self, symbols: ir.SymbolTable, function: ir.OpView) -> None:
        super().__init__(symbols, function)
        self.allocations = edit.find(function, stream.ResourceAllocaOp)
        self.buffers += [op.results[0] for op in self.allocations]
        self.steps: dict[tuple[Any, ...], int] = {}  # each with its number
        self.numbers: dict[ir.Value, Number | int] = {}
        self.checks: list[tuple[Number | int, str]] = []

    def host_work(self, op: ir.OpView) -> list[Command]:
        if isinstance(op, cf.AssertOp):
            self.checks.append((self.number(op.arg), op.msg.value))
        elif op.operation.name.startswith("arith.") and is_integer(op.results[0].type):
            self.number(op.results[0])  # Taking them in order keeps the recursion shallow.
        elif not isinstance(op, BOOKKEEPING):
            return super().host_work(op)
        return []

    def grid(self, count: ir.Block, workload: list[ir.Value]) -> list[Any]:
        known = dict(zip(list(count.arguments)[1:], map(self.number, workload)))
        return [self.evaluate(size, known) for size in count.operations[-1].operands]

    def number(self, value: ir.Value) -> Any:
        return self.evaluate(value, self.numbers)

    def evaluate(self, value: ir.Value, known: dict[ir.Value, Number | int]) -> Number | int:
        if not is_integer(value.type):
            raise NotStatic
        if value not in known:
            known[value] = self.compute(value.owner, known)
        return known[value]

    def compute(self, op: Any, known: dict[ir.Value, Number | int]) -> Number | int:
        if isinstance(op, ir.Block):
            raise NotStatic
        if isinstance(op, arith.ConstantOp):
            return signed_value(op)
        if isinstance(op, hal.BufferViewDimOp) and isinstance(op.buffer_view.owner, ir.Block):
            return Number(self, integers.SIZE, op.buffer_view.arg_number, op.index.value)
        operands = [self.evaluate(operand, known) for operand in op.operands]
        if isinstance(op, util.AlignOp):
            return self.apply("ceildivui", operands) * operands[1]
        if not (operator := operator_of(op)):
            raise NotStatic
        name, operand_bits, result_bits = operator
        return self.apply(name, operands, operand_bits, result_bits)

    def apply(
        self, name: str, operands: list[Number | int], operand_bits: int = 64, result_bits: int = 64
    ) -> Number:
        steps = [
            x if isinstance(x, Number) else Number(self, integers.CONSTANT, x) for x in operands
        ]
        return Number(self, name, operand_bits, result_bits, *(x.step for x in steps))

    def result(self, view: ir.Value) -> tuple[tuple[int, Any], list[Any] | None]:
        """Where a result lies, and its shape. IREE returns an unchanged argument as it came."""
        if isinstance(view.owner, ir.Block):
            return (view.arg_number, 0), None
        export = view.owner
        if not isinstance(export, stream.TensorExportOp):
            raise NotStatic
        shape = edit.mixed(export.source_encoding.value.shape, export.source_encoding_dims)
        return self.place(export.source), [
            n if isinstance(n, int) else self.number(n) for n in shape
        ]
