"""The CPU's cost model: first a block of sums for the registers, then a tile for the cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from padc.passes.support import edit
from padc.passes.support.kernel import Kernel, Name, Operand, Sizes, Tiling, ceil_div
from padc.targets.cpu.machine import Machine
from padc.targets.search import combinations, divisors, even_split, round_up, trips, volume

FMA_LATENCY = 8  # the sums that must be in flight to keep two units with four stages busy
FIRST_LEVEL_BYTES = 24 * 1024  # what a tile may count on in the processor's first-level cache
TILE_CYCLES = 400  # the cost of starting a tile
MIN_TILES = 32  # so that many cores can share a kernel


@dataclass(frozen=True)
class Block:
    """The sums in registers, `width` lanes each along the loop `lanes`, and the unrolled trips."""

    lanes: str
    width: int
    sizes: Sizes
    cycles: float  # for the whole kernel

    def size(self, loop: str) -> int:
        return self.sizes.get(loop, 1)


def choose(kernel: Kernel, machine: Machine) -> Tiling:
    block = min(register_blocks(kernel, machine), key=lambda block: block.cycles)
    return min(tilings(kernel, block, machine), key=lambda scored: scored[0])[1]


def register_blocks(kernel: Kernel, machine: Machine) -> Iterator[Block]:
    full = machine.vector_bytes // edit.element_bytes(kernel.accumulator)
    sums_along = [loop for loop in ("k", "g") if loop in kernel.extents] + kernel.pixels[-1:]
    for lanes in sums_along + ["c"] * (kernel.is_product and "c" in kernel.extents) or ["p0"]:
        width = min(full, 1 << (kernel.extent(lanes) - 1).bit_length())
        others = [loop for loop in [*kernel.pixels[-2:], "k"] if loop != lanes]
        choices = {loop: range(1, min(kernel.extent(loop), 30) + 1) for loop in others}
        most = 1 if lanes == "c" else min(ceil_div(kernel.extent(lanes), width), 8)
        choices[lanes] = range(width, width * most + 1, width)
        for sizes in combinations(choices):
            if prod(sizes.values()) // width < machine.registers:
                sizes |= unrolled(kernel, lanes)
                if cycles := block_cycles(kernel, lanes, width, sizes, machine):
                    yield Block(lanes, width, sizes, cycles)


def unrolled(kernel: Kernel, lanes: str) -> dict[str, int]:
    """The innermost loop of the reduction, if it is too short to be worth a branch."""
    loop = "c" if "c" in kernel.extents else next(reversed(kernel.taps), lanes)
    return {loop: kernel.extent(loop)} if loop != lanes and kernel.extent(loop) <= 7 else {}


def vectors(operand: Operand | None, lanes: str, width: int, sizes: Sizes) -> int:
    """The loads from `operand` in one step of a block."""
    if operand is None:
        return 0
    steps = {**sizes, lanes: ceil_div(sizes[lanes], width)}
    apart = prod(n for loop, n in steps.items() if operand.has(loop))
    slides = any(lanes in terms and len(terms) > 1 for terms in operand.axes)
    return apart if slides or "c" in sizes else min(apart, operand.cells(steps))


def block_cycles(
    kernel: Kernel, lanes: str, width: int, sizes: Sizes, machine: Machine
) -> float | None:
    """An estimate for the whole kernel, or None if the block does not fit the registers."""
    image, weights, output = kernel.image, kernel.filter, kernel.output
    held = {loop: n for loop, n in sizes.items() if loop in kernel.parallel or loop == lanes}
    held.setdefault(lanes, width)
    sums = prod(held.values()) // width
    operands = sorted(vectors(operand, lanes, width, held) for operand in (image, weights))
    shares_cells = "k" not in kernel.extents and "c" not in kernel.extents
    kept = vectors(weights, lanes, width, sizes) if shares_cells else operands[0]
    if sums + kept + 1 > machine.registers:
        return None
    updates = prod(sizes.values()) // width
    image_loads, filter_loads = (vectors(side, lanes, width, sizes) for side in (image, weights))
    if lanes[0] == "p":  # Unaligned, and cell by cell if the window has a stride.
        image_loads *= 2 if all(terms.get(lanes, 1) == 1 for terms in image.axes) else 2 * width
    loads = image_loads + filter_loads
    step = max(updates, loads * 1.25, FMA_LATENCY * updates / sums) / 2 + loads * 0.05 + 0.5
    step += filter_loads * 0.1  # They come from further away.
    blocks = trips(kernel, sizes, kernel.parallel)
    cycles = blocks * trips(kernel, sizes, list(kernel.extents)[len(kernel.parallel) :]) * step
    cycles += blocks * (sums * (10 if lanes == "c" else 1) + 15)
    # An operand that is not contiguous along the lanes is transposed cell by cell.
    if image.has(lanes) and innermost(image) != lanes:
        cycles += 2 * image.cells(kernel.extents) * trips(kernel, sizes, ["k"])
    if (
        weights
        and weights.has(lanes)
        and innermost(weights) != lanes
        and not kernel.constant_filter
    ):
        cycles += (
            2 * weights.cells(kernel.extents) * ceil_div(volume(kernel.extents, kernel.pixels), 256)
        )
    if lanes != "c" and innermost(output) != lanes:
        cycles += 2 * output.cells(kernel.extents)
    return cycles


def innermost(operand: Operand) -> str | None:
    """The loop, other than a tap, that runs along the last axis."""
    return next((loop for terms in operand.axes[-1:] for loop in terms if loop[0] != "r"), None)


def tile_sizes(extent: int, block: int, most: int) -> list[int]:
    """A few tiles of whole blocks that cover `extent` evenly."""
    limits = [block << n for n in range(12) if block << n < 2 * min(extent, most) or not n]
    exact = [n * block for n in divisors(ceil_div(extent, block)) if n * block <= most]
    return sorted({*(even_split(extent, limit, block) for limit in limits), *exact[-6:]})


def tilings(kernel: Kernel, block: Block, machine: Machine) -> Iterator[tuple[float, Tiling]]:
    """Each tiling around `block` that fits, with an estimate of its cycles."""
    choices = {loop: [block.size(loop)] for loop in kernel.parallel}
    for loop in kernel.pixels[-3:] + ["g"] * ("g" in kernel.extents):
        choices[loop] = tile_sizes(kernel.extent(loop), block.size(loop), 512)
    if "c" in kernel.extents:
        exact = [n for n in divisors(kernel.extent("c")) if n % block.size("c") == 0]
        even = [
            even_split(kernel.extent("c"), n, block.size("c")) for n in (64, 128, 256, 512, 2048)
        ]
        choices["c"] = sorted({*even} if kernel.is_product else {*exact[:1], *exact[-8:]})
    whole = {tap: kernel.extent(tap) for tap in kernel.taps}
    # Taps that are far apart share few cells, so the outer ones may be left out of the tile.
    for outer in range(len(kernel.taps) + 1):
        taps = whole | {tap: block.size(tap) for tap in kernel.taps[:outer]}
        for tile in combinations(choices):
            yield score(kernel, block, tile | taps, machine)
    yield score(kernel, block, {loop: block.size(loop) for loop in kernel.extents}, machine)


def score(kernel: Kernel, block: Block, tile: Sizes, machine: Machine) -> tuple[float, Tiling]:
    image, weights, lanes = kernel.image, kernel.filter, block.lanes
    reduced = [loop for loop in kernel.extents if loop not in kernel.parallel]
    tiles, steps = trips(kernel, tile, kernel.parallel), trips(kernel, tile, reduced)
    waste = prod(
        round_up(n, tile[loop]) / round_up(n, block.size(loop))
        for loop, n in kernel.extents.items()
    )
    in_place = [Name.SIDE, Name.OUTPUT]
    sum_bytes = volume(tile, kernel.parallel) * edit.element_bytes(kernel.accumulator)
    used, step = sum_bytes, 0.0
    for name, operand in ((Name.IMAGE, image), (Name.FILTER, weights)):
        if operand is None:
            continue
        size = operand.cells(tile) * operand.itemsize
        runs = operand.cells(tile) / max(
            operand.cells({innermost(operand) or "": tile.get(innermost(operand) or "", 1)}), 1
        )
        used += size
        step += size / 64 * 0.5 + runs
        packed = name == Name.FILTER and kernel.constant_filter
        if packed or reads_in_place(kernel, operand, lanes, tile):
            in_place.append(name)
        else:
            transposes = operand.has(lanes) and innermost(operand) != lanes
            step += operand.cells(tile) * 2 if transposes else size / 64 * 1.5 + runs * 2
            step += size / 64 * (size > FIRST_LEVEL_BYTES)
    if steps > 1:
        step += sum_bytes / 64 * 3
    cycles = block.cycles * waste + tiles * (TILE_CYCLES + steps * (step + 30))
    cycles *= 1 + max(used / machine.l1_bytes - 0.5, 0) + (1e6 if used > machine.l1_bytes else 0)
    cycles *= 1 + 0.1 * max(1 - tiles / MIN_TILES, 0) + 0.5 * (tiles % 2) / tiles
    filter_bytes = weights.cells(kernel.extents) * weights.itemsize if weights else 0
    tiling = Tiling(
        tile={loop: size for loop, size in tile.items() if size > 1},
        lanes=lanes,
        block={loop: size for loop, size in block.sizes.items() if size > 1},
        width=block.width,
        packed=kernel.constant_filter,
        filters_outer=filter_bytes
        > max(machine.l1_bytes, image.cells(kernel.extents) * image.itemsize),
        in_place=in_place,
    )
    return cycles, tiling


def reads_in_place(kernel: Kernel, operand: Operand, lanes: str, tile: Sizes) -> bool:
    """Whether a copy would gain nothing: there is no padding, and the layout suits the lanes."""
    exact = all(n % tile[loop] == 0 for loop, n in kernel.extents.items() if operand.has(loop))
    suits = not operand.has(lanes) or operand.stride(lanes) == 1
    # Rows that are a multiple of 4 KiB apart would all fall into one set of the cache.
    rows = [loop for loop in kernel.extents if operand.has(loop) and tile[loop] > 8]
    conflicts = any(operand.stride(loop) * operand.itemsize % 4096 == 0 for loop in rows)
    return exact and suits and not conflicts and not operand.is_padded
