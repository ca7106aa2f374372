"""Keeps a call from writing to memory that it does not own: its inputs and its weights.

IREE computes some ops in place, by tying their result to an operand. It copies that operand first
only if something reads it afterwards, and does not count the caller as a reader. So each such
operand that may be borrowed is given a reader, which compiles to nothing. It comes last in its
block, since IREE would split the block's commands into two submissions around it.

    %x = hal.tensor.import %argument          %x = hal.tensor.import %argument
    %y = flow.dispatch @sort(%x) -> %x        %y = flow.dispatch @sort(%x) -> %x
    ...                                       ...
                                              util.optimization_barrier %x
"""

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, util

from padc.passes.support import edit

IN_PLACE = (flow.DispatchOp, flow.TensorUpdateOp, flow.TensorStoreOp)
# The result of each is new memory, or memory that it was allowed to write.
OWNERS = (*IN_PLACE, flow.TensorEmptyOp, flow.TensorSplatOp, flow.TensorSliceOp)


def protect_borrowed(module: ir.Module) -> None:
    """`module` is as IREE's flow phase leaves it."""
    for op in edit.find(module.operation, IN_PLACE):
        for operand in filter(may_be_borrowed, written(op)):
            with ir.InsertionPoint.at_block_terminator(op.operation.block), op.location:
                util.OptimizationBarrierOp([operand.type], [operand])


def written(op: ir.OpView) -> list[ir.Value]:
    if not isinstance(op, flow.DispatchOp):
        return [op.target]
    tied = [number.value for number in op.tied_operands or ()]
    return [op.arguments[number] for number in tied if number >= 0]


def is_written(value: ir.Value) -> bool:
    return any(isinstance(op, IN_PLACE) and value in written(op) for op in edit.users(value))


def may_be_borrowed(value: ir.Value) -> bool:
    """Whether the tensor `value` may share memory with one that this function did not make.

    IREE itself tracks who owns the arguments of a block, such as the values that a loop carries.
    """
    pending, seen = [value] if isinstance(value, ir.OpResult) else [], set()
    while pending:
        value = pending.pop()
        op = value.owner
        if value in seen or isinstance(op, OWNERS) or is_splat(op):
            continue
        seen.add(value)
        if isinstance(op, ir.Block | util.CallOp) or not (sources := tensor_sources(op)):
            return True
        pending += sources
    return False


def is_splat(op: ir.OpView | ir.Block) -> bool:
    """IREE fills new memory for such a constant in each call."""
    is_constant = isinstance(op, arith.ConstantOp | flow.TensorConstantOp)
    return is_constant and getattr(op.attributes["value"], "is_splat", False)


def tensor_sources(op: ir.OpView) -> list[ir.Value]:
    """The tensors that `op` may pass on: its operands, and what its regions yield."""
    ends = [block.operations[-1] for region in op.regions for block in region]
    values = [operand for user in (op, *ends) for operand in user.operands]
    return [value for value in values if isinstance(value.type, ir.RankedTensorType)]
