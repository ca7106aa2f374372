"""The blocks of accumulators that AMX can take, and how long it computes on them."""

from collections.abc import Iterator
from math import prod

from padc.passes.graph import words
from padc.passes.support import edit
from padc.passes.support.kernel import Kernel, Sizes, ceil_div, divisors
from padc.passes.support.tiling import l1_order
from padc.targets.cpu import live_taps
from padc.targets.cpu.amx.registers import EDGE, PRODUCTS
from padc.targets.search import combinations, trips

PRODUCT = "amx"
LATENCY = 40  # the cycles from one product to the next on the same accumulators
ROW_CYCLES = 1.5  # to load one row of a factor, some of which are in the second-level cache
BLOCK_CYCLES = 120  # from a block's last product until its accumulators can be read as vectors
VECTOR_CYCLES = 3  # for each of those to pass through memory


def scored(kernel: Kernel) -> Iterator[tuple[float, Sizes]]:
    """Each block, after the cycles of all the kernel's products with it."""
    if not suits(kernel):
        return
    steps = deepest_step(kernel)
    depth, live_share = prod(steps.values()), live_taps.share(kernel)
    for pixels in pixel_blocks(kernel):
        for columns in range(1, min(ceil_div(kernel.extent("k"), EDGE), 2) + 1):
            sizes, rows = {**pixels, "k": columns * EDGE, **steps}, prod(pixels.values())
            step = max(rows * columns, (rows + columns * depth) * ROW_CYCLES, LATENCY)
            block = trips(kernel, sizes, kernel.reduced) * step * live_share(sizes)
            block += BLOCK_CYCLES + rows * columns * VECTOR_CYCLES
            yield trips(kernel, sizes, kernel.parallel) * block, sizes


def suits(kernel: Kernel) -> bool:
    return (
        words.read_dot(kernel.reduction.body) in PRODUCTS
        and kernel.constant_filter
        and bool(kernel.pixels)
        and all(kernel.image.axes)  # An image with an axis of no loop is never copied.
        and "k" in kernel.extents
        and edit.is_zero(edit.constant_fill(kernel.reduction.output[0]))
    )


def pixel_blocks(kernel: Kernel) -> Iterator[Sizes]:
    """A register's rows lie along the last pixel loop. A second one follows, or lies below."""
    *outer, last = kernel.pixels
    rows = range(1, min(kernel.extent(last), EDGE) + 1)
    yield from combinations({last: rows, **dict.fromkeys(outer[-1:], (1, 2))})
    yield from ({last: 2 * n} for n in rows if EDGE < 2 * n <= kernel.extent(last) + 1)


def deepest_step(kernel: Kernel) -> Sizes:
    """The words that one instruction adds up: channels, and with few of those taps too."""
    channels = kernel.extent("c")
    exact = largest_divisor(channels, EDGE)
    is_fewest = channels // exact == ceil_div(channels, EDGE)  # Otherwise zeros fill the last step.
    steps = {"c": exact if is_fewest else EDGE} if channels > 1 else {}
    axes = kernel.image.axes
    in_l1 = [axes[axis] for axis in l1_order(axes, "k") if "c" not in axes[axis]]
    for tap in kernel.taps[-1:]:
        is_adjacent = in_l1[-1].get(tap) == 1 and kernel.image.stride(tap) == channels
        if channels < EDGE and is_adjacent:
            steps[tap] = largest_divisor(kernel.extent(tap), EDGE // channels)
    return steps


def largest_divisor(number: int, most: int) -> int:
    return max(n for n in divisors(number) if n <= most)
