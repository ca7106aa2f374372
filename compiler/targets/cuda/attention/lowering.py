"""Lowers an expanded attention. Each computing warpgroup has 64 of a tile's queries.

    first:    P·V, Q·K | softmax  | P·V, Q·K | softmax
    second:            | P·V, Q·K | softmax  | P·V, Q·K

The warpgroups take turns on the tensor cores, unless a block of keys comes in several copies.
"""

from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, vector

from padc.codegen import blocks
from padc.dialects import dma
from padc.dialects.kernel import RunningSoftmaxOp
from padc.passes.memory.expand_attention import SCORES, AttentionTile, stages_of
from padc.passes.support import edit, maps
from padc.passes.support.kernel import Name, name_of
from padc.passes.support.tiling import Tiling
from padc.targets.cuda import device, wgmma
from padc.targets.cuda.attention.products import WeightedSum
from padc.targets.cuda.attention.softmax import RunningSoftmax
from padc.targets.cuda.attention.tiling import PRODUCT
from padc.targets.cuda.hopper import WARPGROUP
from padc.targets.cuda.lowering import CudaLowering
from padc.targets.cuda.turns import Turns
from padc.targets.gpu.swizzle import Swizzle


class AttentionLowering(CudaLowering):
    PRODUCTS = {PRODUCT: WeightedSum}

    def check_stages(self) -> None:
        self.first_product, self.score_op = stages_of(self.kernel)[:2]

    def start(self, scratch: ir.Value | None) -> None:
        assert scratch is not None
        tile, self.thread = AttentionTile.of(self.tiling), self.thread_number()
        score, epilogue = map(maps.Structured.read, (self.score_op, self.epilogue_op))
        zero, columns = edit.zero(ir.F32Type.get()), tile.value_chunks * tile.features
        sizes = {"p0": tile.queries, "k": tile.keys, "r0": tile.key_chunks, "c": tile.channels}
        self.scores = wgmma.Wgmma(self.gpu, Tiling(sizes, "c"), score, zero, self.thread)
        sizes = {"p0": tile.queries, "k": columns}
        self.sums = WeightedSum(self.gpu, Tiling(sizes, "k"), epilogue, zero, self.thread)
        self.tile_product = self.sums
        self.scale = plain_scale(score.body)
        self.softmax = RunningSoftmax(self.thread, self.scale or 1)
        # Whether one copy of the key serves a whole block of scores.
        self.is_whole = self.first_product.operation.block == self.score_op.operation.block
        self.start_producer(scratch)

    def swizzle(self, ring: dma.RingOp) -> Swizzle:
        return Swizzle(ring.slot.shape[-1] * edit.element_bytes(ring.slot.element_type))

    def consume(self, block: ir.Block) -> None:
        self.turns = Turns(device.uniform(self.thread // WARPGROUP)) if self.is_whole else None
        super().consume(block)

    def lower(self, op: ir.OpView) -> Any:
        match op:
            case linalg.FillOp():
                return self.fill(name_of(op.outputs[0].owner))
            case linalg.GenericOp() if op == self.score_op:
                return self.score(op)
            case RunningSoftmaxOp():
                return self.running_softmax(op)
        return super().lower(op)

    def fill(self, name: str | None) -> None:
        zero = edit.zero(ir.F32Type.get())
        if name == Name.ACCUMULATOR:
            self.sums.reset(zero)
            self.softmax.reset()
            if self.turns:
                self.turns.take()
        elif name == SCORES and self.is_whole:
            self.scores.discard()
        elif name == SCORES:
            self.wait_for_products(0)  # ptxas keeps no other product in flight through a loop.
            self.scores.reset(zero)

    def product(self, op: linalg.GenericOp) -> None:
        if op == self.first_product:
            self.scores.multiply(self.generic(op), overwrites=self.is_whole)
            if self.turns:  # A wait for the second product alone would make ptxas serialise both.
                self.turns.give()
            else:
                self.wait_for_products(1)
        else:
            values = self.generic(op).inputs[1]
            assert values
            self.sums.add(self.weights, values, self.turns.take if self.turns else lambda: None)
        self.in_flight = True

    def score(self, op: linalg.GenericOp) -> None:
        """The inputs are loaded while the product runs."""
        generic, fragments = self.generic(op), self.scores.fragments()
        inputs = [
            [operand.load(part.at, part.loop, part.width) for operand in generic.inputs if operand]
            for part in fragments
        ]
        self.wait_for_products(0)
        self.weights = []
        for pair, loaded in zip(self.scores.values(), inputs):
            pair = pair if self.scale else edit.inline(generic.op.body, [*loaded, pair])
            self.weights += [vector.extract(edit.splat(pair, 2), [], [lane]) for lane in (0, 1)]

    def running_softmax(self, op: RunningSoftmaxOp) -> None:
        keys, block = self.values[op.keys], self.scores.columns
        rest = keys % block
        if rest.variable is not None or rest.offset:
            is_last = keys - self.values[op.first] < block
            self.weights = self.softmax.without_tail(self.weights, rest, is_last)
        totals = list(map(wgmma.pinned, self.sums.registers()))
        self.weights, totals = self.softmax.step(self.weights, totals)
        self.sums.set_registers(totals)

    def epilogue(self, op: linalg.GenericOp) -> None:
        if self.turns:
            self.turns.give()
        totals, generic = self.softmax.row_totals(), self.generic(op)
        self.wait_for_products(0)
        parts = zip(self.sums.order(), self.sums.fragments(), self.sums.values())
        for (_, _, row), part, sums in parts:
            blocks.finish(generic, sums, [totals[row]], part.at, part.loop, part.width)


def plain_scale(score: ir.Block) -> float | None:
    """The factor, if all that `score` does is to multiply by a number from 0 to 1."""
    accumulator, result = score.arguments[len(score.arguments) - 1], edit.yielded(score)
    if isinstance(result.owner, arith.AddFOp) and edit.is_zero(result.owner.rhs):
        result = result.owner.lhs  # It changes only the sign of a zero.
    if result == accumulator:
        return 1.0
    op = result.owner
    if not (isinstance(op, arith.MulFOp) and op.lhs == accumulator and edit.is_constant(op.rhs)):
        return None
    factor = float(op.rhs.owner.value.value)
    return factor if 0 < factor <= 1 else None
