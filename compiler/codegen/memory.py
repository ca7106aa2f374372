"""Loads and stores of vectors in strided buffers.

Any layout works: a vector that is not one run of memory is moved element by element. A
layout is therefore a matter of speed alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import memref, vector

from padc.passes.support import edit
from padc.passes.support.index import Int

Coordinates = Sequence[Int]
BASE_ALIGNMENT = 16  # bytes; every binding and every L1 buffer starts at a multiple of it


@dataclass(frozen=True)
class Lanes:
    """A vector of `width` elements, `step` apart along `axis`. A width of 1 is a scalar."""

    axis: int = 0
    width: int = 1
    step: int = 1

    def at(self, first: Coordinates, lane: int) -> list[Int]:
        return [i + lane * self.step * (axis == self.axis) for axis, i in enumerate(first)]

    def kind(self, element: ir.Type) -> ir.Type:
        return element if self.width == 1 else ir.VectorType.get([self.width], element)

    def gather(self, first: Coordinates, load: Callable[[Coordinates], ir.Value]) -> ir.Value:
        elements = [load(self.at(first, lane)) for lane in range(self.width)]
        return vector.from_elements(self.kind(elements[0].type), elements)

    def scatter(
        self, value: ir.Value, first: Coordinates, store: Callable[[ir.Value, Coordinates], None]
    ) -> None:
        for lane in range(self.width):
            store(vector.extract(value, [], [lane]), self.at(first, lane))


SCALAR = Lanes()


@dataclass(frozen=True)
class Buffer:
    """A strided view of the one-dimensional `memory`. Sizes in main memory may be `Symbolic`."""

    memory: ir.Value
    shape: Sequence[int]
    strides: Sequence[int]
    offset: Int = Int()

    @staticmethod
    def dense(memory: ir.Value, shape: Sequence[Any], offset: Int | int = 0) -> "Buffer":
        strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return Buffer(memory, list(shape), strides, Int.of(offset))

    @property
    def element(self) -> ir.Type:
        return self.memory.type.element_type

    @property
    def itemsize(self) -> int:
        return edit.element_bytes(self.element)

    @property
    def is_stored(self) -> bool:
        """Whether its elements are in `memory`, rather than computed by a prologue."""
        return True

    def address(self, at: Coordinates) -> Int:
        """The offset of the element `at` in `memory`."""
        return sum((i * stride for i, stride in zip(at, self.strides)), self.offset)

    def alignment(self, address: Int) -> int:
        return gcd(address.divisor * self.itemsize, BASE_ALIGNMENT)

    def part(self, offsets: Coordinates, sizes: Sequence[int], steps: Sequence[int]) -> "Buffer":
        strides = [stride * step for stride, step in zip(self.strides, steps)]
        return Buffer(self.memory, sizes, strides, self.address(offsets))

    def transposed(self, order: Sequence[int]) -> "Buffer":
        shape, strides = ([sizes[axis] for axis in order] for sizes in (self.shape, self.strides))
        return Buffer(self.memory, shape, strides, self.offset)

    def is_run(self, lanes: Lanes) -> bool:
        return self.strides[lanes.axis] * lanes.step == 1

    def load(self, at: Coordinates, lanes: Lanes = SCALAR) -> ir.Value:
        if lanes.width > 1 and not self.is_run(lanes):
            return lanes.gather(at, self.load)
        address = self.address(at)
        if lanes.width == 1:
            return memref.load(self.memory, [address.value], alignment=self.alignment(address))
        kind = lanes.kind(self.element)
        return vector.load(kind, self.memory, [address.value], alignment=self.alignment(address))

    def store(self, value: ir.Value, at: Coordinates, lanes: Lanes = SCALAR) -> None:
        if lanes.width > 1 and not self.is_run(lanes):
            return lanes.scatter(value, at, self.store)
        address = self.address(at)
        if lanes.width == 1:
            memref.store(value, self.memory, [address.value])
        else:
            vector.store(value, self.memory, [address.value], alignment=self.alignment(address))
