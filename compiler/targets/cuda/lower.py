"""The last step on Hopper, which gives each kernel to the lowering of its tile product."""

from iree.compiler import ir
from iree.compiler.dialects import func

from padc.codegen import executable
from padc.codegen.lowering import Lowering
from padc.passes.support import maps, stages
from padc.passes.support.kernel import kernels
from padc.passes.support.tiling import Tiling
from padc.runtime.cuda.driver import HOPPER_ISA, INT8_ISA
from padc.targets.cuda import device, wgmma
from padc.targets.cuda.attention.lowering import AttentionLowering
from padc.targets.cuda.cells.lowering import CellLowering
from padc.targets.cuda.hopper import device_targets
from padc.targets.cuda.lowering import CudaLowering
from padc.targets.cuda.pingpong import PingpongLowering
from padc.targets.gpu import rewrites


def lower_to_cuda(module: ir.Operation) -> None:
    """Lower each kernel to TMA or gathers, rings with barriers, and tensor cores or vector FMAs."""
    if found := kernels(module, bufferized=True):
        isa = INT8_ISA if any(map(has_integer_wgmma, found)) else HOPPER_ISA
        module.attributes["hal.device.targets"] = ir.Attribute.parse(device_targets(isa))
    for lowered in executable.lower_kernels(module, lowering_of):
        rewrites.tidy(lowered)
    rewrites.keep_nans(module)
    device.truncate_bits_explicitly(module)
    rewrites.generalize_packed_products(module)


def has_integer_wgmma(kernel: func.FuncOp) -> bool:
    products = map(maps.Structured.read, stages.find(kernel, stages.Stage.PRODUCT))
    is_wgmma = Tiling.read(kernel).product in ("wgmma", *PingpongLowering.PRODUCTS)
    return is_wgmma and any(map(wgmma.takes_integers, products))


def lowering_of(kernel: func.FuncOp) -> Lowering:
    product = Tiling.read(kernel).product
    for kind in (AttentionLowering, CellLowering, PingpongLowering):
        if product in kind.PRODUCTS:
            return kind(kernel)
    return CudaLowering(kernel)
