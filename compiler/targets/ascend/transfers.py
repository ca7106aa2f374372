"""Copies between a padded window and a tile in the unified buffer.

Along each axis, a pad maps runs of padded elements to runs of its source: one run for the inside,
and further ones for the borders. A copy is a box for each choice of runs that meets the tile.

    source            a b c d
    reflect      c  b a b c d  c          runs:  c | b | a b c d | c
    circular     c  d a b c d  a          runs:  c d | a b c d | a

A pad copies each box from the source's side. Its backward copies each from the padded side, and
adds them up. Boxes go in row-major order, since a copy overwrites the rest of a row's last block.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from iree.compiler import ir

from padc.codegen.windows import Border, Window
from padc.dialects.dma import Mode
from padc.passes.support import edit, index
from padc.passes.support.index import Int
from padc.targets.ascend import chip, hivm

Allocator = Callable[[Sequence[int], ir.Type], ir.Value]


@dataclass(frozen=True)
class Tile:
    """A buffer whose axes are those of the output's tile, with size 1 where it is broadcast."""

    buffer: ir.Value
    window_axes: Sequence[int | None]  # for each of its axes, the window's, if the window has it


@dataclass(frozen=True)
class Span:
    """Along one axis: `count` elements of the tile from `first`, and where they start in memory."""

    first: Int
    count: Int
    in_memory: Int


Box = Sequence[Span]  # by the window's axes


@dataclass(frozen=True)
class Runs:
    """The runs of one axis, numbered in order. The source lies from 0 to `extent`."""

    extent: int
    low: int
    high: int
    mode: Mode  # that of the pad, also for its backward

    @staticmethod
    def of(border: Border, mode: Mode) -> "Runs":
        if mode.is_backward:
            extent = border.extent + border.low + border.high
            return Runs(extent, -border.low, -border.high, mode.adjoint)
        return Runs(border.extent, border.low, border.high, mode)

    @property
    def inside(self) -> range:
        """What a crop leaves of the source."""
        return range(max(-self.low, 0), self.extent + min(self.high, 0))

    @property
    def borders(self) -> tuple[range, range]:
        """The start of each run before and after the source. The step is the length of a run."""
        start, stop = -self.low, self.extent + self.high
        ends = (start, min(stop, 0)), (max(start, self.extent), stop)
        if not self.mode.reads_source:
            return range(0), range(0)
        is_one_run = self.mode == Mode.CIRCULAR
        before, after = (range(a, b, max(b - a, 1) if is_one_run else 1) for a, b in ends)
        return before, after

    def __len__(self) -> int:
        return 1 + sum(map(len, self.borders))

    def run(self, number: Int) -> tuple[Int, Int, Int]:
        """Where a run starts among the padded elements, where in the source, and its length."""
        (before, after), inside = self.borders, self.inside
        if len(self) == 1:
            return Int.of(inside.start), Int.of(inside.start), Int.of(len(inside))
        is_before, is_after = number < len(before), number >= len(before) + 1

        def pick(low: Int | int, middle: int, high: Int | int) -> Int:
            rest = index.choose(is_after, Int.of(high), Int.of(middle))
            return index.choose(is_before, Int.of(low), rest)

        past_the_end = number - (len(before) + 1)
        padded = pick(number + before.start, inside.start, past_the_end + after.start)
        # As in torch, what a crop leaves is what wraps round.
        period = inside if self.mode == Mode.CIRCULAR else range(self.extent)
        folded = index.fold_into_source(padded - period.start, Int.of(len(period)), self.mode)
        return padded, folded + period.start, pick(before.step, len(inside), after.step)


def span_of(window: Window, axis: int, number: Int) -> Span:
    """The part of a run that the window shows."""
    border, origin = window.borders[axis], window.origin[axis]
    size, step = window.shape[axis], window.steps[axis]
    is_backward = window.mode.is_backward
    if not border.pads and not (is_backward and (border.low or border.high)):
        return Span(Int(), Int.of(size), origin)
    runs = Runs.of(border, window.mode)
    padded, source, length = runs.run(number)
    shown, in_memory = (source + runs.low, padded + runs.low) if is_backward else (padded, source)
    distance = shown - origin
    first = index.count_before(distance, step, size) if may_start_late(runs, window) else Int()
    end = index.count_before(distance + length, step, size)
    return Span(first, end - first, in_memory + first * step - distance)


