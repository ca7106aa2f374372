"""The tile product: an FREP loop on two streams, or plain loops for any other reduction."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import arith, memref

from padc.dialects.diagnostics import IRError
from padc.passes.support import edit, index
from padc.passes.support.index import Int
from padc.passes.support.kernel import is_reduction
from padc.runtime.snitch.hardware import STREAM_LOOPS, STREAM_WORD, StreamRegister
from padc.targets import blocks
from padc.targets.blocks import At, Generic
from padc.targets.memory import Buffer
from padc.targets.snitch import instructions
from padc.targets.snitch.shares import Share, load_inputs, lockstep
from padc.targets.windows import Operand

MAX_BLOCK = 16  # A stream repeats a word at most so many times.


def multiply_in_loops(product: Generic, share: Share) -> None:
    op, cells = product.op, share.cells()
    ranges = {loop: range(op.extents[loop]) for loop in op.loops if is_reduction(loop)}

    def block(origin: At) -> None:
        here = blocks.shifted(product, origin)
        assert here.output

        def step(at: At, sums: list[ir.Value]) -> list[ir.Value]:
            there = blocks.shifted(here, at)
            return lockstep(op.body, [[*load_inputs(there, c), s] for c, s in zip(cells, sums)])

        sums = index.loop_nest(ranges, [here.output.load(cell, "", 1) for cell in cells], step)
        for cell, total in zip(cells, sums):
            here.output.store(total, cell, "", 1)

    share.for_each_block(block)


@dataclass(frozen=True)
class Pattern:
    """The words that a stream takes for one block. The innermost loop comes first."""

    repeats: int
    loops: Sequence[tuple[int, int]]  # the trips, and the stride in bytes

    def configure(self, stream: int) -> None:
        """The hardware adds an increment on each step, and does not rewind the inner loops."""
        instructions.configure_stream(stream, StreamRegister.REPEAT, self.repeats - 1)
        reached = 0
        for number, (trips, stride) in enumerate(self.loops):
            instructions.configure_stream(stream, StreamRegister.BOUND + number, trips - 1)
            instructions.configure_stream(stream, StreamRegister.STRIDE + number, stride - reached)
            reached += stride * (trips - 1)

    def start(self, stream: int, operand: Operand) -> None:
        assert isinstance(operand.memory, Buffer)
        pointer = StreamRegister.READ_POINTER + len(self.loops) - 1
        instructions.configure_stream(stream, pointer, instructions.address(operand.memory))


class StreamedProduct:
    """A block's sums stay in registers through the whole reduction of a tile.

    A stream's word is 64 bits. In f32 it is two channels, so each sum has two lanes.
    """

    def __init__(self, product: Generic, share: Share) -> None:
        op, self.product, self.share = product.op, product, share
        kinds = {str(edit.element_of(value.type)) for value in op.op.operands}
        if kinds not in ({"f32"}, {"f64"}) or not blocks.fused_factors(op):
            raise IRError(op.op, "cannot be an FREP loop: it needs a sum of products in f32 or f64")
        if share.size > MAX_BLOCK:
            raise IRError(op.op, f"needs a block of at most {MAX_BLOCK} sums, not {share.size}")
        self.packed = kinds == {"f32"}
        self.trips = {loop: op.extents[loop] for loop in reversed(op.loops) if is_reduction(loop)}
        if self.packed:
            if self.trips.get("c", 1) % 2:
                raise IRError(op.op, "needs an even tile of c for an FREP loop in f32")
            self.trips["c"] //= 2
        self.patterns = [self.pattern(operand) for operand in product.inputs]

    def pattern(self, operand: Operand | None) -> Pattern:
        op, memory = self.product.op.op, operand and operand.memory
        if not (operand and operand.axes and isinstance(memory, Buffer)):
            raise IRError(op, "needs both operands in L1 for an FREP loop")
        strides = dict.fromkeys([*self.product.op.loops, self.share.along], 0)
        for terms, stride in zip(operand.axes, memory.strides):
            strides |= {loop: n * stride * memory.itemsize for loop, n in terms.items()}
        if self.packed:
            strides["c"] *= 2
            if strides["c"] != STREAM_WORD:
                raise IRError(op, "needs its lanes along c for an FREP loop in f32")
        along = self.share.along
        trips = {along: self.share.size if strides[along] else 1, **self.trips}
        loops = [(count, strides[loop]) for loop, count in trips.items() if count > 1]
        if len(loops) > STREAM_LOOPS:
            raise IRError(op, f"needs a stream of {len(loops)} loops, but one has {STREAM_LOOPS}")
        return Pattern(1 if strides[along] else self.share.size, loops or [(1, 0)])

    def prepare(self) -> None:
        """What is the same for every block, done once in a kernel."""
        for stream, pattern in enumerate(self.patterns):
            pattern.configure(stream)

    def multiply(self, spill: ir.Value) -> None:
        """`spill` is bytes on the stack, a word for each sum of a block."""
        cells, iterations = self.share.cells(), prod(self.trips.values())

        def block(origin: At) -> None:
            here = blocks.shifted(self.product, origin)
            assert here.output
            for stream, (pattern, operand) in enumerate(zip(self.patterns, here.inputs)):
                assert operand
                pattern.start(stream, operand)
            if self.packed:
                zeros = [edit.zero(ir.F64Type.get())] * len(cells)
                pairs = instructions.repeat_fmas(zeros, iterations, packed=True)
                sums = add_lanes(pairs, [here.output.load(cell, "", 1) for cell in cells], spill)
            else:
                sums = [here.output.load(cell, "", 1) for cell in cells]
                sums = instructions.repeat_fmas(sums, iterations, packed=False)
            for cell, total in zip(cells, sums):
                here.output.store(total, cell, "", 1)

        self.share.for_each_block(block)


def add_lanes(pairs: Sequence[ir.Value], sums: list[ir.Value], spill: ir.Value) -> list[ir.Value]:
    """The lanes part in memory. LLVM would take them through the integer registers."""
    words, lanes = view(spill, ir.F64Type.get()), view(spill, ir.F32Type.get())
    for number, pair in enumerate(pairs):
        memref.store(pair, words, [index.constant(number)])
    instructions.on_integers("", instructions.address(Buffer.dense(words, [len(pairs)])))
    for lane in range(2):
        parts = [memref.load(lanes, [Int.of(2 * n + lane).value]) for n in range(len(pairs))]
        sums = list(map(arith.addf, sums, parts))
    return sums


def view(memory: ir.Value, element: ir.Type) -> ir.Value:
    """The bytes of `memory` as cells."""
    cells = memory.type.shape[0] // edit.element_bytes(element)
    kind = ir.MemRefType.get([cells], element, memory_space=memory.type.memory_space)
    return memref.view(kind, memory, index.constant(0), [])
