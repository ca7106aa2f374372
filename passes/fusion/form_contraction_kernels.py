"""Kernels for convolutions, matrix products, poolings and reductions."""

from collections.abc import Sequence
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import linalg, tensor

from padc.dialects.diagnostics import IRError, remark
from padc.dialects.kernel import Role
from padc.passes.fusion import attention, moments, row_kernels
from padc.passes.fusion.dims import Dim
from padc.passes.fusion.expression import operands_of
from padc.passes.fusion.form_pad_kernels import fuse_pad
from padc.passes.fusion.fusible import HOST, is_storable
from padc.passes.fusion.group import Root, fuse, grow, is_reducing_generic
from padc.passes.fusion.kernel_body import stored_type
from padc.passes.fusion.layout import FEW_CHANNELS, Argument, argument
from padc.passes.fusion.materialize import Layout, Materializer
from padc.passes.fusion.policy import FusionPolicy
from padc.passes.fusion.reductions import fuse_reduction
from padc.passes.support import dispatch, edit, maps, pads, shapes, views
from padc.passes.support.kernel import ceil_div, fused_factors, is_contraction, is_reduction
from padc.passes.support.maps import Structured
from padc.passes.support.symbolic import is_open
from padc.passes.support.views import View


def form_contraction_kernels(outliner: dispatch.Outliner, policy: FusionPolicy) -> None:
    """Outline each contraction and large reduction, with the ops that fuse into it.

        %p = pad(transpose(%x))
        %s = contraction(%p, %w)          ->    %y = flow.dispatch @padc_conv_0(%x, %w, %bias)
        %y = relu(%s + broadcast(%bias))

    Transposes, reshapes and broadcasts turn into indexing maps, so operands are read as they lie
    in memory, and before any cast that widens them. A result that feeds further ops is stored with
    its channels last. Each kernel depends on the layouts that those before it chose, so all these
    roots are visited in one walk, in program order.
    """
    materializer = Materializer(outliner, policy)
    roots = [op for op in outliner.find(ir.OpView) if decides_layout(op)]
    pending = in_sets(roots, policy)[::-1]
    while pending:
        members = pending.pop()
        if rows := row_kernels.match(members[0], materializer):
            rest = (
                [op for op in each if op not in rows.reductions] for each in [*pending, members]
            )
            pending = list(filter(None, rest))
            row_kernels.fuse_rows(rows, materializer)
        elif len(members) == 1:
            fuse_root(members[0], materializer)
        elif not fuse_together(members, materializer):
            pending += [[op] for op in reversed(members)]
    edit.erase_unused(outliner.module)


def in_sets(roots: Sequence[ir.OpView], policy: FusionPolicy) -> list[list[ir.OpView]]:
    """`roots`, with those of an attention together, and those of a mean and its variance.

    An attention stands at its last root, before which the layouts of its operands are settled.
    """
    sets = {op: list(found.roots) for op in roots if (found := attention.match(op, policy))}
    if policy.moments:
        sets |= {total: [total, op] for op in roots if (total := moments.sum_before(op))}
    joined = {op for members in sets.values() for op in members}
    return [sets.get(op, [op]) for op in roots if op in sets or op not in joined]


def fuse_together(members: Sequence[ir.OpView], materializer: Materializer) -> bool:
    """Fuse one of `in_sets`, unless the kernels before it have taken some of its ops."""
    first, *_, last = members
    if (total := moments.sum_before(last)) and total == first:
        return moments.fuse_moments(first, last, materializer)
    found = attention.match(last, materializer.policy)
    if found is None or list(found.roots) != list(members):
        return False
    attention.fuse_attention(found, materializer.outliner)
    return True


def fuse_root(op: ir.OpView, materializer: Materializer) -> None:
    policy = materializer.policy
    if isinstance(op, pads.PAD_OPS):
        if policy.min_elements:
            fuse_pad(op, materializer)
    elif fuse_reduction(op, materializer) or maps.LOOPS not in op.attributes:
        return
    elif root := contraction_root(Structured.read(op), policy):
        if materialize_inputs(Structured.read(op), materializer):
            root = contraction_root(Structured.read(op), policy) or root
        fuse(root, materializer.outliner, policy)


def decides_layout(op: ir.OpView) -> bool:
    """Whether the kernels after `op` need to know how its result lies in memory."""
    if isinstance(op, pads.PAD_OPS):
        return sum(isinstance(user, tensor.ExtractSliceOp) for user in edit.users(op.result)) > 1
    is_named = isinstance(op, linalg.GenericOp) and maps.LOOPS in op.attributes
    return is_named or is_reducing_generic(op) or isinstance(op, linalg.ReduceOp)


