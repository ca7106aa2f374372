"""The cluster's cost model: a step takes as long as the slower of its copies and its product."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import inf, prod

from padc.passes.support import edit
from padc.passes.support.kernel import Kernel, Name, Operand, Sizes, ceil_div, footprint
from padc.passes.support.tiling import Tiling
from padc.runtime.snitch.hardware import COMPUTE_CORES, DMA_BYTES, PLAN_BYTES, STREAM_LOOPS
from padc.targets.search import divisors, even_split, round_up, trips, volume
from padc.targets.snitch.shares import groups

# In cycles.
FPU_LATENCY = 4
BLOCK_START = 5
STEP_START = 20  # the barrier, and the addresses
COPY_START = 25
FUNCTION = 30  # a division, or an op of the math dialect

BLOCKS = (1, 2, 3, 4, 5, 6, 7, 8, 10)
ROUNDS = 2  # of the search over one loop at a time


def choose(kernel: Kernel) -> Tiling:
    best = min((plan.search() for plan in plans(kernel)), key=lambda found: found[0])
    return best[1]


def streams(kernel: Kernel) -> bool:
    """Whether the product can be an FREP loop. In f32 the two lanes of a word are channels."""
    if kernel.filter is None or not kernel.is_product or kernel.parallel == list(kernel.extents):
        return False
    kinds = {
        str(kind) for kind in (kernel.image.element, kernel.filter.element, kernel.accumulator)
    }
    return kinds == {"f64"} or (kinds == {"f32"} and "c" in kernel.extents)


def innermost(operand: Operand) -> list[str]:
    """The loop that runs along the last axis, if there is one that is not a tap."""
    return [loop for terms in operand.axes[-1:] for loop in terms if loop[0] != "r"]


def plans(kernel: Kernel) -> Iterator["Plan"]:
    channels = [loop for loop in ("k", "g") if loop in kernel.extents][:1]
    pairs = streams(kernel) and kernel.image.itemsize == 4
    orders = [*channels, *innermost(kernel.image), *innermost(kernel.filter or kernel.output)]
    for lanes in ["c"] if pairs else dict.fromkeys(orders or ["p0"]):
        for along in channels + kernel.pixels[-1:] or ["p0"]:
            sizes = [size for size in BLOCKS if size <= kernel.extent(along)]
            few = volume(kernel.extents, kernel.parallel) < FPU_LATENCY * COMPUTE_CORES
            for size in sizes if few else sizes[-6:]:
                yield Plan(kernel, lanes, along, size, streams(kernel), 1 + pairs)


@dataclass(frozen=True)
class Plan:
    """All of a tiling but its sizes. A block is `block` sums `along` one loop."""

    kernel: Kernel
    lanes: str
    along: str
    block: int
    streamed: bool
    word: int  # the channels in a stream's word

    def sizes(self, loop: str) -> list[int]:
        """The tiles of `loop` that are worth trying, from the smallest."""
        kernel, extent = self.kernel, self.kernel.extent(loop)
        if loop in kernel.taps or (loop == "c" and not kernel.is_product):
            return divisors(extent)
        unit = self.block if loop == self.along else self.word if loop == "c" else 1
        limits = [n << shift for n in (2, 3) for shift in range(13) if n << shift < 2 * extent]
        rounds = [
            unit * COMPUTE_CORES * n for n in range(1, 5) if unit * COMPUTE_CORES * n < extent
        ]
        exact = [n for n in divisors(extent) if n % unit == 0 and loop == "c"]
        return sorted({unit, *rounds, *exact, *(even_split(extent, n, unit) for n in limits)})

    def search(self) -> tuple[float, Tiling]:
        """Improve one loop at a time. The innermost reduction takes the L1 that is left."""
        kernel = self.kernel
        sizes = {loop: self.sizes(loop) for loop in kernel.extents}
        elastic = kernel.reduced[-1:]

        def stretched(tile: dict[str, int]) -> tuple[float, dict[str, int]]:
            tried = [tile | {loop: n} for loop in elastic for n in sizes[loop][::-1]] or [tile]
            fitting = (each for each in tried if self.l1_bytes(each) <= PLAN_BYTES)
            scored = ((self.cycles(each), each) for _, each in zip(range(4), fitting))
            return min(scored, key=lambda found: found[0], default=(inf, tile))

        cycles, tile = stretched({loop: choices[0] for loop, choices in sizes.items()})
        for loop in [loop for loop in reversed(sizes) if loop not in elastic] * ROUNDS:
            tried = [(cycles, tile), *(stretched(tile | {loop: n}) for n in sizes[loop])]
            cycles, tile = min(tried, key=lambda found: found[0])
        return cycles, Tiling(
            tile={loop: size for loop, size in tile.items() if size > 1},
            lanes=self.lanes,
            block={self.along: self.block} if self.block > 1 else {},
            product="frep" if self.streamed else "loops",
            packed=kernel.constant_filter,
            workers=1,
            depth=dict.fromkeys([Name.IMAGE, Name.FILTER, Name.SIDE], 2),
        )

    def l1_bytes(self, tile: Sizes) -> int:
        kernel = self.kernel
        twice = filter(None, [kernel.image, kernel.filter, *kernel.sides, kernel.output])
        sums = volume(tile, kernel.parallel) * edit.element_bytes(kernel.accumulator)
        slots = sum(round_up(each.cells(tile) * each.itemsize, DMA_BYTES) for each in twice)
        return 2 * slots + round_up(sums, DMA_BYTES)

    def cycles(self, tile: Sizes) -> float:
        kernel, block = self.kernel, self.block
        reduced = kernel.reduced
        if self.streamed and sum(tile[loop] > 1 for loop in reduced) >= STREAM_LOOPS:
            return inf
        blocks = ceil_div(volume(tile, kernel.parallel) // block, COMPUTE_CORES)
        iteration = max(block, FPU_LATENCY) / self.word if self.streamed else 4 * block + 6
        around = BLOCK_START + block * (2 if self.word == 1 else 8)
        product = blocks * (volume(tile, reduced) * iteration + around)
        copies = self.copy(kernel.image, tile)
        if kernel.filter:
            copies += self.copy(kernel.filter, tile, packed=kernel.constant_filter)
        epilogue = blocks * (BLOCK_START + block * self.epilogue_cycles)
        others = sum(self.copy(each, tile, as_stored=True) for each in kernel.sides)
        others += self.copy(kernel.output, tile, as_stored=True)
        each_tile = (trips(kernel, tile, reduced) - 1) * (max(copies, product) + STEP_START)
        each_tile += max(copies + others, product + epilogue) + STEP_START
        unhidden = min(copies + others, product + epilogue)  # the first copy, or the last product
        return trips(kernel, tile, kernel.parallel) * each_tile + unhidden

    def copy(
        self, operand: Operand, tile: Sizes, *, packed: bool = False, as_stored: bool = False
    ) -> float:
        """A row takes a cycle at least, and a copy that transposes has a row for each cell."""
        shape = [footprint(terms, tile) for terms in operand.axes]
        run = cells = prod(size for size, _ in shape)
        if shape and not packed:
            keeps_order = as_stored or self.lanes in operand.axes[-1]
            keeps_order |= not operand.has(self.lanes) and not is_reordered(operand)
            run = shape[-1][0] if keeps_order and shape[-1][1] == 1 else 1
        return COPY_START + cells / run * ceil_div(run * operand.itemsize, DMA_BYTES)

    @cached_property
    def epilogue_cycles(self) -> float:
        """For each cell."""
        names = [op.name for op in self.kernel.epilogue.body.operations]
        slow = sum(name.startswith("math.") or name == "arith.divf" for name in names)
        ops = len(names) + len(self.kernel.sides) + 2 + slow * FUNCTION
        return ops * sum(max(len(group), FPU_LATENCY) for group in groups(self.block)) / self.block


def is_reordered(operand: Operand) -> bool:
    """Whether another axis than its last is the last in L1, where channels follow pixels."""
    places = [min(("prgck".index(loop[0]) for loop in terms), default=-1) for terms in operand.axes]
    return places[-1] < max(places)
