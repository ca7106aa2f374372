"""The epilogue on the GPU: from each thread's registers straight to main memory."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, llvm

from padc.codegen import blocks
from padc.codegen.blocks import Generic
from padc.codegen.memory import Buffer, Coordinates, Lanes
from padc.codegen.windows import Operand, Window
from padc.passes.support import edit, index, maps
from padc.passes.support.index import Condition, Int
from padc.passes.support.symbolic import is_open
from padc.targets.gpu.products import Fma, Product
from padc.targets.gpu.values import Variable, i32

MANY_STORES = 12  # of a thread: their guards then take longer than one branch round them all
TURNS = 4  # the loads of a tile are started in so many batches

# Starts bringing an element of a flat buffer to L2.
Prefetch = Callable[[ir.Value, Int], None]


class Epilogue:
    """An epilogue that loads its residuals into spare registers while the tile is multiplied.

    Each is sent to L2 during the first three quarters of the products, and loaded during the rest.
    All at once, the loads would overfill the little cache that shared memory leaves.
    """

    def __init__(
        self, op: linalg.GenericOp, product: Product, products: int, prefetch: Prefetch
    ) -> None:
        """A tile takes so many `products`. If that is not known, it is 0 and nothing is early."""
        self.product, self.products, self.prefetch = product, products, prefetch
        self.done = Variable(i32(0))
        self.early: dict[int, list[Variable]] = {}  # by operand, a vector for each fragment
        structured, room = maps.Structured.read(op), product.spare_bytes() if products else 0
        fragments = product.fragments()
        widths = [fragment.width for fragment in fragments]
        for number, (operand, axes) in list(enumerate(structured.inputs))[1:]:
            element = operand.type.element_type
            size = sum(widths) * edit.element_bytes(element)
            loops = maps.loops_in(axes)
            is_residual = set(loops) == set(structured.loops)
            loads_in_vectors = loops[-1:] == [fragments[0].loop]
            if is_residual and loads_in_vectors and size <= room:
                kinds = [Lanes(width=width).kind(element) for width in widths]
                self.early[number] = [Variable(llvm.mlir_undef(kind)) for kind in kinds]
                room -= size

    def begin(self, epilogue: Generic) -> None:
        self.inputs, self.fragments = epilogue.inputs, self.product.fragments()
        self.done.set(i32(0))

    def after_product(self) -> None:
        if not self.early:
            return
        done, count = self.done.get(), len(self.fragments)
        late = self.products * 3 // 4
        for due, numbers in spread(count, range(late or 1)):
            with index.when(self.is_turn(done, due)):
                for residual in self.residuals():
                    for number in numbers:
                        at = residual.coordinates(self.fragments[number].at)
                        self.prefetch(*safe_address(residual.memory, at))
        for due, numbers in spread(count, range(late, max(self.products - 2, late + 1))):
            with index.when(self.is_turn(done, due)):
                for residual, variables in zip(self.residuals(), self.early.values()):
                    for number in numbers:
                        fragment = self.fragments[number]
                        variables[number].set(
                            residual.load(fragment.at, fragment.loop, fragment.width)
                        )
        self.done.set(arith.addi(done, i32(1)))

    def residuals(self) -> list[Operand]:
        return [
            operand
            for number, operand in enumerate(self.inputs)
            if operand and number in self.early
        ]

    def is_turn(self, done: ir.Value, due: int) -> Condition:
        return self.products == 1 or arith.cmpi(arith.CmpIPredicate.eq, done, i32(due))

    def end(self, epilogue: Generic) -> None:
        """With open sizes, a large register block that lies inside the result skips its guards."""
        fragments, output = self.product.fragments(), epilogue.output
        is_block = isinstance(self.product, Fma) and len(fragments) >= MANY_STORES
        if not (is_block and output and has_open_end(output.memory)):
            return self.finish(epilogue)
        window = output.memory
        assert isinstance(window, Window)
        last = fragments[-1]
        corner = output.coordinates({**last.at, last.loop: last.at[last.loop] + (last.width - 1)})
        inside = replace(epilogue, output=Operand(window.unguarded(), output.axes))
        is_inside = window.locate(window.in_source(corner))[1]
        index.either(is_inside, partial(self.finish, inside), partial(self.finish, epilogue))

    def finish(self, epilogue: Generic) -> None:
        shared: dict[tuple[int, tuple[Int, ...]], ir.Value] = {}  # A bias serves many fragments.
        for count, (fragment, values) in enumerate(
            zip(self.product.fragments(), self.product.values())
        ):
            loaded = []
            for number, operand in enumerate(epilogue.inputs):
                if number in self.early:
                    loaded.append(self.early[number][count].get())
                elif operand:
                    key = (
                        number,
                        tuple(fragment.at.get(n, Int()) for n in maps.loops_in(operand.axes)),
                    )
                    if key not in shared:
                        shared[key] = operand.load(fragment.at, fragment.loop, fragment.width)
                    loaded.append(shared[key])
            with index.when(fragment.wanted):
                blocks.finish(epilogue, values, loaded, fragment.at, fragment.loop, fragment.width)


def has_open_end(memory: Buffer | Window) -> bool:
    return isinstance(memory, Window) and any(is_open(border.extent) for border in memory.borders)


def safe_address(memory: Buffer | Window, at: Coordinates) -> tuple[ir.Value, Int]:
    """The flat buffer and the offset of the element `at`; in a window's padding, the offset 0."""
    if isinstance(memory, Buffer):
        return memory.memory, memory.address(at)
    place, found = memory.locate(memory.in_source(at))
    return memory.source.memory, index.choose(found, memory.source.address(place), Int())


def spread(count: int, products: range) -> Iterator[tuple[int, range]]:
    """Spread the numbers below `count` evenly over some of `products`."""
    turns = min(len(products), count, TURNS)
    for turn in range(turns):
        numbers = range(count * turn // turns, count * (turn + 1) // turns)
        yield products[turn * len(products) // turns], numbers
