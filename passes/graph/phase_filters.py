"""The filter of a run of phases, taken from that of their transposed convolution.

    v[(s, k), c, j] = w[k, c, taps[s, j]]

That of a constant is a constant. Any other is one lookup, which a map kernel can compute.
"""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from padc.passes.fusion import lookups
from padc.passes.support import constants, edit, maps, views

# For some axes of a filter, the index that each phase takes at each of its own taps.
Tables = Mapping[int, np.ndarray]


def build(weights: ir.Value, tables: Tables, k_axis: int) -> ir.Value:
    """The phases of all the `tables`, in their order, are the outer part of the axis `k_axis`."""
    rank, element = weights.type.rank, weights.type.element_type
    sizes = [
        tables[n].shape[1] if n in tables else size for n, size in enumerate(weights.type.shape)
    ]
    counts = [len(table) for table in tables.values()]
    shape = [*sizes[:k_axis], *counts, *sizes[k_axis:]]
    # The loop over `shape` of each axis of the filter, and that of each table's phases.
    loops = [axis + len(counts) * (axis >= k_axis) for axis in range(rank)]
    phases = {axis: k_axis + number for number, axis in enumerate(tables)}
    sizes[k_axis] *= prod(counts)

    view = views.views_of(weights)[0]
    if constants.is_constant(view.base):
        at = np.indices(shape, sparse=True)
        position: list[Any] = [
            tables[axis][at[phases[axis]], at[loop]] if axis in tables else at[loop]
            for axis, loop in enumerate(loops)
        ]
        flat = sum(i * axis.stride for i, axis in zip(position, view.axes))
        bits = constants.read_bits(view.base).ravel()[flat]
        return constants.build_constant(bits.reshape(sizes), element)

    source, tables = before_reversal(weights, tables)

    def look_up(*taps: ir.Value) -> ir.Value:
        taken = {axis: arith.index_cast(ir.IndexType.get(), i) for axis, i in zip(tables, taps)}
        at = [taken.get(axis) or linalg.IndexOp(loop).result for axis, loop in enumerate(loops)]
        return tensor.extract(source, at)

    inputs = [
        (
            constants.build_constant(table.astype(np.int32), edit.int_type(32)),
            maps.identity([phases[axis], loops[axis]]),
        )
        for axis, table in tables.items()
    ]
    output = tensor.empty(shape, element), maps.identity(range(len(shape)))
    return views.build_reshape(
        maps.generic(range(len(shape)), inputs, output, look_up).result, sizes
    )


def before_reversal(weights: ir.Value, tables: Tables) -> tuple[ir.Value, Tables]:
    """The same in terms of a filter whose taps `weights` only reorders, as an adjoint's does."""
    source, orders = lookups.reordered(weights) or (weights, {})
    if not orders.keys() <= tables.keys():
        return weights, tables
    return source, {**tables, **{axis: order[tables[axis]] for axis, order in orders.items()}}
