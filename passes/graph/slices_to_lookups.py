"""A slice with strides becomes a lookup, which a map kernel can absorb."""

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from padc.passes.support import constants, edit, maps, shapes, views


def slices_to_lookups(module: ir.Operation, *, min_elements: int = 1) -> None:
    """Rewrite each static slice with a stride that has `min-elements`, with the slices before it.

    %y = %x[:, 1::2]  ->  %y = linalg.generic ins([1, 3, ..]) { tensor.extract %x[index 0, %in] }
    """
    for op in reversed(edit.find(module, tensor.ExtractSliceOp, host_only=True)):
        is_strided = is_plain(op) and set(op.static_strides) != {1}
        if is_strided and edit.is_used(op) and views.num_elements(op.result) >= min_elements:
            with ir.InsertionPoint(op), op.location:
                op.result.replace_all_uses_with(build_lookup(op))
        if not edit.is_used(op):
            edit.erase(op)


def is_plain(op: ir.OpView | ir.Block) -> bool:
    """Whether `op` is a slice of static sizes that drops no axis."""
    is_static = isinstance(op, tensor.ExtractSliceOp) and len(op.operands) == 1
    return is_static and views.is_static(op.source) and op.source.type.rank == op.result.type.rank


def build_lookup(op: tensor.ExtractSliceOp) -> ir.Value:
    source, shape = op.result, op.result.type.shape
    places = [np.arange(size, dtype=np.int64) for size in shape]
    while is_plain(part := source.owner):
        steps = zip(places, part.static_offsets, part.static_strides)
        source, places = part.source, [first + at * step for at, first, step in steps]
    cut = [axis for axis, size in enumerate(shape) if size != source.type.shape[axis]]
    i64, loops = ir.IntegerType.get_signless(64), range(len(shape))
    tables = [(constants.build_constant(places[axis], i64), maps.identity([axis])) for axis in cut]

    def element(*given: ir.Value) -> ir.Value:
        chosen = {axis: arith.index_cast(ir.IndexType.get(), i) for axis, i in zip(cut, given)}
        at = [chosen[axis] if axis in chosen else linalg.IndexOp(axis).result for axis in loops]
        return tensor.extract(source, at)

    output = shapes.empty(shape, source.type.element_type), maps.identity(loops)
    return maps.generic(loops, tables, output, element).result
