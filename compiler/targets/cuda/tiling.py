"""Hopper's cost model: every tiling that fits gets an estimate in cycles, and the least wins."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import gcd, prod

from padc.dialects import dma
from padc.passes.support import edit
from padc.passes.support.kernel import Kernel, Name, Operand, Sizes, Tiling, ceil_div, footprint
from padc.targets.cuda import gather, wgmma
from padc.targets.cuda.hopper import HOPPER, WARP
from padc.targets.search import combinations, divisors, even_split, round_up, trips, volume

L2_BYTES_PER_CYCLE = 44  # into one multiprocessor, when all of them read
MEMORY_BYTES_PER_CYCLE = 1500  # for the whole GPU
SHARED_BYTES_PER_CYCLE = 128
TENSOR_FMAS_PER_CYCLE = 2048
LATENCY = 1200  # of a copy
STEP_CYCLES, TILE_CYCLES = 30, 400


@dataclass(frozen=True)
class Candidate:
    """A tiling, and the cycles of one of its tile products and of one epilogue."""

    tiling: Tiling
    product: float
    epilogue: float


def choose(kernel: Kernel) -> Tiling:
    return min(scored(kernel), key=lambda pair: pair[0])[1]


def scored(kernel: Kernel) -> Iterator[tuple[float, Tiling]]:
    """Every tiling that fits, with its estimate."""
    on_tensor_cores = list(wgmma_candidates(kernel))
    dense = on_tensor_cores and min(kernel.extent("c"), 8 * kernel.extent("k")) >= wgmma.DEPTH
    for candidate in on_tensor_cores if dense else [*on_tensor_cores, *fma_candidates(kernel)]:
        for resident in (False, True) if kernel.filter else (False,):
            tiling = replace(
                candidate.tiling,
                tile={loop: size for loop, size in candidate.tiling.tile.items() if size > 1},
                resident=resident,
                packed=kernel.constant_filter,
                workers=HOPPER.multiprocessors,
                in_place=(Name.SIDE, Name.OUTPUT),
                accumulator=dma.Space.REGISTERS,
            )
            if fitted := with_rings(kernel, tiling):
                yield cycles(kernel, replace(candidate, tiling=fitted)), fitted


def reduced(kernel: Kernel) -> list[str]:
    return [loop for loop in kernel.extents if loop not in kernel.parallel]


def copies(kernel: Kernel, tiling: Tiling) -> dict[str, tuple[Operand, Sizes]]:
    """The trips of each loop that one copy of each operand covers."""
    halo = {**tiling.tile, **{tap: kernel.extent(tap) for tap in tiling.halo}}
    whole = {loop: round_up(kernel.extent(loop), tiling.size(loop)) for loop in reduced(kernel)}
    found: dict[str, tuple[Operand, Sizes]] = {Name.IMAGE: (kernel.image, halo)}
    if kernel.filter:
        found[Name.FILTER] = kernel.filter, {**tiling.tile, **(whole if tiling.resident else {})}
    return found


def with_rings(kernel: Kernel, tiling: Tiling) -> Tiling | None:
    """`tiling` with rings as deep as shared memory allows, or None if it is too small."""
    if tiling.resident and not tiling.packed and trips(kernel, tiling.tile, ["c"]) > 1:
        return None  # Only packing keeps each block of channels together.
    sizes = {
        name: round_up(operand.cells(covered) * operand.itemsize, HOPPER.l1_alignment)
        for name, (operand, covered) in copies(kernel, tiling).items()
    }
    # A ring grows while it looks fewer products ahead than the other.
    serves = {Name.IMAGE: trips(kernel, tiling.tile, tiling.halo), Name.FILTER: 1}
    depth = {name: 1 if name == Name.FILTER and tiling.resident else 2 for name in sizes}
    growing = [name for name in sizes if depth[name] > 1]
    free = HOPPER.l1_bytes - sum(sizes[name] * depth[name] for name in sizes)
    while growing := [n for n in growing if sizes[n] <= free and depth[n] < HOPPER.max_depth]:
        name = min(growing, key=lambda name: (depth[name] - 1) * serves[Name(name)])
        depth[name], free = depth[name] + 1, free - sizes[name]
    return replace(tiling, depth=depth) if free >= 0 else None


def copy_cycles(
    operand: Operand, covered: Sizes, tiling: Tiling, packed: bool
) -> tuple[float, float]:
    """The cycles of one copy: those of the path from L2, and those of the threads that gather."""
    cells, itemsize = operand.cells(covered), operand.itemsize
    if packed or not operand.axes:
        return cells * itemsize / L2_BYTES_PER_CYCLE, 0
    boxes = [footprint(terms, covered) for terms in operand.axes]
    *_, (run, step) = boxes
    row = min(run, operand.source.type.shape[-1]) * itemsize
    adjacent = step == 1 and (tiling.lanes in operand.axes[-1] or not operand.has(tiling.lanes))
    aligned = adjacent and not any(n * itemsize % 16 for n in (run, operand.source.type.shape[-1]))
    moved = cells / run * max(round_up(row, 32) * step, 64) / L2_BYTES_PER_CYCLE
    zero = operand.padding.fill is None or edit.is_zero(operand.padding.fill)
    fits_box = all(size * stride <= HOPPER.tma_box for size, stride in boxes)
    if aligned and zero and fits_box and not operand.padding.mode.reads_source:
        return moved, 0
    per_chunk = 60 / (16 // itemsize) if aligned and zero else 45
    return moved, cells * per_chunk / gather.THREADS + 200


def cycles(kernel: Kernel, candidate: Candidate) -> float:
    tiling = candidate.tiling
    pixels = trips(kernel, tiling.tile, kernel.pixels)
    filters = trips(kernel, tiling.tile, ["g", "k"])
    steps = trips(kernel, tiling.tile, reduced(kernel))
    count = {Name.IMAGE: steps // trips(kernel, tiling.tile, tiling.halo), Name.FILTER: steps}
    waves, setup = ceil_div(pixels * filters, tiling.workers), 0.0
    if tiling.resident:
        sharing = max(tiling.workers // filters, 1)
        waves = ceil_div(filters, tiling.workers) * ceil_div(pixels, sharing)
    compute = steps * (candidate.product + STEP_CYCLES)
    moved = gathered = stalled = 0.0
    for name, (operand, covered) in copies(kernel, tiling).items():
        path, threads = copy_cycles(operand, covered, tiling, name == Name.FILTER and tiling.packed)
        if name == Name.FILTER and tiling.resident:
            setup = (max(path, threads) + LATENCY) * ceil_div(filters, tiling.workers)
            continue
        moved, gathered = moved + path * count[Name(name)], gathered + threads * count[Name(name)]
        stalled = max(stalled, count[Name(name)] * (LATENCY + path) / (tiling.depth[name] - 1))
    # The slowest of these decides, but they never overlap perfectly.
    parts = [compute + candidate.epilogue + TILE_CYCLES, moved, gathered, stalled]
    operands = [kernel.image, kernel.output, *kernel.sides]
    memory = sum(prod(o.source.type.shape) * o.itemsize for o in operands) / MEMORY_BYTES_PER_CYCLE
    busy = waves * (max(parts) + 0.1 * (sum(parts) - max(parts))) + setup
    return max(busy, memory) + 0.3 * min(busy, memory)


def epilogue_cycles(kernel: Kernel, tile: Sizes, run: int) -> float:
    """A warp's loads and stores take a cycle for each run of `run` cells."""
    full = [kernel.output, *(side for side in kernel.sides if len(side.axes) > 1)]
    return len(full) * volume(tile, kernel.parallel) / run


