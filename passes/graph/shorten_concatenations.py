"""Concatenations are rewritten to have few enough pieces for one kernel to read."""

from iree.compiler import ir
from iree.compiler.dialects import tensor

from padc.dialects import dma
from padc.passes.support import edit, pads, views

MOST_PIECES = 8
GROUP = 6  # the pieces of an inner concatenation


def shorten_concatenations(module: ir.Operation) -> None:
    """Join adjacent slices of one tensor, and then the first pieces of a long list in groups.

    concat(%x[0:4], %x[4:8], %y)                  ->    concat(%x[0:8], %y)
    concat(%a, %b, %c, %d, %e, %f, %g, %h, %i)    ->    concat(concat(%a, .., %f), %g, %h, %i)

    A dense network concatenates all its results so far at every layer. Those share their groups.
    """
    groups: dict[tuple[object, ...], ir.Value] = {}
    for op in edit.find(module, tensor.ConcatOp, host_only=True):
        pieces, axis = list(op.inputs), op.dim.value
        if not all(map(views.is_static, pieces)):
            continue
        with ir.InsertionPoint(op), op.location:
            pieces = with_slices_joined(pieces, axis)
            while len(pieces) > MOST_PIECES:
                whole = len(pieces) - len(pieces) % GROUP
                runs = [tuple(pieces[first : first + GROUP]) for first in range(0, whole, GROUP)]
                keys = [(op.operation.block, axis, *run) for run in runs]
                for key, run in zip(keys, runs):
                    if key not in groups:
                        groups[key] = build_concatenation(list(run), axis)
                pieces[:whole] = [groups[key] for key in keys]
            if len(pieces) < len(op.inputs):
                edit.replace(op, edit.cast_to(build_concatenation(pieces, axis), op.result.type))
    edit.erase_unused(module)


def with_slices_joined(pieces: list[ir.Value], axis: int) -> list[ir.Value]:
    joined = pieces[:1]
    for piece in pieces[1:]:
        both = joined_slices(joined[-1], piece, axis)
        joined[-1:] = [joined[-1], piece] if both is None else [both]
    return joined


def joined_slices(first: ir.Value, second: ir.Value, axis: int) -> ir.Value | None:
    """One slice for two, if the `second` goes on along `axis` where the `first` ends."""
    ops = first.owner, second.owner
    if not all(views.as_crop(op) and op.source.type.rank == first.type.rank for op in ops):
        return None
    offsets, sizes = list(ops[0].static_offsets), list(first.type.shape)
    following = [n + sizes[axis] * (number == axis) for number, n in enumerate(offsets)]
    if ops[0].source != ops[1].source or list(ops[1].static_offsets) != following:
        return None
    sizes[axis] += second.type.shape[axis]
    if sizes == ops[0].source.type.shape:
        return ops[0].source
    return pads.build_slice(ops[0].source, dma.Slice(offsets, sizes, [1] * len(sizes))).result


def build_concatenation(pieces: list[ir.Value], axis: int) -> ir.Value:
    if len(pieces) == 1:
        return pieces[0]
    shape = list(pieces[0].type.shape)
    shape[axis] = sum(piece.type.shape[axis] for piece in pieces)
    kind = ir.RankedTensorType.get(shape, pieces[0].type.element_type)
    return tensor.ConcatOp(kind, axis, pieces).result
