"""Reductions that the threads of a workgroup share: a team of them has the same results.

The members take the blocks of one reduced loop in turn. Their accumulators are then combined in
pairs through shared memory, always in the same order, and the first member runs the epilogue.
"""

from math import prod

from iree.compiler import ir
from iree.compiler.dialects import gpu

from padc.codegen import blocks
from padc.codegen.blocks import Generic
from padc.codegen.memory import Buffer, Lanes
from padc.dialects.diagnostics import IRError
from padc.passes.graph.totals import EXTREMES, SUMS
from padc.passes.support import edit, index
from padc.passes.support.index import Condition, Int
from padc.passes.support.maps import Structured
from padc.targets.gpu.products import Fma
from padc.targets.gpu.values import shared_memory, view_as

PRODUCT = "team"


class Team(Fma):
    @property
    def loop(self) -> str:
        return next(iter(self.tiling.team))

    def grid(self) -> dict[str, int]:
        """The threads along each loop. Adjacent threads are adjacent along the lanes."""
        counts = {**self.tiling.team, **self.threads()}
        return {n: counts[n] for n in sorted(counts, key=lambda loop: loop == self.tiling.lanes)}

    def place(self) -> dict[str, Int]:
        return index.unravel(self.thread, self.grid())

    def is_among_first(self, members: int) -> Condition:
        return index.all_of(self.thread < prod(self.grid().values()), self.member() < members)

    def member(self) -> Int:
        return self.place()[self.loop]

    def takes_part(self) -> Condition:
        return self.is_among_first(1)

    def multiply(self, product: Generic) -> None:
        size, step = self.tiling.team[self.loop], self.tiling.block.get(self.loop, 1)
        if size.bit_count() != 1 or self.tiling.workers:
            raise IRError(
                product.op.op, "needs a team of a power of two, and a worker for each tile"
            )
        own = index.Span(self.member() * step, Int.of(self.tiling.size(self.loop)), size * step)
        with index.when(self.is_among_first(size)):
            totals = list(self.values())
            totals = blocks.accumulate(
                product, self.tiling, self.origin(), totals, {self.loop: own}
            )
            for variable, value in zip(self.accumulators, totals):
                variable.set(value)
        exchange = self.exchange(product.op.op.operands[-1].type.element_type)
        for bit in reversed(range(size.bit_length() - 1)):
            self.halve(1 << bit, product.op, exchange)

    def exchange(self, element: ir.Type) -> Buffer:
        """A place for each thread's accumulators, which it writes once at most."""
        width = blocks.accumulator_width(self.tiling)
        shape = [len(self.accumulators), self.gpu.computing_threads, width]
        memory = shared_memory(prod(shape) * edit.element_bytes(element), self.gpu.vector_bytes)
        return Buffer.dense(view_as(memory, element), shape)

    def halve(self, members: int, reduction: Structured, exchange: Buffer) -> None:
        """The first `members` take in the accumulators of as many after them."""
        lanes, counts = Lanes(2, exchange.shape[2]), self.grid()
        apart = members * prod(list(counts.values())[list(counts).index(self.loop) + 1 :])
        with index.when(index.all_of(self.is_among_first(2 * members), self.member() >= members)):
            for number, value in enumerate(self.values()):
                exchange.store(value, [Int.of(number), self.thread, Int()], lanes)
        gpu.barrier()
        with index.when(self.is_among_first(members)):
            for number, variable in enumerate(self.accumulators):
                other = exchange.load([Int.of(number), self.thread + apart, Int()], lanes)
                variable.set(combined(reduction, variable.get(), other))


def combined(reduction: Structured, first: ir.Value, second: ir.Value) -> ir.Value:
    """Two accumulators as one. A body with no single combiner takes terms that are accumulators."""
    combiner = edit.yielded(reduction.body).owner
    if isinstance(combiner, SUMS + EXTREMES):
        return type(combiner)(first, second).result
    return edit.inline(reduction.body, [second, None, first])
