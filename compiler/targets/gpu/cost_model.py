"""The cost model of a GPU: each tiling that fits gets an estimate in cycles."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, reduce
from math import ceil, gcd, inf, prod
from statistics import geometric_mean

import numpy as np

from padc.dialects import dma
from padc.passes.support import edit, maps
from padc.passes.support.kernel import Kernel, Name, Operand, Sizes, ceil_div, footprint
from padc.passes.support.shapes import likely
from padc.passes.support.tiling import Tiling
from padc.targets.gpu import gather, phases
from padc.targets.gpu.candidates import Candidate
from padc.targets.gpu.machine import Gpu
from padc.targets.search import at_usual_sizes, round_up, trips

Copies = dict[Name, tuple[Operand, Sizes]]
WORTH_SKIPPING = 0.97  # With a greater share of live tiles, the test costs as much as it saves.
SHORT_CHUNK_POWER = 0.4  # Chunks of half a line take a third longer than whole ones.
LEAST_OPEN_BORDER = 2  # Skipping a thinner one pays only at the smallest sizes.


def best(gpu: Gpu, kernel: Kernel, candidates: Iterable[Candidate]) -> Tiling:
    """The first of `scored` with the least estimate. Only those that could win are estimated."""
    listed, sizes = list(candidates), [(x, memory_cycles(gpu, x)) for x in at_usual_sizes(kernel)]
    bounds = [
        mean([least_cycles(gpu, sized, candidate, memory) for sized, memory in sizes])
        for candidate in listed
    ]
    winner: tuple[float, int, Tiling | None] = inf, 0, None
    for number in sorted(range(len(listed)), key=bounds.__getitem__):
        if bounds[number] > winner[0]:
            break
        for estimate, tiling in scored(gpu, kernel, [listed[number]]):
            if (estimate, number) < winner[:2]:
                winner = estimate, number, tiling
    assert winner[2], "the smallest tiles always fit"
    return winner[2]


def scored(
    gpu: Gpu, kernel: Kernel, candidates: Iterable[Candidate]
) -> Iterator[tuple[float, Tiling]]:
    """Each of `candidates` that fits, with and without a resident filter, after its estimate."""
    sizes = at_usual_sizes(kernel)
    for candidate in candidates:
        may_be_resident = candidate.may_be_resident and kernel.has_static_filter
        for resident in (False, True) if may_be_resident else (False,):
            tiling = replace(
                candidate.tiling,
                tile={loop: size for loop, size in candidate.tiling.tile.items() if size > 1},
                resident=resident,
                packed=kernel.constant_filter,
                workers=gpu.multiprocessors,
                in_place=(Name.EPILOGUE_INPUT, Name.OUTPUT),
                accumulator=dma.Space.REGISTERS,
                skips_padding=any(live_share(gpu, x, candidate.tiling) < 1 for x in sizes),
            )
            if skips_phases(kernel, tiling):
                tiling = phases.balanced(gpu, kernel, tiling)
            if fitted := with_rings(gpu, kernel, tiling):
                whole = replace(candidate, tiling=fitted)
                yield mean([cycles(gpu, sized, whole) for sized in sizes]), fitted


def mean(estimates: Sequence[float]) -> float:
    """The geometric one, so that a large size counts no more than a small one."""
    return geometric_mean(estimates) if len(estimates) > 1 else estimates[0]


def live_share(gpu: Gpu, kernel: Kernel, tiling: Tiling) -> float:
    """The share of the image's tiles that are multiplied. The others are nothing but zeros."""
    image, padding = kernel.image, kernel.image.padding
    is_zeros = padding.mode == dma.Mode.CONSTANT and edit.is_zero(padding.fill)
    if not (gpu.skips_padding and kernel.is_product and is_zeros) or not kernel.has_static_filter:
        return 1
    covered, share = copies(kernel, tiling)[Name.IMAGE][1], 1.0
    if not kernel.open_extents and steps_over_interior(image, covered):
        share /= prod(between + 1 for between in padding.interior)
    for axis, (terms, low, high) in enumerate(zip(image.axes, padding.low, padding.high)):
        least = LEAST_OPEN_BORDER if axis in image.open_axes else 1
        if max(low, high) >= least and (kernel.constant_filter or kernel.reversed_taps):
            loops = tuple(
                (n, kernel.extent(loop), covered.get(loop, 1)) for loop, n in terms.items()
            )
            size = padding.spread(axis, image.shape[axis])
            if axis in image.open_axes:  # The kernel may be at another size than the example's.
                size = maps.span(terms, kernel.extents) - low - high
            share *= share_that_meets(loops, low, size)
    return share if share < WORTH_SKIPPING else 1


def skips_phases(kernel: Kernel, tiling: Tiling) -> bool:
    """Whether workers take tiles of all phases in turn, and skip the zeros between elements."""
    image = kernel.image
    may_skip = tiling.skips_padding and not (tiling.resident or kernel.open_extents)
    if not (may_skip and any(image.padding.interior)):
        return False
    return steps_over_interior(image, copies(kernel, tiling)[Name.IMAGE][1])


