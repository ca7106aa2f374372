"""The tiling of a recurrent cell, whose gates go from the registers straight to the epilogue."""

from math import prod

from padc.dialects import dma
from padc.dialects.kernel import Role
from padc.passes.support import edit
from padc.passes.support.kernel import Kernel, Name, ceil_div
from padc.passes.support.tiling import Tiling
from padc.targets.cpu.machine import Machine
from padc.targets.search import divisors, even_split, trips, volume

PRODUCT = "cell"  # Unlike "fma", it lets a tile end with a shorter block.
SPARE_REGISTERS = 4  # for the factors
ENOUGH_ACCUMULATORS = 6  # vectors, to hide the latency of an FMA
TILE_ROWS = 48  # at most so many rows share one reading of a tile of weights
WORKER_PRODUCTS = 50_000  # in each step, the fewest that are worth a thread
MAX_WORKERS = 16


def choose(kernel: Kernel, machine: Machine) -> Tiling:
    gates = {loop: kernel.extent(loop) for loop in Role.GATE.among(kernel.extents)}
    all_gates = sum(volume(gates, product.op.loops) for product in kernel.products)
    rows = kernel.extent("p0")
    exact = max(size for size in divisors(rows) if size <= TILE_ROWS)
    tile_rows = exact if exact > TILE_ROWS // 4 else even_split(rows, TILE_ROWS)
    most_rows = max((machine.registers - SPARE_REGISTERS) // all_gates, 1)
    block_rows = ceil_div(tile_rows, ceil_div(tile_rows, most_rows))

    width = machine.vector_bytes // edit.element_bytes(kernel.accumulator)
    width = min(width, 1 << (kernel.extent("k") - 1).bit_length())
    wanted = ceil_div(ENOUGH_ACCUMULATORS, all_gates * block_rows)
    units = width * min(wanted, ceil_div(kernel.extent("k"), width))
    block = {"p0": block_rows, **gates, "k": units}
    tile = {loop: kernel.extent(loop) for loop in kernel.reduced} | block | {"p0": tile_rows}

    # Rows past the end cost a test in each load, which a padded copy of the image saves.
    image_bytes = sum(p.image.elements(tile) * p.image.itemsize for p in kernel.products)
    copies_image = rows % tile_rows and image_bytes <= machine.l1_bytes // 2
    return Tiling(
        tile={loop: size for loop, size in tile.items() if size > 1},
        lanes="k",
        block={loop: size for loop, size in block.items() if size > 1},
        width=width,
        product=PRODUCT,
        packed=True,
        workers=workers(kernel, trips(kernel, tile, kernel.parallel)),
        in_place=[
            Name.FILTER,
            Name.EPILOGUE_INPUT,
            Name.OUTPUT,
            *[Name.IMAGE] * (not copies_image),
        ],
        accumulator=dma.Space.REGISTERS,
    )


def workers(kernel: Kernel, tiles: int) -> int:
    """They wait for each other after every step, so each needs enough to do."""
    products = sum(prod(product.op.extents.values()) for product in kernel.products)
    worthwhile = max(products // kernel.steps // WORKER_PRODUCTS, 1)
    return tiles if worthwhile > 1 and kernel.steps == 1 else min(worthwhile, MAX_WORKERS)
