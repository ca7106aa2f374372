"""The tilings of a cell. A tile is some rows by all gates of some features, with every channel."""

from collections.abc import Iterator
from dataclasses import replace
from math import gcd, log2

from padc.dialects import dma
from padc.dialects.kernel import Role
from padc.errors import Error
from padc.passes.support.kernel import Kernel, Name, Sizes, ceil_div
from padc.passes.support.tiling import Tiling
from padc.targets.cuda.cells.exchange import LOADS
from padc.targets.cuda.cells.products import (
    FEATURE,
    PRODUCTS,
    ROW,
    WEIGHT_REGISTERS,
    WarpMma,
)
from padc.targets.cuda.hopper import QUAD, WARP
from padc.targets.gpu.machine import Gpu
from padc.targets.search import round_up, trips

WHOLE_ROLES = Role.GATE, Role.CHANNEL  # the loops that are never tiled
MAX_WARPS = 8  # With more, a thread could not have all its registers.
MAX_ELEMENTS = 4  # of the epilogue, for each thread
FMA_ROWS, MMA_ROWS = 8, 32  # the most that a warp multiplies at a time
# In cycles: a round trip to L2, a shuffle, the epilogue of an element, an `mma` that waits for the
# one before it, and the delay that each further writer of a row adds to its exchange.
LATENCY, SHUFFLE, EPILOGUE, MMA, WRITER = 600, 30, 100, 33, 3


def scored(gpu: Gpu, kernel: Kernel) -> Iterator[tuple[float, Tiling]]:
    """Each tiling that fits, after the estimate of a step's cycles."""
    if any(str(product.accumulator) != "f32" for product in kernel.products):
        raise Error("cuda has no recurrence in f64: run --form-recurrences=f64=false")
    for tiling in (*fma_tilings(kernel), *mma_tilings(kernel)):
        if fits(gpu, kernel, tiling):
            yield cycles(gpu, kernel, tiling), replace(tiling, workers=workers(gpu, kernel, tiling))


def build(kernel: Kernel, product: str, tile: Sizes, block: Sizes, width: int) -> Tiling:
    whole = {n: size for n, size in kernel.extents.items() if Role.of(n) in WHOLE_ROLES}
    # A single step reads its few rows where they are, and so waits for memory only once.
    in_place = [Name.FILTER, Name.EPILOGUE_INPUT, Name.OUTPUT, *[Name.IMAGE] * (kernel.steps == 1)]
    is_transposed = any(
        product.filter and product.filter.stride(channel) > 1
        for product in kernel.products
        for channel in Role.CHANNEL.among(product.op.loops)
    )
    return Tiling(
        {loop: size for loop, size in {**whole, **tile}.items() if size > 1},
        lanes="c",
        block=block,
        width=width,
        product=product,
        packed=kernel.constant_filter and is_transposed,
        in_place=tuple(in_place),
        accumulator=dma.Space.L1,
    )


def depths(kernel: Kernel) -> list[int]:
    channels = (Role.CHANNEL.among(product.op.loops) for product in kernel.products)
    return [kernel.extent(loops[0]) if loops else 1 for loops in channels]


def powers_of_two(extent: int, most: int, least: int = 1) -> list[int]:
    """From `least`, up to `most` or to the first that covers `extent`."""
    sizes = (least << shift for shift in range(most.bit_length()))
    return [size for size in sizes if size <= most and (size == least or size < 2 * extent)]


