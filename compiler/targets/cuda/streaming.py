"""The tilings of kernels with no tile product, which run in place at the rate of memory."""

from math import gcd, prod

from iree.compiler.dialects import arith

from padc.dialects import dma
from padc.passes.support import edit, maps
from padc.passes.support.kernel import MAP, REDUCE, Kernel, Name, Sizes, ceil_div
from padc.passes.support.tiling import Tiling
from padc.targets.cuda.hopper import HOPPER, WARP
from padc.targets.cuda.local_gpu import multiprocessors
from padc.targets.cuda.swizzle import CHUNK
from padc.targets.search import even_split, trips

BLOCK_CELLS = 64  # the most that a thread holds
IN_FLIGHT = 16  # the loads of a reduction that a thread starts before it waits for one
RESIDENT_THREADS = 2048  # of one multiprocessor
LINE_THREADS = 128 // CHUNK  # whose vectors make up a cache line


def choose(kernel: Kernel) -> Tiling | None:
    """None for a kernel that needs shared memory."""
    chosen = {MAP: for_map, REDUCE: for_reduction}.get(kernel.kind)
    return chosen(kernel) if chosen else None if kernel.filter else for_window(kernel)


def full_gpu() -> int:
    """The threads that the GPU runs at once."""
    return multiprocessors() * RESIDENT_THREADS


def for_window(kernel: Kernel) -> Tiling:
    """For a pooling, a pad, its backward or a fill. The cache serves what little they share."""
    *outer, lanes = maps.loops_in(kernel.output.axes) or ["p0"]
    width = CHUNK // kernel.output.itemsize
    if lanes[0] == "p" and kernel.taps:
        width = 1  # Windows start anywhere, so a vector of them is never one load.
    width = gcd(width, kernel.extent(lanes)) if outer else min(width, kernel.extent(lanes))
    threads = even_split(ceil_div(kernel.extent(lanes), width), HOPPER.computing_threads)
    tile, block = {lanes: threads * width}, {lanes: width}
    for loop in reversed(outer):
        tile[loop] = even_split(kernel.extent(loop), HOPPER.computing_threads // threads)
        threads *= tile[loop]
    tile |= {loop: kernel.extent(loop) for loop in kernel.reduced}
    block |= {tap: kernel.extent(tap) for tap in kernel.taps[-2:] if kernel.extent(tap) <= 7}
    return in_place(tile, lanes, block, width)


def for_map(kernel: Kernel) -> Tiling:
    """Vectors run along the output. A thread's block also holds whole vectors of the image."""
    image = kernel.image
    *outer, lanes = maps.loops_in(kernel.output.axes) or ["p0"]
    most = CHUNK // min(image.itemsize, kernel.output.itemsize)
    width = gcd(most, kernel.extent(lanes)) if outer else min(most, kernel.extent(lanes))
    block, order = {lanes: width}, [lanes, *reversed(outer)]

    def grow(loop: str, most: int) -> int:
        size = gcd(kernel.extent(loop), max(min(most, BLOCK_CELLS // prod(block.values())), 1))
        block[loop] = block.get(loop, 1) * size
        return size

    across, wanted = [], CHUNK // image.itemsize
    for loop in reversed(maps.loops_in(image.axes)) if image.has(lanes) else ():
        if loop == lanes or wanted == 1:
            break
        across.append(loop)
        wanted //= grow(loop, wanted)
    if across:
        order = [lanes, *across, *(loop for loop in order[1:] if loop not in across)]
        return deal(kernel, lanes, width, block, order, LINE_THREADS)
    if outer and width == kernel.extent(lanes):
        grow(outer[-1], most // width)  # Short rows follow each other in memory.
    # Each further vector shares the loads of a broadcast operand, and first those of the image.
    for loop in sorted(reversed(outer), key=image.has):
        if loop not in block and trips(kernel, block, order) >= full_gpu():
            grow(loop, max(4 * most // prod(block.values()), 1))
    return deal(kernel, lanes, width, block, order)


def for_reduction(kernel: Kernel) -> Tiling:
    """Vectors run along the image, and are narrower where that leaves the GPU too few threads."""
    order = maps.loops_in(kernel.image.axes)[::-1]
    lanes, kept = order[0], [loop for loop in order if loop in kernel.parallel]
    most = CHUNK // kernel.image.itemsize
    width = gcd(most, kernel.extent(lanes))
    block = {lanes: width}
    if lanes in kept:
        while width % 2 == 0 and trips(kernel, block, kept) < full_gpu() // 16:
            block[lanes] = width = width // 2
        if kept[1:2] == order[1:2] != [] and width == kernel.extent(lanes):
            block[order[1]] = gcd(kernel.extent(order[1]), most // width)
    for loop in (loop for loop in order if loop not in kept):
        size, left = block.get(loop, 1), kernel.extent(loop) // block.get(loop, 1)
        room = min(IN_FLIGHT * width, BLOCK_CELLS) // prod(block.values())
        block[loop] = size * max(n for n in range(1, max(room, 1) + 1) if left % n == 0)
    is_sum = isinstance(edit.yielded(kernel.reduction.body).owner, arith.AddFOp | arith.AddIOp)
    if lanes not in kept and not is_sum:
        lanes, width = [*kept, "p0"][0], 1  # LLVM joins the loads of the unrolled cells.
    return deal(kernel, lanes, width, block, kept)


def deal(
    kernel: Kernel, lanes: str, width: int, block: Sizes, order: list[str], first: int | None = None
) -> Tiling:
    """A tile of one block for each thread, filled along `order`, with at most `first` in a row."""
    share = ceil_div(trips(kernel, block, order), multiprocessors())
    left = min(max(share, WARP), HOPPER.computing_threads)
    tile = {loop: kernel.extent(loop) for loop in kernel.reduced}
    for loop in order:
        step = block.get(loop, 1)
        most = min(left, first) if first and loop == order[0] else left
        threads = even_split(ceil_div(kernel.extent(loop), step), most)
        tile[loop], left = threads * step, left // threads
    return in_place(tile, lanes, block, width)


def in_place(tile: Sizes, lanes: str, block: Sizes, width: int) -> Tiling:
    every = Name.IMAGE, Name.FILTER, Name.SIDE, Name.OUTPUT
    return Tiling(tile, lanes, block, width, in_place=every, accumulator=dma.Space.REGISTERS)
