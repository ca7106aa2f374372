"""A fusion group grows from a root over its consumers, and is outlined as a kernel.

    %s = root(...)
    %t = %s + broadcast(%bias)    ->    %y = flow.dispatch @padc_conv_0(..., %bias)
    %y = relu(transpose(%t))

The consumers become the kernel's epilogue, and bring along the producers that `Trace` absorbs.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from iree.compiler import ir
from iree.compiler.dialects import linalg, tensor

from padc.dialects.kernel import Role
from padc.passes.fusion.dims import Dim, by_axis
from padc.passes.fusion.expression import Accumulator, Expression, operands_of
from padc.passes.fusion.fusible import (
    MAX_OPS,
    elementwise,
    erase_with_producers,
    is_cast_of_parameter,
    is_fusible,
    is_storable,
    reads_only_arguments,
    stored_operands,
)
from padc.passes.fusion.kernel_body import Blueprint, recast
from padc.passes.fusion.layout import Argument, Problem, argument
from padc.passes.fusion.policy import FusionPolicy
from padc.passes.fusion.producers import Shift, Trace
from padc.passes.support import dispatch, edit, factor_sums, maps, pads, shapes, views
from padc.passes.support.kernel import is_reduction, is_weight_gradient
from padc.passes.support.maps import Structured
from padc.passes.support.shapes import shape_of
from padc.passes.support.symbolic import Size
from padc.passes.support.views import View

MAX_EPILOGUE_INPUTS = 8
ACCUMULATOR = Accumulator()
PLAIN = FusionPolicy()  # An epilogue then has one result, and reads whole tensors.


@dataclass(frozen=True)
class Root:
    """What a kernel does before its epilogue: it reduces its operands, or only loads `image`."""

    kind: str
    result: ir.Value
    axes: Sequence[maps.Terms]  # the loop along each axis of `result`
    extents: dict[str, Size]
    image: Argument
    filter: Argument | None = None
    reduction: Structured | None = None
    prologue: ir.Block | None = None  # It maps an element of `image` and of each of its inputs.
    prologue_inputs: Sequence[Argument] = ()
    finish: Expression = Accumulator()  # how an element of `result` comes from the accumulator
    sums: factor_sums.Found | None = None
    keeps_order: bool = False  # whether it leaves any transposing of its result to a map kernel

    @staticmethod
    def loading(kind: str, result: ir.Value, view: View, innermost: str = "") -> "Root":
        """A root that loads `view` in the order of its storage. `innermost` names the last loop."""
        order = view.storage_order()
        names = {axis: f"p{number}" for number, axis in enumerate(order)}
        if innermost:
            names[order[-1]] = innermost
        axes = maps.identity(names[axis] for axis in range(len(names)))
        extents = {name: view.shape[axis] for axis, name in names.items()}
        return Root(kind, result, axes, extents, argument(view, axes))


@dataclass(frozen=True)
class Group:
    """A root's op and its consumers up to the one that gives `value`, in program order."""

    ops: Sequence[ir.OpView]
    value: ir.Value
    view: View  # where each element of `value` lies in the root's result
    expression: Expression = Accumulator()
    earlier: "Group | None" = None  # a part of this group whose value is a result too

    def in_root_shape(self, other: View) -> View | None:
        """`other`, which has the shape of `value`, in the shape and order of the root's result."""
        return other.select(self.view.storage_order()).reshape(shape_of(self.view.base))


def fuse(root: Root, outliner: dispatch.Outliner, policy: FusionPolicy = PLAIN) -> None:
    """Replace the root's op and the consumers that fuse with it by a dispatch."""
    group = grow(root.result, policy, root.finish)
    results = [(each, choose_layout(root, each)) for each in (group.earlier, group) if each]
    layout = results[0][1]
    if layout.axes != results[-1][1].axes:  # One order of stores must suit both results.
        return fuse(root, outliner, replace(policy, second_results=False))
    epilogues, place = [each.expression for each, _ in results], group.ops[-1]
    if root.sums:  # The call must come before their users too.
        if all(edit.precedes(view.base, root.sums.op) for view in operands_of(*epilogues)):
            place = root.sums.op
        elif not all(edit.precedes(group.value, op) for op in edit.users(root.sums.op.result)):
            return fuse(replace(root, sums=None), outliner, policy)
    with ir.InsertionPoint.after(place), root.result.owner.location:
        stored = build_dispatch(root, epilogues, layout, group.value.type, outliner)
        if root.sums:
            old = root.sums.op.result
            old.replace_all_uses_with(views.build_reshape(stored[-1], shape_of(old)))
        for (each, layout), in_memory in zip(results, stored):
            each.value.replace_all_uses_with(build_value(each, in_memory, layout))
    if root.sums:
        erase_with_producers(root.sums.op)
    for op in reversed(group.ops[1:]):
        edit.erase(op)
    erase_with_producers(group.ops[0])


