"""Static shapes through the `dma` ops, which MLIR's own folding cannot see into."""

from dataclasses import replace

from iree.compiler import ir
from iree.compiler.dialects import arith, tensor

from padc.dialects import dma
from padc.passes.support import edit, pads, shapes, views

FOLDING = "canonicalize,resolve-shaped-type-result-dims,canonicalize"


def refine_pads(module: ir.Operation) -> None:
    """Make the known amounts and sizes of each `dma` pad static, and so those of the ops after it.

    %p = dma.pad(cast(%x: 4 to ?), low = %one) : ?    ->    %p = dma.pad(%x, low = 1) : 5
    """
    kinds = dma.PadOp, dma.UnpadOp, dma.WaitForTensorCopyOp
    while [op for op in edit.find(module, kinds, host_only=True) if refine(op)]:
        edit.erase_unused(module)
        edit.run_upstream(module, FOLDING)


def refine(op: ir.OpView) -> bool:
    """Replace `op` by a static pad, and return whether that changed anything."""
    pad = pads.read_pad(op)
    if pad is None or pad.window or (pad.padding.mode.is_backward and any(pad.padding.tail)):
        return False
    source, padding = pad.source, pad.padding
    if (
        isinstance(source.owner, tensor.CastOp)
        and views.is_static(source.owner.source)
        and not source.type.has_static_shape
    ):
        source = source.owner.source
    known = replace(padding, low=list(map(fold, padding.low)), high=list(map(fold, padding.high)))
    if dma.DYNAMIC in pads.static([*known.low, *known.high]):
        return False
    amounts = pads.static([*padding.low, *padding.high])
    is_refined = shapes.count_dynamic([op.result.type]) <= shapes.count_dynamic([source.type])
    if source == pad.source and is_refined and dma.DYNAMIC not in amounts:
        return False
    with ir.InsertionPoint(op), op.location:
        static = pads.build_dma_pad(source, known)
        static.check()  # A reflection may turn out to be wider than its source.
        declared = zip(op.result.type.shape, static.result.type.shape)
        static.require(
            all(dma.DYNAMIC in (size, found) or size == found for size, found in declared),
            f"gives {static.result.type}, but is declared to give {op.result.type}",
        )
        edit.replace(op, edit.cast_to(static.result, op.result.type))
    return True


def fold(amount: dma.Index) -> dma.Index:
    if isinstance(amount, int) or not isinstance(amount.owner, arith.ConstantOp):
        return amount
    return amount.owner.value.value
