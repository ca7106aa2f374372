"""Stores of 16 aligned bytes to rows that start anywhere, as rows of 255 channels do.

Stored as they lie, such fragments would be 2 bytes at a time, and write each sector many times. So
each thread takes the end of the fragment before its own, and stores the aligned run that they span.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, memref, nvvm, vector

from padc.codegen.memory import Buffer
from padc.codegen.windows import Operand, Window
from padc.passes.support import index
from padc.passes.support.edit import int_type
from padc.passes.support.index import Condition, Int
from padc.targets.cuda.hopper import QUAD, WARP
from padc.targets.gpu.values import i32

WIDTH, WORDS = 8, 4  # of a fragment of 16-bit elements
QUAD_COLUMNS = QUAD * WIDTH

At = Mapping[str, Int]


def is_needed(output: Operand) -> bool:
    """Whether `output` has 16-bit rows along `k` that do not start at multiples of 8 bytes."""
    buffer = output.memory.source if isinstance(output.memory, Window) else output.memory
    is_along_k = list(output.axes[-1:]) == [{"k": 1}] and buffer.strides[-1] == 1
    is_static = all(isinstance(size, int) for size in buffer.shape[-1:])
    is_unaligned = is_static and any(stride % (WIDTH // 2) for stride in buffer.strides[:-1])
    return is_along_k and buffer.itemsize == 2 and is_unaligned


@dataclass(frozen=True)
class Realigned(Operand):
    """An output whose threads each `store` the fragments of a row in order, all at once."""

    thread: Int
    columns: int  # of the tile
    features: int  # of the whole output
    # For each of this thread's rows, the words of its fragment in the columns before.
    before: dict[tuple[Int, ...], list[ir.Value]] = field(default_factory=dict)

    def store(self, value: ir.Value, at: At, loop: str, width: int) -> None:
        value = vector.broadcast(ir.VectorType.get([WIDTH], self.memory.element), value)
        packed = llvm.bitcast(ir.VectorType.get([WORDS], int_type(32)), value)
        words = [vector.extract(packed, [], [n]) for n in range(WORDS)]
        row = tuple(i for name, i in at.items() if name != loop)
        self.store_run(self.before.get(row, words), words, at)
        self.before[row] = words
        if at[loop].offset + QUAD_COLUMNS == self.columns:
            self.store_run(words, words, {**at, loop: at[loop] + QUAD_COLUMNS})

    def store_run(self, earlier: list[ir.Value], own: list[ir.Value], at: At) -> None:
        """`earlier` is this thread's fragment a quad's columns before `own`."""
        place = self.thread % QUAD
        lane = (self.thread % WARP - place + (place + QUAD - 1) % QUAD).cast(32)
        is_last = index.as_value(place >= QUAD - 1)
        sent = [arith.select(is_last, old, new) for old, new in zip(earlier, own)]
        taken = [
            nvvm.ShflOp(i32(-1), x, lane, i32(WARP - 1), nvvm.ShflKind.idx).result for x in sent
        ]
        buffer, address, found, limit = self.locate(at)
        skew = address % WIDTH
        packed = vector.from_elements(
            ir.VectorType.get([WORDS], int_type(32)), last_of(taken + own, skew)
        )
        run = llvm.bitcast(ir.VectorType.get([WIDTH], buffer.element), packed)
        first, start = at["k"] - skew, (address - skew).value
        is_whole = index.all_of(first >= 0, first + (WIDTH - 1) < limit)
        with index.when(index.all_of(found, is_whole)):
            vector.store(run, buffer.memory, [start], alignment=2 * WIDTH)
        ends = 0, self.columns, self.features % self.columns
        if any(-WIDTH < end - at["k"].offset < QUAD_COLUMNS for end in ends):
            is_part = arith.xori(index.as_value(is_whole), index.as_value(True))
            with index.when(index.all_of(found, is_part)):
                for n in range(WIDTH):
                    with index.when(index.all_of(first + n >= 0, first + n < limit)):
                        element = vector.extract(run, [], [n])
                        memref.store(element, buffer.memory, [(Int.of(start) + n).value])

    def locate(self, at: At) -> tuple[Buffer, Int, Condition, Int]:
        """The whole output, the address of `at`, whether its row exists, and the tile's columns."""
        memory, place = self.memory, self.coordinates(at)
        if isinstance(memory, Buffer):
            return memory, memory.address(place), True, Int.of(self.columns)
        place, found = memory.locate(memory.in_source(place), skip=len(place) - 1)
        left = memory.origin[-1] * -1 + self.features
        limit = index.choose(left < self.columns, left, Int.of(self.columns))
        return memory.source, memory.source.address(place), found, limit


def last_of(words: list[ir.Value], skew: Int) -> list[ir.Value]:
    """Of two fragments' `words`, the one fragment that ends `skew` elements before they do."""
    for step in (2, 1):
        is_moved = index.as_value(skew % (4 * step) >= 2 * step)
        words = [arith.select(is_moved, old, new) for old, new in zip(words, words[step:])]
    shift = (skew % 2 * 16).cast(32)
    return [llvm.intr_fshl(high, low, shift) for low, high in zip(words, words[1:])]
