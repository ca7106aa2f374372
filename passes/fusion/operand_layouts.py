"""Before a contraction becomes a kernel, map kernels store its operands as it reads them best."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import linalg

from padc.dialects.kernel import Role
from padc.passes.fusion import lookups
from padc.passes.fusion.dims import Dim
from padc.passes.fusion.expression import operands_of
from padc.passes.fusion.fusible import erase_with_producers, is_fusible
from padc.passes.fusion.group import grow
from padc.passes.fusion.layout import FEW_CHANNELS
from padc.passes.fusion.materialize import Layout, Materializer
from padc.passes.fusion.policy import FusionPolicy
from padc.passes.support import constants, edit, maps, shapes, views, weight_gradients
from padc.passes.support.kernel import ceil_div, fused_factors
from padc.passes.support.maps import Structured
from padc.passes.support.views import View

IMAGE, FILTER = range(2)
CHANNELS_LAST = "g", "c", "k"
ROW_ELEMENTS, VECTOR_ELEMENTS = 64, 8  # of 16 bits, in a cache line and in an aligned load
PIXELS_PER_COPY = 256  # about the most that share one copy of a filter
PIXELS_PER_CORE = 1024  # For fewer, a core takes longer over a further kernel than over its copies.


def materialize_inputs(op: Structured, materializer: Materializer) -> bool:
    """Store the factors of `op` and the inputs of its epilogue with their channels last."""
    policy = materializer.policy
    if weight_gradients.match(op.op):
        channels = Role.PIXEL.among(op.loops)[-1]
        stored = [
            store(op, number, ("g", loop), materializer, may_copy=has_narrow_tiles(op, policy))
            for number, loop in ((IMAGE, channels), (FILTER, "k"))
        ]
        return any(stored)
    may_copy = is_better_transposed(op, policy)
    changed = store(op, IMAGE, CHANNELS_LAST, materializer, may_copy=may_copy)
    changed |= store_filter(Structured.read(op.op), materializer)
    while policy.is_large(views.num_elements(op.op.result)) and any(
        materializer.materialize(view.base, with_last(view, op.output[1], CHANNELS_LAST))
        for view in operands_of(grow(op.op.result, policy).expression)
    ):
        changed = True
    return changed


def store_filter(op: Structured, materializer: Materializer) -> bool:
    """A filter that is no constant is not packed, so a kernel of any size may lay it out first."""
    policy = materializer.policy
    if not (policy.min_elements and has_variable_filter(op, policy)):
        return False
    if is_read_as_it_lies(op, policy):
        return False
    pixels = prod(shapes.likely(op.extents[loop]) for loop in Role.PIXEL.among(op.loops))
    most = PIXELS_PER_COPY if policy.channels_per_copy else PIXELS_PER_CORE
    is_reread = pixels > most and (has_narrow_tiles(op, policy) or has_taps(op))
    is_looked_up = lookups.taken(view_of(op, FILTER, policy).base.owner, policy)
    if not (is_reread or is_looked_up):
        return False
    # Tensor cores read along the channels, and FMAs along the features.
    preferred = "ckg" if policy.channels_per_copy else "kgc"
    innermost = [loop for loop in preferred if op.extents.get(loop, 1) != 1][:1]
    of_any_size = replace(materializer, policy=replace(policy, min_elements=1), forced=True)
    (value, axes), view = op.inputs[FILTER], view_of(op, FILTER, policy)
    stored = with_last(view, axes, innermost)
    is_laid_out = stored.dims[-1:] == stored.order[-1:] and not is_looked_up
    if is_laid_out or view.base.type.element_type != value.type.element_type:
        return store(op, FILTER, innermost, of_any_size, may_copy=False)
    # In the shape of the operand, a layout that parts the groups from the features is a transpose.
    copy = views.copy_operand(op.op, value)
    return of_any_size.materialize(copy, with_last(View.whole(copy), axes, innermost))


def has_wide_filter(op: Structured, policy: FusionPolicy) -> bool:
    """Whether its tiles are long rows whichever way it lies, and it is too large to be resident."""
    if not (policy.filters_as_they_lie and fused_factors(op) and Role.PIXEL.among(op.loops)):
        return False
    kinds = {str(view_of(op, number, policy).base.type.element_type) for number in (IMAGE, FILTER)}
    is_static = views.is_static(op.inputs[FILTER][0])
    if not (kinds in ({"f16"}, {"bf16"}) and is_static and has_variable_filter(op, policy)):
        return False
    channels, features = (op.extents.get(loop, 1) for loop in "ck")
    return channels > ROW_ELEMENTS and features >= ROW_ELEMENTS and features % VECTOR_ELEMENTS == 0


def is_read_as_it_lies(op: Structured, policy: FusionPolicy) -> bool:
    """Whether the filter is wide, and in memory already with its features innermost."""
    view, axes = view_of(op, FILTER, policy), list(op.inputs[FILTER][1])
    is_computed = is_fusible(view.base.owner) or lookups.taken(view.base.owner, policy)
    is_wide = has_wide_filter(op, policy)
    return is_wide and not is_computed and view.axes[axes.index({"k": 1})].stride == 1


def take_reversal(op: Structured, policy: FusionPolicy) -> list[str]:
    """Make `op` read a wide filter from before its reversal. Its kernel must reverse these taps."""
    weights, axes = op.inputs[FILTER]
    source, orders = lookups.reordered(weights) or (weights, {})
    taps = maps.loops_in([axes[axis] for axis in orders])
    are_reversed = all(list(order) == list(range(len(order)))[::-1] for order in orders.values())
    if not (orders and are_reversed and all(map(Role.TAP.has, taps))):
        return []
    if not has_wide_filter(op, policy) or weight_gradients.match(op.op):
        return []
    if constants.is_constant(views.views_of(source, widened=True)[0].base):
        return []
    op.op.operands[FILTER] = source
    if not edit.is_used(weights.owner):
        erase_with_producers(weights.owner)
    return taps


def has_taps(op: Structured) -> bool:
    return bool(Role.TAP.among(op.loops))


def through_views(number: int, policy: FusionPolicy) -> dict[str, bool]:
    """The ops that a kernel looks through to reach one of its factors."""
    is_image = number == IMAGE
    return {"padded": is_image, "widened": True, "sliced": is_image and policy.slices}


def view_of(op: Structured, number: int, policy: FusionPolicy) -> View:
    return views.views_of(op.op.operands[number], **through_views(number, policy))[0]


def store(
    op: Structured,
    number: int,
    last: Sequence[str],
    materializer: Materializer,
    *,
    may_copy: bool,
) -> bool:
    """Compute a factor with the loops `last` innermost. If it is in memory, it may be copied."""
    view, axes = view_of(op, number, materializer.policy), op.inputs[number][1]
    layout = with_last(view, axes, last)
    if materializer.materialize(view.base, layout):
        return True
    if not may_copy or layout.dims[-1:] == layout.order[-1:]:
        return False
    user, value = op.op, op.op.operands[number]
    while value != view.base:
        allowed = through_views(number, materializer.policy)
        user, value = value.owner, views.viewed(value.owner, **allowed)
    return materializer.materialize(views.copy_operand(user, value), with_last(view, axes, last))


def with_last(view: View, axes: Sequence[maps.Terms], last: Sequence[str]) -> Layout:
    """The layout of the base of `view` that ends in those of its `axes` with the loops `last`."""
    stored = [n for n in view.storage_order() if view.axes[n].stride and view.axes[n].extent != 1]
    dims = {n: Dim(view.axes[n].extent) for n in stored}

    def position(axis: int) -> tuple[int, int]:
        return max((last.index(loop) for loop in axes[axis] if loop in last), default=-1), axis

    return Layout(list(dims.values()), [dims[axis] for axis in sorted(dims, key=position)])


def has_variable_filter(op: Structured, policy: FusionPolicy) -> bool:
    is_read = edit.has_uses(op.body.arguments[FILTER])
    return is_read and not constants.is_constant(view_of(op, FILTER, policy).base)


def has_narrow_tiles(op: Structured, policy: FusionPolicy) -> bool:
    """Whether tile copies are slow to transpose. Wider floats' multiplications would hide that."""
    itemsize = edit.element_bytes(edit.element_of(view_of(op, IMAGE, policy).base.type))
    return policy.channels_per_copy > 0 and itemsize <= 2


