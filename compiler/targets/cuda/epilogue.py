"""The epilogue on the GPU: from each thread's registers straight to main memory."""

from collections.abc import Iterator

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, llvm

from padc.codegen import blocks
from padc.codegen.blocks import Generic
from padc.codegen.memory import Buffer, Coordinates, Lanes
from padc.codegen.windows import Operand, Window
from padc.passes.support import edit, index, maps
from padc.passes.support.index import Condition, Int
from padc.targets.cuda import device
from padc.targets.cuda.device import Variable, i32
from padc.targets.cuda.products import Product

TURNS = 4  # the loads of a tile are started in so many batches


class Epilogue:
    """A residual is loaded into spare registers while its tile is multiplied.

    It is sent to L2 during the first three quarters of the products, and loaded during the rest.
    All at once, the loads would overfill the little cache that shared memory leaves.
    """

    def __init__(self, op: linalg.GenericOp, sums: Product, products: int) -> None:
        self.sums, self.products, self.done = sums, products, Variable(i32(0))
        self.early: dict[int, list[Variable]] = {}  # by operand, a vector for each piece
        structured, room = maps.Structured.read(op), sums.spare_bytes()
        pieces = sums.pieces()
        widths = [piece.width for piece in pieces]
        for number, (side, axes) in list(enumerate(structured.inputs))[1:]:
            element = side.type.element_type
            size = sum(widths) * edit.element_bytes(element)
            loops = maps.loops_in(axes)
            if (
                set(loops) == set(structured.loops)
                and loops[-1:] == [pieces[0].loop]
                and size <= room
            ):
                kinds = [Lanes(width=width).kind(element) for width in widths]
                self.early[number] = [Variable(llvm.mlir_undef(kind)) for kind in kinds]
                room -= size

    def begin(self, epilogue: Generic) -> None:
        self.inputs, self.pieces = epilogue.inputs, self.sums.pieces()
        self.done.set(i32(0))

    def after_product(self) -> None:
        done, count = self.done.get(), len(self.pieces)
        late = self.products * 3 // 4
        for due, numbers in spread(count, range(late or 1)):
            with index.when(self.is_turn(done, due)):
                for side, piece in (
                    (side, self.pieces[n]) for side in self.sides() for n in numbers
                ):
                    prefetch(side.memory, side.coordinates(piece.at))
        for due, numbers in spread(count, range(late, max(self.products - 2, late + 1))):
            with index.when(self.is_turn(done, due)):
                for side, variables in zip(self.sides(), self.early.values()):
                    for number in numbers:
                        piece = self.pieces[number]
                        variables[number].set(side.load(piece.at, piece.loop, piece.width))
        self.done.set(arith.addi(done, i32(1)))

    def sides(self) -> list[Operand]:
        return [side for number, side in enumerate(self.inputs) if side and number in self.early]

    def is_turn(self, done: ir.Value, due: int) -> Condition:
        return self.products == 1 or arith.cmpi(arith.CmpIPredicate.eq, done, i32(due))

    def end(self, epilogue: Generic) -> None:
        shared: dict[tuple[int, tuple[Int, ...]], ir.Value] = {}  # A bias serves many pieces.
        for count, (piece, values) in enumerate(zip(self.sums.pieces(), self.sums.values())):
            sides = []
            for number, side in enumerate(epilogue.inputs):
                if number in self.early:
                    sides.append(self.early[number][count].get())
                elif side:
                    key = number, tuple(piece.at.get(n, Int()) for n in maps.loops_in(side.axes))
                    if key not in shared:
                        shared[key] = side.load(piece.at, piece.loop, piece.width)
                    sides.append(shared[key])
            with index.when(piece.wanted):
                blocks.finish(epilogue, values, sides, piece.at, piece.loop, piece.width)


def prefetch(memory: Buffer | Window, at: Coordinates) -> None:
    if isinstance(memory, Buffer):
        device.prefetch(memory.memory, memory.address(at))
    else:
        cell, found = memory.locate(memory.in_source(at))
        device.prefetch(
            memory.source.memory, index.choose(found, memory.source.address(cell), Int())
        )


def spread(count: int, products: range) -> Iterator[tuple[int, range]]:
    """Deal the numbers below `count` evenly to some of `products`."""
    turns = min(len(products), count, TURNS)
    for turn in range(turns):
        numbers = range(count * turn // turns, count * (turn + 1) // turns)
        yield products[turn * len(products) // turns], numbers
