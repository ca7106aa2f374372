"""The cost model of Winograd's product, whose tile must pay for three transforms."""

from collections.abc import Iterator
from math import prod

from padc.passes.memory import expand_winograd as winograd
from padc.passes.support import edit
from padc.passes.support.kernel import Kernel, Name, Sizes, ceil_div
from padc.passes.support.tiling import Tiling
from padc.targets.cpu import live_taps, threads
from padc.targets.cpu.costs import (
    ELEMENT_CYCLES,
    FMA_LATENCY,
    LINE,
    TILE_CYCLES,
    panel_tiles,
)
from padc.targets.cpu.machine import Machine
from padc.targets.search import combinations, even_split, trips

# The cycles to transform one vector of a patch's elements, of a filter, and of a patch's products.
IMAGE_CYCLES, FILTER_CYCLES, PRODUCTS_CYCLES = 40, 55, 45
MOST_PATCHES = 256


def scored(kernel: Kernel, machine: Machine) -> Iterator[tuple[float, Tiling]]:
    """The best tile for each register block, with its estimate."""
    width = machine.vector_bytes // edit.element_bytes(kernel.accumulator)
    if not (sliding := winograd.sliding_loops(kernel.reduction)) or kernel.extent("k") < width:
        return
    steps = {p: winograd.PATCH if p in sliding else 1 for p in kernel.pixels[-3:]}
    splits = {
        loop: sorted(
            {even_split(kernel.extent(loop), n * step, step) for n in (1, 2, 4, 6, 8, 12, 16, 32)}
        )
        for loop, step in steps.items()
    }
    shapes = [s for s in combinations(splits) if patches(s) <= MOST_PATCHES]
    shapes = [s for s in shapes if not has_short_runs(kernel, s)]
    shapes = [s for s in shapes if patches(s) >= min(max(map(patches, shapes)), 24)]
    taps = dict.fromkeys(kernel.taps[-2:], winograd.TAPS)
    # A tile takes one of any further taps, and is skipped where that meets only zero padding.
    skips = kernel.constant_filter and not any(kernel.image.padding.interior)
    live_share = live_taps.share(kernel) if skips else lambda _: 1.0
    for vectors in range(1, min(ceil_div(kernel.extent("k"), width), 4) + 1):
        columns, rows = vectors * width, (machine.registers - vectors - 1) // vectors
        sizes = {
            "k": panel_tiles(kernel, columns)[-5:],
            "c": {even_split(kernel.extent("c"), n, width) for n in (32, 64, 128)},
        }
        tiles = [shape | taps | s for s in combinations(sizes) for shape in shapes]
        cycles, tile = min(
            ((estimate(kernel, machine, t, rows, columns, width, live_share(t)), t) for t in tiles),
            key=lambda pair: pair[0],
        )
        if cycles == float("inf"):
            continue
        yield (
            cycles,
            Tiling(
                tile={loop: size for loop, size in tile.items() if size > 1},
                lanes="k",
                block={max(kernel.pixels): even_split(patches(tile), rows), "k": columns},
                width=width,
                product=winograd.NAME,
                packed=kernel.constant_filter,
                panel=columns * kernel.constant_filter,
                filters_outer=filters_outer(kernel, tile),
                skips_padding=live_share(tile) < 1,
                in_place=[
                    Name.EPILOGUE_INPUT,
                    Name.OUTPUT,
                    *[Name.FILTER] * kernel.constant_filter,
                ],
            ),
        )


def filters_outer(kernel: Kernel, tile: Sizes) -> bool:
    is_larger = kernel.extent("k") * 9 > prod(map(kernel.extent, kernel.pixels))
    return threads.takes_filters_first(kernel, tile, is_larger)


def has_short_runs(kernel: Kernel, tile: Sizes) -> bool:
    """Whether it takes part of a row from each of several images, which memory serves slowly."""
    images = prod(size for loop, size in tile.items() if {loop: 1} in kernel.image.axes)
    return images > 1 and tile[kernel.pixels[-1]] < kernel.extent(kernel.pixels[-1])


def patches(tile: Sizes) -> int:
    return prod(size for loop, size in tile.items() if loop[0] == "p") // winograd.PATCH**2


def estimate(
    kernel: Kernel,
    machine: Machine,
    tile: Sizes,
    rows: int,
    columns: int,
    width: int,
    live_share: float,
) -> float:
    assert kernel.filter
    count, features, channels = patches(tile), tile["k"], tile["c"]
    itemsize, vectors, rows = (
        machine.vector_bytes // width,
        columns // width,
        even_split(count, rows),
    )
    image_elements, filter_elements = kernel.image.elements(tile), kernel.filter.elements(tile)
    copied = 0 if kernel.constant_filter else filter_elements
    planes = winograd.plane_bytes(count, channels, columns, itemsize)
    tiles_bytes = (image_elements + copied + 4 * count * features) * itemsize
    if tiles_bytes + planes > machine.l1_bytes - 6 * LINE:
        return float("inf")

    def block(rows: int) -> float:
        loads = rows + vectors
        step = max(rows * vectors, FMA_LATENCY, loads * 1.25) / 2 + loads * 0.04
        return rows and channels * step + rows * vectors + 10

    products = winograd.PLANES * (count // rows * block(rows) + block(count % rows)) / vectors
    moves = (products + count * PRODUCTS_CYCLES + channels * FILTER_CYCLES) * features / width
    moves += count * channels / width * IMAGE_CYCLES
    moves *= 1 + 0.5 * max(planes / machine.cache_bytes - 0.6, 0)
    is_run = kernel.image.stride("c") == 1
    moves += (
        image_elements * (4 * itemsize / LINE if is_run else ELEMENT_CYCLES)
        + copied * ELEMENT_CYCLES
    )
    finishing = (
        4 * count * features * (5 / width if kernel.output.stride("k") == 1 else ELEMENT_CYCLES)
    )
    tiles, steps = trips(kernel, tile, kernel.parallel), trips(kernel, tile, kernel.reduced)
    cycles = tiles * (TILE_CYCLES + finishing + steps * live_share * moves)
    return threads.shared(kernel, tile, filters_outer(kernel, tile), cycles)
