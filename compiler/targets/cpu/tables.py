"""A long function of one byte in an epilogue becomes a lookup in a table of 256 bytes.

    %y = quantise(silu(dequantise(%code)))    ->    %y = "cpu.lookup"(%code) {table = [...]}

AVX-512's byte permutes hold the table in four registers.
"""

from dataclasses import dataclass

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from padc.passes.support import edit
from padc.passes.support.edit import int_type
from padc.targets.cpu import machine
from padc.targets.cpu.dots import call
from padc.targets.cpu.evaluate import evaluate

LOOKUP = "cpu.lookup"
LANES = 64
FEWEST_OPS = 8  # A lookup costs about as much as these do.


@dataclass(frozen=True, eq=False)
class Table:
    """A value for each of the 256 values of `code`, which so many `ops` compute."""

    code: ir.Value | None  # None for a constant
    values: np.ndarray
    ops: frozenset[ir.Value] = frozenset()


def find_tables(body: ir.Block) -> dict[ir.Value, Table]:
    """The values of `body` that depend on one byte alone, each with the earliest such byte."""
    found: dict[ir.Value, Table] = {}

    def table_of(value: ir.Value) -> Table | None:
        if value not in found and edit.is_constant(value):
            number = evaluate(value.owner, [])
            return None if number is None else Table(None, number)
        if value not in found and value.type == int_type(8):
            return Table(value, np.arange(256).astype(np.int8))
        return found.get(value)

    for op in list(body.operations)[:-1]:
        operands = [table for value in op.operands if (table := table_of(value))]
        codes = {table.code for table in operands if table.code is not None}
        if len(codes) == 1 and len(operands) == len(op.operands):
            values = evaluate(op, [table.values for table in operands])
            if values is not None:
                ops = frozenset([op.result]).union(*(table.ops for table in operands))
                found[op.result] = Table(codes.pop(), values, ops)
    return found


def form_lookups(body: ir.Block, cpu: str) -> None:
    for value, table in find_tables(body).items():
        if value.type == int_type(8) and len(table.ops) >= FEWEST_OPS:
            if "avx512vbmi" not in machine.processor(cpu).features:
                return
            attributes = {"table": ir.DenseElementsAttr.get(table.values)}
            with ir.InsertionPoint(value.owner), value.owner.location:
                lookup = ir.Operation.create(LOOKUP, [value.type], [table.code], attributes)
            value.replace_all_uses_with(lookup.result)


def table_in(code: ir.Value) -> np.ndarray | None:
    """The table that `code` is looked up in, if it is."""
    is_lookup = not isinstance(code.owner, ir.Block) and code.owner.operation.name == LOOKUP
    return np.array(code.owner.attributes["table"]) if is_lookup else None


def expand_lookups(lowered: ir.OpView) -> None:
    for op in edit.find_named(lowered, LOOKUP):
        with ir.InsertionPoint(op), op.location:
            edit.replace(op, build_lookup(op.operands[0], np.array(op.attributes["table"])))


def build_lookup(codes: ir.Value, table: np.ndarray) -> ir.Value:
    """A permute of two vectors takes seven bits of each code, and the eighth picks the pair."""
    if not isinstance(codes.type, ir.VectorType):
        return vector.extract(build_lookup(edit.splat(codes, LANES), table), [], [0])
    width, kind = codes.type.shape[0], ir.VectorType.get([LANES], int_type(8))
    if width > LANES:
        halves = (range(width // 2), range(width // 2, width))
        parts = (build_lookup(vector.shuffle(codes, codes, list(half)), table) for half in halves)
        return vector.shuffle(*parts, list(range(width)))
    indices = vector.shuffle(codes, codes, [*range(width), *[-1] * (LANES - width)])
    rows = [
        arith.ConstantOp(kind, ir.DenseElementsAttr.get(row, type=kind)).result
        for row in table.reshape(-1, LANES)
    ]
    low, high = (
        call("llvm.x86.avx512.vpermi2var.qi.512", kind, first, indices, second)
        for first, second in (rows[:2], rows[2:])
    )
    found = arith.select(arith.cmpi(arith.CmpIPredicate.slt, indices, edit.zero(kind)), high, low)
    return vector.shuffle(found, found, list(range(width)))
