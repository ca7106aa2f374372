"""The tiles that each of Hopper's tile products can take, and how long it computes on them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import gcd, prod

from padc.passes.support import edit
from padc.passes.support.kernel import Kernel, Sizes, ceil_div, footprint
from padc.passes.support.tiling import Tiling
from padc.targets.cuda import mma, wgmma
from padc.targets.cuda.hopper import HOPPER, WARP, WARPGROUP
from padc.targets.cuda.local_gpu import multiprocessors
from padc.targets.cuda.swizzle import INTERLEAVED_ROWS, ROW_BYTES
from padc.targets.search import combinations, divisors, even_split, round_up, trips, volume

SHARED_BYTES_PER_CYCLE = 128
WGMMA_CYCLES_PER_COLUMN = 0.5
MMA_CYCLES = 1.7
MOST_SUMS = 128  # in one thread
SCATTERED = 0.5  # the cells that are stored in a cycle, if no two are adjacent
MOST_TAPS = 64  # the cells of a filter that a thread holds
SHORT_BOXES = 3  # the tiles of fewer pixels than `wgmma` takes that are tried
MOST_MMA_SUMS = 96  # Its operands need registers too.


@dataclass(frozen=True)
class Candidate:
    """A tiling, and the cycles of one of its tile products and of one epilogue."""

    tiling: Tiling
    product: float
    epilogue: float


def candidates(kernel: Kernel) -> Iterator[Candidate]:
    element = str(kernel.image.element)
    multiplies = (
        kernel.filter is not None
        and kernel.is_product
        and (str(kernel.filter.element), str(kernel.accumulator)) == (element, "f32")
        and element in wgmma.TYPES
        and (element != "f32" or kernel.tf32)
        and (kernel.image.itemsize > 1 or kernel.output.itemsize <= 2)  # fp8 sums are not exact
        and bool(kernel.pixels)
        and "c" in kernel.extents
    )
    row_bytes = kernel.extent("c") * kernel.image.itemsize
    if multiplies and ("k" in kernel.extents or row_bytes >= min(ROW_BYTES)):
        yield from wgmma_candidates(kernel)
    few = row_bytes <= max(ROW_BYTES) // 2 and kernel.image.itemsize == 2
    if multiplies and "k" in kernel.extents and few:
        yield from mma_candidates(kernel)
    if not multiplies or row_bytes * kernel.extent("k") < 64 or "k" not in kernel.extents:
        yield from fma_candidates(kernel)


def epilogue_cycles(kernel: Kernel, tile: Sizes, run: float) -> float:
    """A warp's loads and stores take a cycle for each run of `run` cells."""
    full = [kernel.output, *(side for side in kernel.sides if len(side.axes) > 1)]
    return (len(full) / run + 1 / 48) * volume(tile, kernel.parallel)


