"""A kernel whose tile product runs on AMX. Its copies and its epilogue are those of any other."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import func, linalg

from padc.codegen.blocks import At, Generic
from padc.codegen.memory import Buffer
from padc.codegen.windows import Operand
from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.dialects.kernel import Role
from padc.passes.graph import words
from padc.passes.support import index, maps, stages
from padc.passes.support.index import Int
from padc.passes.support.kernel import Name, Sizes, is_reduction, name_of
from padc.passes.support.stages import Stage
from padc.passes.support.tiling import Tiling
from padc.targets.cpu import codes, prefetch
from padc.targets.cpu.amx import registers
from padc.targets.cpu.amx.registers import EDGE, Block, Matrix
from padc.targets.cpu.lowering import (
    CpuLowering,
    Elements,
    Totals,
    allocate,
    is_filled_for_one_product,
)
from padc.targets.search import combinations
from padc.targets.target import HOST


class AmxLowering(CpuLowering):
    HALF_BLOCKS = False  # The registers have one shape for the whole kernel.

    def __init__(self, kernel: func.FuncOp, cpu: str = HOST) -> None:
        super().__init__(kernel, cpu)
        product = maps.Structured.read(stages.find(kernel, Stage.PRODUCT)[0])
        kind, block = words.read_dot(product.body), self.tiling.block
        self.pixels = {loop: block.get(loop, 1) for loop in Role.PIXEL.among(product.loops)}
        self.depth = prod(size for loop, size in block.items() if is_reduction(loop))
        *outer, self.last = self.pixels or [""]
        size = self.pixels.get(self.last, 0)
        self.height = size if size <= EDGE else size // 2  # of one register
        starts = {loop: range(self.pixels[loop]) for loop in outer}
        starts[self.last] = range(0, size, max(self.height, 1))
        rows = list(places(starts))
        columns = list(places({"k": range(0, block.get("k", 1), EDGE)}))
        is_whole = all(self.tiling.size(loop) % n == 0 for loop, n in block.items())
        has_panels = self.tiling.panel in (EDGE, 2 * EDGE) and self.tiling.width == EDGE
        if kind not in registers.PRODUCTS or not (is_whole and has_panels):
            raise IRError(kernel, "needs words, whole blocks and panels of 16 or 32 for AMX")
        if len(rows) not in (1, 2) or max(self.height, self.depth) > EDGE:
            raise IRError(kernel, f"has a block that AMX's registers cannot hold: {block}")
        self.registers = Block(kind, rows, columns)

    def run(self) -> None:
        with registers.configured(self.height, self.depth):
            super().run()

    def start(self, scratch: ir.Value | None) -> None:
        super().start(scratch)
        sizes = {**self.pixels, "k": self.tiling.panel}
        kind = maps.Structured.read(stages.find(self.kernel, Stage.PRODUCT)[0]).output[0].type
        buffer = allocate(kind.element_type, list(sizes.values()))
        self.staging = Operand(buffer, maps.identity(list(sizes)))

    def slot_of(self, ring: dma.RingOp) -> Buffer:
        """Rows of the image that are a multiple of 256 bytes apart would share few cache sets."""
        *outer, row = ring.slot.shape
        if name_of(ring) != Name.IMAGE or row % (4 * EDGE) or row != self.tiling.size("c"):
            return super().slot_of(ring)
        return replace(allocate(ring.slot.element_type, [*outer, row + EDGE]), shape=[*outer, row])

    def product(self, op: linalg.GenericOp) -> None:
        product = self.begin_product(op)
        if self.fused:
            return

        def block(origin: At, tiling: Tiling, _: Elements) -> None:
            assert product.output
            stored = Matrix(product.output.shifted(origin), self.last)
            if is_filled_for_one_product(op.outputs[0]):
                self.registers.clear()
            else:
                self.registers.load(stored)
            self.multiply(product, origin)
            self.registers.store(stored)

        self.for_each_block(product, block)

    def with_totals(
        self, origin: At, tiling: Tiling, finish: Callable[[At, Tiling, Totals], None]
    ) -> None:
        """The accumulators come to the vector registers through L1, a few rows at a time."""
        ((accumulator, product),) = self.pending.items()
        self.registers.clear()
        self.multiply(product, origin)
        self.registers.store(Matrix(self.staging, self.last))
        size, columns = self.pixels[self.last], self.registers.columns
        together = codes.VECTORS // len(columns)

        def rows(at: At, count: int) -> None:
            here = self.staging.shifted(at)
            vectors = places({self.last: range(count), "k": range(0, tiling.panel, EDGE)})
            totals = [here.load(place, "k", EDGE) for place in vectors]
            start = {**origin, **{loop: origin[loop] + at[loop] for loop in at}}
            part = replace(tiling, block={self.last: count, "k": tiling.panel})
            finish(start, part, {(accumulator, None): totals})

        def line(at: At) -> None:
            rest = size % together
            if size > rest:
                whole = {self.last: range(0, size - rest, together)}
                index.for_each(whole, lambda row: rows({**at, **row}, together))
            if rest:
                rows({**at, self.last: Int.of(size - rest)}, rest)

        index.for_each(
            {n: range(count) for n, count in self.pixels.items() if n != self.last}, line
        )

    def multiply(self, product: Generic, origin: At) -> None:
        image, weights = (operand.shifted(origin) for operand in product.inputs if operand)
        extents, block = product.op.extents, self.tiling.block
        # With the channels outermost, the taps find most of their rows in the first-level cache.
        reduced = sorted(filter(is_reduction, product.op.loops), key=Role.TAP.has)
        steps = {loop: range(0, extents[loop], block.get(loop, 1)) for loop in reduced}
        deep = [loop for loop in product.op.loops if loop in steps and block.get(loop, 1) > 1]
        step = {loop: block[loop] for loop in deep}
        if not (is_run(image, step) and is_run(weights, {**step, "k": self.tiling.panel})):
            raise IRError(product.op.op, "needs each step of a factor to be one run of memory")
        pixels = {loop: range(0, extents[loop], size) for loop, size in self.pixels.items()}
        turns = {**pixels, **steps}

        def fetch(at: At) -> None:
            turn = index.ravel({**origin, **at}, turns)
            prefetch.share_of_next_panel(weights, turn, prod(map(len, turns.values())))

        self.registers.accumulate(
            Matrix(image, self.last),
            Matrix(weights, deep[-1] if deep else ""),
            {**steps, **self.live_taps(product, origin, self.tiling)},
            fetch,
        )


def is_run(operand: Operand, box: Sizes) -> bool:
    """Whether the elements of `box` follow each other in memory, its last loop fastest."""
    strides = [prod(list(box.values())[number + 1 :]) for number in range(len(box))]
    is_plain = isinstance(operand.memory, Buffer)
    return is_plain and [registers.stride_of(operand, loop) for loop in box] == strides


def places(ranges: Mapping[str, Sequence[int]]) -> Elements:
    return [{loop: Int.of(n) for loop, n in place.items()} for place in combinations(ranges)]
