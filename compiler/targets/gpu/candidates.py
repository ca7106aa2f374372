"""What a tile product tells the cost model, and the tiles of the one that needs no tensor core."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd, prod

from padc.codegen import spread_images
from padc.passes.support import edit
from padc.passes.support.kernel import Kernel, Sizes, ceil_div
from padc.passes.support.tiling import Tiling
from padc.targets.gpu.machine import Gpu
from padc.targets.search import combinations, divisors, even_split, round_up, trips, volume

SCATTERED = 0.5  # the elements that are stored in a cycle, if no two are adjacent
MOST_TAPS = 64  # the elements of a filter that a thread holds
LONGEST_STEP = 3  # between the elements of a spread image: a block for more would not fit


@dataclass(frozen=True)
class Candidate:
    """A tiling, and the cycles of one of its tile products and of one epilogue."""

    tiling: Tiling
    product: float
    epilogue: float
    asynchronous: bool = False  # whether a product still reads its slots when the next one starts
    overlaps: bool = False  # whether a tile's epilogue runs during the next tile's products
    may_be_resident: bool = True  # whether a worker may keep a whole filter in L1


def epilogue_cycles(kernel: Kernel, tile: Sizes, run: float) -> float:
    """The cycles of a tile's epilogue, if a warp loads or stores `run` elements in one."""
    full = [
        kernel.output,
        *(operand for operand in kernel.epilogue_inputs if len(operand.axes) > 1),
    ]
    return (len(full) / run + 1 / 48) * volume(tile, kernel.parallel)


def grids(needed: Sizes, most: int) -> list[dict[str, int]]:
    """Boxes of at most `most` points that cover `needed` evenly."""
    choices = {
        loop: sorted({even_split(count, size) for n in range(10) for size in (2**n, 3 * 2**n)})
        for loop, count in needed.items()
    }
    return [grid for grid in combinations(choices) if prod(grid.values()) <= most]


def fma_candidates(gpu: Gpu, kernel: Kernel) -> Iterator[Candidate]:
    inner = [loop for terms in kernel.output.axes for loop in terms][-1:]
    channels = [loop for loop in ("k", "g") if loop in kernel.extents][:1]
    for lanes in sorted({*inner, *channels}) or ["p0"]:
        widths = [n for n in (1, 2, 4, 8) if kernel.extent(lanes) % n == 0]
        widths = [n for n in widths if n * kernel.image.itemsize <= gpu.vector_bytes]
        for width in [1] if lanes[0] == "p" else widths[-3:]:
            for block in fma_blocks(gpu, kernel, lanes, width):
                yield from fma_tiles(gpu, kernel, lanes, width, block)