def fma_tilings(kernel: Kernel) -> Iterator[Tiling]:
    units, width = kernel.extent(FEATURE), gcd(4, *depths(kernel))
    for features in powers_of_two(units, WARP // 2):
        for warps in range(1, min(MAX_WARPS, ceil_div(units, features)) + 1):
            for rows in powers_of_two(kernel.extent(ROW), WARP * MAX_ELEMENTS // features):
                tile = {ROW: rows, FEATURE: warps * features}
                block = {ROW: min(rows, FMA_ROWS, WARP // features), FEATURE: features}
                yield build(kernel, "warp_fma", tile, block, width)


def mma_tilings(kernel: Kernel) -> Iterator[Tiling]:
    operands = [x for product in kernel.products for x in (product.image, product.filter) if x]
    is_narrow = {str(operand.element) for operand in operands} in ({"f16"}, {"bf16"})
    (depth, *others), units = depths(kernel), kernel.extent(FEATURE)
    if not is_narrow or others or depth % WarpMma.WIDTH or 1 in (kernel.extent(ROW), units):
        return
    # With an odd number of chunks, adjacent rows of the image are in different banks of L1.
    chunk = QUAD * WarpMma.WIDTH
    channels = (ceil_div(depth, chunk) | 1) * chunk
    for blocks in range(1, min(MAX_WARPS // kernel.extent("q"), ceil_div(units, 16)) + 1):
        for rows in powers_of_two(kernel.extent(ROW), 2 * MMA_ROWS, WarpMma.ROWS):
            tile = {ROW: rows, FEATURE: blocks * WarpMma.FEATURES, "c": channels}
            block = {ROW: min(rows, MMA_ROWS), FEATURE: WarpMma.FEATURES}
            yield build(kernel, "warp_mma", tile, block, WarpMma.WIDTH)


def fits(gpu: Gpu, kernel: Kernel, tiling: Tiling) -> bool:
    rows, elements = tiling.size(ROW), tiling.size(ROW) * tiling.size(FEATURE)
    buffers = [4 * elements * gates for gates in gate_counts(kernel)]
    buffers += [rows * tiling.size("c") * kernel.image.itemsize] * (kernel.steps > 1)
    threads = WARP * PRODUCTS[tiling.product].warps(tiling)
    size = sum(round_up(size, gpu.l1_alignment) for size in buffers)
    return size <= gpu.l1_bytes and elements <= MAX_ELEMENTS * threads


def gate_counts(kernel: Kernel) -> list[int]:
    gates = (Role.GATE.among(product.op.loops) for product in kernel.products)
    return [kernel.extent(loops[0]) if loops else 1 for loops in gates]


def workers(gpu: Gpu, kernel: Kernel, tiling: Tiling) -> int:
    """All the workers of a loop are resident. If it can, each keeps to one group of features."""
    if kernel.steps == 1:
        return 0
    groups = trips(kernel, tiling.tile, [FEATURE])
    return gpu.multiprocessors // groups * groups or gpu.multiprocessors


def cycles(gpu: Gpu, kernel: Kernel, tiling: Tiling) -> float:
    rows, features = tiling.size(ROW), tiling.size(FEATURE)
    warps, row_blocks = PRODUCTS[tiling.product].warps(tiling), rows // tiling.block[ROW]
    threads, sharing = warps * WARP, ceil_div(warps, gpu.schedulers)
    bandwidth = gpu.costs.l2_bytes_per_cycle
    groups, tiles = (trips(kernel, tiling.tile, loops) for loops in ([FEATURE], [ROW, FEATURE]))
    waves = ceil_div(tiles, workers(gpu, kernel, tiling) or gpu.multiprocessors)

    weights = features * sum(map(int.__mul__, gate_counts(kernel), depths(kernel)))
    if tiling.product == "warp_mma":
        instructions = weights // threads // WarpMma.WIDTH * (rows // WarpMma.ROWS)
        compute = instructions * MMA / 2 * sharing
        capacity = 2 * WEIGHT_REGISTERS * threads
    else:
        slices, gates = WARP // tiling.block[FEATURE], sum(gate_counts(kernel))
        # An FMA for each weight and row, the loads of the image, and the reduction.
        chunks = sum(ceil_div(depth, slices * tiling.width) for depth in depths(kernel))
        per_row = chunks * (tiling.width * gates / len(kernel.products) + 2) + 4 * gates
        compute = rows * per_row * sharing + row_blocks * log2(slices) * SHUFFLE
        capacity = WEIGHT_REGISTERS * threads

    keeps_weights = kernel.steps > 1 and groups <= gpu.multiprocessors
    streamed = max(weights - capacity * keeps_weights, 0) * kernel.image.itemsize * row_blocks
    # A thread has some 200 bytes in flight.
    streaming = streamed / min(bandwidth, 200 * threads / LATENCY) + LATENCY * bool(streamed)
    words = rows * kernel.extent("c") * (kernel.steps > 1)
    exchange = ceil_div(words, threads * LOADS) * LATENCY + 8 * words / bandwidth
    epilogue = ceil_div(rows * features, threads) * EPILOGUE
    return waves * (exchange + streaming + compute + epilogue) + groups * WRITER * bool(words)
