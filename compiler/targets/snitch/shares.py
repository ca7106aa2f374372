"""How the compute cores share a tile, and scalar code on one block of its elements."""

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
from padc.targets.snitch.literals import Literals

LOCKSTEP = 5  # the most elements that go through an epilogue together; 4 keep the FPU busy
WAY = "way"  # among a block's coordinates: which of the interleaved blocks it is


def ways(blocks: int) -> int:
    """How many blocks are interleaved, of so many along a loop."""
    return max(n for n in range(1, COMPUTE_CORES + 1) if blocks % n == 0)


@dataclass(frozen=True)
class Share:
    """A block is `size` accumulators `along` one loop, and the cores take the blocks in turn.

    Up to eight blocks are interleaved, element by element. Where that loop is contiguous in L1,
    eight cores then read one line of 64 bytes in a cycle, each from a bank of its own, and go on to
    the next line as the DMA engine does. After one collision they follow it through the banks.

    A core fills, accumulates and finishes the same elements, so those steps need no barrier.
    """

    core: Int
    extents: Mapping[str, int]  # of the tile's parallel loops
    along: str
    size: int

    @property
    def ways(self) -> int:
        return ways(self.extents.get(self.along, 1) // self.size)

    @property
    def blocks(self) -> int:
        return prod(self.extents.values()) // self.size

    def elements(self, count: int | None = None) -> list[At]:
        return [{self.along: Int.of(number * self.ways)} for number in range(count or self.size)]

    def for_each_block(self, body: Callable[[At], object]) -> None:
        steps = {loop: self.size * self.ways if loop == self.along else 1 for loop in self.extents}
        counts = {loop: n // steps[loop] for loop, n in self.extents.items()} | {WAY: self.ways}

        def block(number: Int, carried: list[ir.Value]) -> list[ir.Value]:
            at = index.unravel(number, counts)
            body({loop: at[loop] * n + at[WAY] * (loop == self.along) for loop, n in steps.items()})
            return carried

        if self.blocks > COMPUTE_CORES:
            index.loop(self.core, self.blocks, COMPUTE_CORES, [], block)
        else:
            with index.when(self.blocks == COMPUTE_CORES or self.core < self.blocks):
                block(self.core, [])


def groups(block: int) -> list[range]:
    """The elements of a block that go through the epilogue together: as few groups as can be."""
    size = even_split(block, LOCKSTEP)
    return [range(first, min(first + size, block)) for first in range(0, block, size)]


def lockstep(
    body: ir.Block, arguments: Sequence[Sequence[ir.Value | None]], literals: Literals
) -> list[ir.Value]:
    """Compute `body` on each list of arguments, op by op, so no op waits for the one before."""
    lanes = [dict(zip(body.arguments, given)) for given in arguments]

    def operands(op: ir.OpView) -> list[list[ir.Value]]:
        constants = {x: literals.load(x) for x in op.operands if x not in lanes[0]}
        return [[constants.get(x) or lane[x] for x in op.operands] for lane in lanes]

    *ops, terminator = body.operations
    for op in ops:
        if not edit.is_constant(op.results[0]):
            for lane, given in zip(lanes, operands(op)):
                lane.update(zip(op.results, edit.copy_op(op, given).results))
    return [result for (result,) in operands(terminator)]


def load_inputs(generic: Generic, at: At) -> list[ir.Value | None]:
    return [operand and operand.load(at, "", 1) for operand in generic.inputs]


def finish(
    epilogue: Generic,
    share: Share,
    literals: Literals,
    accumulators: Callable[[At, Sequence[At]], Sequence[ir.Value]],
) -> None:
    """The epilogue on a core's blocks. `accumulators` takes an origin, and elements from there."""

    def group(origin: At, elements: Sequence[At], first: At) -> None:
        start = {loop: i + first.get(loop, 0) for loop, i in origin.items()}
        here = shifted(epilogue, start)
        assert here.output
        arguments = [
            [total, *(side and side.load(at, "", 1) for side in here.inputs[1:])]
            for total, at in zip(accumulators(start, elements), elements)
        ]
        for at, result in zip(elements, lockstep(here.op.body, arguments, literals)):
            here.output.store(result, at, "", 1)

    def block(origin: At) -> None:
        for count, (first, *rest) in groupby(groups(share.size), len):
            start, stop = first.start, [first, *rest][-1].stop
            starts = range(start * share.ways, stop * share.ways, count * share.ways)
            index.for_each({share.along: starts}, partial(group, origin, share.elements(count)))

    share.for_each_block(block)
