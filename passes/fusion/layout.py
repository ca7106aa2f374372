"""A kernel's operands as they lie in memory, over as few loops as possible."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse, pairwise
from math import prod

from iree.compiler import ir

from padc.dialects import dma
from padc.passes.support import constants, maps, shapes
from padc.passes.support.kernel import is_reduction, loop_order
from padc.passes.support.maps import Terms
from padc.passes.support.symbolic import Size
from padc.passes.support.views import Axis, View

FEW_CHANNELS = 16  # too few to fill a row of a tile product


@dataclass(frozen=True)
class Argument:
    """`base`, reshaped to the extents of `stored` and padded, with loops along each axis."""

    base: ir.Value
    stored: Sequence[Axis]
    axes: Sequence[Terms]
    mode: dma.Mode
    fill: ir.Value | None
    reversed_taps: Sequence[str] = ()

    @property
    def shape(self) -> list[Size]:
        return [axis.extent for axis in self.stored]

    @property
    def padding(self) -> dma.Padding:
        low, high = [axis.low for axis in self.stored], [axis.high for axis in self.stored]
        interior = [axis.interior for axis in self.stored]
        return dma.Padding(low, high, self.mode, self.fill, interior=interior)

    def renamed(self, names: dict[str, str]) -> "Argument":
        """This operand with its loops renamed. One that has no new name is dropped."""
        axes = [{names[loop]: n for loop, n in t.items() if loop in names} for t in self.axes]
        taps = [names[tap] for tap in self.reversed_taps if tap in names]
        return replace(self, axes=axes, reversed_taps=taps)

    def with_units(self, loops: Iterable[str]) -> "Argument":
        """This operand with a leading axis of one element for each of `loops` that it lacks."""
        new = [loop for loop in loops if loop not in maps.loops_in(self.axes)]
        stored = [*[Axis(1, prod(self.shape))] * len(new), *self.stored]
        return replace(self, stored=stored, axes=[*maps.identity(new), *self.axes])

    def with_last(self, loops: Sequence[str]) -> "Argument":
        """A new constant whose last axes are `loops`, if this is a constant."""
        if not constants.is_constant(self.base) or any(axis.is_padded for axis in self.stored):
            return self
        order = [n for n, terms in enumerate(self.axes) if terms not in maps.identity(loops)]
        order += [n for loop in loops for n, terms in enumerate(self.axes) if loop in terms]
        bits = constants.read_bits(self.base).reshape(shapes.static(self.shape)).transpose(order)
        with ir.InsertionPoint(self.base.owner), self.base.owner.location:
            base = constants.build_constant(bits, self.base.type.element_type)
        return argument(View.whole(base), [self.axes[n] for n in order])

    def joined(self, outer: str, inner: str, extents: dict[str, Size]) -> "Argument | None":
        """This operand with `inner` along both loops' axes, if those are one run of memory."""
        if not {outer, inner} & set(maps.loops_in(self.axes)):
            return self
        for at, (first, second) in enumerate(pairwise(self.stored)):
            plain = list(self.axes[at : at + 2]) == maps.identity([outer, inner])
            whole = (first.extent, second.extent) == (extents[outer], extents[inner])
            if plain and whole and (axis := first.joined(second)):
                stored = [*self.stored[:at], axis, *self.stored[at + 2 :]]
                return replace(self, stored=stored, axes=[*self.axes[:at], *self.axes[at + 1 :]])
        return None


def argument(view: View, axes: Sequence[Terms]) -> Argument:
    """An operand that is read along the `axes` of `view`, in the order of its storage."""
    axes = [*axes, *[{}] * (len(view.axes) - len(axes))]  # The further ones are looked up.
    order = [number for number in view.storage_order() if view.axes[number].is_stored]
    stored, terms = [view.axes[n] for n in order], [axes[n] for n in order]
    return Argument(view.base, stored, terms, view.mode, view.fill)


