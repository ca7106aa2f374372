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
from padc.targets.cuda.device import Variable
from padc.targets.cuda.hopper import HOPPER
from padc.targets.cuda.swizzle import Swizzle


@dataclass(frozen=True)
class Piece:
    """A vector of a thread's sums: `width` cells of the tile along `loop`, from `at`."""

    at: Mapping[str, Int]
    loop: str
    width: int
    wanted: Condition = True  # whether the tile has these cells


class Product(ABC):
    """The sums of one tile, spread over the registers of the computing threads."""

    # Whether `multiply` returns while the tiles are still being read.
    ASYNCHRONOUS = False

    def __init__(
        self, tiling: Tiling, epilogue: Structured, initial: ir.Value, thread: Int
    ) -> None:
        self.tiling, self.thread = tiling, thread
        self.loops = [loop for loop in epilogue.loops if not is_reduction(loop)]
        self.sums = [Variable(value) for value in self.initial(initial)]

    @staticmethod
    def swizzle(tiling: Tiling, operand: str | None, itemsize: int) -> Swizzle:
        """How it needs the tiles of `operand` arranged."""
        return Swizzle()

    @property
    def pixels(self) -> dict[str, int]:
        return {loop: self.tiling.size(loop) for loop in self.loops if loop[0] == "p"}

    def spare_bytes(self) -> int:
        """The registers in which a thread can keep other things while it multiplies."""
        return 0

    def reset(self, initial: ir.Value) -> None:
        for variable, value in zip(self.sums, self.initial(initial)):
            variable.set(value)

    def takes_part(self) -> Condition:
        return True

    def wait(self, in_flight: int) -> None:  # noqa: B027 (only an asynchronous one has work here)
        """Block until at most `in_flight` of the latest products are unfinished."""

    @abstractmethod
    def initial(self, value: ir.Value) -> list[ir.Value]:
        """This thread's registers, with every sum at `value`."""

    @abstractmethod
    def multiply(self, product: Generic) -> None: ...

    @abstractmethod
    def pieces(self) -> list[Piece]:
        """Which cells of the tile this thread holds."""

    @abstractmethod
    def values(self) -> Iterator[ir.Value]:
        """The finished sums, piece by piece."""


def cell_of(operand: Operand, at: Mapping[str, Int]) -> int:
    """How far the constant coordinates `at` are from the start of an operand in L1."""
    assert isinstance(operand.memory, Buffer)
    return sum(i.offset * n for i, n in zip(operand.coordinates(at), operand.memory.strides))


class Fma(Product):
    """Each thread holds one register block, as a CPU core would."""

    def threads(self) -> dict[str, int]:
        """The blocks along each loop. Adjacent threads are adjacent along the lanes."""
        order = sorted(self.loops, key=lambda loop: loop == self.tiling.lanes)
        steps = blocks.block_steps(order, self.tiling)
        return {loop: self.tiling.size(loop) // step for loop, step in steps.items()}

    def origin(self) -> dict[str, Int]:
        steps = blocks.block_steps(self.loops, self.tiling)
        digits = index.unravel(self.thread, self.threads())
        return {loop: digit * steps[loop] for loop, digit in digits.items()}

    def takes_part(self) -> Condition:
        count = prod(self.threads().values())
        return count == HOPPER.computing_threads or self.thread < count

    def initial(self, value: ir.Value) -> list[ir.Value]:
        cells = blocks.block_cells(self.loops, self.tiling)
        return [edit.splat(value, blocks.sums_width(self.tiling))] * len(cells)

    def multiply(self, product: Generic) -> None:
        with index.when(self.takes_part()):
            sums = blocks.accumulate(product, self.tiling, self.origin(), list(self.values()))
            for variable, value in zip(self.sums, sums):
                variable.set(value)

    def pieces(self) -> list[Piece]:
        origin, width = self.origin(), blocks.sums_width(self.tiling)
        return [
            Piece({loop: origin[loop] + i for loop, i in cell.items()}, self.tiling.lanes, width)
            for cell in blocks.block_cells(self.loops, self.tiling)
        ]

    def values(self) -> Iterator[ir.Value]:
        return (variable.get() for variable in self.sums)
