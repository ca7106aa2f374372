"""The result of a prologue, which is in no memory: a load from it computes the elements.

A window pads what it loads, so the padding comes after the prologue, as it does in the kernel.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir

from padc.codegen.memory import SCALAR, Buffer, Coordinates, Lanes
from padc.passes.support import edit
from padc.passes.support.index import Int
from padc.passes.support.maps import Terms


@dataclass(frozen=True, kw_only=True)
class Computed(Buffer):
    """It has the shape and the strides of its first input, which tell how best to walk it."""

    body: ir.Block
    inputs: Sequence[Buffer]  # of one shape, with a stride of 0 where they are broadcast

    @staticmethod
    def of(body: ir.Block, operands: Sequence[tuple[Buffer, Sequence[Terms]]]) -> "Computed":
        """Each operand comes with its axes, as loops that number the axes of the first."""
        first, inputs = operands[0][0], []
        for buffer, axes in operands:
            along = {loop: stride for terms, stride in zip(axes, buffer.strides) for loop in terms}
            strides = [along.get(axis, 0) for axis in range(len(first.shape))]
            inputs.append(replace(buffer, shape=first.shape, strides=strides))
        return Computed.over(body, inputs)

    @staticmethod
    def over(body: ir.Block, inputs: Sequence[Buffer]) -> "Computed":
        first = inputs[0]
        return Computed(first.memory, first.shape, first.strides, body=body, inputs=inputs)

    @property
    def element(self) -> ir.Type:
        return edit.yielded(self.body).type

    @property
    def is_stored(self) -> bool:
        return False

    def address(self, at: Coordinates) -> Int:
        raise TypeError("the result of a prologue has no address")

    def part(self, offsets: Coordinates, sizes: Sequence[int], steps: Sequence[int]) -> Buffer:
        return self.over(self.body, [buffer.part(offsets, sizes, steps) for buffer in self.inputs])

    def transposed(self, order: Sequence[int]) -> Buffer:
        return self.over(self.body, [buffer.transposed(order) for buffer in self.inputs])

    def load(self, at: Coordinates, lanes: Lanes = SCALAR) -> ir.Value:
        def load_input(buffer: Buffer) -> ir.Value:
            varies = lanes.width > 1 and buffer.strides[lanes.axis]
            return buffer.load(at, lanes if varies else SCALAR)

        return edit.splat(edit.inline(self.body, map(load_input, self.inputs)), lanes.width)
