"""The tiling of a kernel with no filter, which needs no L1: each thread takes one vector."""

from math import gcd

from padc.dialects import dma
from padc.passes.support import maps
from padc.passes.support.kernel import Kernel, Name, ceil_div
from padc.passes.support.tiling import Tiling
from padc.targets.cuda.hopper import HOPPER
from padc.targets.cuda.swizzle import CHUNK
from padc.targets.search import even_split


def in_place(kernel: Kernel) -> Tiling:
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
    every = Name.IMAGE, Name.SIDE, Name.OUTPUT
    return Tiling(tile, lanes, block, width, in_place=every, accumulator=dma.Space.REGISTERS)
