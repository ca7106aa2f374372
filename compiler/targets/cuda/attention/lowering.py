"""Lowers an expanded attention. Each computing warpgroup has 64 of a tile's queries.

    first:    P·V, Q·K | softmax  | P·V, Q·K | softmax
    second:            | P·V, Q·K | softmax  | P·V, Q·K

The warpgroups take turns on the tensor cores, unless a block of keys comes in several copies.
"""

from collections.abc import Sequence
from functools import partial
from math import inf
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, vector

from padc.codegen import blocks
from padc.codegen.blocks import Generic
from padc.codegen.memory import Buffer, Lanes
from padc.codegen.windows import Operand, Window
from padc.dialects import dma
from padc.dialects.kernel import ClearTailOp, RunningSoftmaxOp
from padc.passes.memory.expand_attention import SCORE_TILES, AttentionTile, stages_of
from padc.passes.support import edit, index, maps, stages
from padc.passes.support.kernel import Name, name_of
from padc.passes.support.stages import Stage
from padc.passes.support.tiling import Tiling
from padc.targets.cuda import device, wgmma
from padc.targets.cuda.attention.products import WeightedSum
from padc.targets.cuda.attention.softmax import RunningSoftmax, without_tail
from padc.targets.cuda.attention.tiling import PRODUCT
from padc.targets.cuda.hopper import QUAD, WARPGROUP
from padc.targets.cuda.lowering import CudaLowering
from padc.targets.cuda.turns import Turns
from padc.targets.gpu.products import Fragment
from padc.targets.gpu.swizzle import Swizzle


