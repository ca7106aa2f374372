"""An epilogue on several short vectors at once, as for the four channels of a norm's group."""

from collections.abc import Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import vector

from padc.codegen import blocks
from padc.codegen.blocks import Generic
from padc.dialects.kernel import LookupOp
from padc.passes.support import edit
from padc.targets.cpu import machine

LEAST_OPS = 6  # A shorter body would not pay for the shuffles.


def group_size(body: ir.Block, width: int, vectors: int, cpu: str) -> int:
    """How many of a block's `vectors` of `width` lanes to finish together."""
    ops = list(body.operations)
    if width == 1 or len(ops) < LEAST_OPS or any(isinstance(op, LookupOp) for op in ops):
        return 1
    most = max(machine.machine(cpu).vector_bytes // 4 // width, 1)
    return min(most, vectors & -vectors)


def finish(epilogue: Generic, vectors: Sequence[Sequence[Any]], loop: str, width: int) -> None:
    """As `blocks.finish`, for `vectors` that are each a place and its accumulators."""
    inputs = [[*totals, *blocks.load_inputs(epilogue, at, loop, width)] for at, *totals in vectors]
    wide = [joined([edit.splat(x, width) for x in parts]) for parts in zip(*inputs)]
    outputs = [epilogue.output, *epilogue.further_outputs]
    for output, result in zip(outputs, edit.inline_all(epilogue.op.body, wide)):
        assert output
        result = edit.splat(result, width * len(vectors))
        for number, (at, *_) in enumerate(vectors):
            lanes = list(range(number * width, (number + 1) * width))
            output.store(vector.shuffle(result, result, lanes), at, loop, width)


def joined(parts: Sequence[ir.Value]) -> ir.Value:
    if len(parts) == 1:
        return parts[0]
    low, high = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return vector.shuffle(low, high, list(range(2 * low.type.shape[0])))
