"""Keeps the buffers of padc's kernels aligned.

IREE passes a slice as an offset into its source, and has a dispatch write straight into the
concatenation that takes its result. It compiles its own kernels for such offsets; padc's assume
that every buffer starts at a multiple of `BASE_ALIGNMENT`.
"""

from collections.abc import Sequence
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import flow

from padc.codegen.memory import BASE_ALIGNMENT
from padc.passes.support import edit, index, shapes
from padc.passes.support.shapes import shape_of

RESHAPES = (flow.TensorReshapeOp, flow.TensorBitCastOp, flow.TensorCloneOp)


def align_buffers(dispatch: flow.DispatchOp) -> None:
    """Route each operand and result that IREE might misalign through a copy."""
    with ir.InsertionPoint(dispatch), dispatch.location:
        for number, operand in enumerate(list(dispatch.operands)):
            if is_misread(operand):
                dispatch.operands[number] = copy(operand)[1]
    with ir.InsertionPoint.after(dispatch), dispatch.location:
        for result in filter(is_misplaced, dispatch.results):
            reader, copied = copy(result)
            result.replace_all_uses_except(copied, reader.operation)


def is_misread(value: ir.Value) -> bool:
    op = value.owner
    if isinstance(op, flow.TensorSliceOp):
        return not is_aligned(op.source, op.start_indices) or is_misread(op.source)
    return isinstance(op, RESHAPES) and is_misread(op.operands[0])


def is_misplaced(value: ir.Value) -> bool:
    for op in edit.users(value):
        if isinstance(op, flow.TensorUpdateOp):
            if op.update == value and not is_aligned(op.target, op.start_indices):
                return True
        elif not isinstance(op, RESHAPES):
            continue
        if is_misplaced(op.result):
            return True
    return False


def is_aligned(whole: ir.Value, start: Sequence[ir.Value]) -> bool:
    shape = shape_of(whole)
    elements = sum(shapes.read(i) * prod(shape[n + 1 :]) for n, i in enumerate(start))
    return elements * edit.element_bytes(whole.type.element_type) % BASE_ALIGNMENT == 0


def copy(value: ir.Value) -> tuple[ir.OpView, ir.Value]:
    """The op that reads `value`, and the copy. IREE would elide one into a buffer of its size."""
    shape, element = shape_of(value), value.type.element_type
    size = prod(shape)
    flat, larger = (shapes.tensor_type([n], element) for n in (size, size + 1))
    dims, flat_dims, larger_dims = map(shapes.dynamic, (shape, [size], [size + 1]))
    start, reader = [index.constant(0)], flow.TensorReshapeOp(flat, value, dims, flat_dims)
    empty = flow.TensorEmptyOp(larger, larger_dims).result
    filled = flow.TensorUpdateOp(empty, larger_dims, start, reader.result, flat_dims).result
    length = [index.Int.of(size).value]
    part = flow.TensorSliceOp(flat, filled, larger_dims, start, length, flat_dims).result
    return reader, flow.TensorReshapeOp(value.type, part, flat_dims, dims).result
