"""Loads and stores of vectors through padded windows, and operands that are addressed by loops.

A vector that straddles the edge of a window is masked, or else moved element by element.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from padc.codegen import unrolled_sums
from padc.codegen.memory import SCALAR, Buffer, Coordinates, Lanes
from padc.dialects import dma
from padc.passes.graph import adjoint
from padc.passes.support import edit, index, maps
from padc.passes.support.index import Condition, Int


@dataclass(frozen=True)
class Border:
    """The padding of one axis of a window's source, in source coordinates.

    Source coordinates count the interior padding too: index `i` is at `i * (interior + 1)`.
    """

    extent: int
    low: int
    high: int
    tail: int
    interior: int = 0

    @property
    def end(self) -> int:
        """The first element past the source, or past what a crop leaves of it."""
        return self.extent + min(self.high, 0)

    @property
    def pads(self) -> bool:
        return max(self.low, self.high, self.tail, self.interior) > 0

    def holds(self, at: Int) -> Condition:
        return index.all_of(
            self.low <= 0 or at >= 0,
            max(self.high, self.tail) <= 0 or at < self.end,
            at % (self.interior + 1) < 1,
        )

    def before_tail(self, at: Int) -> Condition:
        return not self.tail or at < self.extent + self.high


@dataclass(frozen=True)
class Window:
    """A strided box of a padded buffer: what `dma.window` stands for.

    `origin` is in source coordinates, so it may be negative. `masks` tells whether the target has
    masked loads and stores.
    """

    source: Buffer
    borders: Sequence[Border]
    mode: dma.Mode
    fill: ir.Value | None  # None is zero
    origin: Coordinates
    shape: Sequence[int]
    steps: Sequence[int]
    masks: bool

    @property
    def element(self) -> ir.Type:
        return self.source.element

    def simplified(self) -> "Buffer | Window":
        if self.mode.is_backward or any(border.pads for border in self.borders):
            return self
        return self.unguarded()

    def unguarded(self) -> Buffer:
        """The same place in the source, for elements that are known to lie inside it."""
        return self.source.part(self.origin, self.shape, self.steps)

    def part(self, offsets: Coordinates, sizes: Sequence[int], steps: Sequence[int]) -> "Window":
        steps = [outer * inner for outer, inner in zip(self.steps, steps)]
        return replace(self, origin=self.in_source(offsets), shape=sizes, steps=steps)

    def is_inside(self) -> Condition:
        """Whether this part of the window is all elements of a source with no interior padding."""
        last = self.in_source([Int.of(size - 1) for size in self.shape])
        return index.all_of(*map(Border.holds, [*self.borders] * 2, [*self.origin, *last]))

    def in_source(self, at: Coordinates) -> list[Int]:
        return [first + i * step for first, i, step in zip(self.origin, at, self.steps)]

    def locate(self, at: Coordinates, skip: int | None = None) -> tuple[list[Int], Condition]:
        """Which element shows at the source coordinates `at`, and whether there is one."""
        place, found = [], []
        for axis, (i, border) in enumerate(zip(at, self.borders)):
            if axis == skip:
                pass
            elif self.mode.reads_source and (border.low or border.high):
                found.append(border.before_tail(i))
                i = index.fold_into_source(i, Int.of(border.extent), self.mode)
            else:
                found.append(border.holds(i))
                i //= border.interior + 1
            place.append(i)
        return place, index.all_of(*found)

    def outside(self, at: Coordinates) -> ir.Value:
        """The value at the source coordinates `at`, where no source element shows."""
        zero = edit.zero(self.element)
        if self.fill is None:
            return zero
        filled = index.all_of(*map(Border.before_tail, self.borders, at))
        return (
            self.fill if filled is True else arith.select(index.as_value(filled), self.fill, zero)
        )

    def is_uniform(self, at: Coordinates, lanes: Lanes) -> bool:
        """Whether the lanes from the source coordinates `at` cannot straddle an edge."""
        if lanes.width == 1 or not self.borders[lanes.axis].pads:
            return True
        border = self.borders[lanes.axis]
        if (
            lanes.step > 1
            or border.interior
            or (self.mode.reads_source and (border.low or border.high))
        ):
            return False
        edges = at[lanes.axis].divisor, border.end, border.extent + border.high
        return all(edge % lanes.width == 0 for edge in edges)

    def in_source_lanes(self, lanes: Lanes) -> Lanes:
        return (
            lanes if lanes.width == 1 else replace(lanes, step=lanes.step * self.steps[lanes.axis])
        )

    def load(self, at: Coordinates, lanes: Lanes = SCALAR) -> ir.Value:
        first, run = self.in_source(at), self.in_source_lanes(lanes)
        kind = lanes.kind(self.element)
        if self.mode.is_backward:
            return self.load_backward(at, lanes)

        def either(found: Condition, place: Coordinates, rest: Callable[[], ir.Value]) -> ir.Value:
            inside = lambda: [self.source.load(place, run)]  # noqa: E731
            return index.branch(found, [kind], inside, lambda: [rest()])[0]

        if self.is_uniform(first, run):
            place, found = self.locate(first)
            if not self.source.is_stored and not isinstance(found, bool):
                # Under a branch, a prologue would wait for each load before it started the next.
                pairs = zip(place, self.borders)
                safe = [index.choose(found, i, Int()) if edge.pads else i for i, edge in pairs]
                outside = edit.splat(self.outside(first), lanes.width)
                return arith.select(found, self.source.load(safe, run), outside)
            return either(found, place, lambda: edit.splat(self.outside(first), lanes.width))
        place, found = self.locate(first, skip=run.axis)
        if self.takes_mask(run):
            address, mask = self.source.address(place).value, self.mask(first, run, found)
            outside = edit.splat(self.outside(first), lanes.width)
            return vector.maskedload(kind, self.source.memory, [address], mask, outside)
        whole = index.all_of(found, self.holds_all(first, run))
        return either(whole, place, lambda: lanes.gather(at, self.load))

    def load_backward(self, at: Coordinates, lanes: Lanes) -> ir.Value:
        """Load from the backward of a pad. Away from the edges that is one plain load."""
        first, run = self.in_source(at), self.in_source_lanes(lanes)
        last, kind = run.at(first, run.width - 1), lanes.kind(self.element)
        axes = [
            adjoint.PaddedAxis(Int.of(b.extent), -b.low, -b.high, self.mode.adjoint)
            if b.low or b.high
            else None
            for b in self.borders
        ]
        place, last_place = ([i + b.low for i, b in zip(c, self.borders)] for c in (first, last))
        plain = [axis is None or axis.is_plain(i, j) for axis, i, j in zip(axes, place, last_place)]
        inside = index.all_of(*map(Border.before_tail, self.borders, last))

        def either(condition: Condition, *cases: Callable[[], ir.Value]) -> ir.Value:
            return index.branch(condition, [kind], lambda: [cases[0]()], lambda: [cases[1]()])[0]

        # With no tail along the lanes, or one that starts between vectors, all lanes agree.
        edge = self.borders[run.axis]
        whole = run.step == 1 and (edge.extent + edge.low + edge.high) % run.width == 0
        if whole and unrolled_sums.can_unroll(axes, place, run.axis, run.width):

            def load(place: Coordinates, width: int) -> ir.Value:
                return self.source.load(place, replace(run, width=width))

            unrolled = partial(
                unrolled_sums.sum_unrolled, axes, place, run.axis, run.width, load, self.element
            )
            return either(inside, unrolled, lambda: edit.splat(edit.zero(self.element), run.width))

        def add_up(axes: Sequence[adjoint.PaddedAxis | None], place: Coordinates) -> ir.Value:
            return adjoint.sum_filled(axes, place, lambda c: self.source.load(c, run), kind)

        def at_an_edge() -> ir.Value:
            if lanes.width == 1:
                return either(inside, lambda: add_up(axes, place), lambda: edit.zero(kind))
            # Lanes that are plain along their own axis are added up together.
            others = [None if n == run.axis else axis for n, axis in enumerate(axes)]
            start = [first[n] if n == run.axis else i for n, i in enumerate(place)]
            together = index.all_of(inside, plain[run.axis])
            return either(
                together, lambda: add_up(others, start), lambda: lanes.gather(at, self.load)
            )

        return either(
            index.all_of(inside, *plain), lambda: self.source.load(first, run), at_an_edge
        )

    def store(self, value: ir.Value, at: Coordinates, lanes: Lanes = SCALAR) -> None:
        first, run = self.in_source(at), self.in_source_lanes(lanes)
        uniform = self.is_uniform(first, run)
        place, found = self.locate(first, skip=None if uniform else run.axis)
        if uniform:
            with index.when(found):
                self.source.store(value, place, run)
        elif self.takes_mask(run):
            address, mask = self.source.address(place).value, self.mask(first, run, found)
            vector.maskedstore(self.source.memory, [address], mask, value)
        else:
            whole = index.all_of(found, self.holds_all(first, run))
            index.either(
                whole,
                lambda: self.source.store(value, place, run),
                lambda: lanes.scatter(value, at, self.store),
            )

    def holds_all(self, at: Coordinates, lanes: Lanes) -> Condition:
        border, last = self.borders[lanes.axis], lanes.at(at, lanes.width - 1)
        if border.interior:
            return False
        return index.all_of(border.holds(at[lanes.axis]), border.holds(last[lanes.axis]))

    def takes_mask(self, lanes: Lanes) -> bool:
        border = self.borders[lanes.axis]
        folds = self.mode.reads_source and (border.low or border.high)
        two_values = self.fill is not None and border.tail
        simple = not (folds or two_values or border.interior)
        return self.masks and self.source.is_stored and self.source.is_run(lanes) and simple

    def mask(self, at: Coordinates, lanes: Lanes, found: Condition) -> ir.Value:
        """The lanes that lie in the source; none, unless the other axes are `found`."""
        first, border = at[lanes.axis], self.borders[lanes.axis]
        kind = ir.VectorType.get([lanes.width], ir.IntegerType.get_signless(1))
        mask = vector.create_mask(kind, [index.choose(found, first * -1 + border.end, Int()).value])
        if border.low > 0:
            mask = arith.andi(
                mask, arith.xori(mask, vector.create_mask(kind, [(first * -1).value]))
            )
        return mask


@dataclass(frozen=True)
class Operand:
    """A buffer or a window, addressed by the loops of a generic."""

    memory: Buffer | Window
    axes: Sequence[maps.Terms]

    def coordinates(self, at: Mapping[str, Int]) -> list[Int]:
        return [maps.evaluate(terms, at) for terms in self.axes]

    def lanes(self, loop: str, width: int) -> Lanes:
        """The lanes along `loop`: one, if the operand does not vary with it."""
        along = (Lanes(n, width, terms[loop]) for n, terms in enumerate(self.axes) if loop in terms)
        return next(along, SCALAR)

    def load(self, at: Mapping[str, Int], loop: str, width: int) -> ir.Value:
        return self.memory.load(self.coordinates(at), self.lanes(loop, width))

    def store(self, value: ir.Value, at: Mapping[str, Int], loop: str, width: int) -> None:
        self.memory.store(edit.splat(value, width), self.coordinates(at), self.lanes(loop, width))

    def shifted(self, at: Mapping[str, Int]) -> "Operand":
        """The operand as seen from `at`, so that later constant offsets cost no arithmetic."""
        memory = self.memory
        return Operand(
            memory.part(self.coordinates(at), memory.shape, [1] * len(self.axes)), self.axes
        )
