"""The FP constants of a kernel's scalar code, as a table in L1.

LLVM would load each from main memory wherever it is used. That is slow, and the cores queue for it.
"""

import struct
from collections.abc import Iterable

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, memref

from padc.codegen.memory import Buffer
from padc.passes.support.index import Int
from padc.runtime.snitch.hardware import DMA_BYTES
from padc.targets.search import round_up
from padc.targets.snitch import instructions

ENTRY_BYTES = 8
MAX_BYTES = 1024  # of a table; any further constants are left to LLVM
FORMATS = {"f64": "<d", "f32": "<f4x"}


def entry_of(constant: ir.Attribute) -> bytes | None:
    """The bytes of `constant` in the table, if it is a float that no one instruction makes."""
    if str(constant.type) not in FORMATS:
        return None
    entry = struct.pack(FORMATS[str(constant.type)], constant.value)
    return entry if any(entry) else None


class Literals:
    def __init__(self, bodies: Iterable[ir.Block]) -> None:
        values = (value for body in bodies for op in body for value in op.operands)
        constants = (x.owner.value for x in values if isinstance(x.owner, arith.ConstantOp))
        self.entries = list(dict.fromkeys(filter(None, map(entry_of, constants))))
        del self.entries[MAX_BYTES // ENTRY_BYTES :]
        self.size = round_up(len(self.entries) * ENTRY_BYTES, DMA_BYTES)

    def place(self, l1: ir.Value, offset: int) -> None:
        self.l1, self.offset = l1, offset

    def copy_in(self, function: ir.OpView) -> None:
        """Store the table beside `function`, and start its transfer."""
        if not self.entries:
            return
        name, words = f"{function.name.value}_literals", np.frombuffer(b"".join(self.entries), "i8")
        kind = ir.MemRefType.get([words.size], ir.IntegerType.get_signless(64))
        with ir.InsertionPoint(function):
            memref.GlobalOp(
                name,
                ir.TypeAttr.get(kind),
                sym_visibility="private",
                initial_value=ir.DenseElementsAttr.get(words),
                constant=True,
            )
        source = Buffer.dense(memref.get_global(kind, name), [words.size])
        target = Buffer.dense(self.l1, [words.nbytes], self.offset)
        origin, goal = instructions.address(source), instructions.address(target)
        instructions.start_transfer(origin, goal, Int.of(words.nbytes), has_rows=False)

    def load(self, constant: ir.Attribute) -> ir.Value:
        """The value of `constant` at the insertion point."""
        entry = entry_of(constant)
        if entry is None or entry not in self.entries:
            return arith.constant(constant.type, constant)
        offset = self.offset + self.entries.index(entry) * ENTRY_BYTES
        address = instructions.address(Buffer.dense(self.l1, [ENTRY_BYTES], offset)).cast(32)
        pointer = llvm.inttoptr(llvm.PointerType.get(), address)
        # LLVM would merge plain loads of a constant, and then spill it between the uses.
        return llvm.load(constant.type, pointer, volatile_=True)
