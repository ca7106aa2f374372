"""What workers that run at the same time tell each other through: 64-bit words, and waiting."""

from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import llvm, scf

from padc.passes.support.index import Condition, as_value

Ordering = llvm.AtomicOrdering
WORD_BYTES = 8


def load(word: ir.Value, ordering: llvm.AtomicOrdering, scope: str | None = None) -> ir.Value:
    kind = ir.IntegerType.get_signless(8 * WORD_BYTES)
    return llvm.load(kind, word, alignment=WORD_BYTES, ordering=ordering, syncscope=scope)


def store(
    value: ir.Value, word: ir.Value, ordering: llvm.AtomicOrdering, scope: str | None = None
) -> None:
    llvm.store(value, word, alignment=WORD_BYTES, ordering=ordering, syncscope=scope)


def repeat(
    carried: Sequence[ir.Value],
    body: Callable[[list[ir.Value]], tuple[Condition, Sequence[ir.Value]]],
) -> list[ir.Value]:
    """Thread `carried` through `body`, once and then for as long as it gives true."""
    kinds = [value.type for value in carried]
    op = scf.WhileOp(kinds, list(carried))
    before, after = op.before.blocks.append(*kinds), op.after.blocks.append(*kinds)
    with ir.InsertionPoint(before):
        again, values = body(list(before.arguments))
        scf.condition(as_value(again), list(values))
    with ir.InsertionPoint(after):
        scf.yield_(list(after.arguments))
    return list(op.results)
