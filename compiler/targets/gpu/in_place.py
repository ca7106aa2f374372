"""The tilings of kernels with no tile product, which run in place at the rate of memory."""

from dataclasses import replace
from math import gcd, prod

from iree.compiler.dialects import arith

from padc.dialects import dma
from padc.passes.support import edit, maps
from padc.passes.support.kernel import MAP, REDUCE, ROWS, Kernel, Name, Sizes, ceil_div
from padc.passes.support.tiling import Tiling
from padc.targets.gpu import rows, teams
from padc.targets.gpu.machine import Gpu
from padc.targets.search import even_split, trips

BLOCK_ELEMENTS = 64  # the most that a thread holds
IN_FLIGHT = 16  # the loads of a reduction that a thread starts before it waits for one
SHORT_FILTER = 7  # the most taps of a depthwise filter along a row whose image is copied
ROW_RESULTS = 8  # of a thread, for a longer one
FEWEST_LOADS, MOST_LOADS = 4, 128  # of a thread in a team


def choose(gpu: Gpu, kernel: Kernel) -> Tiling | None:
    """The tiling of `kernel`, or None if it needs shared memory."""
    if kernel.kind == MAP:
        return for_map(gpu, kernel)
    if kernel.kind == ROWS:
        return rows.choose(gpu, kernel)
    if kernel.kind == REDUCE:
        return for_reduction(gpu, kernel)
    if is_long_depthwise_row(kernel):
        return for_row_filter(gpu, kernel)
    is_copied = kernel.filter and not kernel.image.prologue  # A copy engine cannot apply one.
    return None if is_copied else for_window(gpu, kernel)