@dataclass(frozen=True)
class Problem:
    extents: dict[str, Size]
    image: Argument
    filter: Argument | None
    epilogue_inputs: Sequence[Argument]
    outputs: Sequence[Argument]
    prologue_inputs: Sequence[Argument] = ()  # besides the image

    @property
    def inputs(self) -> list[Argument]:
        """The kernel's arguments, in order."""
        weights = [self.filter] if self.filter else []
        return [self.image, *self.prologue_inputs, *weights, *self.epilogue_inputs]

    def mapped(self, extents: dict[str, Size], change: Callable[[Argument], Argument]) -> "Problem":
        weights = self.filter and change(self.filter)
        lists = self.epilogue_inputs, self.outputs, self.prologue_inputs
        return Problem(extents, change(self.image), weights, *(list(map(change, x)) for x in lists))

    def simplified(self) -> "Problem":
        """Drop the loops of one iteration, and merge pixel loops where no window slides."""
        problem = self.renumbered().with_patch_rows().renumbered()
        for outer, inner in pairwise([loop for loop in problem.extents if loop[0] == "p"]):
            problem = problem.joined(outer, inner)
        return problem.renumbered()

    def with_patch_rows(self) -> "Problem":
        """Where windows lie side by side, a row of a window serves as channels if those are few.

        image[p, q*16 + s, c: 3]  ->  image[p, q, c: 48]
        image[c: 3, p, q*16 + s]  ->  image[r: 3, p, q, c: 16]
        """
        image, extents = self.image, self.extents
        at = len(image.axes) - 1 - (list(image.axes[-1:]) == [{"c": 1}])
        if not self.filter or "k" not in extents or extents.get("c", 1) >= FEW_CHANNELS or at < 0:
            return self
        axis, terms = image.stored[at], image.axes[at]
        pixel, tap = min(terms, default=""), max(terms, default="")
        size = extents[tap] if tap.startswith("r") else 0
        if terms != {pixel: size, tap: 1} or axis.is_padded or axis.extent != extents[pixel] * size:
            return self
        parts = Axis(extents[pixel], axis.stride * size), Axis(size, axis.stride)
        stored = [*image.stored[:at], *parts, *image.stored[at + 1 :]]
        axes = [*image.axes[:at], {pixel: 1}, {tap: 1}, *image.axes[at + 1 :]]
        split = replace(self, image=replace(image, stored=stored, axes=axes))
        if at < len(image.axes) - 1:
            split = replace(split, filter=self.filter.with_last([tap, "c"]))
            joined = split.joined(tap, "c")
            return self if joined is split else joined
        if size <= extents.get("c", 1):
            return self
        names = {loop: loop for loop in extents} | {tap: "c", "c": tap}
        extents = {names[loop]: extent for loop, extent in extents.items()}
        return split.mapped(extents, lambda argument: argument.renamed(names))

    def renumbered(self) -> "Problem":
        """Drop the loops of one iteration, and number the pixels and taps without gaps."""
        loops = [loop for loop, extent in self.extents.items() if extent > 1]
        for axis, terms in zip(self.image.stored, self.image.axes):
            # To linalg, an axis that is one bare loop has that loop's extent, and no element more.
            rest = [loop for loop in terms if loop in loops]
            if [terms[loop] for loop in rest] == [1] and self.extents[rest[0]] != axis.size:
                loops += [loop for loop in terms if loop not in rest]
        names = {loop: loop for loop in loops}
        pixels = [loop for loop in loops if loop[0] == "p"]
        if self.filter and "g" in names and "g" not in maps.loops_in(self.filter.axes):
            pixels.insert(0, "g")  # Groups that share one filter are a batch.
        for role, same in (("p", pixels), ("r", [loop for loop in loops if loop[0] == "r"])):
            names |= {loop: f"{role}{number}" for number, loop in enumerate(same)}
        ordered = sorted(loops, key=lambda loop: loop_order(names[loop]))
        extents = {names[loop]: self.extents[loop] for loop in ordered}
        problem = self.mapped(extents, lambda argument: argument.renamed(names))
        units = [loop for loop, extent in extents.items() if extent == 1]
        weights = problem.filter and problem.filter.with_units(filter(is_reduction, units))
        outputs = [each.with_units(filterfalse(is_reduction, units)) for each in problem.outputs]
        return replace(problem, filter=weights, outputs=outputs)

    def joined(self, outer: str, inner: str) -> "Problem":
        if not all(a.joined(outer, inner, self.extents) for a in [*self.inputs, *self.outputs]):
            return self
        extents = {loop: extent for loop, extent in self.extents.items() if loop != outer}
        extents[inner] *= self.extents[outer]
        return self.mapped(extents, lambda a: a.joined(outer, inner, self.extents) or a)
