"""Where a core keeps its accumulators, from a tile's fill through its products to the epilogue."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

from iree.compiler import ir

from padc.codegen.blocks import At, Generic, shifted
from padc.codegen.windows import Operand
from padc.passes.support import edit
from padc.targets.snitch.instructions import Variable, opaque
from padc.targets.snitch.products import Product, Values
from padc.targets.snitch.shares import loads, lockstep


class Accumulators(ABC):
    """A tile's accumulators, with a `buffer` in L1. The methods are called in this order."""

    def __init__(self, product: Product, buffer: Operand) -> None:
        self.product, self.share, self.buffer = product, product.share, buffer

    def fill(self, value: ir.Value) -> None:
        self.initial = opaque(value)

    @abstractmethod
    def multiply(self, tile: Generic) -> None: ...

    def close(self) -> None:  # noqa: B027 (most have nothing to do)
        """The last product is done."""

    def read(self, origin: At, elements: Sequence[At]) -> Values:
        here = self.buffer.shifted(origin)
        return [here.load(at, "", 1) for at in elements]

    def write(self, origin: At, values: Values) -> None:
        here = self.buffer.shifted(origin)
        for at, value in zip(self.share.elements(), values):
            here.store(value, at, "", 1)

    def filled(self) -> Values:
        return [self.initial] * self.share.size

    def update(self, tile: Generic, origin: At, before: Callable[[], Values]) -> None:
        """One tile product on the block at `origin`, whose result goes to L1."""
        registers = self.product.accumulate(shifted(tile, origin), self.product.begin(before))
        self.write(origin, self.product.end(registers, before))


class InL1(Accumulators):
    """Accumulators that each product loads from L1 and stores again."""

    def fill(self, value: ir.Value) -> None:
        super().fill(value)
        self.share.for_each_block(lambda origin: self.write(origin, self.filled()))

    def multiply(self, tile: Generic) -> None:
        def block(origin: At) -> None:
            self.update(tile, origin, partial(self.read, origin, self.share.elements()))

        self.share.for_each_block(block)


class OneStep(Accumulators):
    """Accumulators of a tile with one product, which starts from the fill's value."""

    def multiply(self, tile: Generic) -> None:
        self.share.for_each_block(lambda origin: self.update(tile, origin, self.filled))


class InRegisters(Accumulators):
    """Accumulators that stay in registers between products, since a core has at most one block."""

    def __init__(self, product: Product, buffer: Operand) -> None:
        super().__init__(product, buffer)
        zeros = [edit.zero(buffer.memory.element)] * self.share.size
        self.variables = list(map(Variable, product.begin(lambda: zeros)))

    def fill(self, value: ir.Value) -> None:
        super().fill(value)
        self.store(self.product.begin(self.filled))

    def multiply(self, tile: Generic) -> None:
        def block(origin: At) -> None:
            self.store(self.product.accumulate(shifted(tile, origin), self.load()))

        self.share.for_each_block(block)

    def close(self) -> None:
        def block(origin: At) -> None:
            self.write(origin, self.product.end(self.load(), self.filled))

        self.share.for_each_block(block)

    def load(self) -> Values:
        return [variable.load() for variable in self.variables]

    def store(self, values: Values) -> None:
        for variable, value in zip(self.variables, values):
            variable.store(value)


class Elementwise(Accumulators):
    """For a kernel with no reduction, whose epilogue computes each element as it needs it.

    The operands' slots are not written again before the next barrier.
    """

    def multiply(self, tile: Generic) -> None:
        self.tile = tile

    def read(self, origin: At, elements: Sequence[At]) -> Values:
        here = shifted(self.tile, origin)
        arguments = [*loads(here.inputs, elements), lambda: [self.initial] * len(elements)]
        return lockstep(here.op.body, arguments, len(elements), self.product.literals)