def build_dispatch(
    root: Root,
    epilogues: Sequence[Expression],
    layout: View,
    result: ir.Type,
    outliner: dispatch.Outliner,
    constant: ir.Value | None = None,
) -> list[ir.Value]:
    """Outline a kernel that stores each of `epilogues` in `layout`, and call it.

    With a `constant`, the kernel uses that and does not load its image.
    """
    inputs = [argument(view, root.axes) for view in operands_of(*epilogues)]
    outputs = [argument(layout, root.axes)] * len(epilogues)
    problem = Problem(root.extents, root.image, root.filter, inputs, outputs, root.prologue_inputs)
    stages, element = (root.prologue, root.reduction, epilogues), result.element_type
    summed = root.sums.factor if root.sums else None
    kernel = Blueprint(root.kind, problem.simplified(), *stages, element, constant, summed)
    operands = kernel.build_operands()
    function = kernel.build_function(operands)
    results = function.type.results
    name = outliner.outline(function, f"padc_{root.kind}")
    arguments = [*shapes.dynamic(kernel.sizes), *operands]
    stored = list(dispatch.build_call(name, arguments, kernel.result_shapes, results).results)
    return [*(recast(value, element) for value in stored[: len(outputs)]), *stored[len(outputs) :]]


def choose_layout(root: Root, group: Group) -> View:
    """How to store the group's value: in the order of the loops, if its users can read any."""
    row_major = group.in_root_shape(View.whole(group.value))
    users_can_fold_layout = all(
        op.operation.name.startswith(("linalg.", "tensor.", "dma."))
        and not isinstance(op, tensor.CastOp)
        for op in edit.users(group.value)
    )
    if users_can_fold_layout or row_major is None or root.keeps_order:
        has_channels_last = root.filter and is_weight_gradient(root.image.axes, root.extents)
        return View.whole(root.result) if has_channels_last else in_loop_order(root)
    innermost = root.axes[row_major.storage_order()[-1]] if root.axes else {}
    is_scattered = any(map(Role.PHASE.has, innermost))  # A tile has one element of each run.
    return in_loop_order(root) if is_scattered else row_major


def in_loop_order(root: Root) -> View:
    """The layout of the root's result that follows its loops, and so has the channels last."""
    stride: Size = 1
    axes = {}
    order = [loop for loop in root.extents if not (is_reduction(loop) or Role.PHASE.has(loop))]
    for before, loop in pairwise([None, *maps.loops_in(root.axes)]):
        if loop and Role.PHASE.has(loop):  # It is the inner part of the axis before it, if any.
            order.insert(order.index(before) + 1 if before else 0, loop)
    for loop in reversed(order):
        axes[loop] = views.Axis(root.extents[loop], stride)
        stride *= root.extents[loop]
    unit = views.Axis(1, 1)
    return View(root.result, [axes[next(iter(terms))] if terms else unit for terms in root.axes])


def build_value(group: Group, stored: ir.Value, layout: View) -> ir.Value:
    """The group's value, from what its kernel `stored` in `layout`."""
    if layout == group.in_root_shape(View.whole(group.value)):
        return views.build_reshape(stored, shape_of(group.value))
    # Build one view where possible, so that the next kernel sees through it to what was stored.
    result, order = replace(layout, base=stored), group.view.storage_order()
    if direct := result.reshape(group.view.select(order).shape):
        return views.build_view(direct.select([order.index(axis) for axis in range(len(order))]))
    return views.build_view(replace(group.view, base=views.build_view(result)))


def grow(result: ir.Value, policy: FusionPolicy = PLAIN, start: Expression = ACCUMULATOR) -> Group:
    """The largest group from a root's `result` of which only the last value is used outside.

    With `second_results`, it may go on past that value to one that a map kernel would compute:

        %x = conv(...)               also the residual of a later layer
        %y = leaky_relu(%x)          the image of the next convolution
    """
    root = result.owner
    single = best = group = Group([root], result, View.whole(result), start)
    members, consumers = {result: group}, set(edit.users(result))
    while consumers and len(members) < MAX_OPS:
        if any(op.operation.block != root.operation.block for op in consumers):
            break
        op = edit.first_in_block(consumers)
        larger = with_consumer(group, op, members, policy)
        if larger is None or belongs_to_later_kernel(op, members, root):
            break
        consumers.remove(op)
        members[larger.value] = group = larger
        is_wasteful = policy.row_elements and is_widened_for_maps(group.value)
        if not consumers and is_storable(group.value.type) and not is_wasteful:
            single = best = group
        elif policy.second_results:
            live = {value for user in consumers for value in user.operands if value in members}
            live.discard(group.value)
            if len(live) == 1 and saves_kernel(single, earlier := members[live.pop()], group):
                best = replace(group, earlier=earlier)
        consumers.update(edit.users(group.value))
    return best


def is_widened_for_maps(value: ir.Value) -> bool:
    """Whether `value` is a widening, or a view of one, that its users can compute themselves."""
    is_widened = views.widens(views.views_of(value)[0].base.owner)
    return is_widened and all(map(is_fusible, edit.users(value)))


def saves_kernel(single: Group, *results: Group) -> bool:
    """Whether `results` are the value of `single`, and one of its type that must be in memory."""
    further = [each.value for each in results if each.expression is not single.expression]
    return (
        len(further) == 1
        and further[0].type.element_type == single.value.type.element_type
        and (only_feeds_contractions(further[0]) or any(map(is_stored_by, further[0].uses)))
    )