def fma_blocks(gpu: Gpu, kernel: Kernel, lanes: str, width: int) -> list[dict[str, int]]:
    """The register blocks with the fewest instructions for each accumulator, and the smallest."""
    loops = [
        loop for loop in [*kernel.pixels[-2:], "k"] if loop != lanes and loop in kernel.extents
    ]
    row = kernel.taps[-1:] if "c" not in kernel.extents else []
    long_row = {tap: n for tap in row if 7 < (n := kernel.extent(tap)) <= MOST_TAPS // width}
    most = 2 * gpu.accumulator_registers // max(edit.element_bytes(kernel.accumulator), 4)
    steps = depthwise_steps(kernel)
    choices = {loop: block_sizes(kernel.extent(loop), steps.get(loop, 1)) for loop in loops}
    # With no output channels to share a load, pixels that follow each other do.
    in_a_row = long_row and [lanes] == kernel.pixels[-1:] and "k" not in kernel.extents
    choices[lanes] = [8 if in_a_row else width]
    unrolled = {loop: kernel.extent(loop) for loop in kernel.taps[-2:] if kernel.extent(loop) <= 7}
    unrolled = long_row or unrolled
    if "c" in kernel.extents:
        unrolled = {"c": max(n for n in (1, 2, 3, 4, 8) if kernel.extent("c") % n == 0)}
    blocks = [block | unrolled for block in combinations(choices) if prod(block.values()) <= most]

    def cost(block: Sizes) -> float:
        return instructions(kernel, lanes, width, block) * trips(kernel, block, kernel.parallel)

    return [*sorted(blocks, key=cost)[:2], *blocks[:1]]


def depthwise_steps(kernel: Kernel) -> dict[str, int]:
    """With blocks that are multiples of these, a thread skips the zeros of a spread image."""
    steps = {} if "c" in kernel.extents else spread_images.steps_of_loops(kernel)
    return {loop: step for loop, step in steps.items() if step <= LONGEST_STEP}


def block_sizes(extent: int, step: int) -> list[int]:
    return sorted({round_up(even_split(extent, n), step) for n in (1, 2, 4, 7, 8, 14)})


def instructions(kernel: Kernel, lanes: str, width: int, block: Sizes) -> float:
    """What a thread issues for one step of its block: FMAs, loads and conversions."""
    count = float(prod(block.values()))
    for operand in filter(None, (kernel.image, kernel.filter)):
        elements = min(
            operand.elements(block), prod(n for loop, n in block.items() if operand.has(loop))
        )
        loads = elements / (width if operand.has(lanes) else min(block.get("c", 1), 2))
        count += loads * 2 + elements * (operand.element != kernel.accumulator)
    return count + 4


def fma_tiles(
    gpu: Gpu, kernel: Kernel, lanes: str, width: int, block: Sizes
) -> Iterator[Candidate]:
    """The tiles that are grids of threads, each of which holds `block`."""
    loops = [loop for loop in kernel.parallel if loop not in kernel.pixels[:-3]]
    needed = {loop: ceil_div(kernel.extent(loop), block.get(loop, 1)) for loop in loops}
    channels, step = kernel.extent("c"), block.get("c", 1)
    depths = [n for n in divisors(channels) if n % step == 0 and n <= 64][-2:]
    if kernel.is_product and channels > 64:
        depths = [even_split(channels, n, 8 * step // gcd(8, step)) for n in (32, 128)]
    whole = {tap: kernel.extent(tap) for tap in kernel.taps}
    least = {tap: block.get(tap, 1) for tap in kernel.taps}
    reductions = [
        taps | {"c": n} for n in depths for taps in [whole, least][: 1 + (whole != least)]
    ]
    per_step = instructions(kernel, lanes, width, block)

    def tile_of(grid: Sizes) -> dict[str, int]:
        return {loop: count * block.get(loop, 1) for loop, count in grid.items()}

    def worth(grid: Sizes) -> tuple[int, int]:
        """The order of preference: few rounds of tiles first, and then small copies."""
        tile = tile_of(grid) | reductions[0]
        rounds = ceil_div(trips(kernel, tile, kernel.parallel), gpu.multiprocessors)
        elements = sum(
            operand.elements(tile) for operand in (kernel.image, kernel.filter) if operand
        )
        return rounds * ceil_div(prod(grid.values()), gpu.issue_width), rounds * elements

    every = grids(needed, gpu.computing_threads)
    by_lanes: dict[int, list[dict[str, int]]] = {}
    for grid in sorted(every, key=worth):
        by_lanes.setdefault(grid.get(lanes, 1), []).append(grid)
    for grid in [every[0], *(grid for same in by_lanes.values() for grid in same[:12])]:
        tile = tile_of(grid)
        issue = max(ceil_div(prod(grid.values()), gpu.issue_width), 1.5)
        run: float = min(grid.get(lanes, 1), gpu.warp) * width if block[lanes] == width else 2
        run = run if kernel.output.stride(lanes) == 1 else SCATTERED
        epilogue = epilogue_cycles(kernel, tile, run) + 3 * issue * volume(block, kernel.parallel)
        for reduction in reductions:
            steps = prod(size // block.get(loop, 1) for loop, size in reduction.items())
            tiling = Tiling(
                tile | reduction, lanes, {k: n for k, n in block.items() if n > 1}, width
            )
            yield Candidate(tiling, steps * per_step * issue, epilogue)
