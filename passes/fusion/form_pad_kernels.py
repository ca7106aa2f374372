"""Kernels for the pads that no contraction took."""

from dataclasses import replace

from iree.compiler import ir

from padc.passes.fusion.fusible import erase_with_producers, is_storable
from padc.passes.fusion.group import Root, fuse
from padc.passes.fusion.materialize import Materializer
from padc.passes.fusion.policy import FusionPolicy
from padc.passes.support import dispatch, edit, pads, views


def form_pad_kernels(outliner: dispatch.Outliner, policy: FusionPolicy) -> None:
    """Outline each pad by static amounts, or backward of one, with the ops after it.

    %p = pad(transpose(%x))    ->    %y = flow.dispatch @padc_pad_0(%x)
    %y = relu(%p)
    """
    materializer = Materializer(outliner, policy)
    # The last pad goes first: a pad of a pad may be one kernel, which leaves the inner unused.
    for op in reversed(outliner.find(pads.PAD_OPS)):
        if edit.is_used(op):
            fuse_pad(op, materializer)
        else:
            erase_with_producers(op)
    edit.erase_unused(outliner.module)


def fuse_pad(op: ir.OpView, materializer: Materializer) -> None:
    root = pad_root(op, materializer.policy)
    if root and materializer.materialize(root.image.base):
        root = pad_root(op, materializer.policy)
    if root:
        fuse(root, materializer.outliner)


def pad_root(op: ir.OpView, policy: FusionPolicy) -> Root | None:
    if views.viewed(op, padded=True) is None or not is_storable(op.result.type):
        return None
    view = views.views_of(op.result, padded=True)[0]
    if not views.is_static(op.result) and (view.mode.is_backward or not policy.open_sizes):
        return None
    adds_bools = view.mode.is_backward and str(op.result.type.element_type) == "i1"
    if not view.is_padded or adds_bools:
        return None
    root = Root.loading("unpad" if view.mode.is_backward else "pad", op.result, view, innermost="g")
    # A GPU's threads would each read a line for one element.
    is_slow_to_transpose = policy.channels_per_copy and policy.is_large(
        views.num_elements(op.result)
    )
    return replace(root, keeps_order=bool(is_slow_to_transpose))
