"""The running softmax, on the accumulators of `wgmma`.

A thread's accumulator number `4j + 2h + e` is in its row `h`, at the column `8j + 2t + e`, where
`t` is the thread's place in its quad. So the four threads of a quad hold two whole rows.
"""

from collections.abc import Callable, Sequence
from math import e, inf, log2

from iree.compiler import ir
from iree.compiler.dialects import arith, math, nvvm

from padc.passes.support import index
from padc.passes.support.index import Int
from padc.targets.cuda.hopper import QUAD, WARP
from padc.targets.cuda.natives import f32, normal_exp2
from padc.targets.gpu.values import Variable, i32

ROWS = 2  # of a thread
Values = Sequence[ir.Value]
Combine = Callable[[ir.Value, ir.Value], ir.Value]


class RunningSoftmax:
    def __init__(self, scale: float) -> None:
        """It is the softmax of its scores times the positive `scale`."""
        self.scale = scale
        self.maxima, self.totals = ([Variable(f32(0)) for _ in range(ROWS)] for _ in range(2))

    def reset(self) -> None:
        for maximum, total in zip(self.maxima, self.totals):
            maximum.set(f32(-inf))
            total.set(f32(0))  # Each thread keeps the total of its own columns.

    def step(self, scores: Values, accumulators: Values) -> tuple[list[ir.Value], list[ir.Value]]:
        """The weights of `scores`, and the `accumulators` scaled to match them.

        A maximum skips a NaN, whose weight then makes the row NaN.
        """
        shifts, factors = [], []
        for row, maximum in enumerate(self.maxima):
            before = maximum.get()
            own = combined(arith.maxnumf, [before, *in_row(scores, row)])
            maximum.set(now := over_quad(arith.maxnumf, own))
            is_masked = arith.cmpf(arith.CmpFPredicate.OEQ, now, f32(-inf))
            shifts.append(arith.select(is_masked, f32(0), now))
            factors.append(self.weight(before, shifts[row]))
        weights = [self.weight(x, shifts[row_of(number)]) for number, x in enumerate(scores)]
        for row, total in enumerate(self.totals):
            more = combined(arith.addf, in_row(weights, row))
            total.set(math.fma(total.get(), factors[row], more))
        return weights, [arith.mulf(x, factors[row_of(n)]) for n, x in enumerate(accumulators)]

    def weight(self, score: ir.Value, shift: ir.Value) -> ir.Value:
        """One FMA would leave the rounding error of a large shift in the exponent."""
        return normal_exp2(arith.mulf(arith.subf(score, shift), f32(self.scale * log2(e))))

    def row_maxima(self) -> list[ir.Value]:
        return [arith.mulf(maximum.get(), f32(self.scale)) for maximum in self.maxima]

    def row_totals(self) -> list[ir.Value]:
        return [over_quad(arith.addf, total.get()) for total in self.totals]


def without_tail(scores: Values, thread: Int, first: Int, keys: Int, fill: float) -> Values:
    """The `scores` of a block from the key `first`, with `fill` past the last of the `keys`."""
    block = len(scores) // ROWS * QUAD
    rest = keys % block
    if rest.variable is None and not rest.offset:
        return scores

    def masked(number: int) -> ir.Value:
        column = number // 4 * 8 + number % 2  # for the first thread of a quad
        if rest.variable is None and column + 2 * (QUAD - 1) < rest.offset:
            return scores[number]
        is_key = thread % QUAD * 2 < rest - column
        return arith.select(index.as_value(is_key), scores[number], f32(fill))

    kinds, numbers = [score.type for score in scores], range(len(scores))
    is_last = keys - first < block
    return index.branch(is_last, kinds, lambda: list(map(masked, numbers)), lambda: scores)


def row_of(number: int) -> int:
    return number // 2 % ROWS


def in_row(values: Values, row: int) -> list[ir.Value]:
    return [value for number, value in enumerate(values) if row_of(number) == row]


def combined(combine: Combine, values: Values) -> ir.Value:
    """As a tree, whose branches do not wait for each other."""
    half = len(values) // 2
    if not half:
        return values[0]
    return combine(combined(combine, values[:half]), combined(combine, values[half:]))


def over_quad(combine: Combine, value: ir.Value) -> ir.Value:
    for bit in (1, 2):
        other = nvvm.ShflOp(i32(-1), value, i32(bit), i32(WARP - 1), nvvm.ShflKind.bfly).result
        value = combine(value, other)
    return value
