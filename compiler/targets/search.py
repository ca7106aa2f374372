"""Small tools for the cost models."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import ceil, prod

from padc.passes.support.kernel import Kernel, Sizes, ceil_div
from padc.passes.support.kernel import divisors as divisors

OTHER_SIZES = 0.25, 4  # as a share of the example's pixels


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def even_split(extent: int, most: int, multiple: int = 1) -> int:
    """The smallest tile, a `multiple`, that covers `extent` in as few tiles as `most` would."""
    tiles = ceil_div(extent, max(most // multiple, 1) * multiple)
    return round_up(ceil_div(extent, tiles), multiple)


def combinations(choices: Mapping[str, Iterable[int]]) -> Iterator[dict[str, int]]:
    for sizes in product(*choices.values()):
        yield dict(zip(choices, sizes))


def trips(kernel: Kernel, tile: Sizes, loops: Sequence[str]) -> int:
    """How many tiles cover `loops`."""
    return prod(ceil_div(kernel.extent(loop), tile.get(loop, 1)) for loop in loops)


def volume(sizes: Sizes, loops: Sequence[str]) -> int:
    return prod(sizes.get(loop, 1) for loop in loops)


def at_usual_sizes(kernel: Kernel) -> list[Kernel]:
    """`kernel` at the example's size. With open pixels, one tiling serves `OTHER_SIZES` too."""
    loops = list(kernel.open_extents) if kernel.has_static_filter else []

    def resized(scale: float) -> Kernel:
        factor = scale ** (1 / len(loops))
        extents = {loop: ceil(kernel.extent(loop) * factor) for loop in loops}
        return replace(kernel, extents={**kernel.extents, **extents})

    return [kernel, *map(resized, OTHER_SIZES if loops else ())]
