"""The tiles that each of Hopper's tile products can take, and how long it computes on them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

from padc.passes.support.kernel import Kernel, Name, Sizes, ceil_div, footprint
from padc.passes.support.tiling import Tiling
from padc.targets.cuda import mma, transposed, wgmma
from padc.targets.cuda.hopper import HOPPER
from padc.targets.cuda.swizzle import INTERLEAVED_ROWS, ROW_BYTES, Chunked
from padc.targets.gpu.candidates import Candidate, epilogue_cycles, fma_candidates, grids
from padc.targets.gpu.machine import Gpu
from padc.targets.search import divisors, even_split, round_up, trips, volume

MMA_CYCLES = 1.7
SHORT_BOXES = 3  # the tiles of fewer pixels than `wgmma` takes that are tried
MOST_MMA_ACCUMULATORS = 96  # in one thread. The operands need registers too.


def candidates(gpu: Gpu, kernel: Kernel) -> Iterator[Candidate]:
    for candidate in with_permuted_filter(gpu, kernel):
        tiling = candidate.tiling
        if volume(tiling.tile, kernel.reversed_taps) == 1:
            yield candidate
        if can_transpose_filter(kernel, tiling):
            as_it_lies = replace(tiling, unpermuted=(Name.FILTER,))
            yield replace(candidate, tiling=as_it_lies, may_be_resident=False)


def can_transpose_filter(kernel: Kernel, tiling: Tiling) -> bool:
    """Whether `wgmma` can take the filter's tile with the features innermost, as it is stored."""
    weights = kernel.filter
    if not weights or kernel.constant_filter or tiling.product not in ("wgmma", "pingpong"):
        return False
    is_stored_so = weights.itemsize == Chunked.ITEMSIZE and weights.axes[-1] == {"k": 1}
    has_one_tap = volume(tiling.tile, kernel.taps) == 1
    return is_stored_so and has_one_tap and tiling.size("k") % INTERLEAVED_ROWS == 0


def with_permuted_filter(gpu: Gpu, kernel: Kernel) -> Iterator[Candidate]:
    element = str(kernel.image.element)
    has_tensor_types = (
        kernel.filter is not None
        and kernel.is_product
        and (str(kernel.filter.element), str(kernel.accumulator)) == (element, "f32")
        and element in wgmma.TYPES
        and (element != "f32" or kernel.tf32)
        and (kernel.image.itemsize > 1 or kernel.output.itemsize <= 2)  # fp8 is added inexactly
        and bool(kernel.pixels)
    )
    if has_tensor_types and (by_rows := list(transposed.candidates(kernel))):
        yield from by_rows
        return
    if kernel.factor_sums:  # No other product gives them.
        yield from fma_candidates(gpu, kernel)
        return
    is_quantised = kernel.constant_filter and wgmma.takes_integers(kernel.reduction)
    has_tensor_types = has_tensor_types or (is_quantised and bool(kernel.pixels))
    fits_tensor_cores = has_tensor_types and "c" in kernel.extents
    row_bytes = kernel.extent("c") * kernel.image.itemsize
    if fits_tensor_cores and ("k" in kernel.extents or row_bytes >= min(ROW_BYTES)):
        yield from wgmma_candidates(kernel, wgmma.WARPGROUPS)
        plays_pingpong = not wgmma.is_fp8(kernel.image.element) and kernel.has_static_filter
        for candidate in wgmma_candidates(kernel, 1) if plays_pingpong else ():
            if trips(kernel, candidate.tiling.tile, kernel.pixels) > 1 and (
                trips(kernel, candidate.tiling.tile, kernel.parallel) > gpu.multiprocessors
            ):
                yield candidate
    has_few_channels = row_bytes <= max(ROW_BYTES) // 2 and kernel.image.itemsize == 2
    if fits_tensor_cores and "k" in kernel.extents and has_few_channels:
        yield from mma_candidates(kernel)
    if not fits_tensor_cores or row_bytes * kernel.extent("k") < 64 or "k" not in kernel.extents:
        yield from fma_candidates(gpu, kernel)


