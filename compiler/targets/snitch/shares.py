"""How the compute cores share a tile, and scalar code on one block of its elements."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import arith

from padc.codegen.blocks import At, Generic, shifted
from padc.codegen.windows import Operand
from padc.passes.support import edit, index
from padc.passes.support.index import Int
from padc.runtime.snitch.hardware import COMPUTE_CORES
from padc.targets.search import even_split
from padc.targets.snitch.literals import Literals

LOCKSTEP = 5  # the most elements that go through an epilogue together; 4 keep the FPU busy
LIVE_VALUES = 36  # the most that they hold in all: a few spill, but the stack is small
HELD_CONSTANTS = 3  # that stay in registers for their next use
WAY = "way"  # among a block's coordinates: which of the interleaved blocks it is

# Gives an argument of a body for each of some elements. It is called at the first use, if any.
Load = Callable[[], Sequence[ir.Value]]


def ways(blocks: int) -> int:
    """How many blocks are interleaved, of so many along a loop."""
    return max(n for n in range(1, COMPUTE_CORES + 1) if blocks % n == 0)


@dataclass(frozen=True)
class Share:
    """One core's share of a tile.

    A block is `size` accumulators `along` one loop, and the cores take the blocks in turn.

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


def groups(block: int, most: int = LOCKSTEP) -> list[range]:
    """The elements of a block that go through the epilogue together: as few groups as can be."""
    size = even_split(block, most)
    return [range(first, min(first + size, block)) for first in range(0, block, size)]


def live_values(body: ir.Block) -> int:
    """The most values that one element holds at a time. An argument's life begins at its use."""
    first: dict[ir.Value, int] = {}
    last: dict[ir.Value, int] = {}
    for number, op in enumerate(body.operations):
        for value in [*op.operands, *op.results]:
            if not edit.is_constant(value):
                first.setdefault(value, number)
                last[value] = number
    return max((sum(first[x] <= at < last[x] for x in first) for at in first.values()), default=0)


def lockstep(
    body: ir.Block, arguments: Sequence[Load], count: int, literals: Literals
) -> list[ir.Value]:
    """Compute `body` on `count` elements, op by op, so that no op waits for the one before."""
    values: dict[ir.Value, Sequence[ir.Value]] = {}
    constant = lru_cache(HELD_CONSTANTS)(literals.load)

    def find(value: ir.Value) -> Sequence[ir.Value]:
        if isinstance(value.owner, arith.ConstantOp):
            return [constant(value.owner.value)] * count
        if edit.is_constant(value):
            return [edit.poison(value.type)] * count
        if value not in values:
            values[value] = arguments[value.arg_number]()
        return values[value]

    *ops, terminator = (op for op in body.operations if not isinstance(op, arith.ConstantOp))
    for op, following in zip(ops, [*ops[1:], terminator]):
        operands = list(map(find, op.operands))
        for value in following.operands:  # Its loads go first, to hide their latency.
            if edit.is_constant(value) or value.owner == body:
                find(value)
        copies = [edit.copy_op(op, [x[lane] for x in operands]) for lane in range(count)]
        values.update(zip(op.results, zip(*(copy.results for copy in copies))))
    return list(find(terminator.operands[0]))


def loads(operands: Sequence[Operand | None], elements: Sequence[At]) -> list[Load]:
    def load(operand: Operand | None) -> list[ir.Value]:
        assert operand, "an operand that is not in memory is not read"
        return [operand.load(at, "", 1) for at in elements]

    return [partial(load, operand) for operand in operands]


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
        arguments: list[Load] = [partial(accumulators, start, elements)]
        arguments += loads(here.inputs[1:], elements)
        for at, result in zip(elements, lockstep(here.op.body, arguments, len(elements), literals)):
            here.output.store(result, at, "", 1)

    most = max(min(LOCKSTEP, LIVE_VALUES // max(live_values(epilogue.op.body), 1)), 1)

    def block(origin: At) -> None:
        for count, (first, *rest) in groupby(groups(share.size, most), len):
            start, stop = first.start, [first, *rest][-1].stop
            starts = range(start * share.ways, stop * share.ways, count * share.ways)
            index.for_each({share.along: starts}, partial(group, origin, share.elements(count)))

    share.for_each_block(block)
