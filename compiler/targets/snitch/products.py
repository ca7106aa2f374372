"""The tile product: an FREP loop on two SSR streams, or plain loops for any other reduction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import arith, memref

from padc.codegen import blocks
from padc.codegen.blocks import At, Generic
from padc.codegen.memory import Buffer
from padc.codegen.windows import Operand
from padc.dialects.diagnostics import IRError
from padc.passes.support import edit, index, maps
from padc.passes.support.kernel import is_reduction
from padc.runtime.snitch.hardware import STREAM_LOOPS, STREAM_WORD, StreamRegister
from padc.targets.snitch import instructions
from padc.targets.snitch.literals import Literals
from padc.targets.snitch.shares import Share, loads, lockstep

MAX_BLOCK = 16  # A stream repeats a word at most so many times.

Values = list[ir.Value]


class Product:
    """Plain loops on one block, whose accumulators are in registers from `begin` to `end`.

    Both take a function that gives the block's values before this part of the reduction.
    """

    def __init__(self, op: maps.Structured, share: Share, literals: Literals) -> None:
        self.op, self.share, self.literals = op, share, literals

    def prepare(self, product: Generic) -> None:
        """What is the same for every block, done once in a kernel."""

    def begin(self, before: Callable[[], Values]) -> Values:
        return before()

    def accumulate(self, block: Generic, registers: Values) -> Values:
        op, elements = self.op, self.share.elements()
        ranges = {loop: range(op.extents[loop]) for loop in op.loops if is_reduction(loop)}

        def step(at: At, carried: Values) -> Values:
            here = blocks.shifted(block, at)
            arguments = [*loads(here.inputs, elements), lambda: carried]
            return lockstep(op.body, arguments, len(elements), self.literals)

        return index.loop_nest(ranges, registers, step)

    def end(self, registers: Values, before: Callable[[], Values]) -> Values:
        return registers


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


class FrepProduct(Product):
    """One FREP loop on two streams.

    A stream's word is 64 bits. In f32 it is two channels, so each accumulator has two lanes.
    """

    def __init__(self, op: maps.Structured, share: Share, literals: Literals) -> None:
        super().__init__(op, share, literals)
        kinds = {str(edit.element_of(value.type)) for value in op.op.operands}
        if kinds not in ({"f32"}, {"f64"}) or not blocks.fused_factors(op):
            raise IRError(op.op, "cannot be an FREP loop: it needs a sum of products in f32 or f64")
        if share.size > MAX_BLOCK:
            raise IRError(op.op, f"needs a block of at most {MAX_BLOCK} elements, not {share.size}")
        self.packed = kinds == {"f32"}
        self.trips = {loop: op.extents[loop] for loop in reversed(op.loops) if is_reduction(loop)}
        if self.packed:
            if self.trips.get("c", 1) % 2:
                raise IRError(op.op, "needs an even tile of c for an FREP loop in f32")
            self.trips["c"] //= 2
            words = ir.MemRefType.get([share.size * STREAM_WORD], ir.IntegerType.get_signless(8))
            self.spill = memref.alloca(words, [], [], alignment=STREAM_WORD)

    def pattern(self, operand: Operand | None) -> Pattern:
        op, memory = self.op.op, operand and operand.memory
        if not (operand and operand.axes and isinstance(memory, Buffer)):
            raise IRError(op, "needs both operands in L1 for an FREP loop")
        strides = dict.fromkeys([*self.op.loops, self.share.along], 0)
        for terms, stride in zip(operand.axes, memory.strides):
            strides |= {loop: n * stride * memory.itemsize for loop, n in terms.items()}
        if self.packed:
            strides["c"] *= 2
            if strides["c"] != STREAM_WORD:
                raise IRError(op, "needs its lanes along c for an FREP loop in f32")
        along = self.share.along
        strides[along] *= self.share.ways
        trips = {along: self.share.size if strides[along] else 1, **self.trips}
        loops = [(count, strides[loop]) for loop, count in trips.items() if count > 1]
        if len(loops) > STREAM_LOOPS:
            raise IRError(op, f"needs a stream of {len(loops)} loops, but one has {STREAM_LOOPS}")
        return Pattern(1 if strides[along] else self.share.size, loops or [(1, 0)])

    def prepare(self, product: Generic) -> None:
        self.patterns = [self.pattern(operand) for operand in product.inputs]
        for stream, pattern in enumerate(self.patterns):
            pattern.configure(stream)

    def begin(self, before: Callable[[], Values]) -> Values:
        return [edit.zero(ir.F64Type.get())] * self.share.size if self.packed else before()

    def accumulate(self, block: Generic, registers: Values) -> Values:
        for stream, (pattern, operand) in enumerate(zip(self.patterns, block.inputs)):
            assert operand
            pattern.start(stream, operand)
        return instructions.repeat_fmas(registers, prod(self.trips.values()), packed=self.packed)

    def end(self, registers: Values, before: Callable[[], Values]) -> Values:
        """The lanes part in memory. LLVM would take them through the integer registers."""
        if not self.packed:
            return registers
        words = instructions.view(self.spill, ir.F64Type.get())
        lanes = instructions.view(self.spill, ir.F32Type.get())
        for number, pair in enumerate(registers):
            memref.store(pair, words, [index.constant(number)])
        instructions.on_integers("", instructions.address(Buffer.dense(words, [len(registers)])))
        totals = before()
        for lane in range(2):
            parts = [memref.load(lanes, [index.constant(2 * n + lane)]) for n in range(len(totals))]
            totals = list(map(arith.addf, totals, parts))
        return totals
