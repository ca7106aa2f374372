"""The part of a tile that lies inside a result of open size.

A tile is chosen for a likely size, so at another size most of the last one may lie past the end.
The loops over a tile then stop after its *live* trips.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from padc.codegen.windows import Border, Operand, Window
from padc.passes.support import index, maps, shapes
from padc.passes.support.index import Int, Key, Span
from padc.passes.support.kernel import Sizes, ceil_div
from padc.passes.support.symbolic import is_open

Live = Mapping[str, Int]  # A loop that it lacks has all its trips.
LONG_BLOCK = 8  # trips, or vectors


def trips(output: Operand | None, *, static: bool = False) -> Live:
    """The live trips of the tile that `output` stores: of open loops, or `static` ones too."""
    if output is None or not isinstance(window := output.memory, Window):
        return {}
    return {
        loop: along(window, axis)
        for axis, terms in enumerate(output.axes)
        if window.shape[axis] > 1 and (static or is_open(window.borders[axis].extent))
        for loop in terms
        if terms == {loop: 1}
    }


def along(window: Window, axis: int) -> Int:
    """How many elements of `window` come before the end of its source."""
    return index.least(window.origin[axis] * -1 + window.borders[axis].extent, window.shape[axis])


def unguarded(operand: Operand, output: Operand) -> Operand:
    """`operand` as the live trips see it: with no padding where it is as long as `output`."""
    window, whole = operand.memory, output.memory
    if not (isinstance(window, Window) and isinstance(whole, Window)):
        return operand
    ends = list(zip(output.axes, (border.extent for border in whole.borders)))
    borders = [
        Border(border.extent, 0, 0, 0)
        if (terms, border.extent) in ends and not (border.low or border.interior)
        else border
        for terms, border in zip(operand.axes, window.borders)
    ]
    return replace(operand, memory=replace(window, borders=borders).simplified())


def cut(ranges: Mapping[Key, range], live: Mapping[Key, Int]) -> dict[Key, range | Span]:
    """`ranges`, each of which ends with its live trips."""
    return {
        key: Span(Int.of(whole.start), index.least(live[key], whole.stop), whole.step)
        if key in live
        else whole
        for key, whole in ranges.items()
    }


def cover(starts: range, live: Int | None, width: int, body: Callable[[Int, int], None]) -> None:
    """Call `body` with the start and the size of each register block that has a `live` trip.

    A long block has a version of half its size, for the last trips. Sizes are multiples of `width`.
    """
    size, vectors = starts.step, starts.step // width
    half = ceil_div(vectors, 2) * width if live and vectors >= LONG_BLOCK else 0
    ends = {0: live - half} if live else {}
    index.for_each(cut({0: starts}, ends), lambda at: body(at[0], size))
    if live and half:
        last = (live + (size - half - 1)) // size * size
        with index.when(last < index.least(live, starts.stop)):
            body(last, half)


def in_blocks(live: Live, block: Sizes) -> Live:
    """How many blocks cover the live trips of each loop."""
    return {n: (count + (block.get(n, 1) - 1)) // block.get(n, 1) for n, count in live.items()}


def elements_read(
    axes: Sequence[maps.Terms], extents: Sizes, live: Live, block: Sizes
) -> dict[int, Int]:
    """How far the blocks that have a live trip read along the `axes` of an operand's tile."""
    last = {n: Int.of(extent - 1) for n, extent in extents.items()}
    last |= {n: count * block.get(n, 1) - 1 for n, count in in_blocks(live, block).items()}
    return {
        axis: maps.evaluate(terms, last) + 1
        for axis, terms in enumerate(axes)
        if terms.keys() & live.keys()
    }


def without_gaps(planes: Operand, patches: Live) -> Operand:
    """Winograd's `planes`, with the live `patches` in their first rows."""
    memory = planes.memory
    assert not isinstance(memory, Window)
    strides = list(memory.strides)
    for axis in reversed(range(1, len(strides) - 2)):
        (inner,) = planes.axes[axis + 1]
        size = shapes.read(patches[inner].value) if inner in patches else memory.shape[axis + 1]
        strides[axis] = strides[axis + 1] * size  # type: ignore[assignment]
    return replace(planes, memory=replace(memory, strides=strides))