def steps_over_interior(image: Operand, covered: Sizes) -> bool:
    """Whether a window holds only elements or only zeros, of an image with zeros between those."""
    boxes = [footprint(terms, covered) for terms in image.axes]
    pairs = zip(boxes, image.padding.interior)
    return all(size == 1 or stride % (between + 1) == 0 for (size, stride), between in pairs)


@cache
def share_that_meets(loops: tuple[tuple[int, int, int], ...], low: int, size: int) -> float:
    """Of the windows along an axis, those that meet its `size` elements after `low` zeros.

    Each of the axis's `loops` is its coefficient, its extent, and its trips in one window.
    """
    span = 1 + sum(scale * (tile - 1) for scale, _, tile in loops)
    starts = reduce(np.add.outer, [np.arange(0, extent, tile) * n for n, extent, tile in loops])
    return float(np.mean((starts + span > low) & (starts < low + size)))


def copies(kernel: Kernel, tiling: Tiling) -> Copies:
    """The trips of each loop that one copy of each operand covers."""
    halo = {**tiling.tile, **{tap: kernel.extent(tap) for tap in tiling.halo}}
    whole = {loop: round_up(kernel.extent(loop), tiling.size(loop)) for loop in kernel.reduced}
    found: Copies = {Name.IMAGE: (kernel.image, halo)}
    if kernel.filter:
        found[Name.FILTER] = kernel.filter, {**tiling.tile, **(whole if tiling.resident else {})}
    return found


def products_served(kernel: Kernel, tiling: Tiling, name: Name) -> int:
    return trips(kernel, tiling.tile, tiling.halo) if name == Name.IMAGE else 1


def with_rings(gpu: Gpu, kernel: Kernel, tiling: Tiling) -> Tiling | None:
    """`tiling` with rings as deep as shared memory allows, or None if it is too small."""
    if tiling.resident and not tiling.packed and trips(kernel, tiling.tile, ["c"]) > 1:
        return None  # Only packing keeps each block of channels together.
    sizes = {
        name: round_up(operand.elements(covered) * operand.itemsize, gpu.l1_alignment)
        for name, (operand, covered) in copies(kernel, tiling).items()
    }
    depth = {name: 1 if name == Name.FILTER and tiling.resident else 2 for name in sizes}
    growing = [name for name in sizes if depth[name] > 1]
    free = gpu.l1_bytes - sum(sizes[name] * depth[name] for name in sizes)
    # The ring that looks the fewest products ahead grows first.
    while growing := [n for n in growing if sizes[n] <= free and depth[n] < gpu.max_depth]:
        name = min(growing, key=lambda n: (depth[n] - 1) * products_served(kernel, tiling, n))
        depth[name], free = depth[name] + 1, free - sizes[name]
    return replace(tiling, depth={str(name): n for name, n in depth.items()}) if free >= 0 else None


