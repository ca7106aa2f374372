"""Copies between a window and L1. The engine moves the data, and its core stores the border."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir

from padc.codegen.memory import Buffer
from padc.codegen.windows import Window
from padc.dialects import dma
from padc.passes.support import index
from padc.passes.support.index import Int
from padc.targets.snitch import instructions

Span = tuple[Int, Int]  # the first element along an axis, and the one after the last


@dataclass(frozen=True)
class Loop:
    """An axis of a transfer. The strides are in bytes."""

    trips: Int
    most: int
    source: int
    target: int


def copy_in(window: Window, tile: Buffer) -> None:
    whole = [(Int(), Int.of(size)) for size in window.shape]
    if window.mode.is_backward or any(border.interior for border in window.borders):
        return fill(window, tile, whole)  # No box of it is a plain copy.
    box = inside(window)
    move(box, window.shape, *corners(window, tile, box))
    for axis, (first, end) in enumerate(box if window.mode != dma.Mode.POISON else ()):
        for slab in (whole[axis][0], first), (end, whole[axis][1]):
            if slab[0].variable is not None or slab[1].variable is not None or slab[0] < slab[1]:
                fill(window, tile, [*box[:axis], slab, *whole[axis + 1 :]])


def copy_out(tile: Buffer, window: Window) -> None:
    box = inside(window)
    move(box, window.shape, *reversed(corners(window, tile, box)))


def inside(window: Window) -> list[Span]:
    """The elements of the window that lie in its source."""
    box = []
    for border, origin, size, step in zip(
        window.borders, window.origin, window.shape, window.steps
    ):
        first = index.count_before(origin * -1, step, size) if border.low > 0 else Int()
        ends = max(border.high, border.tail) > 0
        end = index.count_before(origin * -1 + border.end, step, size) if ends else Int.of(size)
        box.append((first, end))
    return box


def corners(window: Window, tile: Buffer, box: Sequence[Span]) -> tuple[Buffer, Buffer]:
    """The source and the tile, both seen from the first element of `box`."""
    first = [start for start, _ in box]
    far = window.source.part(window.in_source(first), window.shape, window.steps)
    return far, tile.part(first, tile.shape, [1] * len(box))


def for_each(span: Span, body: Callable[[Int], None]) -> None:
    def step(i: Int, carried: list[ir.Value]) -> list[ir.Value]:
        body(i)
        return carried

    index.loop(*span, 1, [], step)


def fill(window: Window, tile: Buffer, box: Sequence[Span], at: Sequence[Int] = ()) -> None:
    """Store what the window shows in `box`, element by element."""
    if len(at) < len(box):
        for_each(box[len(at)], lambda i: fill(window, tile, box, [*at, i]))
    elif window.mode.reads_source or any(border.interior for border in window.borders):
        tile.store(window.load(at), at)
    else:
        tile.store(instructions.opaque(window.outside(window.in_source(at))), at)


def move(box: Sequence[Span], shape: Sequence[int], source: Buffer, target: Buffer) -> None:
    """Copy `box` by transfers of rows of bytes.

    The contiguous axes make a row, the longest other axis counts the rows, and the rest are loops.
    """
    size, trips = source.itemsize, [end - first for first, end in box]
    occupied = index.all_of(*(count >= 1 for count in trips))
    if occupied is False:
        return
    strides = ([stride * size for stride in buffer.strides] for buffer in (source, target))
    run, *loops = joined([*map(Loop, trips, shape, *strides), Loop(Int.of(size), size, 1, 1)])
    loops.sort(key=lambda loop: loop.most)

    def start(outer: Sequence[Loop], origin: Int, goal: Int) -> None:
        if not outer:
            return instructions.start_transfer(origin, goal, run.trips, has_rows=bool(loops))
        loop, *rest = outer
        span = Int(), loop.trips
        for_each(span, lambda i: start(rest, origin + i * loop.source, goal + i * loop.target))

    with index.when(occupied):
        if loops:
            instructions.set_rows(loops[-1].trips, loops[-1].source, loops[-1].target)
        start(loops[:-1], instructions.address(source), instructions.address(target))


def joined(loops: Sequence[Loop]) -> list[Loop]:
    """The loops from the innermost. Two are merged if they are contiguous in both buffers."""
    found: list[Loop] = []
    *outer, one_element = loops
    for loop in [one_element, *sorted(outer, key=lambda loop: min(loop.source, loop.target))]:
        for number, inner in enumerate(found):
            whole = inner.trips.variable is None and inner.trips.offset == inner.most
            follows = inner.source * inner.most, inner.target * inner.most
            if whole and (loop.source, loop.target) == follows:
                trips, most = loop.trips * inner.most, loop.most * inner.most
                found[number] = replace(inner, trips=trips, most=most)
                break
        else:
            found += [loop] * (loop.most > 1 or loop is one_element)
    return found
