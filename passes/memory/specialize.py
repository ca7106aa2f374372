"""One loop nest becomes two: one that copies, and one that computes."""

from collections.abc import Callable

from iree.compiler import ir
from iree.compiler.dialects import func, linalg, memref, scf

from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.dialects.kernel import ClearTailOp, PreviousOp, RunningSoftmaxOp
from padc.passes.support import edit, stages
from padc.passes.support.kernel import kernels

CONTROL = scf.ForOp, scf.IfOp


def specialize(module: ir.Operation) -> None:
    """Clone each kernel's loops into a producer that copies and a consumer, joined by rings.

    for { acquire; start_transfer; publish          dma.sides
          wait_for_slot; product; release }    ->     { for { acquire; start_transfer; publish } }
                                                      { for { wait_for_slot; product; release } }
    """
    for function in kernels(module, bufferized=True):
        # No copy of a state can run ahead of the step that computes it.
        if edit.find(function, dma.RingOp) and not edit.find(function, (dma.SidesOp, PreviousOp)):
            with function.location:
                split(function)


def split(function: func.FuncOp) -> None:
    *body, end = function.entry_block.operations
    work = [op for op in body if not isinstance(op, dma.RingOp)]
    with ir.InsertionPoint(end):
        copying = scf.ExecuteRegionOp([])
    block = copying.region.blocks.append()
    for op in work:
        block.append(op)
    with ir.InsertionPoint(end):
        computing, both = copying.clone(), dma.SidesOp()
    for holder, region, keeps in (
        (copying, both.copying, copies),
        (computing, both.computing, computes),
    ):
        prune(holder, keeps)
        for op in list(holder.regions[0].blocks[0].operations):
            region.append(op)
        with ir.InsertionPoint(region):
            dma.EndOp()
        edit.erase(holder)


def copies(op: ir.OpView) -> bool:
    return isinstance(op, dma.PublishOp)


def computes(op: ir.OpView) -> bool:
    if isinstance(op, memref.CopyOp):
        return stages.holds_factor_sums(op.source)
    effects = linalg.FillOp | linalg.GenericOp | RunningSoftmaxOp | ClearTailOp
    return isinstance(op, effects | dma.ReleaseOp | dma.WaitForTransferOp)


def prune(holder: ir.OpView, keeps: Callable[[ir.OpView], bool]) -> bool:
    """Erase the ops in `holder` that nothing kept depends on; tell whether any is left."""
    left = False
    for op in reversed(list(holder.regions[0].blocks[0].operations)):
        if isinstance(op, scf.YieldOp):
            continue
        if not op.results and not isinstance(op, CONTROL) and not (copies(op) or computes(op)):
            raise IRError(op, "belongs to neither the producer nor the consumer")
        if keeps(op) or edit.is_used(op) or (isinstance(op, CONTROL) and prune(op, keeps)):
            left = True
        else:
            edit.erase(op)
    return left
