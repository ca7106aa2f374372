"""What a tile product on the GPU offers, and the one that works on any kernel."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod

from iree.compiler import ir

from padc.codegen import blocks
from padc.codegen.blocks import Generic
from padc.codegen.memory import Buffer
from padc.codegen.windows import Operand
from padc.passes.support import edit, index
from padc.passes.support.index import Condition, Int
from padc.passes.support.kernel import is_reduction
from padc.passes.support.maps import Structured
from padc.passes.support.tiling import Tiling
from padc.targets.gpu.machine import Gpu
from padc.targets.gpu.swizzle import Swizzle
from padc.targets.gpu.values import Variable


@dataclass(frozen=True)
class Fragment:
    """A vector of a thread's accumulators: `width` elements of the tile along `loop`, from `at`."""

    at: Mapping[str, Int]
    loop: str
    width: int
    wanted: Condition = True  # whether the tile has these elements


class Product(ABC):
    """A tile product. Its accumulators are spread over the registers of the computing threads."""

    # Whether `multiply` returns while the tiles are still being read.
    ASYNCHRONOUS = False

    def __init__(
        self, gpu: Gpu, tiling: Tiling, epilogue: Structured, initial: ir.Value, thread: Int
    ) -> None:
        self.gpu, self.tiling, self.thread = gpu, tiling, thread
        self.loops = [loop for loop in epilogue.loops if not is_reduction(loop)]
        self.accumulators = [Variable(value) for value in self.initial(initial)]

    @staticmethod
    def swizzle(tiling: Tiling, operand: str | None, itemsize: int) -> Swizzle:
        """How the product needs the tiles of `operand` arranged."""
        return Swizzle()

    @property
    def pixels(self) -> dict[str, int]:
        return {loop: self.tiling.size(loop) for loop in self.loops if loop[0] == "p"}

    def spare_bytes(self) -> int:
        """The registers in which a thread can keep other things while it multiplies."""
        return 0

    def reset(self, initial: ir.Value) -> None:
        for variable, value in zip(self.accumulators, self.initial(initial)):
            variable.set(value)

    def takes_part(self) -> Condition:
        return True

    @abstractmethod
    def initial(self, value: ir.Value) -> list[ir.Value]:
        """This thread's registers, with every accumulator at `value`."""

    @abstractmethod
    def multiply(self, product: Generic) -> None: ...

    @abstractmethod
    def fragments(self) -> list[Fragment]:
        """Which elements of the tile this thread holds."""

    @abstractmethod
    def values(self) -> Iterator[ir.Value]:
        """The finished accumulators, one vector for each fragment."""


def offset_of(operand: Operand, at: Mapping[str, Int]) -> int:
    """How far the constant coordinates `at` are from the start of an operand in L1."""
    assert isinstance(operand.memory, Buffer)
    return sum(i.offset * n for i, n in zip(operand.coordinates(at), operand.memory.strides))


class Fma(Product):
    """A product by vector FMAs. Each thread holds one register block, as a CPU core would."""

    def threads(self) -> dict[str, int]:
        """The blocks along each loop. Adjacent threads are adjacent along the lanes."""
        order = sorted(self.loops, key=lambda loop: loop == self.tiling.lanes)
        steps = blocks.block_steps(order, self.tiling)
        return {loop: self.tiling.size(loop) // step for loop, step in steps.items()}

    def place(self) -> dict[str, Int]:
        """Which of the blocks is this thread's."""
        return index.unravel(self.thread, self.threads())

    def origin(self) -> dict[str, Int]:
        steps = blocks.block_steps(self.loops, self.tiling)
        block = self.place()
        return {loop: block[loop] * steps[loop] for loop in self.threads()}

    def takes_part(self) -> Condition:
        count = prod(self.threads().values())
        return count == self.gpu.computing_threads or self.thread < count

    def initial(self, value: ir.Value) -> list[ir.Value]:
        vectors = blocks.block_vectors(self.loops, self.tiling)
        return [edit.splat(value, blocks.accumulator_width(self.tiling))] * len(vectors)

    def multiply(self, product: Generic) -> None:
        with index.when(self.takes_part()):
            totals = blocks.accumulate(product, self.tiling, self.origin(), list(self.values()))
            for variable, value in zip(self.accumulators, totals):
                variable.set(value)

    def fragments(self) -> list[Fragment]:
        origin, width = self.origin(), blocks.accumulator_width(self.tiling)
        return [
            Fragment({loop: origin[loop] + i for loop, i in at.items()}, self.tiling.lanes, width)
            for at in blocks.block_vectors(self.loops, self.tiling)
        ]

    def values(self) -> Iterator[ir.Value]:
        return (variable.get() for variable in self.accumulators)