def is_stored_by(use: ir.OpOperand) -> bool:
    return use.operand_number in stored_operands(use.owner.operation.opview)


def with_consumer(
    group: Group, op: ir.OpView, members: Mapping[ir.Value, Group], policy: FusionPolicy
) -> Group | None:
    """`group` with `op` added, if each element of its result needs one element of the root's."""
    if len(op.results) != 1 or not shapes.is_known(value := op.results[0]):
        return None
    if views.num_elements(value) != views.num_elements(group.value):
        return None
    if (source := views.viewed(op)) is not None and source in members:
        view = views.apply(op, members[source].view)
        return Group([*group.ops, op], value, view, members[source].expression) if view else None
    if (structured := elementwise(op)) is None:
        return None
    inner = [(members[x].view, axes) for x, axes in structured.used_operands if x in members]
    placed = [views.in_result_shape(structured, view, axes) for view, axes in inner]
    if not placed or placed[0] is None:
        return None
    strides = [view and [axis for axis in view.axes if axis.extent > 1] for view in placed]
    if any(each != strides[0] for each in strides):
        return None
    larger = Group([*group.ops, op], value, placed[0])
    trace = EpilogueTrace(larger, members)
    trace.sees_through_slices, trace.reads_thin_pads = policy.slices, policy.thin_pads
    found = trace.of((value, trace.dims))
    if not found or len(operands_of(*found)) > MAX_EPILOGUE_INPUTS:
        return None
    return replace(larger, expression=found[0])


class EpilogueTrace(Trace):
    """Expresses the last op of `group`.

    Of other arithmetic, it absorbs only what no kernel ends in, such as the derivative of an
    activation at a saved input.
    """

    inlines_constants = False
    reads_thin_pads = False

    def __init__(self, group: Group, members: Mapping[ir.Value, Group]) -> None:
        super().__init__(group.ops[0].operation.block, [Dim(n) for n in shape_of(group.value)])
        self.group, self.members = group, members

    def express(
        self, value: ir.Value, at: Sequence[Dim], shifts: Sequence[Shift]
    ) -> Expression | None:
        member = self.members.get(value)
        if member and shifts:
            return None
        return member.expression if member else super().express(value, at, shifts)

    def through_producer(
        self, value: ir.Value, at: Sequence[Dim], shifts: Sequence[Shift]
    ) -> Expression | None:
        lows = self.reads_thin_pads and not shifts and pads.zeros_before_thin(value.owner)
        if lows and (axes := by_axis(at, shape_of(value))):
            return self.shifted(value.owner.operands[0], lows, axes, shifts)
        return super().through_producer(value, at, shifts)

    def concatenation(
        self, op: tensor.ConcatOp, axes: list[list[Dim]], shifts: Sequence[Shift]
    ) -> None:
        """An epilogue has too few registers to load every piece."""

    def absorbs(self, op: Structured, at: Sequence[Dim]) -> bool:
        if op.op == self.group.ops[-1] or is_cast_of_parameter(op):
            return True
        return super().absorbs(op, at) and reads_only_arguments(op)

    def leaf(self, view: View) -> Expression | None:
        if view.base == self.group.value or not is_storable(view.base.type):
            return None
        reshaped = view.reshape(shape_of(self.group.value))
        return reshaped and self.group.in_root_shape(reshaped)


def belongs_to_later_kernel(op: ir.OpView, members: Container[ir.Value], root: ir.OpView) -> bool:
    """Whether the consumer `op` is better fused into a kernel after that of `root`."""
    value = op.results[0]
    if views.widens(op):  # A contraction or reduction can read the narrow elements itself.
        is_f32 = value.type.element_type.width == 32
        if only_feeds_contractions(value) or (is_f32 and feeds_reduction(value)):
            return True
    # The later of two contractions takes `op`, once the layout of the earlier is settled.
    pending, seen = [op], set()
    while pending:
        for operand in pending.pop().operands:
            source = operand.owner
            if operand in members or operand in seen or isinstance(source, ir.Block):
                continue
            seen.add(operand)
            if source.operation.block == root.operation.block and root.is_before_in_block(source):
                if maps.LOOPS in source.attributes:
                    return True
                pending.append(source)
    return False


def only_feeds_contractions(value: ir.Value) -> bool:
    return all(
        only_feeds_contractions(op.results[0])
        if edit.same(views.viewed(op, padded=True), value)
        else maps.LOOPS in op.attributes
        for op in edit.users(value)
    )


def feeds_reduction(value: ir.Value) -> bool:
    """Whether a reduction that is no contraction uses `value`, or a view of it."""
    return any(
        feeds_reduction(op.results[0])
        if edit.same(views.viewed(op), value)
        else is_reducing_generic(op) and maps.LOOPS not in op.attributes
        for op in edit.users(value)
    )


def is_reducing_generic(op: ir.OpView) -> bool:
    return isinstance(op, linalg.GenericOp) and "reduction" in str(op.iterator_types)
