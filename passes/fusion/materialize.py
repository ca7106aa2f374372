"""A map kernel is formed where a value must be in memory, and absorbs the ops that lead up to it.

Its root loads the largest operand, and all those ops are its epilogue.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import flow, tensor

from padc.passes.fusion import lookups
from padc.passes.fusion.dims import Dim, build_in_order, by_axis, flat, volume
from padc.passes.fusion.expression import Apply, Expression, operands_of, rooted_at
from padc.passes.fusion.fusible import (
    erase_with_producers,
    is_fusible,
    is_storable,
    stored_operands,
)
from padc.passes.fusion.group import Root, build_dispatch
from padc.passes.fusion.kernel_body import stored_type
from padc.passes.fusion.layout import argument
from padc.passes.fusion.policy import FusionPolicy
from padc.passes.fusion.producers import MAX_RECOMPUTATION, Shift, Trace
from padc.passes.support import constants, dispatch, edit, maps, shapes, views
from padc.passes.support.kernel import MAP
from padc.passes.support.shapes import shape_of
from padc.passes.support.symbolic import Size
from padc.passes.support.views import Axis, View, num_elements

MAX_OPERANDS = 14  # A dispatch has at most 16 buffers.


class Layout(NamedTuple):
    dims: Sequence[Dim]  # of a tensor, in row-major order
    order: Sequence[Dim]  # the same dims, in the order in which to store them

    @staticmethod
    def row_major(value: ir.Value) -> "Layout":
        dims = [Dim(num_elements(value))]
        return Layout(dims, dims)


class MapTrace(Trace):
    sees_through_slices = True

    def __init__(self, block: ir.Block, dims: Sequence[Dim], policy: FusionPolicy) -> None:
        super().__init__(block, dims)
        self.policy = policy
        self.natural: dict[Dim, Axis] = {}  # how a lookup's source stores what a dim stands for

    def through_producer(
        self, value: ir.Value, at: Sequence[Dim], shifts: Sequence[Shift]
    ) -> Expression | None:
        lookup = None if shifts else lookups.taken(value.owner, self.policy)
        if lookup is None:
            return super().through_producer(value, at, shifts)
        op, element = lookup.op, lookup.source.base.type.element_type
        reads, axes = self.reads_of(op, at), by_axis(at, shape_of(value))
        is_loadable = is_storable(element) and stored_type(element) == element
        if not (reads and axes and is_loadable and self.ops_left > 0 and self.absorbs(op, at)):
            return None
        self.ops_left -= 1
        loops = {loop: axis for terms, axis in zip(op.output[1], axes) for loop in terms}
        self.natural |= lookup.natural_axes(loops)
        arguments = [
            self.express(operand, dims, ()) if edit.has_uses(argument) else None
            for operand, dims, argument in zip(op.op.operands, reads, op.body.arguments)
        ]
        return Apply(lookup.body(), [lookup.view(loops, self.dims), *arguments])


@dataclass(frozen=True)
class Materializer:
    """Forms map kernels. After a method returns True, any handle to a fusible op may be stale."""

    outliner: dispatch.Outliner
    policy: FusionPolicy
    forced: bool = False  # whether to form a kernel even where IREE's would be as fast

    def materialize(self, value: ir.Value, layout: Layout | None = None) -> bool:
        """Compute `value` by a kernel, if that pays: in `layout`, or as its largest operand."""
        if not (self.policy.takes(value) and is_storable(value.type)):
            return False
        if not (self.policy.is_large(num_elements(value)) and self.can_compute(value)):
            return False
        dims = layout.dims if layout else [Dim(size) for size in shape_of(value)]
        order = layout.order if layout else dims
        if (axes := by_axis(dims, shape_of(value))) is None:
            return self.materialize(value, Layout.row_major(value))
        trace = MapTrace(value.owner.operation.block, order, self.policy)
        [expression] = trace.of((value, dims))
        if layout is None and isinstance(expression, View) and not expression.is_padded:
            return False
        if self.materialize_producer(trace, [expression], value):
            self.materialize(value, layout)  # It may now be a mere view of that producer.
            return True
        if not self.is_profitable(expression, value, trace):
            return False
        operands = operands_of(expression)
        image = max(operands, key=lambda view: (num_elements(view.base), not view.is_padded))
        is_looked_up = len(image.axes) > len(trace.dims)
        stored_as = dict(zip(trace.dims, image.axes)) | (trace.natural if is_looked_up else {})
        order = flat(order if layout else order_of(stored_as, axes))
        transposes = order and any(is_strided(view, trace, order[-1]) for view in operands)
        if transposes and not self.policy.transposing_maps:
            return False
        loops = {dim: f"p{number}" for number, dim in enumerate(order)}
        along = maps.identity(loops[dim] for dim in trace.dims)
        extents = {loop: dim.extent for dim, loop in loops.items()}
        root = Root(MAP, value, along, extents, argument(image, along))
        with ir.InsertionPoint(value.owner), value.owner.location:
            epilogue = expression if is_looked_up else rooted_at(expression, image)
            output = trace.view(value, order)
            [stored] = build_dispatch(root, [epilogue], output, value.type, self.outliner)
            value.replace_all_uses_with(build_in_order(stored, order, axes))
        erase_with_producers(value.owner)
        is_bitcast = not isinstance(stored.owner, flow.DispatchOp)
        self.materialize_operands(stored.owner.operands[0].owner if is_bitcast else stored.owner)
        return True

    def can_compute(self, value: ir.Value) -> bool:
        return is_fusible(value.owner) or bool(lookups.taken(value.owner, self.policy))

    def materialize_operands(self, op: ir.OpView) -> None:
        """Store in row-major order each operand that `op` needs in memory."""
        is_dispatch = isinstance(op, flow.DispatchOp)
        for number in range(len(op.operands)) if is_dispatch else stored_operands(op):
            if shapes.is_known(value := op.operands[number]):
                self.materialize(value, Layout.row_major(value))

    def materialize_producer(
        self, trace: Trace, results: Sequence[Expression], consumer: ir.Value, *others: ir.Value
    ) -> bool:
        """Store a value that `trace` met, if the kernel for `consumer` should rather read it.

        The kernel also computes the `others`.
        """
        fused_ops = {x.owner for x in [consumer, *others, *(value for value, _ in trace.fused)]}
        operands = operands_of(*results)
        for (value, _), expression in trace.fused.items():
            is_consumer = self.can_compute(consumer) and expression in results
            if is_consumer or not isinstance(expression, Apply):
                continue
            read, size = operands_of(expression), num_elements(value)
            large = [view for view in read if view.is_padded or num_elements(view.base) >= size]
            saves_loads = len(large) > 1 and not fused_ops.issuperset(edit.users(value))
            saves_operands = len(operands) > MAX_OPERANDS and len(read) > MAX_OPERANDS // 2
            if (saves_loads or saves_operands) and self.materialize(narrowest_source(value)):
                return True
        bases = [view.base for view in operands if view.base != consumer]
        return any(map(self.materialize, bases))

    def is_profitable(self, expression: Expression, value: ir.Value, trace: Trace) -> bool:
        operands = operands_of(expression)
        if not 0 < len(operands) <= MAX_OPERANDS or any(view.base == value for view in operands):
            return False
        if not self.forced and all(constants.is_constant(view.base) for view in operands):
            return False  # IREE computes it once, when the module loads.
        if isinstance(expression, View):
            if self.policy.slices and is_scattered(expression):
                return True
            # A reshape moves nothing, and IREE reads a slice where it lies.
            free = tensor.ExtractSliceOp, tensor.CollapseShapeOp, tensor.ExpandShapeOp
            rearranges = any(not isinstance(fused.owner, free) for fused, _ in trace.fused)
            return rearranges and expression != trace.view(expression.base, trace.dims)
        if self.forced or any(view.is_padded for view in operands):
            return True
        large = [view.base for view in operands if num_elements(view.base) >= num_elements(value)]
        return not any(map(will_absorb_its_user, large))


def order_of(operand: dict[Dim, Axis], axes: list[list[Dim]]) -> list[Dim]:
    """The dims of `axes` as `operand` stores them. An axis that it lacks follows the one before."""
    strides: list[Size | float] = [inf]
    for axis in axes:
        own = filter(None, (operand[dim].stride for dim in flat(axis)))
        strides.append(min(own, default=strides[-1]))
    return sum((axes[n] for n in sorted(range(len(axes)), key=lambda n: -strides[n + 1])), [])


def is_strided(view: View, trace: Trace, dim: Dim) -> bool:
    """Whether `view` is large, and its elements along `dim` are not contiguous."""
    is_large = num_elements(view.base) * MAX_RECOMPUTATION >= volume(trace.dims)
    return is_large and view.axes[trace.dims.index(dim)].stride > 1


def is_scattered(view: View) -> bool:
    """Whether `view` is a slice that is not one run of memory."""
    stored = [view.axes[axis] for axis in view.storage_order() if view.axes[axis].is_stored]
    return any(axis.is_padded for axis in stored[1:])


def will_absorb_its_user(value: ir.Value) -> bool:
    """Whether `value` comes from a pad, or an op left to IREE, whose kernel takes its one user."""
    name = getattr(value.owner, "name", "")
    has_epilogue = name in ("linalg.generic", "tensor.pad", "dma.pad", "dma.unpad")
    return has_epilogue and not is_fusible(value.owner) and len(edit.users(value)) == 1


def narrowest_source(value: ir.Value) -> ir.Value:
    """The value that `value` is a view or a widening of, or else itself."""
    source = views.viewed(value.owner, widened=True)
    return value if source is None else narrowest_source(source)
