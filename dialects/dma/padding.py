"""How a source is padded, and which window of it is meant."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeAlias

from iree.compiler import ir

Index: TypeAlias = int | ir.Value
DYNAMIC: int = ir.ShapedType.get_dynamic_size()


class Mode(StrEnum):
    """What the elements around the source hold."""

    CONSTANT = "constant"  # the fill value
    POISON = "poison"  # anything: they need not be written
    REFLECT = "reflect"  # the source mirrored about its edge element
    REPLICATE = "replicate"  # the edge element
    CIRCULAR = "circular"  # the far end of the source
    # The backward of a pad, whose amounts are negated: it crops, and adds each element that it cuts
    # off to the element which the pad took it from.
    UNREFLECT = "unreflect"
    UNREPLICATE = "unreplicate"
    UNCIRCULAR = "uncircular"

    @property
    def reads_source(self) -> bool:
        return self not in (Mode.CONSTANT, Mode.POISON)

    @property
    def is_backward(self) -> bool:
        """Whether it is the backward of a pad, which adds elements up."""
        return self.startswith("un")

    @property
    def adjoint(self) -> "Mode":
        return Mode(self.removeprefix("un") if self.is_backward else f"un{self}")


@dataclass(frozen=True)
class Padding:
    """`low` and `high` elements around each axis of a source, then `tail` elements of zero.

    The tail rounds an extent up to whole tiles, and is zero in every mode but poison.
    A negative amount crops, in constant and poison mode. In constant mode, `interior` elements of
    the fill may first go between each two elements of the source.
    """

    low: Sequence[Index]
    high: Sequence[Index]
    mode: Mode
    fill: ir.Value | None = None
    tail: Sequence[int] = ()
    interior: Sequence[int] = ()

    def interior_of(self, axis: int) -> int:
        return self.interior[axis] if self.interior else 0

    def spread(self, axis: int, extent: int) -> int:
        """The extent of a source's axis with its interior padding."""
        return extent + max(extent - 1, 0) * self.interior_of(axis)

    def transposed(self, order: Sequence[int]) -> "Padding":
        """The padding of a source whose axis `order[i]` has moved to position `i`."""
        low, high = ([end[axis] for axis in order] for end in (self.low, self.high))
        tail, interior = ([of(axis) for axis in order] for of in (self.tail_of, self.interior_of))
        return Padding(low, high, self.mode, self.fill, tail, interior)

    def adjoint(self) -> "Padding":
        """The backward of a reflect, replicate or circular pad, or the pad of that backward."""
        return Padding([-n for n in self.low], [-n for n in self.high], self.mode.adjoint)

    def tail_of(self, axis: int) -> int:
        return self.tail[axis] if self.tail else 0


@dataclass(frozen=True)
class Slice:
    """A strided box, in the coordinates of the padded source."""

    offsets: Sequence[Index]
    sizes: Sequence[Index]
    strides: Sequence[int]


def merge(static: Sequence[int], dynamic: Iterator[ir.Value]) -> list[Index]:
    """Decode indices as MLIR stores them: constants with holes, and a value for each hole."""
    return [next(dynamic) if index == DYNAMIC else index for index in static]
