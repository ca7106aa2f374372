"""Makes a launch over no elements a no-op.

CUDA refuses a grid with a zero in it, and IREE skips only a grid that is zero along all three axes.
"""

import functools

from iree.compiler import ir
from iree.compiler.dialects import arith, flow

from padc.passes.support import edit, index


def skip(module: ir.Module) -> None:
    """`module` is past IREE's flow phase. A grid that has arguments follows dynamic sizes."""
    for export in edit.find(module.operation, flow.ExecutableExportOp):
        for block in export.regions[0].blocks:
            if len(block.arguments):
                end = block.operations[-1]
                with ir.InsertionPoint(end), export.location:
                    zero, counts = index.constant(0), list(end.operands)
                    least = functools.reduce(arith.minui, counts)
                    is_empty = arith.cmpi(arith.CmpIPredicate.eq, least, zero)
                    for axis, count in enumerate(counts):
                        end.operands[axis] = arith.select(is_empty, zero, count)