def factorings(count: int, loops: Sequence[str], kernel: Kernel) -> Iterator[dict[str, int]]:
    """The ways to spread `count`, a power of two, over `loops`."""
    if len(loops) == 1:
        yield {loops[0]: count}
        return
    for size in divisors(count):
        if size < 2 * kernel.extent(loops[0]):
            yield from (
                {loops[0]: size, **rest} for rest in factorings(count // size, loops[1:], kernel)
            )


def wgmma_candidates(kernel: Kernel) -> Iterator[Candidate]:
    types = {str(operand.element) for operand in (kernel.image, kernel.filter) if operand}
    floats = types in ({"f16"}, {"bf16"}) and str(kernel.accumulator) == "f32"
    if not (floats and kernel.is_product and kernel.pixels and {"k", "c"} <= set(kernel.extents)):
        return
    features, channels = kernel.extent("k"), kernel.extent("c")
    depth = min((64, 32, 16), key=lambda n: round_up(channels, n) * (1 + 8 / n))
    multiple = 32 if features > 24 else 8
    for columns in sorted({even_split(features, most, multiple) for most in (256, 128, 64, 32)}):
        for blocks in (n for n in (1, 2, 4) if n * columns <= 256):
            rows = blocks * wgmma.ROWS * wgmma.WARPGROUPS
            for pixels in factorings(rows, kernel.pixels[-4:], kernel):
                yield from wgmma_taps(kernel, {**pixels, "k": columns, "c": depth})


def wgmma_taps(kernel: Kernel, tile: dict[str, int]) -> Iterator[Candidate]:
    """The ways to take the taps: one by one, from a halo, or several in one product."""
    rows, columns = volume(tile, kernel.pixels), tile["k"]
    one = max(columns * wgmma.ROWS * wgmma.DEPTH / TENSOR_FMAS_PER_CYCLE,
              (columns + wgmma.ROWS) * wgmma.DEPTH * 2 / SHARED_BYTES_PER_CYCLE * 1.05)  # fmt: skip
    per_tap = one * rows / wgmma.ROWS * tile["c"] / wgmma.DEPTH
    along_k = kernel.output.stride("k") == 1
    run = 32 if along_k and kernel.constant_filter and columns % 32 == 0 else 8
    for first in range(len(kernel.taps) + 1):
        halo = kernel.taps[first:]
        whole = {tap: kernel.extent(tap) for tap in halo}
        if halo and not reaches(kernel, tile, whole):
            continue
        for taps in [{}, whole] if halo and volume(whole, halo) <= 16 else [{}]:
            tiling = Tiling(tile | taps, "c", product="wgmma", halo=() if taps else halo)
            yield Candidate(
                tiling, per_tap * volume(taps, halo), epilogue_cycles(kernel, tile, run)
            )


def reaches(kernel: Kernel, tile: Sizes, taps: Sizes) -> bool:
    """Whether `wgmma` can read each tap's pixels from within a halo."""
    covered, strides, rows = {**tile, **taps}, {}, 1
    sliding = [terms for terms in kernel.image.axes if not {"g", "c"} & set(terms)]
    for terms in sorted(sliding, key=lambda terms: min(terms, default=""), reverse=True):
        size, step = footprint(terms, covered)
        strides |= {loop: rows * scale // step for loop, scale in terms.items()}
        rows *= size
    sizes = [tile.get(loop, 1) for loop in kernel.pixels]
    return wgmma.row_blocks(sizes, [strides.get(loop, 0) for loop in kernel.pixels]) is not None


def fma_candidates(kernel: Kernel) -> Iterator[Candidate]:
    inner = [loop for terms in kernel.output.axes for loop in terms][-1:]
    for lanes in {*inner, *[loop for loop in ("k", "g") if loop in kernel.extents][:1]} or {"p0"}:
        widths = [n for n in (1, 2, 4, 8) if kernel.extent(lanes) % n == 0]
        widths = [n for n in widths if n * kernel.image.itemsize <= 16]
        for width in [1] if lanes[0] == "p" else widths[-3:]:
            for block in fma_blocks(kernel, lanes, width):
                yield from fma_tiles(kernel, lanes, width, block)


def fma_blocks(kernel: Kernel, lanes: str, width: int) -> list[dict[str, int]]:
    """The register blocks with the fewest instructions for each sum, and the smallest."""
    loops = [
        loop for loop in [*kernel.pixels[-2:], "k"] if loop != lanes and loop in kernel.extents
    ]
    most = 256 // max(edit.element_bytes(kernel.accumulator), 4)
    choices = {
        loop: sorted({even_split(kernel.extent(loop), n) for n in (1, 2, 4, 7, 8, 14)})
        for loop in loops
    }
    unrolled = {loop: kernel.extent(loop) for loop in kernel.taps[-2:] if kernel.extent(loop) <= 7}
    if "c" in kernel.extents:
        unrolled = {"c": max(n for n in (1, 2, 3, 4, 8) if kernel.extent("c") % n == 0)}
    blocks = [
        {**block, lanes: width, **unrolled}
        for block in combinations(choices)
        if prod(block.values()) * width <= most
    ]

    def cost(block: Sizes) -> float:
        return instructions(kernel, lanes, width, block) * trips(kernel, block, kernel.parallel)

    return [*sorted(blocks, key=cost)[:3], *blocks[:1]]


def instructions(kernel: Kernel, lanes: str, width: int, block: Sizes) -> float:
    """What a thread issues for one step of its block: FMAs, loads and conversions."""
    count = float(prod(block.values()))
    for operand in filter(None, (kernel.image, kernel.filter)):
        cells = min(operand.cells(block), prod(n for loop, n in block.items() if operand.has(loop)))
        loads = cells / (width if operand.has(lanes) else min(block.get("c", 1), 2))
        count += loads * 2 + cells * (operand.element != kernel.accumulator)
    return count + 4


def fma_tiles(kernel: Kernel, lanes: str, width: int, block: Sizes) -> Iterator[Candidate]:
    """Grids of threads, each of which holds `block`."""
    loops = [loop for loop in kernel.parallel if loop not in kernel.pixels[:-3]]
    counts = {}
    for loop in loops:
        needed = ceil_div(kernel.extent(loop), block.get(loop, 1))
        counts[loop] = sorted({even_split(needed, 2**n) for n in range(9)})
    fitting = [c for c in combinations(counts) if prod(c.values()) <= HOPPER.computing_threads]
    largest = max(prod(grid.values()) for grid in fitting)
    channels, step = kernel.extent("c"), block.get("c", 1)
    depths = [n for n in divisors(channels) if n % step == 0 and n <= 64][-2:]
    if kernel.is_product and channels > 64:
        depths = [even_split(channels, n, 8 * step // gcd(8, step)) for n in (32, 128)]
    per_step = instructions(kernel, lanes, width, block)
    for grid in fitting:
        threads = prod(grid.values())
        if 1 < threads < min(largest // 2, 4 * WARP) and threads != WARP:
            continue
        tile = {loop: count * block.get(loop, 1) for loop, count in grid.items()}
        issue = max(ceil_div(threads, 4 * WARP), 1.5)  # Four schedulers share the warps.
        run = min(grid.get(lanes, 1), WARP) * width if kernel.output.stride(lanes) == 1 else 1
        epilogue = epilogue_cycles(kernel, tile, run) + 6 * issue * volume(block, kernel.parallel)
        for depth in depths:
            for outer in {0, len(kernel.taps)}:
                taps = {r: kernel.extent(r) for r in kernel.taps}
                taps |= {r: block.get(r, 1) for r in kernel.taps[:outer]}
                full = tile | taps | {"c": depth}
                steps = prod(full[loop] // block.get(loop, 1) for loop in reduced(kernel))
                tiling = Tiling(full, lanes, {loop: n for loop, n in block.items() if n > 1}, width)
                yield Candidate(tiling, steps * per_step * issue, epilogue)