def factorings(count: int, loops: Sequence[str], kernel: Kernel) -> Iterator[dict[str, int]]:
    """The ways to spread `count` over `loops`."""
    if len(loops) == 1:
        yield {loops[0]: count}
        return
    for size in divisors(count):
        if size < 2 * kernel.extent(loops[0]):
            for rest in factorings(count // size, loops[1:], kernel):
                yield {loops[0]: size, **rest}


def wgmma_candidates(kernel: Kernel) -> Iterator[Candidate]:
    features, channels = kernel.extent("k"), kernel.extent("c")
    depths = [size // kernel.image.itemsize for size in reversed(ROW_BYTES)]
    depth = min(depths, key=lambda n: round_up(channels, n) * (1 + depths[-1] / 2 / n))
    multiple = INTERLEAVED_ROWS if features > 24 else 8
    widths = sorted({even_split(features, most, multiple) for most in range(32, 257, 32)})
    widths = widths if features > 1 else [1]
    for blocks in range(1, 5):
        boxes = pixel_boxes(kernel, blocks * wgmma.ROWS * wgmma.WARPGROUPS)
        for columns in (n for n in widths if blocks * n <= 2 * most_sums(kernel)):
            for pixels in boxes:
                yield from wgmma_taps(kernel, {**pixels, "k": columns, "c": depth})


def most_sums(kernel: Kernel) -> int:
    """Those of fp8 are kept twice. A residual, a gather and scattered stores need registers too."""
    image = kernel.image
    if image.itemsize == 1:
        return MOST_SUMS // 2
    is_plain = (
        kernel.constant_filter
        and image.stride("c") == kernel.output.stride("k") == 1
        and kernel.extent("c") * image.itemsize % HOPPER.tma_alignment == 0
        and not image.padding.mode.reads_source
        and all(len(side.axes) <= 1 for side in kernel.sides)
    )
    return wgmma.HELD_REGISTERS if is_plain else MOST_SUMS


def pixel_boxes(kernel: Kernel, rows: int) -> list[dict[str, int]]:
    """Those of just `rows` pixels, and a few smaller ones that cover the image in fewer tiles."""
    loops = kernel.pixels[-4:]
    full = list(factorings(rows, loops, kernel))
    boxes: list[dict[str, int]] = [{}]
    for loop in reversed(loops[1:]):
        sizes = {even_split(kernel.extent(loop), most) for most in range(1, rows + 1)}
        boxes = [{loop: n, **box} for box in boxes for n in sizes if n * prod(box.values()) <= rows]
    first = kernel.extent(loops[0])
    boxes = [{loops[0]: even_split(first, rows // prod(box.values())), **box} for box in boxes]
    fewest = min(trips(kernel, box, loops) for box in full)
    boxes = [box for box in boxes if 2 * wgmma.share_of(prod(box.values())) == rows]
    boxes = [box for box in boxes if prod(box.values()) > rows // 2]
    boxes.sort(key=lambda box: (trips(kernel, box, loops), -box[loops[-1]]))
    return full + [box for box in boxes[:SHORT_BOXES] if trips(kernel, box, loops) < fewest]


def wgmma_taps(kernel: Kernel, tile: dict[str, int]) -> Iterator[Candidate]:
    """The ways to take the taps: each with its own copy, from a halo, or all in one product."""
    columns = max(tile["k"], wgmma.CORE_ROWS)
    reads = (columns + wgmma.ROWS) * wgmma.DEPTH_BYTES / SHARED_BYTES_PER_CYCLE
    count = 2 * wgmma.share_of(volume(tile, kernel.pixels)) * tile["c"] * kernel.image.itemsize
    per_tap = max(columns * WGMMA_CYCLES_PER_COLUMN, 1.05 * reads) + 0.02 * reads
    per_tap *= count / (wgmma.ROWS * wgmma.DEPTH_BYTES)
    most_taps = 16 if kernel.image.itemsize > 1 else 1
    along_k = kernel.output.stride("k") == 1
    if kernel.constant_filter:
        run = 32 if along_k and columns % INTERLEAVED_ROWS == 0 else 8
    else:
        run = 16 if wgmma.gains_by_shuffles(columns, along_k, kernel.output.itemsize) else 8
    for first in range(len(kernel.taps) + 1):
        halo = kernel.taps[first:]
        whole = {tap: kernel.extent(tap) for tap in halo}
        if halo and not reaches(kernel, tile, whole):
            continue
        for taps in [{}, whole] if halo and volume(whole, halo) <= most_taps else [{}]:
            tiling = Tiling(tile | taps, "c", product="wgmma", halo=() if taps else halo)
            yield Candidate(
                tiling, per_tap * volume(taps, halo), epilogue_cycles(kernel, tile, run)
            )


def reaches(kernel: Kernel, tile: Sizes, taps: Sizes) -> bool:
    """Whether `wgmma` can read each tap's pixels from within a halo."""
    covered, strides, rows = {**tile, **taps}, dict[str, int](), 1
    sliding = [terms for terms in kernel.image.axes if not {"g", "c"} & set(terms)]
    for terms in sorted(sliding, key=lambda terms: min(terms, default=""), reverse=True):
        size, step = footprint(terms, covered)
        strides |= {loop: rows * scale // step for loop, scale in terms.items()}
        rows *= size
    sizes = [tile.get(loop, 1) for loop in kernel.pixels]
    return wgmma.row_blocks(sizes, [strides.get(loop, 0) for loop in kernel.pixels]) is not None


def grids(needed: Sizes, most: int) -> list[dict[str, int]]:
    """Boxes of at most `most` cells that cover `needed` evenly."""
    choices = {
        loop: sorted({even_split(count, size) for n in range(10) for size in (2**n, 3 * 2**n)})
        for loop, count in needed.items()
    }
    return [grid for grid in combinations(choices) if prod(grid.values()) <= most]


def mma_candidates(kernel: Kernel) -> Iterator[Candidate]:
    channels = 1 << (kernel.extent("c") - 1).bit_length()
    features = even_split(kernel.extent("k"), 64, mma.COLUMNS)
    groups = kernel.extent("g") if {"g": 1} in kernel.image.axes else 1
    most_groups = min(max(ROW_BYTES) // (2 * channels), 64 // features, groups)
    tile = {"g": 1 << most_groups.bit_length() - 1, "k": features, "c": channels}
    for tap in reversed(kernel.taps):  # The product is unrolled, so its size is bounded.
        fits = volume(tile, [*kernel.taps, "c"]) * kernel.extent(tap) <= 512
        tile[tap] = kernel.extent(tap) if fits else 1
    steps = ceil_div(volume(tile, [*kernel.taps, "c"]), mma.DEPTH)
    columns, rows = tile["g"] * features // mma.COLUMNS, mma.ROWS * mma.WARPS
    run = 32 if kernel.output.stride("k") == 1 and columns % mma.QUAD == 0 else 8
    most_blocks = min(MOST_MMA_SUMS // (4 * columns), 4)
    shapes = grids({p: kernel.extent(p) for p in kernel.pixels[-3:]}, most_blocks * rows)
    largest = max(prod(pixels.values()) for pixels in shapes)
    for pixels in shapes:
        if 8 * prod(pixels.values()) >= largest:
            blocks = ceil_div(prod(pixels.values()), rows)
            loads = 4 * blocks * tile["g"] + 3 * columns
            cycles = steps * mma.WARPS * (max(blocks * columns * MMA_CYCLES, loads) + 0.3 * loads)
            epilogue = 2 * epilogue_cycles(kernel, tile | {kernel.pixels[0]: blocks * rows}, run)
            yield Candidate(Tiling(tile | pixels, "c", product="mma"), cycles, epilogue)


def fma_candidates(kernel: Kernel) -> Iterator[Candidate]:
    inner = [loop for terms in kernel.output.axes for loop in terms][-1:]
    channels = [loop for loop in ("k", "g") if loop in kernel.extents][:1]
    for lanes in sorted({*inner, *channels}) or ["p0"]:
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
    row = kernel.taps[-1:] if "c" not in kernel.extents else []
    long_row = {tap: n for tap in row if 7 < (n := kernel.extent(tap)) <= MOST_TAPS // width}
    most = 2 * MOST_SUMS // max(edit.element_bytes(kernel.accumulator), 4)
    choices = {
        loop: sorted({even_split(kernel.extent(loop), n) for n in (1, 2, 4, 7, 8, 14)})
        for loop in loops
    }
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
        """Few rounds of tiles first, and then small copies."""
        tile = tile_of(grid) | reductions[0]
        rounds = ceil_div(trips(kernel, tile, kernel.parallel), multiprocessors())
        cells = sum(operand.cells(tile) for operand in (kernel.image, kernel.filter) if operand)
        return rounds * ceil_div(prod(grid.values()), WARPGROUP), rounds * cells

    every = grids(needed, HOPPER.computing_threads)
    by_lanes: dict[int, list[dict[str, int]]] = {}
    for grid in sorted(every, key=worth):
        by_lanes.setdefault(grid.get(lanes, 1), []).append(grid)
    for grid in [every[0], *(grid for same in by_lanes.values() for grid in same[:12])]:
        tile = tile_of(grid)
        issue = max(ceil_div(prod(grid.values()), WARPGROUP), 1.5)  # for each of four schedulers
        run: float = min(grid.get(lanes, 1), WARP) * width if block[lanes] == width else 2
        run = run if kernel.output.stride(lanes) == 1 else SCATTERED
        epilogue = epilogue_cycles(kernel, tile, run) + 3 * issue * volume(block, kernel.parallel)
        for reduction in reductions:
            steps = prod(size // block.get(loop, 1) for loop, size in reduction.items())
            tiling = Tiling(
                tile | reduction, lanes, {k: n for k, n in block.items() if n > 1}, width
            )
            yield Candidate(tiling, steps * per_step * issue, epilogue)
