"""How the compute cores share a tile, and scalar code on one block of its cells."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from math import prod

from iree.compiler import ir

from padc.passes.support import edit, index
from padc.passes.support.index import Int
from padc.runtime.snitch.hardware import COMPUTE_CORES
from padc.targets.blocks import At, Generic, shifted
from padc.targets.search import even_split

INTERLEAVED = 5  # the most cells that go through an epilogue together; 4 keep the FPU busy


@dataclass(frozen=True)
class Share:
    """A block is `size` sums `along` one loop, and the cores take the blocks in turn.

    A core fills, accumulates and finishes the same sums, so those steps need no barrier.
    """

    core: Int
    extents: Mapping[str, int]  # of the tile's parallel loops
    along: str
    size: int

    def cells(self, count: int | None = None) -> list[At]:
        return [{self.along: Int.of(number)} for number in range(count or self.size)]

    def for_each_block(self, body: Callable[[At], object]) -> None:
        counts = {loop: n // self.step(loop) for loop, n in self.extents.items()}

        def block(number: Int, carried: list[ir.Value]) -> list[ir.Value]:
            body({loop: i * self.step(loop) for loop, i in index.unravel(number, counts).items()})
            return carried

        blocks = prod(counts.values())
        if blocks > COMPUTE_CORES:
            index.loop(self.core, blocks, COMPUTE_CORES, [], block)
        else:
            with index.when(blocks == COMPUTE_CORES or self.core < blocks):
                block(self.core, [])

    def step(self, loop: str) -> int:
        return self.size if loop == self.along else 1


def groups(block: int) -> list[range]:
    """The cells of a block that go through the epilogue together: as few groups as can be."""
    size = even_split(block, INTERLEAVED)
    return [range(first, min(first + size, block)) for first in range(0, block, size)]


def lockstep(body: ir.Block, cells: Sequence[Sequence[ir.Value | None]]) -> list[ir.Value]:
    """Compute `body` on each list of arguments, op by op, so no op waits for the one before."""
    lanes = [dict(zip(body.arguments, arguments)) for arguments in cells]

    def find(lane: Mapping[ir.Value, ir.Value | None], value: ir.Value) -> ir.Value:
        return lane[value] if value in lane else value.owner.clone().result  # a constant

    for op in list(body.operations)[:-1]:
        for lane in lanes:
            copy = edit.copy_op(op, [find(lane, value) for value in op.operands])
            lane.update(zip(op.results, copy.results))
    return [find(lane, edit.yielded(body)) for lane in lanes]


def load_inputs(generic: Generic, at: At) -> list[ir.Value | None]:
    return [operand and operand.load(at, "", 1) for operand in generic.inputs]


def finish(epilogue: Generic, share: Share) -> None:
    """The epilogue on a core's blocks."""

    def group(block: Generic, cells: Sequence[At], first: At) -> None:
        here = shifted(block, first)
        assert here.output
        results = lockstep(here.op.body, [load_inputs(here, cell) for cell in cells])
        for cell, result in zip(cells, results):
            here.output.store(result, cell, "", 1)

    def block(origin: At) -> None:
        here = shifted(epilogue, origin)
        for count, (first, *rest) in groupby(groups(share.size), len):
            starts = {share.along: range(first.start, [first, *rest][-1].stop, count)}
            index.for_each(starts, partial(group, here, share.cells(count)))

    share.for_each_block(block)
