"""What the cost models of the CPU's two products share."""

from padc.passes.support.kernel import Kernel, ceil_div
from padc.targets.search import divisors

FMA_LATENCY = 8  # the accumulators that must be in flight to keep two units with four stages busy
LANE_SUM_CYCLES = 10  # to add up the lanes of a vector
FIRST_LEVEL_BYTES = 24 * 1024  # what a tile may count on in the processor's first-level cache
LINE = 64  # the bytes of a cache line
FAR_LINE_CYCLES = 2.5  # to fetch one from beyond the core's own cache
# The cycles to start a tile, a step of its reduction and a run of memory, and to move one element.
TILE_CYCLES, STEP_CYCLES, RUN_CYCLES, ELEMENT_CYCLES = 400, 30, 15, 3


def panel_tiles(kernel: Kernel, panel: int) -> list[int]:
    """The tiles of output channels that divide a filter's panels evenly."""
    counts = divisors(ceil_div(kernel.extent("k"), panel))
    return [count * panel for count in counts if count * panel <= 1024]