def may_start_late(runs: Runs, window: Window) -> bool:
    """Whether a run can start after the window's first element."""
    return len(runs) > 1 or (runs.low < 0 if window.mode.is_backward else runs.low > 0)


def for_each_box(window: Window, body: Callable[[Box], None], box: Box = ()) -> None:
    """Emit `body` for each box that holds an element."""
    if (axis := len(box)) == len(window.shape):
        return body(box)

    def visit(at: dict[int, Int]) -> None:
        span = span_of(window, axis, at[axis])
        if (is_occupied := span.count >= 1) is not False:
            with index.when(is_occupied):
                for_each_box(window, body, [*box, span])

    index.for_each({axis: range(len(Runs.of(window.borders[axis], window.mode)))}, visit)


def place_in(tile: Tile, box: Box) -> tuple[list[Int], list[Int]]:
    """The offsets and sizes of `box`, along the axes of `tile`."""
    spans = [Span(Int(), Int.of(1), Int()) if a is None else box[a] for a in tile.window_axes]
    return [span.first for span in spans], [span.count for span in spans]


def in_memory(window: Window, tile: Tile, box: Box) -> ir.Value:
    """The view of `box` in global memory, with the axes of `tile`."""
    source, strides = window.source, [1]
    for axis, size in reversed(list(zip(tile.window_axes, [*tile.buffer.type.shape[1:], 1]))):
        strides.append(
            strides[-1] * size if axis is None else source.strides[axis] * window.steps[axis]
        )
    address = source.address([span.in_memory for span in box])
    return hivm.global_view(source.memory, address, place_in(tile, box)[1], strides[:0:-1])


def copy_in(window: Window, tile: Tile, allocate: Allocator) -> None:
    """What lies past the end of the result is left as it is: no later op mixes elements."""
    if window.mode.is_backward:
        return add_up(window, tile, allocate)
    fill = None
    if window.mode == Mode.CONSTANT and any(max(b.low, b.high) > 0 for b in window.borders):
        fill = edit.zero(window.element) if window.fill is None else window.fill
        hivm.broadcast(fill, tile.buffer)

    def load(box: Box) -> None:
        target = hivm.subview(tile.buffer, *place_in(tile, box))
        hivm.load(in_memory(window, tile, box), target, fill)

    for_each_box(window, load)


def copy_out(tile: Tile, window: Window) -> None:
    def store(box: Box) -> None:
        hivm.store(hivm.subview(tile.buffer, *place_in(tile, box)), in_memory(window, tile, box))

    for_each_box(window, store)


def add_up(window: Window, tile: Tile, allocate: Allocator) -> None:
    """The backward of a pad: the sum of the boxes, in f32 and in the order that torch adds them."""
    shape, element = tile.buffer.type.shape, window.element
    wide, block = edit.accumulator_type(element), chip.BLOCK_BYTES // window.source.itemsize
    staged = allocate(shape, element)
    widened, accumulator = (
        (staged, tile.buffer) if wide == element else (allocate(shape, wide), allocate(shape, wide))
    )
    hivm.broadcast(edit.zero(wide), accumulator)

    def add(box: Box) -> None:
        offsets, sizes = place_in(tile, box)
        # A vector op must start where a block does, so zeros go before each row of the box.
        lead = offsets[-1] % block
        aligned = [*offsets[:-1], offsets[-1] - lead]
        if (has_lead := lead >= 1) is not False:
            with index.when(has_lead):
                zeros = hivm.subview(staged, aligned, [*sizes[:-1], lead])
                hivm.broadcast(edit.zero(element), zeros)
        hivm.load(in_memory(window, tile, box), hivm.subview(staged, offsets, sizes))
        loaded, term, total = (
            hivm.subview(buffer, aligned, [*sizes[:-1], sizes[-1] + lead])
            for buffer in (staged, widened, accumulator)
        )
        if wide != element:
            hivm.elementwise("vcast", [loaded], term)
        hivm.elementwise("vadd", [total, term], total)

    for_each_box(window, add)
    if wide != element:
        hivm.elementwise("vcast", [accumulator], tile.buffer)
