"""What a register block costs at the other sizes that a kernel with open pixels serves."""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from statistics import fmean, geometric_mean
from typing import Any

from padc.passes.support.kernel import Kernel, Sizes, ceil_div
from padc.targets.cpu import live_taps
from padc.targets.cpu.live_tiles import LONG_BLOCK
from padc.targets.search import at_usual_sizes, round_up

NEARBY = range(-4, 4)  # added to another size, so that no block wins by dividing it

Measure = Callable[[str, int, Sizes], float]  # of a block, from its lanes, width and sizes


def factor(kernel: Kernel) -> Measure:
    """Gives a block's waste as a mean over the usual sizes, over that at the example's."""
    example, *others = at_usual_sizes(kernel)
    if not others:
        return lambda *block: 1.0
    at_example = waste(example)
    elsewhere = [[waste(nearby(sized, more)) for more in NEARBY] for sized in others]

    def of_block(*block: Any) -> float:
        means = [fmean(each(*block) for each in around) for around in elsewhere]
        return geometric_mean([at_example(*block), *means]) / at_example(*block)

    return of_block


def nearby(kernel: Kernel, more: int) -> Kernel:
    extents = {loop: max(kernel.extent(loop) + more, 1) for loop in kernel.open_extents}
    return replace(kernel, extents={**kernel.extents, **extents})


def waste(kernel: Kernel) -> Measure:
    """Gives a block's products over the fewest, with those past the end or with zero padding."""
    live_share = live_taps.share(kernel)
    fewest = live_share({})

    def of_block(lanes: str, width: int, sizes: Sizes) -> float:
        def rounding(loop: str) -> float:
            size, unit = sizes.get(loop, 1), width if loop == lanes else 1
            last = ceil_div(size // unit, 2) * unit if size // unit >= LONG_BLOCK else size
            return round_up(kernel.extent(loop), last) / kernel.extent(loop)

        return prod(map(rounding, kernel.open_extents)) * live_share(sizes) / fewest

    return of_block
