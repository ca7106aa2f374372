"""Loop dimensions that are split on demand.

A tensor is indexed by a list of dims, outermost first, whose linearization is the row-major index.
A reshape keeps the list, a transpose reorders it and a broadcast drops from it. A dim is split
where an axis ends inside it. So an upsampling or a pixel shuffle, which is no strided view over
the axes of its result, is one over the dims.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import tensor

from padc.passes.support import maps, shapes, views
from padc.passes.support.shapes import shape_of
from padc.passes.support.symbolic import Size


@dataclass(eq=False)
class Dim:
    extent: Size
    parts: Sequence["Dim"] = ()  # the outer and the inner dim, once it is split
    splittable: bool = True

    def split(self, outer_extent: Size) -> Sequence["Dim"]:
        self.parts = Dim(outer_extent), Dim(self.extent // outer_extent)
        return self.parts


def flat(dims: Iterable[Dim]) -> list[Dim]:
    """`dims` with each split one replaced by its parts, and without those of extent 1."""
    return [part for dim in dims for part in (flat(dim.parts) or [dim]) if part.extent > 1]


def volume(dims: Iterable[Dim]) -> Size:
    return prod(dim.extent for dim in dims)


def by_axis(dims: Sequence[Dim], shape: Sequence[Size]) -> list[list[Dim]] | None:
    """The dims of each axis of `shape`, if its axes end between dims or splitting makes them."""
    pending, axes = flat(dims), []
    for size in shape:
        axis: list[Dim] = []
        while (missing := size // volume(axis)) > 1:
            if not pending:
                return None
            dim = pending.pop(0)
            if missing % dim.extent == 0:
                axis.append(dim)
            elif dim.extent % missing == 0 and dim.splittable:
                pending[:0] = dim.split(missing)
            else:
                return None
        axes.append(axis)
    return None if pending else axes


def operand_dims(access: maps.Access, loops: Mapping[Any, Sequence[Dim]]) -> list[Dim] | None:
    """The dims that index an operand, if `loops` reach each of its elements exactly once."""
    (operand, axes), dims = access, []
    for terms, size in zip(axes, shape_of(operand)):
        axis: list[Dim] = []
        for loop in sorted(terms, key=terms.__getitem__):
            if flat(loops[loop]) and terms[loop] != volume(axis):
                return None
            axis[:0] = loops[loop]
        if volume(axis) != size:
            return None
        dims += axis
    return dims


def build_in_order(stored: ir.Value, order: Sequence[Dim], axes: list[list[Dim]]) -> ir.Value:
    """The tensor with the dims `axes`, from a tensor that holds those dims in `order`."""
    groups = [flat(axis) or [Dim(1)] for axis in axes]
    logical, shape = sum(groups, []), [volume(axis) for axis in axes]
    if flat(order) == flat(logical):
        return views.build_reshape(stored, shape)
    order = [dim for dim in logical if dim.extent == 1] + flat(order)
    by_place = sorted(range(len(groups)), key=lambda axis: order.index(groups[axis][0]))
    if order == [dim for axis in by_place for dim in groups[axis]]:  # No axis is torn apart.
        value = views.build_reshape(stored, [shape[axis] for axis in by_place])
        return views.build_transpose(value, list(map(by_place.index, range(len(shape)))))
    value = views.build_reshape(stored, [dim.extent for dim in order])
    value = views.build_transpose(value, [order.index(dim) for dim in logical])
    if len(logical) == len(shape):
        return value
    # Collapse in one step, because the next kernel could not see through a flat tensor.
    kind = shapes.tensor_type(shape, value.type.element_type)
    return tensor.collapse_shape(kind, value, [list(map(logical.index, g)) for g in groups])
