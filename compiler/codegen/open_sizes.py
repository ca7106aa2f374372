"""How a kernel gets its open sizes: as the launch's constants, which have 32 bits each."""

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, hal

from padc.passes.support import edit, index

WORDS, WORD_BITS = 2, 32  # to a size
# A binding of open size is declared this long. Only LLVM sees that, and it checks no bounds.
ANY_LENGTH = 1 << 46


def pass_as_constants(call: flow.DispatchOp, count: int) -> None:
    """The first `count` arguments of `call` become its workload, and its constants."""
    sizes, tensors = list(call.arguments)[:count], list(call.arguments)[count:]
    word = ir.IntegerType.get_signless(WORD_BITS)
    with ir.InsertionPoint(call), call.location:
        shift = index.constant(WORD_BITS)
        halves = [half for size in sizes for half in (size, arith.shrui(size, shift))]
        operands = [*(arith.index_castui(word, half) for half in halves), *tensors]
        dims = list(call.argument_dims), list(call.result_dims)
        new = flow.DispatchOp(call.results.types, sizes, call.entry_points, operands, *dims)
    for old, result in zip(call.results, new.results):
        old.replace_all_uses_with(result)
    edit.erase(call)


def load(layout: ir.Attribute, count: int) -> list[ir.Value]:
    """The sizes, in the kernel."""
    word, size = ir.IntegerType.get_signless(WORD_BITS), ir.IndexType.get()
    ordinals = [ir.IntegerAttr.get(size, number) for number in range(WORDS * count)]
    loads = [hal.InterfaceConstantLoadOp(word, layout, ordinal) for ordinal in ordinals]
    words = [arith.index_castui(size, op.result) for op in loads]
    shift = index.constant(WORD_BITS)
    return [arith.ori(low, arith.shli(high, shift)) for low, high in zip(words[::2], words[1::2])]