def contraction_root(op: Structured, policy: FusionPolicy) -> Root | None:
    if not is_contraction(op):
        raise IRError(op.op, f"has '{maps.LOOPS}', but is not the contraction that they describe")
    (image, image_axes), (weights, filter_axes) = op.inputs
    is_pooling = not edit.has_uses(op.body.arguments[1])
    if reason := reason_to_decline(op, [image] if is_pooling else [image, weights], policy):
        remark(op.op, f"left to IREE: {reason}")
        return None
    return Root(
        "pool" if is_pooling else "matmul" if maps.is_projection(image_axes) else "conv",
        op.op.result,
        op.output[1],
        op.extents,
        deepest_view(image, image_axes, padded=True, sliced=policy.slices),
        None if is_pooling else deepest_view(weights, filter_axes, padded=False),
        op,
    )


def reason_to_decline(
    op: Structured, inputs: Sequence[ir.Value], policy: FusionPolicy
) -> str | None:
    if not all(map(policy.takes, op.op.operands)):
        return (
            f"a kernel needs {'known' if policy.open_sizes else 'static'} sizes, none of them zero"
        )
    if any(is_open(op.extents[loop]) for loop in exact_loops(op)):
        return "a kernel needs a static number of taps"
    if (
        not views.is_static(inputs[0])
        and views.views_of(inputs[0], padded=True)[0].mode.is_backward
    ):
        return "the backward of a pad needs static sizes"
    if HOST in op.op.attributes:
        return "the target lacks its arithmetic"
    kinds = [value.type.element_type for value in [*inputs, op.op.result]]
    if not all(is_storable(kind) and stored_type(kind) == kind for kind in kinds):
        return "kernels do not take this element type"
    if not edit.is_scalar_code(op.body) or edit.constant_fill(op.output[0]) is None:
        return "its body or its initial value is not constant"
    return None


def exact_loops(op: Structured) -> list[str]:
    """The loops that cannot be rounded up to whole tiles, since zeros would change the result."""
    is_product = fused_factors(op) is not None
    return Role.TAP.among(op.loops) if is_product else list(filter(is_reduction, op.loops))


def deepest_view(
    value: ir.Value, axes: Sequence[maps.Terms], *, padded: bool, sliced: bool = False
) -> Argument:
    """An operand through as many ops as leave no broadcast along a reduced loop or along `k`."""
    needed = [any(is_reduction(loop) or loop == "k" for loop in terms) for terms in axes]
    return next(
        argument(view, axes)
        for view in views.views_of(value, padded=padded, widened=True, sliced=sliced)
        if is_storable(view.base.type)
        and all(axis.stride or axis.extent == 1 for axis, n in zip(view.axes, needed) if n)
    )


def materialize_inputs(op: Structured, materializer: Materializer) -> bool:
    """Store the image of `op` and the inputs of its epilogue with their channels last."""
    (value, axes), policy = op.inputs[0], materializer.policy
    allowed = {"padded": True, "widened": True, "sliced": policy.slices}
    image = views.views_of(value, **allowed)[0]
    changed = materializer.materialize(image.base, channels_last(image, axes))
    if not changed and is_transposed_repeatedly(op, image, policy.channels_per_copy):
        user = op.op
        while value != image.base:
            user, value = value.owner, views.viewed(value.owner, **allowed)
        copy = views.copy_operand(user, image.base)
        changed = materializer.materialize(copy, channels_last(image, axes))
    while policy.is_large(views.num_elements(op.op.result)) and any(
        materializer.materialize(view.base, channels_last(view, op.output[1]))
        for view in operands_of(grow(op.op.result, policy).expression)
    ):
        changed = True
    return changed


def channels_last(view: View, axes: Sequence[maps.Terms]) -> Layout:
    """The layout of the base of `view` that suits a contraction which reads it along `axes`."""
    dims = {n: Dim(view.axes[n].extent) for n in view.storage_order() if view.axes[n].stride}

    def position(axis: int) -> tuple[int, int]:
        return max(("gck".find(loop) for loop in axes[axis]), default=-1), axis

    return Layout(list(dims.values()), [dims[axis] for axis in sorted(dims, key=position)])


def is_transposed_repeatedly(op: Structured, image: View, channels_per_copy: int) -> bool:
    """Whether tile copies would transpose each element twice or more, for few multiplications.

    With wider floats, or more taps that share a copy, the multiplications hide the transposing.
    """
    axes, extents = op.inputs[0][1], {n: shapes.likely(size) for n, size in op.extents.items()}
    is_narrow = edit.element_bytes(edit.element_of(image.base.type)) <= 2
    if not (channels_per_copy and is_narrow and {"c": 1} in axes):
        return False
    channels = image.axes[list(axes).index({"c": 1})]
    taps = prod(extent for loop, extent in extents.items() if loop[0] == "r")
    strides = prod(scale for terms in axes for loop, scale in terms.items() if loop[0] == "p")
    copies = ceil_div(extents.get("k", 1), channels_per_copy) * (
        taps / strides if strides > 1 else 1
    )
    needs_transpose = channels.stride > 1 and channels.extent >= FEW_CHANNELS
    return needs_transpose and copies >= 2 and (strides > 1 or taps <= 3)
