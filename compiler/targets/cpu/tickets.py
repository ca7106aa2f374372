"""Steps that threads share, although IREE may run its workgroups one after another.

A step is cut into slices, and a worker claims a slice just before it computes it. So it waits
only for slices that a running thread has in hand, and any one worker can finish alone.
"""

from collections.abc import Callable
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, memref

from padc.codegen import atomics
from padc.codegen.atomics import WORD_BYTES, Ordering
from padc.passes.support import index
from padc.passes.support.index import Int

LINE_WORDS = 16  # from one counter to the next, so that each has its own pair of cache lines
# The counters: workers that have started, slices finished, and each slice's steps claimed.
JOINED, DONE, CLAIMED = range(3)
PATIENCE = 4096  # looks at DONE, after which a worker takes on the slices of others


def flag_words(slices: int) -> int:
    return (CLAIMED + slices) * LINE_WORDS


def run_alone(steps: int, slices: int, work: Callable[[Int, Int], None]) -> None:
    def visit(at: dict[str, Int]) -> None:
        work(at["step"], zigzag(at["step"], at["slice"], Int(), Int.of(slices)))

    index.for_each({"step": range(steps), "slice": range(slices)}, visit)


def zigzag(step: Int, number: Int, first: Int, end: Int) -> Int:
    """Odd steps go backwards, and so start with the weights that are still in the cache."""
    return index.choose(step % 2 < 1, number, first + end - 1 - number)


def direction(step: Int) -> Int:
    """What `zigzag` adds from one slice of `step` to the next."""
    return step % 2 * -2 + 1


@dataclass(frozen=True)
class Tickets:
    flags: ir.Value
    steps: int
    slices: int

    def word(self, counter: Int | int) -> ir.Value:
        base = Int.of(memref.extract_aligned_pointer_as_index(self.flags))
        address = base + Int.of(counter) * (LINE_WORDS * WORD_BYTES)
        return llvm.inttoptr(llvm.PointerType.get(), address.cast(64))

    def read(self, counter: Int | int) -> Int:
        return Int.of(atomics.load(self.word(counter), Ordering.acquire))

    def update(self, counter: Int | int, how: llvm.AtomicBinOp, operand: Int) -> Int:
        """The value that `counter` had before."""
        return Int.of(llvm.atomicrmw(how, self.word(counter), operand.cast(64), Ordering.acq_rel))

    def run(self, work: Callable[[Int, Int], None]) -> None:
        """Call `work(step, slice)` once for each pair among all workers, a step after the last."""
        place = self.update(JOINED, llvm.AtomicBinOp.add, Int.of(1))

        def step(number: Int, carried: list[ir.Value]) -> list[ir.Value]:
            # A worker has the same slices in each step, which keeps their weights in its cache.
            joined, goal = self.read(JOINED).value, (number + 1) * self.slices
            own = [arith.divui(((place + n) * self.slices).value, joined) for n in (0, 1)]

            def attempt(span: list[ir.Value]) -> tuple[index.Condition, list[ir.Value]]:
                self.sweep(number, Int.of(span[0]), Int.of(span[1]), work)
                return self.wait(goal) < goal, [index.constant(0), index.constant(self.slices)]

            atomics.repeat(own, attempt)
            return carried

        index.loop(self.read(DONE) // self.slices, self.steps, 1, [], step)

    def sweep(self, step: Int, first: Int, end: Int, work: Callable[[Int, Int], None]) -> None:
        def visit(number: Int, count: list[ir.Value]) -> list[ir.Value]:
            part = zigzag(step, number, first, end)

            def take() -> list[ir.Value]:
                work(step, part)
                return [(Int.of(count[0]) + 1).value]

            before = self.update(part + CLAIMED, llvm.AtomicBinOp.max, step + 1)
            return index.branch(before < step + 1, [count[0].type], take, lambda: count)

        (count,) = index.loop(first, end, 1, [index.constant(0)], visit)
        with index.when(Int.of(count) >= 1):
            self.update(DONE, llvm.AtomicBinOp.add, Int.of(count))

    def wait(self, goal: Int) -> Int:
        """How many slices are finished: `goal` or more, unless patience ran out first."""

        def look(carried: list[ir.Value]) -> tuple[index.Condition, list[ir.Value]]:
            looks, done = Int.of(carried[0]) + 1, self.read(DONE)
            return index.all_of(done < goal, looks < PATIENCE), [looks.value, done.value]

        return Int.of(atomics.repeat([index.constant(0)] * 2, look)[1])
