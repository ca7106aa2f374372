"""The last step on Hopper: one warpgroup copies tiles into rings, and two multiply them.

A kernel that keeps every operand in place has no rings, and only the computing threads.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import func, hal, linalg, memref, nvvm, scf

from padc.codegen import executable
from padc.codegen.lowering import Lowering
from padc.codegen.memory import Buffer
from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.passes.support import edit, index, maps
from padc.passes.support.index import Int
from padc.passes.support.kernel import L1_BYTES, WORKERS, kernels, name_of
from padc.targets.cuda import device, natives, tma
from padc.targets.cuda.copying import Copying
from padc.targets.cuda.epilogue import Epilogue
from padc.targets.cuda.hopper import DEVICE_TARGETS, HOPPER, WARP, WARPGROUP
from padc.targets.cuda.mma import Mma
from padc.targets.cuda.products import Fma, Product
from padc.targets.cuda.ring import RING_BARRIER_BYTES, Filler, Ring
from padc.targets.cuda.wgmma import Wgmma

PRODUCTS: dict[str, type[Product]] = {"fma": Fma, "mma": Mma, "wgmma": Wgmma}


def lower_to_cuda(module: ir.Operation) -> None:
    """Lower each kernel to TMA or gathers, rings with barriers, and tensor cores or vector FMAs."""
    if kernels(module, bufferized=True):
        module.attributes["hal.device.targets"] = ir.Attribute.parse(DEVICE_TARGETS)
    for lowered in executable.lower_kernels(module, CudaLowering):
        natives.use_native_arithmetic(lowered)
        natives.load_in_words(lowered)
        bindings = edit.find(lowered, hal.InterfaceBindingSubspanOp)
        if all(op.result.type.shape[0] <= natives.NARROW_CELLS for op in bindings):
            natives.narrow_indices(lowered)
    natives.keep_nans(module)
    natives.generalize_packed_products(module)


class CudaLowering(Lowering):
    MASKS = False

    def __init__(self, kernel: func.FuncOp) -> None:
        super().__init__(kernel)
        self.ring_ops = edit.find(kernel, dma.RingOp)
        if self.tiling.product not in PRODUCTS or self.tiling.accumulator != dma.Space.REGISTERS:
            raise IRError(kernel, "is not tiled for cuda: run --choose-tiles=target=cuda")
        if self.ring_ops and not edit.find(kernel, dma.SidesOp):
            raise IRError(kernel, "has no copying side: run --specialize first")
        if any(ring.depth > HOPPER.max_depth for ring in self.ring_ops):
            raise IRError(kernel, f"has a ring of more than {HOPPER.max_depth} slots")
        self.threads = HOPPER.computing_threads + WARPGROUP * bool(self.ring_ops)
        *_, self.epilogue_op = edit.find(kernel, linalg.GenericOp)
        self.rings: dict[ir.Value, Ring] = {}
        self.in_flight = False  # whether `wgmma` may still be reading a slot

    @property
    def scratch_bytes(self) -> int:
        """A descriptor for each ring of each worker, and room to align them."""
        count = self.workers * len(self.ring_ops)
        return count and (count + 1) * tma.DESCRIPTOR_BYTES

    def attributes(self) -> dict[str, ir.Attribute]:
        size = f"workgroup_size = [{self.threads}, 1, 1] subgroup_size = {WARP}"
        attributes = {"translation_info": executable.no_pipeline(size)}
        if self.ring_ops:  # ptxas honours `setmaxnreg` only if it knows how many there are.
            attributes["nvvm.minctasm"] = ir.IntegerAttr.get(device.int_type(32), 1)
        return attributes

    def start(self, scratch: ir.Value | None) -> None:
        self.thread = device.thread_number(self.threads)
        epilogue = maps.Structured.read(self.epilogue_op)
        zero = edit.zero(self.epilogue_op.inputs[0].type.element_type)
        self.sums = PRODUCTS[self.tiling.product](self.tiling, epilogue, zero, self.thread)
        self.finishing = Epilogue(self.epilogue_op, self.sums, products_per_tile(self.kernel))
        if scratch is None:
            return
        # After the tiles come the rings' barriers, then the drafts of the descriptors.
        end = self.kernel.attributes[L1_BYTES].value
        shared = device.shared_memory(end + HOPPER.reserved_bytes)
        device.trap_if_misaligned(shared)
        for op in self.ring_ops:
            self.rings[op.result] = Ring(op, shared, end)
            end += RING_BARRIER_BYTES
        drafts = device.pointer(shared, Int.of(end), device.SHARED)
        self.copying = Copying(self.thread, drafts, scratch, self.worker_number * len(self.rings))

    def build(self, bindings: Sequence[ir.Value], worker: Int) -> None:
        super().build(bindings, worker)
        if str(self.epilogue_op.outputs[0].type.element_type) in ("f16", "bf16"):
            function = ir.InsertionPoint.current.block.owner
            natives.approximate_exp(function)
            natives.divide_without_branches(function)

    def lower(self, op: ir.OpView) -> Any:
        match op:
            case dma.RingOp():
                return self.rings[op.result]
            case dma.SidesOp():
                return self.sides(op)
            case dma.AcquireOp() | memref.AllocOp():
                return None  # The threads that copy wait for the slot; the sums are in registers.
            case dma.StartTransferOp() if isinstance(op.target.owner, dma.AcquireOp):
                ring = op.target.owner.ring
                itemsize = edit.element_bytes(ring.slot.element_type)
                swizzle = self.sums.swizzle(self.tiling, name_of(ring), itemsize)
                return self.copying.copy(self.values[op.source], self.rings[ring.result], swizzle)
            case dma.PublishOp():
                return self.rings[op.ring.result].advance()
            case dma.WaitForSlotOp():
                return self.wait_for_slot(self.rings[op.ring.result])
            case dma.ReleaseOp():
                return self.release(self.rings[op.ring.result])
            case linalg.FillOp():
                self.finishing.begin(self.generic(self.epilogue_op))
                return self.sums.reset(self.values[op.inputs[0]])
        return super().lower(op)

    def sides(self, op: dma.SidesOp) -> None:
        def copying() -> list[ir.Value]:
            self.copying.begin()
            self.block(op.copying)
            self.copying.end()
            return []

        def computing() -> list[ir.Value]:
            registers = (HOPPER.registers - self.copying.registers) // 2
            nvvm.SetMaxRegisterOp(registers, nvvm.SetMaxRegisterAction.increase)
            self.block(op.computing)
            return []

        copies = device.uniform(self.thread) >= HOPPER.computing_threads
        index.branch(copies, [], copying, computing)

    def wait_for_slot(self, ring: Ring) -> Buffer:
        ring.wait_until_full()
        if ring.filler is Filler.CP_ASYNC and self.sums.ASYNCHRONOUS:
            device.fence_shared_for_async()
        return ring.slot()

    def release(self, ring: Ring) -> None:
        if self.in_flight and ring.depth > 1:
            return ring.release_later()
        if self.in_flight:
            self.sums.wait(0)
        ring.release(self.thread % WARP < 1, ordinary_reads=not self.sums.ASYNCHRONOUS)

    def settle(self, in_flight: int) -> None:
        """Wait for all but the latest products, and release the slots that they read."""
        if self.sums.ASYNCHRONOUS:
            self.sums.wait(in_flight)
            for ring in self.rings.values():
                if ring.depth > 1:
                    ring.release_held(self.thread % WARP < 1)
            self.in_flight = in_flight > 0

    def product(self, op: linalg.GenericOp) -> None:
        self.sums.multiply(self.generic(op))
        self.finishing.after_product()
        self.settle(1)

    def epilogue(self, op: linalg.GenericOp) -> None:
        self.settle(0)
        with index.when(self.sums.takes_part()):
            self.finishing.end(self.generic(op))


def products_per_tile(kernel: func.FuncOp) -> int:
    op, trips = edit.find(kernel, linalg.GenericOp)[0].operation.parent.opview, []
    while isinstance(op, scf.ForOp) and WORKERS not in op.attributes:
        trips.append(op.upperBound.owner.value.value)
        op = op.operation.parent.opview
    return prod(trips)