def for_window(gpu: Gpu, kernel: Kernel) -> Tiling:
    """Tile a pooling, a pad, its backward or a fill. The cache serves what their windows share."""
    *outer, lanes = maps.loops_in(kernel.output.axes) or ["p0"]
    width = gpu.vector_bytes // kernel.output.itemsize
    if lanes[0] == "p" and kernel.taps:
        width = 1  # Windows start anywhere, so a vector of them is never one load.
    width = gcd(width, kernel.extent(lanes)) if outer else min(width, kernel.extent(lanes))
    threads = even_split(ceil_div(kernel.extent(lanes), width), gpu.computing_threads)
    tile, block = {lanes: threads * width}, {lanes: width}
    for loop in reversed(outer):
        tile[loop] = even_split(kernel.extent(loop), gpu.computing_threads // threads)
        threads *= tile[loop]
    tile |= {loop: kernel.extent(loop) for loop in kernel.reduced}
    block |= {tap: kernel.extent(tap) for tap in kernel.taps[-2:] if kernel.extent(tap) <= 7}
    return without_copies(tile, lanes, block, width)


def is_long_depthwise_row(kernel: Kernel) -> bool:
    """Whether a long filter slides along the innermost axis, with no sum over channels.

    The window of a copy then starts anywhere, so its elements would pass through registers.
    """
    if not (kernel.filter and kernel.is_product and kernel.pixels and len(kernel.taps) == 1):
        return False
    (tap,), row = kernel.taps, kernel.pixels[-1]
    slides = kernel.image.axes[-1] == {row: 1, tap: 1} and kernel.output.axes[-1] == {row: 1}
    is_depthwise = not {"k", "c"} & set(kernel.extents)
    return slides and is_depthwise and SHORT_FILTER < kernel.extent(tap) <= BLOCK_ELEMENTS


def for_row_filter(gpu: Gpu, kernel: Kernel) -> Tiling:
    """A thread has a few adjacent results, which share their loads."""
    row, order = kernel.pixels[-1], maps.loops_in(kernel.output.axes)[::-1]
    block = {row: ROW_RESULTS, **{tap: kernel.extent(tap) for tap in kernel.taps}}
    return distribute(gpu, kernel, row, 1, block, order)


def for_map(gpu: Gpu, kernel: Kernel) -> Tiling:
    """Tile an elementwise kernel, with vectors along its output.

    If the image is transposed, a thread's block also holds whole vectors of the image.
    """
    image = kernel.image
    *outer, lanes = maps.loops_in(kernel.output.axes) or ["p0"]
    most = gpu.vector_bytes // min(image.stored_itemsize, kernel.output.itemsize)
    width = gcd(most, kernel.extent(lanes)) if outer else min(most, kernel.extent(lanes))
    block, order = {lanes: width}, [lanes, *reversed(outer)]

    def grow(loop: str, most: int) -> int:
        size = gcd(kernel.extent(loop), max(min(most, BLOCK_ELEMENTS // prod(block.values())), 1))
        block[loop] = block.get(loop, 1) * size
        return size

    across, wanted = [], gpu.vector_bytes // image.stored_itemsize
    for loop in reversed(maps.loops_in(image.axes)) if image.has(lanes) else ():
        if loop == lanes or wanted == 1:
            break
        across.append(loop)
        wanted //= grow(loop, wanted)
    if across:
        order = [lanes, *across, *(loop for loop in order[1:] if loop not in across)]
        threads_per_line = gpu.line_bytes // gpu.vector_bytes
        return distribute(gpu, kernel, lanes, width, block, order, threads_per_line)
    if outer and width == kernel.extent(lanes) and 2 * width < most:
        grow(outer[-1], most // width)  # Short rows follow each other in memory.

    # Each further vector shares the loads of a broadcast operand, and first those of the image.
    def varying(loop: str) -> tuple[bool, int]:
        return image.has(loop), sum(operand.has(loop) for operand in kernel.epilogue_inputs)

    for loop in sorted(reversed(outer), key=varying):
        if loop not in block and trips(kernel, block, order) >= gpu.all_threads:
            grow(loop, max(4 * most // prod(block.values()), 1))
    return distribute(gpu, kernel, lanes, width, block, order)


def for_reduction(gpu: Gpu, kernel: Kernel) -> Tiling:
    """Tile a reduction, with vectors along its image: narrow ones, if threads would be too few."""
    order = maps.loops_in(kernel.image.axes)[::-1]
    lanes, kept = order[0], [loop for loop in order if loop in kernel.parallel]
    most = gpu.vector_bytes // kernel.image.stored_itemsize
    width = gcd(most, kernel.extent(lanes) if lanes in kept else taps_in_tile(kernel, lanes))
    block = {lanes: width}
    team = team_of(gpu, kernel, lanes, width)
    members = prod(team.values())
    if lanes in kept:
        while (
            width % 2 == 0 and members == 1 and trips(kernel, block, kept) < gpu.all_threads // 16
        ):
            block[lanes] = width = width // 2
        keeps_next_loop = len(order) > 1 and order[1] in kept
        if keeps_next_loop and width == kernel.extent(lanes):
            block[order[1]] = gcd(kernel.extent(order[1]), most // width)
    for loop in (loop for loop in order if loop not in kept):
        size, left = block.get(loop, 1), taps_in_tile(kernel, loop) // block.get(loop, 1)
        room = min(IN_FLIGHT * width, BLOCK_ELEMENTS) // prod(block.values())
        room = min(room, left // team.get(loop, 1))
        block[loop] = size * max(n for n in range(1, max(room, 1) + 1) if left % n == 0)
    is_sum = isinstance(edit.yielded(kernel.reduction.body).owner, arith.AddFOp | arith.AddIOp)
    if lanes not in kept and not is_sum:
        # LLVM joins the loads of the unrolled elements.
        lanes, width = lanes if lanes in team else [*kept, "p0"][0], 1
    tiling = distribute(gpu, kernel, lanes, width, block, kept, members=members)
    return replace(tiling, product=teams.PRODUCT, team=team) if team else tiling


def team_of(gpu: Gpu, kernel: Kernel, lanes: str, width: int) -> dict[str, int]:
    """The loop that a team shares, and its threads: as many as keep the GPU busy, if each has work.

    Along a row in memory they are at least enough to read whole lines.
    """
    if not gpu.has_teams or not kernel.reduced or kernel.open_extents.keys() & kernel.reduced:
        return {}
    steps = {
        loop: kernel.extent(loop) // (width if loop == lanes else 1) for loop in kernel.reduced
    }
    loop, loads = max(steps, key=steps.__getitem__), prod(steps.values())
    results = trips(kernel, {lanes: width}, kernel.parallel)
    wanted = max(ceil_div(gpu.all_threads // 2, results), ceil_div(loads, MOST_LOADS))
    wanted = min(wanted, loads // FEWEST_LOADS)
    if loop == lanes:
        wanted = max(wanted, min(gpu.line_bytes // gpu.vector_bytes, loads // 2))
    most = gpu.computing_threads // (1 if lanes in steps else 2)  # Two vectors fill a sector.
    members = 1 << max(min(wanted, most, steps[loop]), 1).bit_length() - 1
    return {loop: members} if members > 1 else {}


def taps_in_tile(kernel: Kernel, loop: str) -> int:
    """A tile has all of a reduced loop, unless its extent is open."""
    return 1 if loop in kernel.open_extents else kernel.extent(loop)


def distribute(
    gpu: Gpu,
    kernel: Kernel,
    lanes: str,
    width: int,
    block: Sizes,
    order: list[str],
    row_threads: int | None = None,
    members: int = 1,
) -> Tiling:
    """A tile of one `block` for each thread, or for each team of so many `members`.

    The threads fill the loops of `order` in turn, but at most `row_threads` lie along the first.
    """
    share = ceil_div(trips(kernel, block, order), gpu.multiprocessors)
    fewest = gpu.warp if members == 1 else gpu.computing_threads
    left = min(max(share, fewest), gpu.computing_threads) // members
    tile = {loop: taps_in_tile(kernel, loop) for loop in kernel.reduced}
    for loop in order:
        step = block.get(loop, 1)
        most = min(left, row_threads) if row_threads and loop == order[0] else left
        threads = even_split(ceil_div(kernel.extent(loop), step), most)
        tile[loop], left = threads * step, left // threads
    return without_copies(tile, lanes, block, width)


def without_copies(tile: Sizes, lanes: str, block: Sizes, width: int) -> Tiling:
    every = Name.IMAGE, Name.FILTER, Name.EPILOGUE_INPUT, Name.OUTPUT
    return Tiling(tile, lanes, block, width, in_place=every, accumulator=dma.Space.REGISTERS)
