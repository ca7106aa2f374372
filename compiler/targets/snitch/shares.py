"""How the compute cores share a tile, and scalar code on one block of its cells."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod

from iree.compiler import ir

from padc.passes.support import edit, index
from padc.passes.support.index import Int
from padc.runtime.snitch.hardware import COMPUTE_CORES
from padc.targets.blocks import At, Generic, shifted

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


def interleaved(block: int) -> int:
    return next(count for count in range(INTERLEAVED, 0, -1) if block % count == 0)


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
    count = interleaved(share.size)

    def group(here: Generic) -> None:
        assert here.output
        cells = share.cells(count)
        results = lockstep(here.op.body, [load_inputs(here, cell) for cell in cells])
        for cell, result in zip(cells, results):
            here.output.store(result, cell, "", 1)

    def block(origin: At) -> None:
        here = shifted(epilogue, origin)
        groups = {share.along: range(0, share.size, count)}
        index.for_each(groups, lambda at: group(shifted(here, at)))

    share.for_each_block(block)