def factorings(count: int, loops: Sequence[str], kernel: Kernel) -> Iterator[dict[str, int]]:
    """The ways to spread `count` over `loops`."""
    if len(loops) == 1:
        yield {loops[0]: count}
        return
    for size in divisors(count):
        if size < 2 * kernel.extent(loops[0]):
            for rest in factorings(count // size, loops[1:], kernel):
                yield {loops[0]: size, **rest}


def wgmma_candidates(kernel: Kernel, warpgroups: int) -> Iterator[Candidate]:
    """The tiles that so many `warpgroups` share. If it is one, the two play ping-pong."""
    features, channels = kernel.extent("k"), kernel.extent("c")
    depths = [size // kernel.image.itemsize for size in reversed(ROW_BYTES)]
    depth = min(depths, key=lambda n: round_up(channels, n) * (1 + depths[-1] / 2 / n))
    multiple = INTERLEAVED_ROWS if features > 24 else 8
    widths = sorted({even_split(features, most, multiple) for most in range(32, 257, 32)})
    widths = widths if features > 1 else [1]
    for blocks in range(1, 5):
        boxes = pixel_boxes(kernel, blocks * wgmma.ROWS * warpgroups, warpgroups)
        for columns in (n for n in widths if blocks * n <= 2 * most_accumulators(kernel)):
            for pixels in boxes:
                yield from wgmma_taps(kernel, {**pixels, "k": columns, "c": depth}, warpgroups)


def most_accumulators(kernel: Kernel) -> int:
    """The accumulators that a thread can hold for `wgmma`.

    With fp8 it keeps two of each. A residual, a gather and scattered stores need registers too.
    """
    image = kernel.image
    if wgmma.is_fp8(image.element):
        return HOPPER.accumulator_registers // 2
    is_plain = (
        kernel.constant_filter
        and image.stride("c") == kernel.output.stride("k") == 1
        and kernel.extent("c") * image.itemsize % HOPPER.tma_alignment == 0
        and not image.padding.mode.reads_source
        and all(len(operand.axes) <= 1 for operand in kernel.epilogue_inputs)
    )
    return wgmma.HELD_REGISTERS if is_plain else HOPPER.accumulator_registers


def pixel_boxes(kernel: Kernel, rows: int, warpgroups: int) -> list[dict[str, int]]:
    """The boxes of exactly `rows` pixels, and a few smaller ones that need fewer tiles."""
    loops = kernel.pixels[-4:]
    full = list(factorings(rows, loops, kernel))
    if warpgroups == 1:  # Only two can share the pixels of a smaller box.
        return full
    boxes: list[dict[str, int]] = [{}]
    for loop in reversed(loops[1:]):
        sizes = {even_split(kernel.extent(loop), most) for most in range(1, rows + 1)}
        boxes = [{loop: n, **box} for box in boxes for n in sizes if n * prod(box.values()) <= rows]
    first = kernel.extent(loops[0])
    boxes = [{loops[0]: even_split(first, rows // prod(box.values())), **box} for box in boxes]
    fewest = min(trips(kernel, box, loops) for box in full)
    boxes = [box for box in boxes if 2 * wgmma.share_of(prod(box.values()), 2) == rows]
    boxes = [box for box in boxes if prod(box.values()) > rows // 2]
    boxes.sort(key=lambda box: (trips(kernel, box, loops), -box[loops[-1]]))
    return full + [box for box in boxes[:SHORT_BOXES] if trips(kernel, box, loops) < fewest]


def wgmma_taps(kernel: Kernel, tile: dict[str, int], warpgroups: int) -> Iterator[Candidate]:
    """The ways to take the taps: each with its own copy, from a halo, or all in one product."""
    columns = max(tile["k"], wgmma.CORE_ROWS)
    rows = warpgroups * wgmma.share_of(volume(tile, kernel.pixels), warpgroups)
    count = rows * tile["c"] * kernel.image.itemsize
    product = "pingpong" if warpgroups == 1 else "wgmma"
    per_tap = wgmma.cycles(columns) * (count / (wgmma.ROWS * wgmma.DEPTH_BYTES))
    most_taps = 1 if wgmma.is_fp8(kernel.image.element) else 16
    along_k = kernel.output.stride("k") == 1
    if kernel.constant_filter:
        run = 32 if along_k and columns % INTERLEAVED_ROWS == 0 else 8
    else:
        run = 16 if wgmma.gains_by_shuffles(columns, along_k, kernel.output.itemsize) else 8
    epilogue = epilogue_cycles(kernel, tile, run)
    for first in range(len(kernel.taps) + 1):
        halo = kernel.taps[first:]
        whole = {tap: kernel.extent(tap) for tap in halo}
        if halo and not reaches(kernel, tile, whole, warpgroups):
            continue
        for taps in [{}, whole] if halo and volume(whole, halo) <= most_taps else [{}]:
            tiling = Tiling(tile | taps, "c", product=product, halo=() if taps else halo)
            cycles = per_tap * volume(taps, halo)
            yield Candidate(tiling, cycles, epilogue, asynchronous=True, overlaps=warpgroups == 1)


def reaches(kernel: Kernel, tile: Sizes, taps: Sizes, warpgroups: int) -> bool:
    """Whether `wgmma` can read each tap's pixels from within a halo."""
    covered, strides, rows = {**tile, **taps}, dict[str, int](), 1
    sliding = [terms for terms in kernel.image.axes if not {"g", "c"} & set(terms)]
    for terms in sorted(sliding, key=lambda terms: min(terms, default=""), reverse=True):
        size, step = footprint(terms, covered)
        strides |= {loop: rows * scale // step for loop, scale in terms.items()}
        rows *= size
    sizes = [tile.get(loop, 1) for loop in kernel.pixels]
    apart = [strides.get(loop, 0) for loop in kernel.pixels]
    return wgmma.row_blocks(tuple(sizes), tuple(apart), warpgroups) is not None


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
    most_blocks = min(MOST_MMA_ACCUMULATORS // (4 * columns), 4)
    shapes = grids({p: kernel.extent(p) for p in kernel.pixels[-3:]}, most_blocks * rows)
    largest = max(prod(pixels.values()) for pixels in shapes)
    for pixels in shapes:
        if 8 * prod(pixels.values()) >= largest:
            blocks = ceil_div(prod(pixels.values()), rows)
            loads = 4 * blocks * tile["g"] + 3 * columns
            cycles = steps * mma.WARPS * (max(blocks * columns * MMA_CYCLES, loads) + 0.3 * loads)
            epilogue = 2 * epilogue_cycles(kernel, tile | {kernel.pixels[0]: blocks * rows}, run)
            yield Candidate(Tiling(tile | pixels, "c", product="mma"), cycles, epilogue)