def feeds_weight_gradient(value: ir.Value) -> bool:
    return any(
        feeds_weight_gradient(op.results[0])
        if edit.same(views.viewed(op, padded=True), value)
        else isinstance(op, linalg.GenericOp) and weight_gradients.match(op) is not None
        for op in edit.users(value)
    )


def is_better_transposed(op: Structured, policy: FusionPolicy) -> bool:
    """Whether tile copies would transpose each element twice or more, for few multiplications.

    With more taps that share a copy, the multiplications hide the transposing. But a weight
    gradient has the image transposed anyway, and one kernel then does that for both.
    """
    axes, extents = op.inputs[0][1], {n: shapes.likely(size) for n, size in op.extents.items()}
    if not (has_narrow_tiles(op, policy) and extents.get("c", 1) >= FEW_CHANNELS):
        return False
    if feeds_weight_gradient(view_of(op, IMAGE, policy).base):
        return True
    taps = prod(extents[loop] for loop in Role.TAP.among(extents))
    strides = prod(n for terms in axes for loop, n in terms.items() if Role.PIXEL.has(loop))
    copies = ceil_div(extents.get("k", 1), policy.channels_per_copy) * (
        taps / strides if strides > 1 else 1
    )
    needs_transpose = weight_gradients.channel_stride(op.inputs[IMAGE]) > 1
    return needs_transpose and copies >= 2 and (strides > 1 or taps <= 3)
