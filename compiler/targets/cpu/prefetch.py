"""Fetching the next panel of a packed filter, little by little, while this one is multiplied.

A panel is read from main memory in one burst and then many times from the cache, so the processor's
own prefetcher would leave that burst in the open.
"""

from collections.abc import Callable
from math import prod
from typing import Any

from iree.compiler.dialects import memref

from padc.codegen import blocks
from padc.codegen.blocks import At, Generic
from padc.codegen.memory import Buffer
from padc.codegen.windows import Operand, Window
from padc.passes.support import index, shapes
from padc.passes.support.index import Int
from padc.passes.support.kernel import PANELS, ceil_div, is_reduction
from padc.passes.support.tiling import Tiling
from padc.targets.cpu import live_tiles
from padc.targets.cpu.costs import LINE

NEAR_BYTES = 128 << 10
MOST_LINES = 32  # that are fetched at once
SECOND_LEVEL = 2  # of LLVM's hints of locality


def panel_elements(weights: Operand | None) -> int:
    """0 for a filter that is not in panels, or that is small enough to stay in the cache."""
    if not weights or not isinstance(weights.memory, Buffer) or {PANELS: 1} not in weights.axes:
        return 0
    is_far = weights.memory.memory.type.shape[0] * weights.memory.itemsize > NEAR_BYTES
    return is_far * weights.memory.strides[list(weights.axes).index({PANELS: 1})]


def for_block(
    product: Generic, tiling: Tiling, origin: At, live: live_tiles.Live
) -> Callable[[At], None] | None:
    """What each step of the register block at `origin` does: fetch its share of the next panel.

    The blocks that have `live` trips share it out.
    """
    if not (elements := panel_elements(product.inputs[1])):
        return None
    loops = {loop: range(0, n, tiling.block.get(loop, 1)) for loop, n in product.op.extents.items()}
    pixels = {loop: span for loop, span in loops.items() if loop[0] == "p"}
    rows = {loop: range(span.stop) for loop, span in loops.items() if is_reduction(loop)}
    counts = {loop: Int.of(len(span)) for loop, span in pixels.items()}
    counts |= {n: x for n, x in live_tiles.in_blocks(live, tiling.block).items() if n in pixels}
    number, count = Int(), 1
    for loop, span in pixels.items():
        size: Any = shapes.read(counts[loop].mixed)
        number, count = number * size + origin[loop] // span.step, count * size
    sharing = shapes.read(index.least(count, tiling.panel).mixed)
    share = shapes.read((Int.of(sharing + tiling.panel - 1) // sharing).mixed)  # for each row read
    first = number % sharing * (elements // tiling.panel) * share
    here = blocks.shifted(product, origin).inputs[1]
    return lambda at: from_next_panel(here, first + index.ravel(at, rows) * share)


def for_next_tile(
    product: Generic, tiling: Tiling, origin: At, direction: Int
) -> Callable[[At], None] | None:
    """In a step loop, what fetches a block's share of the next tile, which lies in `direction`."""
    weights = product.inputs[1] and product.inputs[1].memory
    size = tiling.block.get("p0", 1)
    sharing = ceil_div(tiling.size("p0"), size)
    if not isinstance(weights, Buffer) or not tiling.packed or sharing == 1:
        return None
    if weights.memory.type.shape[0] * weights.itemsize <= NEAR_BYTES:
        return None
    elements, line, depth = prod(weights.shape), LINE // weights.itemsize, tiling.size("c")
    share = ceil_div(elements, depth * sharing)  # for each channel that a block reads
    first = weights.offset + direction * elements + origin["p0"] // size * (share * depth)

    def fetch(at: At) -> None:
        for offset in range(0, share, line):
            address = first + at.get("c", Int()) * share + offset
            memref.prefetch(weights.memory, [address.value], False, SECOND_LEVEL, True)

    return fetch


def epilogue_operands(epilogue: Generic, tiling: Tiling) -> None:
    """Fetch what a register block's epilogue loads and stores, while the block is multiplied."""
    for operand in filter(None, [*epilogue.inputs, epilogue.output]):
        for element in blocks.block_vectors(epilogue.op.loops, tiling):
            source, at = operand.memory, operand.coordinates(element)
            if isinstance(source, Window):  # A fetch from past its edges does no harm.
                at = source.in_source(at)
                source = source.source
            memref.prefetch(source.memory, [source.address(at).value], False, SECOND_LEVEL, True)


def share_of_next_panel(weights: Operand | None, turn: Int, turns: int) -> None:
    """Fetch the part of the next panel that falls to `turn`, out of `turns`."""
    if weights and isinstance(weights.memory, Buffer):
        line = LINE // weights.memory.itemsize
        lines = ceil_div(panel_elements(weights), line * turns)
        for number in range(min(lines, MOST_LINES)):
            from_next_panel(weights, (turn * lines + number) * line)


def from_next_panel(weights: Operand | None, element: Int) -> None:
    """`weights` starts at a panel. Past the filter's end this does no harm."""
    assert weights and isinstance(weights.memory, Buffer)
    address = weights.memory.offset + element + panel_elements(weights)
    memref.prefetch(weights.memory.memory, [address.value], False, SECOND_LEVEL, True)
