"""The backward of a pad as a gather: which padded elements did one source element fill?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith

from padc.dialects.dma import Mode
from padc.passes.support import edit, index
from padc.passes.support.index import Condition, Int


@dataclass(frozen=True)
class PaddedAxis:
    """An axis of `size` elements that a pad in `mode` made, by adding `low` and `high`."""

    size: Int
    low: int
    high: int
    mode: Mode

    @property
    def extent(self) -> Int:
        """The size before the pad."""
        return self.size - self.low - self.high

    def is_plain(self, first: Int, last: Int) -> Condition:
        """Whether each source element from `first` to `last` filled its own place and no other."""
        low, high = max(self.low, 0), max(self.high, 0)
        if self.mode == Mode.REFLECT:
            start, stop = low + bool(low), high + bool(high)
        elif self.mode == Mode.REPLICATE:
            start, stop = int(bool(low)), int(bool(high))
        else:
            start, stop = high - min(self.low, 0), low - min(self.high, 0)
        start, stop = max(start, -self.low), max(stop, -self.high)
        return index.all_of(not start or first >= start, not stop or last < self.extent - stop)

    def filled_by(self, position: Int) -> tuple[Int, Callable[[Int], Int]]:
        """How many padded elements the source's `position` filled, and a map to their places."""
        own, zero, one = position + self.low, Int(), Int.of(1)
        if self.mode == Mode.REPLICATE:
            start = index.choose(position < 1, zero, index.choose(own < 0, zero, own))
            stop = index.choose(
                index.all_of(position < self.extent - 1, own < self.size), own + 1, self.size
            )
            return index.choose(start < stop, stop - start, zero), lambda number: start + number
        kept = index.all_of(self.low >= 0 or own >= 0, self.high >= 0 or own < self.size)
        if self.mode == Mode.REFLECT:
            before, after = own - position * 2, own + (self.extent - 1 - position) * 2
            wraps = position >= 1, position < self.extent - 1
        else:  # As in torch, what a crop leaves is what wraps round.
            period = self.size - max(self.low, 0) - max(self.high, 0)
            before, after, wraps = own - period, own + period, (kept, kept)
        has_before, has_after = (
            amount > 0 and index.all_of(wrapped, place >= 0, place < self.size)
            for amount, wrapped, place in zip((self.low, self.high), wraps, (before, after))
        )
        first = index.choose(has_before, one, zero)
        second = first + index.choose(kept, one, zero)
        return second + index.choose(has_after, one, zero), lambda number: index.choose(
            number < first, before, index.choose(number < second, own, after)
        )


def sum_filled(
    axes: Sequence[PaddedAxis | None],
    position: Sequence[Int],
    load: Callable[[list[Int]], ir.Value],
    kind: ir.Type,
) -> ir.Value:
    """Add up the padded elements that `position` filled, in a fixed order and in at least f32.

    An axis that is None is not padded. `load` gives a scalar or a vector, of type `kind`.
    """
    element = edit.element_of(kind)
    is_float = isinstance(element, ir.FloatType)
    wide = edit.accumulator_type(element)
    start = edit.splat(edit.zero(wide), kind.shape[0] if isinstance(kind, ir.VectorType) else 1)
    filled = [axis.filled_by(i) if axis else None for axis, i in zip(axes, position)]

    def add_from(at: list[Int], total: ir.Value) -> ir.Value:
        if len(at) == len(position):
            term = edit.convert_float(load(at), total.type)
            return (arith.addf if is_float else arith.addi)(total, term)
        if (found := filled[len(at)]) is None:
            return add_from([*at, position[len(at)]], total)
        count, place = found
        return index.loop(0, count, 1, [total], lambda n, t: [add_from([*at, place(n)], t[0])])[0]

    return edit.convert_float(add_from([], start), kind)
