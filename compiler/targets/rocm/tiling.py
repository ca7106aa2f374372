"""The tiles that the matrix cores can take, and the shared cost model applied to them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import prod

from padc.passes.support.kernel import Kernel, Sizes, ceil_div
from padc.passes.support.tiling import Tiling
from padc.targets.gpu import cost_model, in_place
from padc.targets.gpu.candidates import SCATTERED, Candidate, epilogue_cycles, fma_candidates, grids
from padc.targets.gpu.swizzle import BANKS_BYTES
from padc.targets.rocm.cdna import CHUNK, SIMDS, WAVE, WAVES, Cdna
from padc.targets.rocm.mfma import CHANNEL_BYTES, EDGE, HELD, QUARTERS, Shares
from padc.targets.search import even_split, round_up, trips, volume

MFMA_CYCLES = {"f16": 16, "bf16": 16, "f32": 32, "f8E4M3FN": 16, "f8E5M2": 16}  # on one SIMD
WIDENING_CYCLES = 14  # to make an f16 of one fp8 in each thread of a wave
MOST_STEPS = 16  # The product is unrolled, so it takes at most so many times four runs.
BOXES = 4  # the shapes that are tried for each number of pixels


def choose(chip: Cdna, kernel: Kernel) -> Tiling:
    if tiling := in_place.choose(chip, kernel):
        return tiling
    candidates = mfma_candidates if fits_matrix_cores(kernel) else fma_candidates
    return cost_model.best(chip, kernel, candidates(chip, kernel))


def fits_matrix_cores(kernel: Kernel) -> bool:
    """Whether `kernel` is a matrix product of floats with enough channels to be worth an MFMA."""
    image, weights = kernel.image, kernel.filter
    if weights is None or not (kernel.is_product and kernel.pixels):
        return False
    element, row_bytes = str(image.element), kernel.extent("c") * image.itemsize
    return (
        element in MFMA_CYCLES
        and (str(weights.element), str(kernel.accumulator)) == (element, "f32")
        and all({"c": 1} in operand.axes for operand in (image, weights))
        and not image.has("k")
        and not any(map(weights.has, kernel.pixels))
        and row_bytes * kernel.extent("k") >= 64
    )


def mfma_candidates(chip: Cdna, kernel: Kernel) -> Iterator[Candidate]:
    boxes = grids({loop: kernel.extent(loop) for loop in kernel.pixels[-3:]}, 4 * WAVES * EDGE)
    for channels in channel_tiles(kernel):
        for tiling in filter_tilings(kernel, channels):
            shares = Shares(tiling)
            most = min(most_accumulators(chip, kernel) // (HELD * shares.feature_blocks), 8)
            for blocks in (n for n in (1, 2, 4, 8) if n <= most):
                for pixels in best_boxes(kernel, boxes, blocks * EDGE * shares.waves["pixels"]):
                    yield from with_taps(
                        chip, kernel, replace(tiling, tile=pixels | {**tiling.tile})
                    )


def most_accumulators(chip: Cdna, kernel: Kernel) -> int:
    """The accumulators that a thread can hold. Gathers and wide operands need registers too."""
    image = kernel.image
    is_plain = (
        kernel.constant_filter
        and image.itemsize == 2
        and not image.padding.mode.reads_source
        and image.stride("c") == kernel.output.stride("k") == 1
        and kernel.extent("c") * image.itemsize % CHUNK == 0
    )
    return chip.accumulator_registers // (1 if is_plain else 2)


def channel_tiles(kernel: Kernel) -> list[int]:
    """The smallest tile that holds all channels, or else the two deepest."""
    sizes = [size // kernel.image.itemsize for size in CHANNEL_BYTES]
    whole = [size for size in sizes if size >= kernel.extent("c")][:1]
    return whole if whole and whole[0] < sizes[-1] else sizes[-2:]


def filter_tilings(kernel: Kernel, channels: int) -> Iterator[Tiling]:
    """The ways to give the waves their groups and output channels."""
    features = kernel.extent("k")
    groups_follow_channels = {"g": 1} in kernel.image.axes
    fit = BANKS_BYTES // (channels * kernel.image.itemsize) if groups_follow_channels else 1
    for groups, waves in product((1, 2, 4, 8), repeat=2):
        if groups > min(fit, kernel.extent("g")) or groups * waves > WAVES:
            continue
        if waves > 1 and waves * EDGE > round_up(features, EDGE):
            continue
        for block in sorted({even_split(ceil_div(features, waves), n, EDGE) for n in (16, 32, 64)}):
            tile = {"g": groups, "k": waves * block if features > 1 else 1, "c": channels}
            yield Tiling(tile, "c", {"k": block}, product="mfma")


def best_boxes(kernel: Kernel, boxes: list[dict[str, int]], pixels: int) -> list[dict[str, int]]:
    """The `boxes` of at most so many `pixels` that need the fewest tiles, then the least halo."""
    whole = {tap: kernel.extent(tap) for tap in kernel.taps}

    def order(box: Sizes) -> tuple[int, int]:
        return trips(kernel, box, kernel.pixels), kernel.image.elements({**box, **whole})

    fitting = [box for box in boxes if prod(box.values()) <= pixels]
    return sorted(fitting, key=order)[:BOXES]


def with_taps(chip: Cdna, kernel: Kernel, tiling: Tiling) -> Iterator[Candidate]:
    """The ways to take the taps: the last few in one product, and those before from a halo."""
    run = 4 * HELD if kernel.output.stride("k") == 1 else EDGE
    is_scattered = 1 not in map(kernel.output.stride, ["k", kernel.pixels[-1]])
    epilogue = epilogue_cycles(kernel, tiling.tile, SCATTERED if is_scattered else run)
    for split in range(len(kernel.taps) + 1):
        unrolled = {tap: kernel.extent(tap) for tap in kernel.taps[split:]}
        tiled = replace(tiling, tile={**tiling.tile, **unrolled})
        if step_count(kernel, tiled.tile) <= MOST_STEPS:
            cycles = product_cycles(chip, kernel, tiled)
            for first in range(split + 1):
                yield Candidate(replace(tiled, halo=kernel.taps[first:split]), cycles, epilogue)


def step_count(kernel: Kernel, tile: Sizes) -> int:
    """How many runs of each operand a thread loads for one block of a tile product."""
    runs = volume(tile, kernel.taps) * ceil_div(tile["c"] * kernel.image.itemsize, CHUNK)
    return ceil_div(runs, QUARTERS)


def product_cycles(chip: Cdna, kernel: Kernel, tiling: Tiling) -> float:
    """The cycles of one tile product, which the matrix cores or the reads of LDS bound."""
    shares, itemsize, depths = Shares(tiling), kernel.image.itemsize, dict(chip.mfma_depths)
    element, width = str(kernel.image.element), min(tiling.size("c"), CHUNK // itemsize)
    loads = shares.pixel_blocks + shares.feature_blocks
    each = ceil_div(QUARTERS * width, depths.get(element, depths["f16"])) * MFMA_CYCLES[element]
    widening = 0 if element in depths else loads * width * WIDENING_CYCLES
    computing = (shares.pixel_blocks * shares.feature_blocks * each + widening) * WAVES / SIMDS
    reading = loads * WAVES * WAVE * width * itemsize / chip.lds_bytes_per_cycle
    return step_count(kernel, tiling.tile) * (max(computing, reading) + 0.2 * reading)
