"""Every ring and buffer of a kernel gets its place in L1."""

from math import prod

from iree.compiler import ir
from iree.compiler.dialects import memref

from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.errors import Error
from padc.passes.support import edit
from padc.passes.support.kernel import L1_BYTES, OFFSET, ceil_div, kernels
from padc.passes.support.tiling import to_attribute

SLOT_BYTES = "padc.slot_bytes"  # on a ring: the distance from one slot to the next


def plan_l1(module: ir.Operation, *, l1_bytes: int | None = None, alignment: int = 64) -> None:
    """Record where each ring and buffer lies in L1; a plan of more than `l1_bytes` is an error."""
    if alignment < 1:
        raise Error(f"plan-l1 needs an alignment of at least 1, not {alignment}")
    for function in kernels(module, bufferized=True):
        used = 0
        for op in edit.find(function, (dma.RingOp, memref.AllocOp)):
            kind, depth = (op.slot, op.depth) if isinstance(op, dma.RingOp) else (op.result.type, 1)
            if dma.space_of(kind) == dma.Space.L1:
                if not kind.has_static_shape:
                    raise IRError(op, "needs a static size to have a place in L1")
                size = prod(kind.shape) * edit.element_bytes(kind.element_type)
                size = ceil_div(size, alignment) * alignment
                op.attributes[OFFSET] = to_attribute(used)
                op.attributes[SLOT_BYTES] = to_attribute(size)
                used += size * depth
        if l1_bytes is not None and used > l1_bytes:
            raise IRError(function, f"needs {used} bytes of L1, but there are {l1_bytes}")
        function.attributes[L1_BYTES] = to_attribute(used)
