"""NVIDIA's approximate instructions, for results that do not need the exact ones."""

from math import e, log2

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, math

from padc.targets.gpu.rewrites import replace_in_f32


def divide_without_branches(kernel: ir.OpView) -> None:
    """Divide to within 2 ulp. An exact division branches, so two cannot overlap in one thread."""
    replace_in_f32(kernel, arith.DivFOp, lambda a, b: call("llvm.nvvm.div.full", a, b))


def approximate_exp(kernel: ir.OpView) -> None:
    """Compute `exp` to about 17 bits, which is enough for a result of 16."""

    def power_of_two(x: ir.Value) -> ir.Value:
        return call("llvm.nvvm.ex2.approx", arith.mulf(x, arith.constant(x.type, log2(e))))

    replace_in_f32(kernel, math.ExpOp, power_of_two)


def call(intrinsic: str, *operands: ir.Value) -> ir.Value:
    return llvm.CallIntrinsicOp(operands[0].type, intrinsic, list(operands), [], []).result
