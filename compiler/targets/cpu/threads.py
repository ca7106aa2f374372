"""What sharing a kernel's tiles among threads adds to its estimate."""

from padc.passes.support.kernel import Kernel, Sizes, ceil_div
from padc.targets.cpu.costs import LINE
from padc.targets.search import trips

# A kernel for a few threads serves any such count. These are how much each matters.
FEW_THREADS = {1: 0.4, 2: 0.4, 4: 0.14, 8: 0.05, 16: 0.01}
SHARED_LINE_CYCLES = 10  # for one of many threads to fetch a line from the cache that they share


def shared(kernel: Kernel, tile: Sizes, filters_outer: bool, cycles: float) -> float:
    """The `cycles` of one thread alone, with those in which threads are idle or wait for memory."""
    tiles = trips(kernel, tile, kernel.parallel)

    def imbalance(threads: int) -> float:
        return ceil_div(tiles, threads) * threads / tiles

    if not kernel.threads:
        return cycles * sum(weight * imbalance(n) for n, weight in FEW_THREADS.items())
    fetching = bytes_of_a_thread(kernel, tile, filters_outer) / LINE * SHARED_LINE_CYCLES
    return cycles * imbalance(kernel.threads) + fetching * kernel.threads


def takes_filters_first(kernel: Kernel, tile: Sizes, for_few_threads: bool) -> bool:
    """Whether the loops over filters should be outside those over pixels."""
    if not kernel.threads:
        return for_few_threads
    return bytes_of_a_thread(kernel, tile, True) < bytes_of_a_thread(kernel, tile, False)


def bytes_of_a_thread(kernel: Kernel, tile: Sizes, filters_outer: bool) -> float:
    """Of the image and the filter, in the run of successive tiles that each thread takes."""
    pixels = trips(kernel, tile, kernel.pixels)
    filters = trips(kernel, tile, kernel.parallel) // pixels
    run, inner = ceil_div(pixels * filters, kernel.threads), pixels if filters_outer else filters
    met = ceil_div(run, inner), min(run, inner)
    filters_met, pixels_met = met if filters_outer else reversed(met)
    covered = {**tile, **{loop: kernel.extent(loop) for loop in kernel.reduced}}
    image, weights = (
        x.elements(covered) * x.itemsize if x else 0 for x in (kernel.image, kernel.filter)
    )
    groups_met = ceil_div(filters_met, trips(kernel, tile, ["k"]))
    return image * pixels_met * groups_met + weights * filters_met
