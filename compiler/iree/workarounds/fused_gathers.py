"""Makes IREE's gathers compute the elements that they read of a tensor in their own dispatch.

IREE copies a widening cast into each dispatch that uses it. If that use is a gather or a pad, it
then stores the whole widened tensor on the stack or in shared memory, and fails for lack of room.

%wide = linalg.generic { arith.extf } ins(%x)   ->   %element = tensor.extract %x[%i]
%y = tensor.extract %wide[%i]                        %y = arith.extf %element
"""

from iree.compiler import ir
from iree.compiler.dialects import flow, linalg, tensor

from padc.passes.support import edit, maps
from padc.passes.support.index import Int


def read_through_producers(module: ir.Module) -> None:
    for executable in edit.find(module.operation, flow.ExecutableOp):
        waiting = edit.find(executable, tensor.ExtractOp)
        while waiting:
            waiting += inline_producer(waiting.pop())
        edit.erase_unused(executable)  # only now, since a producer may hold waiting reads


def inline_producer(op: tensor.ExtractOp) -> list[tensor.ExtractOp]:
    """Read through an elementwise op, if that is what `op` reads. Returns the new reads."""
    owner = op.tensor.owner
    producer = maps.Structured.match(owner) if isinstance(owner, linalg.GenericOp) else None
    if producer is None or not producer.is_elementwise or not is_self_contained(producer.body):
        return []
    at = {loop: Int.of(i) for axis, i in zip(producer.output[1], op.indices) for loop in axis}
    with ir.InsertionPoint(op), op.location:
        reads = [
            tensor.ExtractOp(value, [maps.evaluate(axis, at).value for axis in axes])
            for value, axes in producer.inputs
        ]
        copies = dict(zip(producer.body.arguments, (read.result for read in reads)))
        *steps, end = producer.body.operations
        for step in steps:
            if isinstance(step, linalg.IndexOp):
                copies[step.result] = at[step.dim.value].value
            else:
                copy = edit.copy_op(step, [copies.get(x, x) for x in step.operands])
                copies.update(zip(step.results, copy.results))
                reads += edit.find(copy, tensor.ExtractOp)
        edit.replace(op, copies.get(end.operands[0], end.operands[0]))
    return reads


def is_self_contained(body: ir.Block) -> bool:
    """Whether `body` is straight-line code that does not read the output's old elements."""
    is_straight = not any(op.regions for op in body.operations)
    return is_straight and not edit.has_uses(list(body.arguments)[-1])
