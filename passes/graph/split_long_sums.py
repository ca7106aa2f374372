"""A long sum that no kernel took is added up in stages, so that its rounding error stays small."""

from collections.abc import Sequence
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from padc.dialects import dma
from padc.passes.graph import totals
from padc.passes.support import edit, index, maps, pads
from padc.passes.support.index import Int
from padc.passes.support.symbolic import is_open

LONGEST = 2048  # the most terms that one accumulator takes


def split_long_sums(module: ir.Operation) -> None:
    """Rewrite each long sum of floats in host code as partial sums, and a sum of those.

                                 %padded = tensor.pad %x high[2]
    %y = sum(%x: 1000003)   ->   %parts = sum(reshape(%padded): 489x2045, axis 1)
                                 %y = sum(%parts)

    IREE adds the terms one by one, and in f32 a million of them lose 1%. An axis whose size is
    dynamic is split once, into parts of at most `LONGEST`.
    """
    for op in edit.find(module, (linalg.GenericOp, linalg.ReduceOp), host_only=True):
        structured = maps.Structured.match(op)
        if structured and is_long_sum(structured):
            with ir.InsertionPoint(op), op.location:
                edit.replace(op, in_stages(structured))
    edit.erase_unused(module)


def term_of(op: maps.Structured) -> ir.Value | None:
    """What the body adds to its accumulator, if that is all it does with it."""
    combiner, total = edit.yielded(op.body).owner, op.body.arguments[-1]
    if not isinstance(combiner, arith.AddFOp) or len(list(total.uses)) != 1:
        return None
    terms = [x for x in combiner.operands if x != total]
    return terms[0] if len(terms) == 1 else None


def is_long_sum(op: maps.Structured) -> bool:
    """Whether `op` adds up the elements of one tensor, each once, and too many in a row."""
    if len(op.inputs) != 1 or len(op.op.results) != 1 or (term := term_of(op)) is None:
        return False
    (_, axes), kept = op.inputs[0], maps.loops_in(op.output[1])
    reads_each_once = len(axes) == len(maps.loops_in(axes)) == len(op.loops) and maps.is_whole(
        op.inputs[0]
    )
    if not (reads_each_once and maps.is_whole(op.output) and edit.is_scalar_code(op.body)):
        return False
    if isinstance(term.owner, arith.ExtFOp) and isinstance(term.type, ir.F64Type):
        return False  # The accumulator has so many more bits than a term that no length matters.
    extents = [extent for loop, extent in op.extents.items() if loop not in kept]
    return any(map(is_open, extents)) or prod(extents) > LONGEST


def in_stages(op: maps.Structured) -> ir.Value:
    (source, axes), (initial, kept) = op.inputs[0], op.output
    element, loops = edit.accumulator_type(initial.type.element_type), maps.loops_in(axes)
    each = maps.identity(range(len(loops)))
    x = maps.generic(
        range(len(loops)),
        [(source, each)],
        (totals.empty_like(source, element), each),
        lambda given, _: edit.convert_float(edit.inline(op.body, [given], term_of(op)), element),
    ).result
    for axis in reversed(range(len(loops))):
        if {loops[axis]: 1} not in kept:
            x = sum_axis(x, axis)
            del loops[axis]
    along = [{loops.index(loop): 1 for loop in terms} for terms in kept]
    return maps.generic(
        range(len(loops)),
        [(x, each[: len(loops)]), (initial, along)],
        (totals.empty_like(initial, initial.type.element_type), along),
        lambda total, start, _: arith.addf(edit.convert_float(total, start.type), start),
    ).result


def sum_axis(x: ir.Value, axis: int) -> ir.Value:
    extent = x.type.shape[axis]
    if extent == dma.DYNAMIC:
        return plain_sum(plain_sum(in_parts(x, axis), axis + 1), axis)
    return (
        sum_axis(plain_sum(in_parts(x, axis), axis + 1), axis)
        if extent > LONGEST
        else plain_sum(x, axis)
    )


def sizes_of(x: ir.Value) -> list[dma.Index]:
    return [
        tensor.dim(x, index.constant(axis)) if n == dma.DYNAMIC else n
        for axis, n in enumerate(x.type.shape)
    ]


def plain_sum(x: ir.Value, axis: int) -> ir.Value:
    element, loops = x.type.element_type, range(x.type.rank)
    kept = [loop for loop in loops if loop != axis]
    sizes = sizes_of(x)
    start = linalg.fill(edit.zero(element), outs=[tensor.empty([sizes[n] for n in kept], element)])
    return maps.generic(
        loops, [(x, maps.identity(loops))], (start, maps.identity(kept)), arith.addf
    ).result


def in_parts(x: ir.Value, axis: int) -> ir.Value:
    """`x`, with `axis` as two: the fewest equal parts, whose last is filled up with zeros."""
    sizes, element = sizes_of(x), x.type.element_type
    extent = sizes[axis]
    if isinstance(extent, int):
        count = -(-extent // LONGEST)
        length = -(-extent // count)
        padded: dma.Index = count * length
        missing: dma.Index = count * length - extent
    else:
        count = (Int.of(extent) // LONGEST + 1).value
        length = arith.ceildivui(extent, count)
        padded = arith.muli(count, length)
        missing = arith.subi(padded, extent)

    def around(*new: dma.Index) -> Sequence[dma.Index]:
        return [*sizes[:axis], *new, *sizes[axis + 1 :]]

    zeros = [0] * len(sizes)
    padding = dma.Padding(
        zeros, [*zeros[:axis], missing, *zeros[axis + 1 :]], dma.Mode.CONSTANT, edit.zero(element)
    )
    x = pads.build_pad(x, padding, ir.RankedTensorType.get(pads.static(around(padded)), element))
    dynamic, static = edit.split(around(count, length))
    groups = [[n] if n < axis else [n + 1] if n > axis else [n, n + 1] for n in range(len(sizes))]
    return tensor.expand_shape(ir.RankedTensorType.get(static, element), x, groups, dynamic, static)
