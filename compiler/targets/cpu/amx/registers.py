"""AMX's eight registers, and the instructions on them.

A register is a matrix of up to 16 rows of 16 words. The factors hold what `pack-channels` puts in a
word, and one instruction adds `image[row, word] . filter[word, column]` to `total[row, column]`.
Four registers hold a block of 2x2 accumulators, two its image and two its filter.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product as every

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, memref

from padc.codegen.blocks import At
from padc.codegen.memory import Buffer, Lanes
from padc.codegen.windows import Operand
from padc.passes.graph.words import Element
from padc.passes.support import index
from padc.passes.support.edit import int_type
from padc.passes.support.index import Int, Span
from padc.runtime.cpu.features import AMX_REQUEST
from padc.targets.cpu.lowering import allocate
from padc.targets.cpu.walk import pointer, pointer_type

EDGE, WORD_BYTES = 16, 4  # the most rows of a register and the most words of a row
TOTALS, IMAGES, FILTERS = (0, 1, 2, 3), (4, 5), (6, 7)  # the registers' numbers
PRODUCTS = {Element.UNSIGNED: "tdpbusd", Element.BF16: "tdpbf16ps"}
CONFIGURATION_BYTES, WIDTHS, HEIGHTS = 64, 16, 48  # and where its two lists start
HAS_ASKED = "padc_has_asked_for_amx"


@dataclass(frozen=True)
class Matrix:
    """An operand whose rows follow each other along `loop`. Each row is one run of memory."""

    operand: Operand
    loop: str

    def place(self, at: At) -> list[ir.Value]:
        """The address of the first row, and the bytes from one row to the next."""
        buffer = self.operand.memory
        assert isinstance(buffer, Buffer)
        base = Int.of(memref.extract_aligned_pointer_as_index(buffer.memory))
        first = buffer.address(self.operand.coordinates(at))
        pitch = stride_of(self.operand, self.loop)
        return [pointer(base + first * buffer.itemsize), Int.of(pitch * buffer.itemsize).cast(64)]


def stride_of(operand: Operand, loop: str) -> int:
    """How many elements apart two successive trips of `loop` are."""
    assert isinstance(operand.memory, Buffer)
    return sum(terms.get(loop, 0) * n for terms, n in zip(operand.axes, operand.memory.strides))


@dataclass(frozen=True)
class Block:
    """A block of accumulators, by where its one or two registers of `rows` and `columns` start."""

    kind: Element
    rows: Sequence[At]
    columns: Sequence[At]

    def totals(self) -> Iterator[tuple[int, At]]:
        """Each register of accumulators, and where it starts."""
        for (m, row), (n, column) in every(enumerate(self.rows), enumerate(self.columns)):
            yield TOTALS[2 * m + n], {**row, **column}

    def clear(self) -> None:
        for register, _ in self.totals():
            run(f"tilezero %tmm{register}")

    def load(self, source: Matrix) -> None:
        for register, at in self.totals():
            load(register, source, at)

    def store(self, target: Matrix) -> None:
        for register, at in self.totals():
            run(f"tilestored %tmm{register}, ($0,$1)", *target.place(at))

    def accumulate(
        self,
        image: Matrix,
        weights: Matrix,
        steps: Mapping[str, range | Span],
        each_step: Callable[[At], None] | None = None,
    ) -> None:
        """Each factor is loaded just before its first product, which lets it overlap the others."""

        def step(at: At) -> None:
            for (m, row), (n, column) in every(enumerate(self.rows), enumerate(self.columns)):
                if n == 0:
                    load(IMAGES[m], image, {**at, **row})
                if m == 0:
                    load(FILTERS[n], weights, {**at, **column})
                operands = f"%tmm{FILTERS[n]}, %tmm{IMAGES[m]}, %tmm{TOTALS[2 * m + n]}"
                run(f"{PRODUCTS[self.kind]} {operands}")
            if each_step:
                each_step(at)

        index.for_each(steps, step)


def run(instruction: str, *operands: ir.Value) -> None:
    """With intrinsics, LLVM's scheduler for some processors moves a factor to another register."""
    constraints = ",".join(["r"] * len(operands) + ["~{memory}"])
    llvm.InlineAsmOp(None, list(operands), instruction, constraints, has_side_effects=True)


def load(register: int, source: Matrix, at: At) -> None:
    run(f"tileloadd ($0,$1), %tmm{register}", *source.place(at))


@contextmanager
def configured(rows: int, depth: int) -> Iterator[None]:
    """Give the registers their shapes, for products of `rows` pixels and `depth` words."""
    shapes = [(rows, EDGE)] * len(TOTALS) + [(rows, depth)] * len(IMAGES)
    heights, widths = np.array(shapes + [(depth, EDGE)] * len(FILTERS)).T
    record = np.zeros(CONFIGURATION_BYTES, np.int8)
    record[0] = 1  # the only palette
    record[WIDTHS:].view("<i2")[: len(widths)] = WORD_BYTES * widths
    record[HEIGHTS:][: len(heights)] = heights
    kind, buffer = (
        ir.VectorType.get([len(record)], int_type(8)),
        allocate(int_type(8), [len(record)]),
    )
    constant = arith.ConstantOp(kind, ir.DenseElementsAttr.get(record, type=kind)).result
    buffer.store(constant, [Int()], Lanes(0, len(record)))
    ask_once()
    run("ldtilecfg ($0)", pointer(Int.of(memref.extract_aligned_pointer_as_index(buffer.memory))))
    yield
    run("tilerelease")


def ask_once() -> None:
    """Linux ends a process that uses AMX without asking. The kernel asks, since IREE does not."""
    function = ir.InsertionPoint.current.block.owner
    linkage = ir.Attribute.parse("#llvm.linkage<internal>")
    with ir.InsertionPoint(function):
        no = ir.IntegerAttr.get(int_type(8), 0)
        llvm.GlobalOp(int_type(8), HAS_ASKED, linkage, value=no)
    flag = llvm.AddressOfOp(pointer_type(), HAS_ASKED).result
    with index.when(Int.of(llvm.load(int_type(8), flag, volatile_=True)) < 1):
        ask()
        llvm.store(arith.constant(int_type(8), 1), flag, volatile_=True)


def ask() -> Int:
    """Zero if Linux lets this process use the registers."""
    operands = [Int.of(number).cast(64) for number in AMX_REQUEST]
    constraints = "={ax},{ax},{di},{si},~{rcx},~{r11},~{memory}"
    call = llvm.InlineAsmOp(int_type(64), operands, "syscall", constraints, has_side_effects=True)
    return Int.of(call.result)
