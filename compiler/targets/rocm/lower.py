"""The last step on CDNA: every wave copies its share of the next tile, and multiplies this one."""

from functools import partial
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import func, gpu

from padc.codegen import executable
from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.passes.memory.plan_l1 import SLOT_BYTES
from padc.passes.support import edit
from padc.passes.support.index import Int
from padc.passes.support.kernel import L1_BYTES, OFFSET, name_of
from padc.targets.gpu import rewrites
from padc.targets.gpu.lowering import GpuLowering
from padc.targets.gpu.products import Fma
from padc.targets.gpu.values import shared_memory
from padc.targets.rocm import cdna, device
from padc.targets.rocm.cdna import Cdna
from padc.targets.rocm.mfma import Mfma, Shares
from padc.targets.rocm.ring import Ring
from padc.targets.target import recorded_cpu


def lower_to_rocm(module: ir.Operation) -> None:
    """Lower each kernel to buffer loads or gathers, rings in LDS, and MFMAs or vector FMAs."""
    chip = cdna.chip(recorded_cpu(module))
    for lowered in executable.lower_kernels(module, partial(RocmLowering, chip=chip)):
        device.place_variables(lowered)
        rewrites.tidy(lowered)
    rewrites.keep_nans(module)
    rewrites.generalize_packed_products(module)


class RocmLowering(GpuLowering):
    TARGET = "rocm"
    PRODUCTS = {"fma": Fma, "mfma": Mfma}

    def __init__(self, kernel: func.FuncOp, chip: Cdna) -> None:
        super().__init__(kernel, chip)
        self.chip = chip
        self.rings: dict[ir.Value, Ring] = {}
        if self.ring_ops and not edit.find(kernel, gpu.BarrierOp):
            raise IRError(kernel, "has no barrier after its copies: run --pipeline-copies first")
        for ring in self.ring_ops:
            if any(ring.attributes[n].value % chip.l1_alignment for n in (OFFSET, SLOT_BYTES)):
                raise IRError(ring, f"must have its slots aligned to {chip.l1_alignment} bytes")
        if self.tiling.product == "mfma":
            self.check_mfma()

    def check_mfma(self) -> None:
        if len(self.ring_ops) != 2:
            raise IRError(self.kernel, "needs its image and its filter in LDS for MFMA")
        itemsize = edit.element_bytes(self.ring_ops[0].slot.element_type)
        if fault := Shares(self.tiling).fault(itemsize):
            raise IRError(self.kernel, f"needs {fault} for MFMA")

    def thread_number(self) -> Int:
        return device.thread_number()

    def prefetch(self, memory: ir.Value, offset: Int) -> None:
        """CDNA has no such instruction."""

    def start(self, scratch: ir.Value | None) -> None:
        super().start(scratch)
        if not self.ring_ops:
            return
        lds = shared_memory(self.kernel.attributes[L1_BYTES].value, self.chip.l1_alignment)
        for op in self.ring_ops:
            itemsize = edit.element_bytes(op.slot.element_type)
            swizzle = self.tile_product.swizzle(self.tiling, name_of(op), itemsize)
            self.rings[op.result] = Ring(op, self.chip, lds, swizzle, self.thread)

    def lower(self, op: ir.OpView) -> Any:
        match op:
            case dma.RingOp() | dma.AcquireOp():
                return None  # The barrier before a copy has freed its slot.
            case gpu.BarrierOp():
                return device.barrier()
            case dma.StartTransferOp() if isinstance(op.target.owner, dma.AcquireOp):
                return self.rings[op.target.owner.ring.result].start_copy(self.values[op.source])
            case dma.PublishOp():
                ring = self.rings[op.ring.result]
                return ring.advance(ring.filling)
            case dma.WaitForSlotOp():
                return self.rings[op.ring.result].finish_copy()
            case dma.ReleaseOp():
                ring = self.rings[op.ring.result]
                return ring.advance(ring.reading)
        return super().lower(op)
