"""An operand of a kernel that is cut into tiles, and the slices that take tiles from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir
from iree.compiler.dialects import tensor

from padc.dialects import dma
from padc.dialects.kernel import STEP
from padc.passes.support import edit, maps, pads
from padc.passes.support.index import Int
from padc.passes.support.kernel import PANELS, Name, Sizes, footprint, named
from padc.passes.support.maps import Access, Terms

# Which tile of each loop is meant. A loop that is not named is at its first.
Position = Mapping[str, Int]


@dataclass(frozen=True)
class Tiled:
    """An operand that is rounded up to whole tiles.

    A packed filter has two axes for each loop: the first `outer` of its axes count tiles, and the
    rest lie within a tile.
    """

    name: Name
    value: ir.Value
    axes: Sequence[Terms]
    tile: Sizes
    outer: int = 0

    def window(self, at: Position, trips: Sizes) -> dma.Slice:
        """The window that holds `trips` tiles of each loop, from the tiles `at`."""
        origin = {loop: number * self.tile.get(loop, 1) for loop, number in at.items()}
        covered = {loop: size * trips.get(loop, 1) for loop, size in self.tile.items()}
        offsets, sizes, strides = [], [], []
        for axis, terms in enumerate(self.axes):
            first: Position = origin
            count: Sizes = covered
            if self.outer:
                first, count = (at, trips) if axis < self.outer else ({}, self.tile)
            size, stride = footprint(terms, count)
            if not terms:  # A `kernel.lookup` may read anywhere along it.
                size = max(self.value.type.shape[axis], 1)
            offsets.append(maps.evaluate(terms, first).mixed)
            sizes.append(size)
            strides.append(stride)
        return dma.Slice(offsets, sizes, strides)

    def copied(self, at: Position, trips: Sizes) -> "Tiled":
        """The part to bring to L1, as an operand of its own."""
        window = self.window(at, trips)
        if not self.axes:
            return self
        value = named(pads.build_slice(self.value, window), self.name).result
        return replace(self, value=value, axes=list(map(in_steps_of, self.axes, window.strides)))

    def with_tile(self, at: Position, tile: ir.Value) -> ir.Value:
        """The operand with `tile` in place of its tile `at`."""
        window = self.window(at, {})
        offsets, static_offsets = edit.split(window.offsets)
        return tensor.insert_slice(
            tile, self.value, offsets, [], [], static_offsets, window.sizes, window.strides
        )

    def panels(self, at: Position, count: int) -> Access:
        """One tile of a filter that is packed in panels, `count` to a tile."""
        part = self.copied({**at, "k": at["k"] * count}, {"k": count})
        outer = [{PANELS: 1} if "k" in terms else {} for terms in self.axes[: self.outer]]
        return part.value, [*outer, *self.axes[self.outer :]]

    def access(self, at: Position) -> Access:
        """One tile, for a generic."""
        window, value = self.window(at, {}), self.value
        if list(window.sizes) != value.type.shape:
            value = pads.build_slice(value, window).result
        axes = list(map(in_steps_of, self.axes, window.strides))
        return value, [{}] * self.outer + within_step(axes[self.outer :])


def within_step(axes: Sequence[Terms]) -> list[Terms]:
    """A tile lies within one step, so its stages have no step loop."""
    return [{loop: n for loop, n in terms.items() if loop != STEP} for terms in axes]


def in_steps_of(terms: Terms, stride: int) -> Terms:
    """An axis of a strided window. A loop whose step is no multiple of `stride` has one trip."""
    return {loop: 1 if scale % stride else scale // stride for loop, scale in terms.items()}
