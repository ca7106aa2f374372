"""Pads become asynchronous copies to L1 that pad on the way."""

from dataclasses import replace
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import tensor

from padc.dialects import dma
from padc.dialects.diagnostics import remark
from padc.passes.support import edit, pads
from padc.passes.support.kernel import name_of, named


def promote_pads_to_l1(module: ir.Operation, *, l1_bytes: int | None = None) -> None:
    """Lower each pad to `dma.start_tensor_copy` and `dma.wait_for_tensor_copy`.

    A slice of a pad folds into the copy's window, so the padded tensor never exists:

        %p = tensor.pad %x                 %t, %token = dma.start_tensor_copy %x, padding, window
        %s = tensor.extract_slice %p  ->   %s = dma.wait_for_tensor_copy %t, %token, %x

    A pad stays, with a remark, if its value depends on its indices or if its window is known to
    exceed `l1_bytes`. A slice that tiling marked as an operand's tile is copied, padded or not.
    """
    # Last first, so that the zeros which round a pad up to whole tiles are seen before that pad.
    for op in reversed(edit.find(module, (tensor.PadOp, dma.PadOp, dma.UnpadOp))):
        promote_pad(op, l1_bytes)
    for op in edit.find(module, tensor.ExtractSliceOp):
        if name_of(op):
            none = [0] * op.source.type.rank
            padding = dma.Padding(none, none, dma.Mode.POISON)
            promote(op, pads.Pad(op.source, padding, pads.read_window(op)), l1_bytes)


def promote_pad(op: ir.OpView, l1_bytes: int | None) -> None:
    if not edit.is_used(op):
        edit.erase(op)
        return
    pad = pads.read_pad(op)
    if pad is None:
        remark(op, "not promoted to L1: the padding value depends on the indices")
        return
    pad = fold_tail(pad)
    declined = [
        user
        for user in edit.users(op.result)
        if is_window(user)
        and not promote(user, replace(pad, window=pads.read_window(user)), l1_bytes)
    ]
    if len(edit.users(op.result)) > len(declined):
        promote(op, pad, l1_bytes)
    elif not declined:
        edit.erase(op)


def is_window(op: ir.OpView) -> bool:
    return (
        isinstance(op, tensor.ExtractSliceOp)
        and op.result.type.rank == op.source.type.rank
        and min(op.static_strides, default=1) > 0
    )


def fold_tail(outer: pads.Pad) -> pads.Pad:
    """Zeros after the end of another pad become that pad's tail."""
    low, tail = pads.static(outer.padding.low), pads.static(outer.padding.high)
    if any(low) or min(tail, default=0) < 0 or not edit.is_zero(outer.padding.fill):
        return outer
    inner = pads.read_pad(outer.source.owner)
    if inner is None or inner.window or any(inner.padding.tail):
        return outer
    if any([*outer.padding.tail, *outer.padding.interior]):
        return outer
    padding = inner.padding
    if padding.mode == dma.Mode.POISON:  # The tail must be written, and any value may be poison.
        padding = replace(padding, mode=dma.Mode.CONSTANT, fill=outer.padding.fill)
    return pads.Pad(inner.source, replace(padding, tail=tail))


def promote(op: ir.OpView, pad: pads.Pad, l1_bytes: int | None) -> bool:
    """Replace `op` by a copy, unless that cannot fit."""
    needed = least_bytes(op.result.type, pad)
    if l1_bytes is not None and needed > l1_bytes:
        remark(op, f"not promoted to L1: its window needs {needed} bytes, but L1 has {l1_bytes}")
        return False
    with ir.InsertionPoint(op), op.location:
        start = dma.StartTensorCopyOp(op.result.type, pad.source, pad.padding, pad.window)
        edit.replace(op, dma.WaitForTensorCopyOp(named(start, name_of(op))).result)
    return True


def least_bytes(result: ir.RankedTensorType, pad: pads.Pad) -> int:
    """A lower bound on the size of the window. A dynamic axis holds at least its static padding."""
    low, high = pads.static(pad.padding.low), pads.static(pad.padding.high)
    least = [0 if pad.window else max(before + after, 0) for before, after in zip(low, high)]
    sizes = [bound if size == dma.DYNAMIC else size for size, bound in zip(result.shape, least)]
    return prod(sizes) * edit.element_bytes(result.element_type)
