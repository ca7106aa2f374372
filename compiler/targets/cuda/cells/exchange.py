"""The copy of a state from the workers that compute it to those that multiply it.

This copy is also the only barrier between steps. The state goes through main memory as 64-bit
words, each of which pairs an element with the number of the step that reads it. A word is written
and read whole, so it needs no fence. Steps use two sets of words by turns. That is enough: a row's
step t + 2 is written only for a tile that has read all of its step t + 1, which was written for
each tile after that had read all of step t.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm

from padc.codegen import atomics
from padc.codegen.atomics import Ordering
from padc.codegen.memory import Buffer, Coordinates
from padc.codegen.windows import Window
from padc.passes.support import edit, index
from padc.passes.support.edit import int_type
from padc.passes.support.index import Condition, Int
from padc.passes.support.kernel import ceil_div
from padc.targets.gpu.values import GLOBAL, i64, pointer

SETS = 2
SCOPE = "device"
LOADS = 16  # that a thread has in flight
# After so many looks at a word, some 20 s, the kernel traps. That happens only if IREE, whose
# launches are not cooperative, has found no room to start a worker.
PATIENCE = 2**26

Place = tuple[Coordinates, Condition]  # an element of a tile, if the condition holds


@dataclass(frozen=True)
class Exchange:
    words: ir.Value  # zero at the launch, which is the number of no step that reads them
    shape: Sequence[int]  # of the state
    thread: Int
    threads: int

    def locate(self, window: Window, at: Coordinates, step: Int) -> tuple[ir.Value, Condition]:
        """The word in which `step` reads an element of `window`, and whether the state has it."""
        element, exists = window.locate(window.in_source(at))
        words = Buffer.dense(self.words, self.shape, step % SETS * prod(self.shape))
        within_step = element[len(element) - len(self.shape) :]
        return pointer(self.words, words.address(within_step), GLOBAL), exists

    def publish(self, value: ir.Value, window: Window, at: Coordinates, step: Int) -> None:
        """Pass the element that `step` stores in `window` on to the next step."""
        word, exists = self.locate(window, at, step + 1)
        bits = arith.extui(int_type(64), arith.bitcast(int_type(value.type.width), value))
        with index.when(exists):
            atomics.store(arith.ori(tagged(step + 1), bits), word, Ordering.monotonic, SCOPE)

    def copy(self, window: Window, target: Buffer, step: Int) -> None:
        """Bring `window`, which is some rows of the state, to `target` in L1."""
        rows, columns = prod(target.shape[:-1]), prod(target.shape[-1:])
        # The threads are a grid, which moves over the tile in passes. A batch of those is unrolled.
        across = min(self.threads, columns)
        down = min(self.threads // across, rows)
        column_passes = batch_size(ceil_div(columns, across), LOADS)
        row_passes = batch_size(ceil_div(rows, down), LOADS // column_passes)
        in_grid = across * down == self.threads or self.thread < across * down
        own = index.unravel(self.thread, {"row": self.threads, "column": across})

        def batch(first: dict[str, Int]) -> None:
            places = []
            for row in range(0, row_passes * down, down):
                for column in range(0, column_passes * across, across):
                    at = first["row"] + own["row"] + row, first["column"] + own["column"] + column
                    wanted = index.all_of(
                        in_grid,
                        rows % (row_passes * down) == 0 or at[0] < rows,
                        columns % (column_passes * across) == 0 or at[1] < columns,
                    )
                    places.append((at[2 - len(target.shape) :], wanted))
            self.copy_elements(window, target, step, places)

        batches = {
            "row": range(0, rows, row_passes * down),
            "column": range(0, columns, column_passes * across),
        }
        index.for_each(batches, batch)

    def copy_elements(
        self, window: Window, target: Buffer, step: Int, places: Sequence[Place]
    ) -> None:
        kind = window.element

        def initial(at: Coordinates, wanted: Condition) -> ir.Value:
            load, zero = lambda: [window.load(at)], lambda: [edit.zero(kind)]
            return index.branch(wanted, [kind], load, zero)[0]

        def published() -> list[ir.Value]:
            words = []
            for at, wanted in places:
                word, exists = self.locate(window, at, step)
                words.append((word, index.all_of(wanted, exists)))
            bits = (arith.trunci(int_type(kind.width), word) for word in poll(words, step))
            return [arith.bitcast(kind, each) for each in bits]

        kinds = [kind] * len(places)
        values = index.branch(step < 1, kinds, lambda: [initial(*p) for p in places], published)
        for (at, wanted), value in zip(places, values):
            with index.when(wanted):
                target.store(value, at)


def batch_size(passes: int, most: int) -> int:
    return ceil_div(passes, ceil_div(passes, most))


def tagged(step: Int) -> ir.Value:
    """The word from which `step` reads a zero."""
    return arith.shli(step.cast(64), i64(32))


def poll(words: Sequence[tuple[ir.Value, Condition]], step: Int) -> list[ir.Value]:
    """Wait until each word whose condition holds is for `step`. The others read as zeros."""
    absent, wanted_tag = tagged(step), step.cast(32)

    def read(word: ir.Value, wanted: Condition) -> ir.Value:
        def load() -> list[ir.Value]:
            return [atomics.load(word, Ordering.monotonic, SCOPE)]

        return index.branch(wanted, [absent.type], load, lambda: [absent])[0]

    def look(carried: list[ir.Value]) -> tuple[Condition, list[ir.Value]]:
        seen, looks = [read(*word) for word in words], Int.of(carried[0]) + 1
        tags = [arith.trunci(wanted_tag.type, arith.shrui(word, i64(32))) for word in seen]
        stale = [arith.cmpi(arith.CmpIPredicate.ne, tag, wanted_tag) for tag in tags]
        return index.all_of(reduce(arith.ori, stale), looks < PATIENCE), [looks.value, *seen]

    looks, *seen = atomics.repeat([index.constant(0), *[absent] * len(words)], look)
    with index.when(Int.of(looks) >= PATIENCE):
        llvm.intr_trap()
    return seen
