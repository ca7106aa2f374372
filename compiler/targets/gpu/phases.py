"""How evenly workers share the tiles of a transposed convolution, whose phases differ in work.

With a stride of 2, the four phases of a 3x3 filter multiply 4, 2, 2 and 1 of its taps. A worker
takes every n-th tile, so an unlucky n gives some workers nothing but the longest phase.
"""

from dataclasses import replace
from functools import cache, reduce
from math import prod

import numpy as np

from padc.dialects.kernel import Role
from padc.passes.support.kernel import Kernel, ceil_div
from padc.passes.support.tiling import Tiling
from padc.targets.gpu.machine import Gpu
from padc.targets.search import trips

MOST_WAVES = 16  # that are followed. More only repeat their pattern.
WORTH_CHANGING = 0.97  # of the busiest worker's load


def balanced(gpu: Gpu, kernel: Kernel, tiling: Tiling) -> Tiling:
    """`tiling`, with one worker fewer or with the phases outermost, if that evens out the work.

    Each phase then reads the whole image again, so that must stay in L2.
    """
    others = [replace(tiling, workers=tiling.workers - 1)] if tiling.workers > 1 else []
    if 2 * prod(kernel.image.shape) * kernel.image.itemsize <= gpu.l2_bytes:
        others.append(replace(tiling, filters_outer=True))
    best = min(others, key=lambda other: busiest(kernel, other), default=tiling)
    return best if busiest(kernel, best) < WORTH_CHANGING * busiest(kernel, tiling) else tiling


def busiest(kernel: Kernel, tiling: Tiling) -> float:
    """The work of the busiest worker, counted in tiles that have the mean number of taps."""
    loops = [loop for loop in kernel.parallel if loop not in kernel.pixels]
    by_loop = tuple(loads_along(kernel, tiling, loop) for loop in loops)
    pixels = trips(kernel, tiling.tile, kernel.pixels)
    return most_load(by_loop, pixels, tiling.workers, tiling.filters_outer)


def loads_along(kernel: Kernel, tiling: Tiling, loop: str) -> tuple[int, ...]:
    """For each tile along `loop`, a factor of how many taps it multiplies."""
    image, count = kernel.image, trips(kernel, tiling.tile, [loop])
    for terms, low, between in zip(image.axes, image.padding.low, image.padding.interior):
        if Role.PHASE.has(loop) and loop in terms and count == kernel.extent(loop):
            reach = [
                n * terms[tap] for tap in Role.TAP.among(terms) for n in range(kernel.extent(tap))
            ]
            return tuple(
                sum((phase + at - low) % (between + 1) == 0 for at in reach or [0])
                for phase in range(count)
            )
    return (1,) * count


@cache
def most_load(
    by_loop: tuple[tuple[int, ...], ...], pixels: int, workers: int, filters_outer: bool
) -> float:
    loads = np.ravel(reduce(np.multiply.outer, by_loop, np.ones(())))
    loads = loads / loads.mean() if loads.any() else np.ones_like(loads)
    followed = min(pixels, ceil_div(MOST_WAVES * workers, len(loads)))
    tiles = np.repeat(loads, followed) if filters_outer else np.tile(loads, followed)
    return float(np.bincount(np.arange(len(tiles)) % workers, tiles).max()) * pixels / followed
