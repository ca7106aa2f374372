"""The last step on a CPU: each kernel becomes an executable, by the lowering for its kind."""

from iree.compiler import ir
from iree.compiler.dialects import arith, func, math

from padc.codegen import executable
from padc.passes.support import edit
from padc.passes.support.tiling import Tiling
from padc.targets.cpu import attention, rows, tables
from padc.targets.cpu.amx import blocks as amx_blocks
from padc.targets.cpu.amx.attention import AmxAttentionLowering
from padc.targets.cpu.amx.lowering import AmxLowering
from padc.targets.cpu.lowering import CpuLowering, allocate
from padc.targets.target import recorded_cpu

__all__ = ["CpuLowering", "allocate", "lower_to_cpu"]

# By the `product` of a tiling.
LOWERINGS = {
    attention.PRODUCT: attention.AttentionLowering,
    attention.AMX_PRODUCT: AmxAttentionLowering,
    rows.PRODUCT: rows.RowLowering,
    amx_blocks.PRODUCT: AmxLowering,
}


def lower_to_cpu(module: ir.Operation) -> None:
    """Lower each kernel to loops over vectors, in an executable that IREE hands to LLVM."""

    def lowering(kernel: func.FuncOp) -> CpuLowering:
        return LOWERINGS.get(Tiling.read(kernel).product, CpuLowering)(kernel, recorded_cpu(module))

    for lowered in executable.lower_kernels(module, lowering):
        tables.expand_lookups(lowered)
        for op in edit.find(lowered, (arith.MaximumFOp, math.PowFOp)):
            if (
                isinstance(op.result.type, ir.VectorType)
                and str(op.result.type.element_type) == "f16"
            ):
                compute_in_f32(op)


def compute_in_f32(op: ir.OpView) -> None:
    """IREE does this to these two f16 ops itself, but takes every vector for a scalar."""
    narrow = op.result.type
    with ir.InsertionPoint(op), op.location:
        wide = ir.VectorType.get(narrow.shape, ir.F32Type.get())
        result = type(op)(*(arith.extf(wide, value) for value in op.operands)).result
        edit.replace(op, arith.truncf(narrow, result))
