"""The checks that need only the sizes of the inputs, and so can be made before anything runs."""

from dataclasses import replace
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, cf, tensor

from padc.passes.support import edit
from padc.runtime.conditions import Condition
from padc.runtime.integers import CONSTANT, SIZE, Step
from padc.runtime.signature import Signature
from padc.support.integer_ops import is_integer, operator_of, signed_value


def find(main: ir.OpView) -> dict[cf.AssertOp, list[ir.OpView]]:
    """Each such check that every call makes, and in order the ops that compute its condition."""
    body = main.regions[0].blocks[0]
    numbers: dict[ir.Value, int] = {}  # of the values that the inputs' sizes decide
    found = {}
    for op in body:
        if is_input_size(op, body) or (
            is_arithmetic(op) and all(x in numbers for x in op.operands)
        ):
            numbers[op.result] = len(numbers)
        elif isinstance(op, cf.AssertOp) and op.arg in numbers:
            found[op] = [x.owner for x in sorted(computation_of(op.arg), key=numbers.__getitem__)]
    return found


def is_input_size(op: ir.OpView, body: ir.Block) -> bool:
    is_dim = isinstance(op, tensor.DimOp) and edit.is_constant(op.index)
    return is_dim and isinstance(op.source, ir.BlockArgument) and op.source.owner == body


def is_arithmetic(op: ir.OpView) -> bool:
    return is_integer(op.type) if isinstance(op, arith.ConstantOp) else bool(operator_of(op))


def computation_of(value: ir.Value) -> set[ir.Value]:
    found, pending = set(), [value]
    while pending:
        if (value := pending.pop()) not in found and not isinstance(value, ir.BlockArgument):
            found.add(value)
            pending += value.owner.operands
    return found


def hoist(main: ir.OpView) -> None:
    """Move them to the start of `main`, where they divide no run of kernels. Drop the repeats."""
    moved: set[ir.Value] = set()
    checked: set[ir.Value] = set()
    checks = find(main)
    body = main.regions[0].blocks[0]
    start = arith.ConstantOp(ir.IndexType.get(), 0, ip=ir.InsertionPoint.at_block_begin(body))
    for check, ops in checks.items():
        for op in ops:
            if op.result not in moved:
                moved.add(op.result)
                op.move_before(start)
        if check.arg in checked:
            edit.erase(check)
        else:
            checked.add(check.arg)
            check.move_before(start)
    edit.erase(start)


def recorded(main: ir.OpView, signature: Signature) -> Signature:
    """`signature` with these checks, so that the runtime can give the numbers where one fails."""
    needs: dict[tuple[Step, ...], str] = {}
    for check, ops in find(main).items():
        numbers = {op.result: number for number, op in enumerate(ops)}
        needs.setdefault(tuple(step_of(op, numbers, signature) for op in ops), check.msg.value)
    return replace(signature, conditions=tuple(Condition(n, steps) for steps, n in needs.items()))


def step_of(op: Any, numbers: dict[ir.Value, int], signature: Signature) -> Step:
    if operator := operator_of(op):
        return *operator, *(numbers[x] for x in op.operands)
    if isinstance(op, tensor.DimOp):
        number = op.source.arg_number
        return SIZE, number, signature.inputs[number].order[op.index.owner.value.value]
    return CONSTANT, signed_value(op)
