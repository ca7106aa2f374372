"""Incoming tiles take turns in the slots of a ring, so that copies can run ahead."""

from iree.compiler import ir
from iree.compiler.dialects import memref

from padc.dialects import dma
from padc.passes.support import edit
from padc.passes.support.kernel import kernels, name_of, named
from padc.passes.support.tiling import Tiling


def assign_ring_slots(module: ir.Operation) -> None:
    """Replace the buffer of each incoming transfer by a ring, as deep as the tiling says.

    %a = memref.alloc                          %slot = dma.acquire %ring
    %token = dma.start_transfer %w, %a         %token = dma.start_transfer %w, %slot
    dma.wait_for_transfer %token         ->    dma.publish %ring, %token
    use(%a)                                    %a = dma.wait_for_slot %ring
                                               use(%a)
                                               dma.release %ring
    """
    for function in kernels(module, bufferized=True):
        depths = Tiling.read(function).depth
        start = function.entry_block.operations[0]
        for wait in edit.find(function, dma.WaitForTransferOp):
            transfer = wait.operands[0].owner
            if isinstance(transfer, dma.StartTransferOp) and fills_a_tile(transfer, wait):
                buffer = transfer.target.owner
                name = name_of(buffer)
                with ir.InsertionPoint(start), buffer.location:
                    ring = named(dma.RingOp(buffer.result.type, depths.get(name or "", 1)), name)
                start = ring if start == buffer else start
                with transfer.location:
                    use_ring(ring, transfer, wait)


def fills_a_tile(transfer: dma.StartTransferOp, wait: dma.WaitForTransferOp) -> bool:
    """Whether the target is an L1 buffer that is used only here, and read after `wait`."""
    buffer, block = transfer.target, wait.operation.block
    readers = [enclosing(op.operation, block) for op in edit.users(buffer) if op != transfer]
    return (
        isinstance(buffer.owner, memref.AllocOp)
        and dma.space_of(buffer.type) == dma.Space.L1
        and buffer.type.has_static_shape
        and transfer.operation.block == block
        and all(op is not None and wait.operation.is_before_in_block(op) for op in readers)
    )


def enclosing(op: ir.Operation | None, block: ir.Block) -> ir.Operation | None:
    """The op in `block` that is `op` or holds it."""
    while op is not None and op.parent is not None and op.block != block:
        op = op.parent
    return op if op is not None and op.parent is not None else None


def use_ring(ring: dma.RingOp, transfer: dma.StartTransferOp, wait: dma.WaitForTransferOp) -> None:
    buffer = transfer.target.owner
    with ir.InsertionPoint(transfer):
        transfer.operands[1] = dma.AcquireOp(ring).result
    with ir.InsertionPoint.after(transfer):
        dma.PublishOp(ring, transfer.result)
    with ir.InsertionPoint(wait):
        slot = dma.WaitForSlotOp(ring)
    edit.replace(buffer, slot.result)
    edit.erase(wait)
    with ir.InsertionPoint.after(last_reader(slot)):
        dma.ReleaseOp(ring)


def last_reader(slot: dma.WaitForSlotOp) -> ir.Operation:
    """The last op in the block of `slot` that reads it or a part of it, or holds one that does."""
    last, pending = slot.operation, edit.users(slot.result)
    while pending:
        op = pending.pop().operation
        if isinstance(op.opview, memref.SubViewOp):
            pending += edit.users(op.result)
        op = enclosing(op, last.block)
        last = op if last.is_before_in_block(op) else last
    return last
