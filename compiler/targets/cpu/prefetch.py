"""Fetching the next panel of a packed filter, little by little, while this one is multiplied.

A panel is read from main memory in one burst and then many times from the cache, so the processor's
own prefetcher would leave that burst in the open.
"""

from collections.abc import Callable
from math import prod

from iree.compiler.dialects import memref

from padc.codegen import blocks
from padc.codegen.blocks import At, Generic
from padc.codegen.memory import Buffer
from padc.passes.support import index
from padc.passes.support.index import Int
from padc.passes.support.kernel import PANELS, ceil_div, is_reduction
from padc.passes.support.tiling import Tiling

NEAR_BYTES = 128 << 10
SECOND_LEVEL = 2  # of LLVM's hints of locality


def panel_cells(product: Generic) -> int:
    """0 for a filter that is not in panels, or that is small enough to stay in the cache."""
    weights = product.inputs[1]
    if not weights or not isinstance(weights.memory, Buffer) or {PANELS: 1} not in weights.axes:
        return 0
    is_far = weights.memory.memory.type.shape[0] * weights.memory.itemsize > NEAR_BYTES
    return is_far * weights.memory.strides[list(weights.axes).index({PANELS: 1})]


def for_block(product: Generic, tiling: Tiling, origin: At) -> Callable[[At], None] | None:
    """What each step of the register block at `origin` does: fetch its share of the next panel."""
    if not (cells := panel_cells(product)):
        return None
    loops = {loop: range(0, n, tiling.block.get(loop, 1)) for loop, n in product.op.extents.items()}
    pixels = {loop: span for loop, span in loops.items() if loop[0] == "p"}
    rows = {loop: range(span.stop) for loop, span in loops.items() if is_reduction(loop)}
    sharing = min(prod(map(len, pixels.values())), tiling.panel)
    share = ceil_div(tiling.panel, sharing)  # cells, for each row that the block reads
    first = index.ravel(origin, pixels) % sharing * (cells // tiling.panel * share)
    here = blocks.shifted(product, origin)
    return lambda at: from_next_panel(here, first + index.ravel(at, rows) * share)


def from_next_panel(product: Generic, cell: Int) -> None:
    """`product` starts at a panel. Past the filter's end this does no harm."""
    weights = product.inputs[1]
    assert weights and isinstance(weights.memory, Buffer)
    address = weights.memory.offset + cell + panel_cells(product)
    memref.prefetch(weights.memory.memory, [address.value], False, SECOND_LEVEL, True)