def copy_cycles(
    gpu: Gpu, kernel: Kernel, operand: Operand, covered: Sizes, lanes: str
) -> tuple[float, float]:
    """The cycles of one copy: those of the path from L2, and those of the threads that gather."""
    itemsize, padding = operand.itemsize, operand.padding
    boxes = [footprint(terms, covered) for terms in operand.axes] or [(1, 1)]
    sizes, extents = [size for size, _ in boxes], operand.shape or [1]
    inner = next((n for n, terms in enumerate(operand.axes) if lanes in terms), len(sizes) - 1)
    width = gcd(sizes[inner], gpu.vector_bytes // itemsize)
    adjacent = inner == len(sizes) - 1 and boxes[-1][1] == 1
    steps = [
        scale * covered.get(loop, 1)
        for terms in operand.axes[-1:]
        for loop, scale in terms.items()
        if covered.get(loop, 1) < kernel.extent(loop)
    ]
    aligned = (
        gcd(width, operand.row_divisor, *padding.low[-1:], *steps) * itemsize if adjacent else 0
    )
    zero = padding.fill is None or edit.is_zero(padding.fill)
    row = min(sizes[-1], extents[-1]) * boxes[-1][1] * itemsize
    rows = prod(sizes[:-1])
    if sizes[-1] >= extents[-1] and len(sizes) > 1 and boxes[-2][1] == 1:
        row, rows = row * sizes[-2], rows // sizes[-2]
    fits_box = all(size * step <= gpu.engine_box for size, step in boxes)
    is_spread = any(padding.interior)
    may_skip = gpu.skips_padding and not kernel.open_extents
    is_dense = not is_spread or (may_skip and steps_over_interior(operand, covered))
    plain = zero and not padding.mode.reads_source and is_dense
    if aligned == gpu.vector_bytes and plain and fits_box:
        # The copy engine takes as long over a short row as over a whole line.
        return rows * max(row, gpu.line_bytes) / gpu.costs.l2_bytes_per_cycle, 0
    asynchronous = zero and any(aligned >= size for size in gpu.async_copy_bytes)
    sizes[inner] //= aligned // itemsize if asynchronous else width
    threads = gather.schedule(gpu, sizes, 0 if asynchronous else width).cycles
    return rows * (row + 32) / gpu.costs.l2_bytes_per_cycle, threads


def pages(gpu: Gpu, operand: Operand, covered: Sizes) -> float:
    """How many pages of main memory one copy touches."""
    count = 1.0
    for axis, terms in enumerate(operand.axes):
        size, step = footprint(terms, covered)
        apart = step * prod(operand.shape[axis + 1 :]) * operand.itemsize
        count *= 1 + (size - 1) * min(apart / gpu.page_bytes, 1)
    return count


def cycles(gpu: Gpu, kernel: Kernel, candidate: Candidate) -> float:
    tiling, costs = candidate.tiling, gpu.costs
    pixels = trips(kernel, tiling.tile, kernel.pixels)
    filters = trips(kernel, tiling.tile, kernel.parallel) // pixels
    waves, setup = ceil_div(pixels * filters, tiling.workers), 0.0
    if tiling.resident:
        sharing = max(tiling.workers // filters, 1)
        waves = ceil_div(filters, tiling.workers) * ceil_div(pixels, sharing)
    live = live_share(gpu, kernel, tiling)
    if skips_phases(kernel, tiling):
        share = live * phases.busiest(kernel, tiling) / waves
    else:
        unlucky = min(2.5 / waves, 1)  # With few tiles each, some worker has nothing to skip.
        share = live + (1 - live) * unlucky
    steps = trips(kernel, tiling.tile, kernel.reduced) * share
    moved = gathered = stalled = 0.0
    for name, (operand, covered) in copies(kernel, tiling).items():
        lanes = "k" if name in tiling.unpermuted else tiling.lanes
        path, threads = copy_cycles(gpu, kernel, operand, covered, lanes)
        if name in tiling.unpermuted:  # It is copied in equal chunks, of a line or less.
            chunk = gcd(tiling.size("k") * operand.itemsize, gpu.line_bytes)
            path *= (gpu.line_bytes / chunk) ** SHORT_CHUNK_POWER
        path = max(path, costs.per_page * pages(gpu, operand, covered))
        if name == Name.FILTER and tiling.packed:
            path, threads = (
                operand.elements(covered) * operand.itemsize / costs.l2_bytes_per_cycle,
                0,
            )
        if name == Name.FILTER and tiling.resident:
            filled = max(path, threads)
            refills = ceil_div(filters, tiling.workers) - 1
            setup += filled + (filled + costs.copy_latency) * refills
            continue
        path *= 1.16 if name == Name.IMAGE else 1  # Some of it comes from main memory.
        served = products_served(kernel, tiling, name)
        moved, gathered = moved + path * steps / served, gathered + threads * steps / served
        setup += max(path, threads)
        # An asynchronous product gives a slot back only once the next is under way.
        ahead = max(tiling.depth[name] - 1 - candidate.asynchronous / served, 0.4)
        stalled = max(stalled, steps / served * (costs.copy_latency + max(path, threads)) / ahead)
    # The slowest of these decides, but they never overlap perfectly.
    parts = [compute_cycles(gpu, candidate, steps), moved, gathered, stalled]
    tile = sum(part**6 for part in parts) ** (1 / 6) + 0.2 * moved + 0.05 * gathered
    return overlapped(memory_cycles(gpu, kernel), waves * tile) + setup + 0.5 * candidate.epilogue


def least_cycles(gpu: Gpu, kernel: Kernel, candidate: Candidate, memory: float) -> float:
    """A lower bound on `cycles`, which leaves out the copies to shared memory."""
    tile = candidate.tiling.tile
    waves: float = trips(kernel, tile, kernel.parallel) / gpu.multiprocessors
    if not any(kernel.image.padding.interior):  # A last wave may be of the shortest phase.
        waves = ceil(waves)
    steps = trips(kernel, tile, kernel.reduced) * live_share(gpu, kernel, candidate.tiling)
    compute = compute_cycles(gpu, candidate, steps)
    return overlapped(memory, waves * compute) + 0.5 * candidate.epilogue


def compute_cycles(gpu: Gpu, candidate: Candidate, steps: float) -> float:
    """The cycles of one tile of so many products, if its operands are always there."""
    step = max(candidate.product, gpu.costs.shortest_product) + gpu.costs.per_product
    products, rest = steps * step, 0.7 * candidate.epilogue + gpu.costs.per_tile
    # Half of the threads take longer over an epilogue than all of them would.
    return max(products, (products + 1.5 * rest) / 2) if candidate.overlaps else products + rest


def memory_cycles(gpu: Gpu, kernel: Kernel) -> float:
    """The cycles to move all operands but the filter between main memory and L2."""
    operands = [kernel.image, kernel.output, *kernel.epilogue_inputs]
    size = sum(prod(operand.shape) * operand.itemsize for operand in operands)
    # The operands have the example's shapes, whatever the kernel's open extents are.
    scale = prod(kernel.extent(loop) / likely(size) for loop, size in kernel.open_extents.items())
    return size * scale / gpu.costs.memory_bytes_per_cycle


def overlapped(memory: float, tiles: float) -> float:
    return (memory**4 + tiles**4) ** 0.25
