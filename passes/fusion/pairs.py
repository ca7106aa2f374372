"""Two f32 in one i64. A stage has one accumulator, and in that form it can carry two sums."""

from iree.compiler import ir
from iree.compiler.dialects import arith

from padc.passes.support import index

Pair = tuple[ir.Value, ir.Value]


def pair_type() -> ir.Type:
    return ir.IntegerType.get_signless(64)


def packed(first: ir.Value, second: ir.Value) -> ir.Value:
    i32 = ir.IntegerType.get_signless(32)
    low, high = (arith.extui(pair_type(), arith.bitcast(i32, x)) for x in (first, second))
    return arith.ori(low, arith.shli(high, index.constant(32, pair_type())))


def unpacked(pair: ir.Value) -> Pair:
    halves = pair, arith.shrui(pair, index.constant(32, pair.type))
    i32 = ir.IntegerType.get_signless(32)
    first, second = (arith.bitcast(ir.F32Type.get(), arith.trunci(i32, x)) for x in halves)
    return first, second


def add_pairs(first: ir.Value, second: ir.Value) -> ir.OpView:
    """A combiner, like `arith.AddFOp`."""
    return packed(*map(arith.addf, unpacked(first), unpacked(second))).owner
