"""The cluster's cost model: a step takes as long as the slower of its copies and its product."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import inf, prod

from padc.passes.support import edit
from padc.passes.support.kernel import Kernel, Name, Operand, Sizes, ceil_div, footprint
from padc.passes.support.tiling import Tiling
from padc.runtime.snitch import timing
from padc.runtime.snitch.hardware import (
    BANKS,
    COMPUTE_CORES,
    DMA_BYTES,
    PLAN_BYTES,
    STREAM_LOOPS,
    STREAM_WORD,
)
from padc.targets.search import divisors, even_split, round_up, trips, volume
from padc.targets.snitch import literals
from padc.targets.snitch.products import MAX_BLOCK
from padc.targets.snitch.shares import groups, ways

# In cycles, as measured on RTL.
FPU_LATENCY = 4
BLOCK_START = 20  # the addresses, and the wait for the first words
STEP_START = 20  # the fence and the barrier
COPY_START, COPY_WAIT = 10, 30  # for each transfer, and for the last one's latency
BORDER = 6  # for each element that the DMA core stores
FUNCTION = 40  # a division, or an op of the math dialect
SHARED_WORD = 0.4  # lost to each word that all cores read
COLLISION = 0.25  # lost to each access that lands on any bank while the engine runs

LINE_WORDS = DMA_BYTES // STREAM_WORD
BLOCKS = (1, 2, 3, 4, 5, 6, 7, 8, 10)  # of plain loops, which also need registers for operands
TURNS = range(1, 5)
EVEN_SPLITS = range(1, 9)  # the numbers of tiles that are always tried for `c`
TRIED = 4  # of the largest tiles of the innermost reduction that fit
ROUNDS = 2  # of the search over one loop at a time


def choose(kernel: Kernel) -> Tiling:
    best = min((plan.search() for plan in plans(kernel)), key=lambda found: found[0])
    return best[1]


def fits_frep(kernel: Kernel) -> bool:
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
    pairs = fits_frep(kernel) and kernel.image.itemsize == 4
    orders = [*channels, *innermost(kernel.image), *innermost(kernel.filter or kernel.output)]
    for lanes in ["c"] if pairs else dict.fromkeys(orders or ["p0"]):
        for along in channels + kernel.pixels[-1:] or ["p0"]:
            blocks = range(1, MAX_BLOCK + 1) if fits_frep(kernel) else BLOCKS
            sizes = [size for size in blocks if size <= kernel.extent(along)]
            few = volume(kernel.extents, kernel.parallel) < FPU_LATENCY * COMPUTE_CORES
            for size in sizes if few or len(sizes) < 2 * FPU_LATENCY else sizes[FPU_LATENCY - 1 :]:
                yield Plan(kernel, lanes, along, size, fits_frep(kernel), 1 + pairs)


@dataclass(frozen=True)
class Plan:
    """All of a tiling but its sizes. A block is `block` accumulators `along` one loop."""

    kernel: Kernel
    lanes: str
    along: str
    block: int
    uses_frep: bool
    word: int  # the channels in a stream's word

    def sizes(self, loop: str) -> list[int]:
        """The tiles of `loop` that are worth trying, from the smallest."""
        kernel, extent = self.kernel, self.kernel.extent(loop)
        if loop in kernel.taps or (loop == "c" and not kernel.is_product):
            return divisors(extent)
        unit = self.block if loop == self.along else self.word if loop == "c" else 1
        limits = [n << shift for n in (2, 3) for shift in range(13) if n << shift < 2 * extent]
        turn = unit * COMPUTE_CORES  # a block for each core
        found = {unit, *(turn * n for n in TURNS if turn * n < extent)}
        # In a long loop, tiles of whole turns keep all cores busy and their blocks interleaved.
        is_long = loop == self.along and extent > turn * max(TURNS)
        found |= {even_split(extent, n, turn if is_long and n >= turn else unit) for n in limits}
        if loop == "c":
            found |= {n for n in divisors(extent) if n % unit == 0}
            found |= {round_up(ceil_div(extent, count), unit) for count in EVEN_SPLITS}
        if loop == "c" and self.word > 1:  # These have rows that `keeps_pace`.
            found |= {round_up(n - self.word, LINE_WORDS) + self.word for n in found}
        return sorted(found)

    def search(self) -> tuple[float, Tiling]:
        """Improve one loop at a time. The innermost reduction takes the L1 that is left."""
        kernel = self.kernel
        sizes = {loop: self.sizes(loop) for loop in kernel.extents}
        elastic = kernel.reduced[-1:]

        def stretched(tile: dict[str, int]) -> tuple[float, dict[str, int]]:
            tried = [tile | {loop: n} for loop in elastic for n in sizes[loop]] or [tile]
            fitting = tried[: bisect_right(tried, PLAN_BYTES, key=self.l1_bytes)]
            scored = ((self.cycles(each), each) for each in reversed(fitting[-TRIED:]))
            return min(scored, key=lambda found: found[0], default=(inf, tile))

        searched: dict[str, Sizes] = {}  # for each loop, the other tiles when it was last tried
        cycles, tile = stretched({loop: choices[0] for loop, choices in sizes.items()})
        for loop in [loop for loop in reversed(sizes) if loop not in elastic] * ROUNDS:
            others = {name: n for name, n in tile.items() if name not in (loop, *elastic)}
            if searched.get(loop) != others:
                searched[loop] = others
                tried = [(cycles, tile), *(stretched(tile | {loop: n}) for n in sizes[loop])]
                cycles, tile = min(tried, key=lambda found: found[0])
        return cycles, Tiling(
            tile={loop: size for loop, size in tile.items() if size > 1},
            lanes=self.lanes,
            block={self.along: self.block} if self.block > 1 else {},
            product="frep" if self.uses_frep else "loops",
            packed=kernel.constant_filter,
            workers=1,
            depth=dict.fromkeys([Name.IMAGE, Name.FILTER, Name.EPILOGUE_INPUT], 2),
        )

    def l1_bytes(self, tile: Sizes) -> int:
        kernel = self.kernel
        twice = filter(None, [kernel.image, kernel.filter, *kernel.epilogue_inputs, kernel.output])
        accumulators = volume(tile, kernel.parallel) * edit.element_bytes(kernel.accumulator)
        slots = sum(round_up(each.elements(tile) * each.itemsize, DMA_BYTES) for each in twice)
        return 2 * slots + round_up(accumulators, DMA_BYTES) + literals.MAX_BYTES

    def cycles(self, tile: Sizes) -> float:
        kernel, block = self.kernel, self.block
        reduced = kernel.reduced
        if self.uses_frep and sum(tile[loop] > 1 for loop in reduced) >= STREAM_LOOPS:
            return inf
        steps = trips(kernel, tile, reduced)
        copies = COPY_WAIT + self.copy(kernel.image, tile)
        if kernel.filter:
            copies += self.copy(kernel.filter, tile, packed=kernel.constant_filter)
        others = sum(self.copy(each, tile, as_stored=True) for each in kernel.epilogue_inputs)
        others += COPY_WAIT + self.copy(kernel.output, tile, as_stored=True, out=True)
        blocks = ceil_div(volume(tile, kernel.parallel) // block, COMPUTE_CORES)
        product = STEP_START + self.product(tile, blocks, steps, copies)
        # The lanes of packed accumulators are added once, if those stay in registers.
        lanes = 5 * (self.word > 1 and blocks == 1)
        epilogue = blocks * (BLOCK_START + block * (self.epilogue_cycles + lanes))
        each_tile = (steps - 1) * max(copies, product) + max(copies + others, product + epilogue)
        # Nothing hides the first copy, nor the last product.
        unhidden = min(copies + others, product + epilogue)
        return trips(kernel, tile, kernel.parallel) * each_tile + unhidden

    def product(self, tile: Sizes, blocks: int, steps: int, copies: float) -> float:
        """The cycles of a step on a core with so many blocks, beside the engine's `copies`."""
        block, iterations = self.block, volume(tile, self.kernel.reduced) / self.word
        if not self.kernel.reduced:
            return 0  # The epilogue does the work.
        moves = 0 if blocks == 1 else (1 + (steps > 1) + 5 * (self.word > 1))
        around = blocks * (BLOCK_START + block * moves)
        if not self.uses_frep:
            return around + blocks * iterations * (4 * block + 6)
        alone = blocks * iterations * (max(block, FPU_LATENCY) + SHARED_WORD)
        jumps = 1 / block if self.keeps_pace(tile) else 1
        return around + alone + min(alone, copies) * COLLISION * jumps

    def keeps_pace(self, tile: Sizes) -> bool:
        """Whether a block's stream moves on by eight banks in each cycle, as the engine does."""
        operands = filter(None, (self.kernel.image, self.kernel.filter))
        operand = next((each for each in operands if each.has(self.along)), None)
        if operand is None or self.along not in (self.lanes, "k"):
            return False
        inner = 1 if self.along == self.lanes else operand.elements(tile) // tile[self.along]
        step = inner * operand.itemsize * ways(tile[self.along] // self.block) // STREAM_WORD
        return step % BANKS == LINE_WORDS

    def copy(
        self,
        operand: Operand,
        tile: Sizes,
        *,
        packed: bool = False,
        as_stored: bool = False,
        out: bool = False,
    ) -> float:
        """The cycles to copy a tile of `operand`. A transposing copy has a row for each element."""
        shape = [footprint(terms, tile) for terms in operand.axes]
        run = elements = prod(size for size, _ in shape)
        if shape and not packed:
            keeps_order = as_stored or self.lanes in operand.axes[-1]
            keeps_order |= not operand.has(self.lanes) and not is_reordered(operand)
            run = shape[-1][0] if keeps_order and shape[-1][1] == 1 else 1
            if len(shape) > 1 and run == operand.source.type.shape[-1]:  # Whole rows run on.
                run *= shape[-2][0] if shape[-2][1] == 1 and as_stored else 1
        beats = ceil_div(run * operand.itemsize, DMA_BYTES)
        rows = elements / run * timing.burst_cycles(beats, writes=out)
        return (
            COPY_START + rows + (0 if packed or as_stored else self.tail(operand, tile) * elements)
        )

    def tail(self, operand: Operand, tile: Sizes) -> float:
        """The cycles to store zeros beyond the extents, averaged over the elements of a tile."""
        loops = [loop for loop in tile if operand.has(loop)]
        rounded = trips(self.kernel, tile, loops) * volume(tile, loops)
        return BORDER * (1 - volume(self.kernel.extents, loops) / rounded)

    @cached_property
    def epilogue_cycles(self) -> float:
        """The cycles that the epilogue takes for one element."""
        names = [op.name for op in self.kernel.epilogue.body.operations]
        slow = sum(name.startswith("math.") or name == "arith.divf" for name in names)
        ops = len(names) + len(self.kernel.epilogue_inputs) + 2 + slow * FUNCTION
        return ops * sum(max(len(group), FPU_LATENCY) for group in groups(self.block)) / self.block


def is_reordered(operand: Operand) -> bool:
    """Whether another axis than its last is the last in L1, where channels follow pixels."""
    places = [min(("prgck".index(loop[0]) for loop in terms), default=-1) for terms in operand.axes]
    return places[-1] < max(places)