class AttentionLowering(CudaLowering):
    PRODUCTS = {PRODUCT: WeightedSum}
    FLUSHES_POWERS = True

    def check_stages(self) -> None:
        self.stages = stages_of(self.kernel)

    def start(self, scratch: ir.Value | None) -> None:
        assert scratch is not None
        tile, self.thread = AttentionTile.of(self.tiling), self.thread_number()
        score, epilogue = map(maps.Structured.read, (self.stages.score, self.epilogue_op))
        zero, columns = edit.zero(ir.F32Type.get()), tile.value_chunks * tile.features
        sizes = {"p0": tile.queries, "k": tile.keys, "r0": tile.key_chunks, "c": tile.channels}
        self.scores = {
            name: wgmma.Wgmma(self.gpu, Tiling(sizes, "c"), score, zero, self.thread)
            for name in SCORE_TILES[: len(self.stages.products)]
        }
        sizes = {"p0": tile.queries, "k": columns}
        self.sums = WeightedSum(self.gpu, Tiling(sizes, "k"), epilogue, zero, self.thread)
        self.tile_product = self.sums
        self.scale = plain_scale(score.body) if self.stages.is_normalised else None
        self.softmax = RunningSoftmax(self.scale or 1)
        # Whether one copy of the key serves a whole block of scores.
        self.is_whole = self.stages.products[0].operation.block == score.op.operation.block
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
            case linalg.GenericOp() if op == self.stages.score:
                return self.score(self.generic(op))
            case linalg.GenericOp() if stages.stage_of(op) == Stage.LOG_TOTALS:
                return self.store_log_totals(self.generic(op))
            case RunningSoftmaxOp():
                return self.running_softmax(op)
            case ClearTailOp():
                return self.fill_tail(op, 0)
        return super().lower(op)

    def fill(self, name: str | None) -> None:
        zero = edit.zero(ir.F32Type.get())
        if name == Name.ACCUMULATOR:
            self.sums.reset(zero)
            self.softmax.reset()
            if self.turns:
                self.turns.take()
        elif name in self.scores and self.is_whole:
            self.scores[name].discard()
        elif name in self.scores:
            self.wait_for_products(0)  # ptxas keeps no other product in flight through a loop.
            self.scores[name].reset(zero)

    def product(self, op: linalg.GenericOp) -> None:
        if op in self.stages.products:
            scores = list(self.scores.values())[self.stages.products.index(op)]
            scores.multiply(self.generic(op), overwrites=self.is_whole)
            if not self.turns:
                self.wait_for_products(1)
            elif op == self.stages.products[-1]:
                self.turns.give()  # A wait for the weighted sum alone would make ptxas serialise.
        else:
            values = self.generic(op).inputs[1]
            assert values
            self.sums.add(self.weights, values, self.turns.take if self.turns else lambda: None)
        self.in_flight = True

    def score(self, generic: Generic) -> None:
        """The inputs are loaded while the products run."""
        first, *second = self.scores.values()
        fragments = first.fragments()
        copy = edit.copy_op if self.stages.is_normalised else contractible
        inputs = [load_all(operand, fragments) for operand in generic.inputs if operand]
        self.wait_for_products(0)
        weights = []
        for *others, pair in zip(*inputs, *(x.values() for x in second), first.values()):
            if not self.scale:
                pair = edit.inline(generic.op.body, [*others, pair], copy=copy)
            weights += [vector.extract(edit.splat(pair, 2), [], [lane]) for lane in (0, 1)]
        self.weights: Sequence[ir.Value] = weights

    def fill_tail(self, op: RunningSoftmaxOp | ClearTailOp, fill: float) -> None:
        first, keys = self.values[op.first], self.values[op.keys]
        self.weights = without_tail(self.weights, self.thread, first, keys, fill)

    def running_softmax(self, op: RunningSoftmaxOp) -> None:
        self.fill_tail(op, -inf)
        totals = list(map(wgmma.pinned, self.sums.registers()))
        self.weights, totals = self.softmax.step(self.weights, totals)
        self.sums.set_registers(totals)

    def store_log_totals(self, generic: Generic) -> None:
        """The first two fragments are in this thread's two rows."""
        statistics = self.softmax.row_maxima(), self.softmax.row_totals()
        for part, maximum, total in zip(self.sums.fragments(), *statistics):
            with index.when(self.thread % QUAD < 1):
                blocks.finish(generic, maximum, [total], part.at, "p0", 1)

    def epilogue(self, op: linalg.GenericOp) -> None:
        if self.turns:
            self.turns.give()
        totals, generic = self.softmax.row_totals(), self.generic(op)
        self.wait_for_products(0)
        parts = zip(self.sums.order(), self.sums.fragments(), self.sums.values())
        for (_, _, row), part, sums in parts:
            blocks.finish(generic, sums, [totals[row]], part.at, part.loop, part.width)


def contractible(op: ir.OpView, operands: Sequence[ir.Value]) -> ir.OpView:
    """A copy of `op` that may become part of an FMA."""
    copy = edit.copy_op(op, operands)
    if isinstance(op, arith.MulFOp | arith.AddFOp | arith.SubFOp):
        copy.attributes["fastmath"] = ir.Attribute.parse("#arith.fastmath<contract>")
    return copy


def load_all(operand: Operand, fragments: Sequence[Fragment]) -> list[ir.Value]:
    """A vector for each fragment. Only a tile at an edge guards its loads."""
    loops, window = maps.loops_in(operand.axes), operand.memory
    places = [tuple(part.at[loop] for loop in loops) for part in fragments]
    distinct = dict(zip(places, fragments))

    def load(memory: Buffer | Window) -> list[ir.Value]:
        source = Operand(memory, operand.axes)
        return [source.load(part.at, part.loop, part.width) for part in distinct.values()]

    if isinstance(window, Window) and fragments[0].loop in loops:
        kinds = [Lanes(width=fragments[0].width).kind(window.element)] * len(distinct)
        inside = window.unguarded()
        loaded = index.branch(
            window.is_inside(), kinds, partial(load, inside), partial(load, window)
        )
    else:
        loaded = load(window)
    return list(map(dict(zip(distinct, loaded)).__getitem__, places))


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
