"""Kernels for convolutions, matrix products, poolings and reductions."""

from collections.abc import Sequence
from dataclasses import replace

from iree.compiler import ir
from iree.compiler.dialects import linalg, tensor

from padc.dialects.diagnostics import IRError, remark
from padc.dialects.kernel import Role
from padc.passes.fusion import attention, moments, paired_sums, row_kernels
from padc.passes.fusion.form_pad_kernels import fuse_pad
from padc.passes.fusion.fusible import HOST, is_storable, sources
from padc.passes.fusion.group import Root, fuse, is_reducing_generic, only_feeds_contractions
from padc.passes.fusion.kernel_body import stored_type
from padc.passes.fusion.layout import Argument, argument
from padc.passes.fusion.materialize import Materializer
from padc.passes.fusion.operand_layouts import materialize_inputs, take_reversal
from padc.passes.fusion.policy import FusionPolicy
from padc.passes.fusion.reductions import fuse_reduction
from padc.passes.support import dispatch, edit, factor_sums, maps, pads, views
from padc.passes.support.kernel import fused_factors, is_contraction, is_reduction
from padc.passes.support.kernel_form import FACTOR_SUMS
from padc.passes.support.maps import Structured
from padc.passes.support.symbolic import is_open

PARTNER_REACH = 4  # how many roots after a sum its partner may come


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
        if len(members) == 1 and fuse_with_partner(members[0], pending, materializer):
            continue
        rows = row_kernels.match(members[0], materializer)
        if rows and set(members) <= set(rows.reductions):
            pending = without(rows.reductions, [*pending, members])
            row_kernels.fuse_rows(rows, materializer)
        elif len(members) == 1:
            fuse_root(members[0], materializer)
        elif (left := fuse_together(members, materializer)) == members:
            pending = without(members, pending)
            pending += [[op] for op in reversed(members)]
        else:  # The gradients of an attention share a product, which the last of them takes.
            pending += [[op] for op in reversed(left) if not any(op in each for each in pending)]
    edit.erase_unused(outliner.module)


def without(taken: Sequence[ir.OpView], sets: Sequence[list[ir.OpView]]) -> list[list[ir.OpView]]:
    return list(filter(None, ([op for op in each if op not in taken] for each in sets)))


def in_sets(roots: Sequence[ir.OpView], policy: FusionPolicy) -> list[list[ir.OpView]]:
    """`roots`, with those of an attention together, and those of a mean and its variance.

    An attention stands at its last root, before which the layouts of its operands are settled.
    """
    sets = {op: list(found.roots) for op in roots if (found := attention.match(op, policy))}
    if policy.moments:
        sets |= {total: [total, op] for op in roots if (total := moments.sum_before(op))}
    joined = {op for members in sets.values() for op in members}
    return [sets.get(op, [op]) for op in roots if op in sets or op not in joined]


def fuse_with_partner(
    op: ir.OpView, pending: list[list[ir.OpView]], materializer: Materializer
) -> bool:
    """Fuse the sum `op` with one of the next roots, and take that from `pending`, a stack."""
    reach = min(len(pending), PARTNER_REACH) if materializer.policy.moments else 0
    for place in range(-1, -1 - reach, -1):
        other, *rest = pending[place]
        if not rest and paired_sums.are_partners(op, other):
            is_fused = paired_sums.fuse_pair(op, other, materializer)
            if is_fused:
                del pending[place]
            return is_fused
    return False


def fuse_together(members: list[ir.OpView], materializer: Materializer) -> list[ir.OpView]:
    """Fuse one of `in_sets`, unless the kernels before it have taken some of its ops.

    Gives the `members` that are left.
    """
    first, *_, last = members
    if (total := moments.sum_before(last)) and total == first:
        return [] if moments.fuse_moments(first, last, materializer) else members
    found = attention.match(last, materializer.policy)
    if found is None or list(found.roots) != list(members):
        return members
    return attention.fuse_attention(found, materializer.outliner)


def fuse_root(op: ir.OpView, materializer: Materializer) -> None:
    policy = materializer.policy
    if isinstance(op, pads.PAD_OPS):
        if policy.min_elements:
            fuse_pad(op, materializer)
    elif fuse_reduction(op, materializer) or maps.LOOPS not in op.attributes:
        return
    elif root := contraction_root(Structured.read(op), policy):
        sums = factor_sums.after(Structured.read(op))  # A copy of the factor would hide them.
        taps = take_reversal(Structured.read(op), policy)
        if materialize_inputs(Structured.read(op), materializer) or taps:
            root = contraction_root(Structured.read(op), policy) or root
        weights = root.filter and replace(root.filter, reversed_taps=taps)
        fuse(replace(root, filter=weights, sums=sums), materializer.outliner, policy)


def decides_layout(op: ir.OpView) -> bool:
    """Whether the kernels after `op` need to know how its result lies in memory."""
    if isinstance(op, pads.PAD_OPS):
        slices = sum(isinstance(user, tensor.ExtractSliceOp) for user in edit.users(op.result))
        return slices > 1 or ends_data_gradient(op)
    if FACTOR_SUMS in op.attributes:  # Their product takes them.
        return False
    return has_named_loops(op) or is_reducing_generic(op) or isinstance(op, linalg.ReduceOp)


def ends_data_gradient(op: ir.OpView) -> bool:
    """Whether `op` is a pad's backward or a crop that no later contraction takes as its padding."""
    pad = pads.read_pad(op)
    if pad is None or not views.is_static(op.result) or only_feeds_contractions(op.result):
        return False
    amounts = pads.static([*pad.padding.low, *pad.padding.high])
    is_crop = max(amounts, default=0) <= 0 and not any(pad.padding.interior)
    return is_crop and any(has_named_loops(value.owner) for value in sources(pad.source))


def has_named_loops(op: ir.OpView | ir.Block) -> bool:
    return isinstance(op, linalg.GenericOp) and maps.LOOPS in op.attributes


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
