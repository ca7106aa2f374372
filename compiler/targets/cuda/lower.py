"""The last step on Hopper, which gives each kernel to the lowering of its tile product."""

from iree.compiler import ir
from iree.compiler.dialects import func

from padc.codegen import executable
from padc.codegen.lowering import Lowering
from padc.passes.support.kernel import kernels
from padc.passes.support.tiling import Tiling
from padc.targets.cuda.attention.lowering import AttentionLowering
from padc.targets.cuda.cells.lowering import CellLowering
from padc.targets.cuda.hopper import DEVICE_TARGETS
from padc.targets.cuda.lowering import CudaLowering
from padc.targets.cuda.pingpong import PingpongLowering
from padc.targets.gpu import rewrites


def lower_to_cuda(module: ir.Operation) -> None:
    """Lower each kernel to TMA or gathers, rings with barriers, and tensor cores or vector FMAs."""
    if kernels(module, bufferized=True):
        module.attributes["hal.device.targets"] = ir.Attribute.parse(DEVICE_TARGETS)
    for lowered in executable.lower_kernels(module, lowering_of):
        rewrites.tidy(lowered)
    rewrites.keep_nans(module)
    rewrites.generalize_packed_products(module)


def lowering_of(kernel: func.FuncOp) -> Lowering:
    product = Tiling.read(kernel).product
    for kind in (AttentionLowering, CellLowering, PingpongLowering):
        if product in kind.PRODUCTS:
            return kind(kernel)
    return CudaLowering(kernel)
