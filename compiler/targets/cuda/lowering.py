"""A kernel on Hopper: one warpgroup copies tiles into rings, and two multiply them.

A kernel that keeps every operand in place has no rings, and only the computing threads.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import func, linalg, memref, nvvm

from padc.codegen.blocks import Generic
from padc.codegen.memory import Buffer
from padc.codegen.windows import Operand, Window
from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.passes.support import edit, index, stages
from padc.passes.support.edit import int_type
from padc.passes.support.index import Int
from padc.passes.support.kernel import L1_BYTES, Name, name_of
from padc.passes.support.stages import Stage
from padc.runtime.commands import EARLY_BYTES
from padc.targets.cuda import device, natives, realign, tma, transposed, wgmma
from padc.targets.cuda.column_sums import ColumnSums
from padc.targets.cuda.hopper import HOPPER, RESERVED_BYTES, WARP, WARPGROUP
from padc.targets.cuda.mma import Mma
from padc.targets.cuda.producer import Producer
from padc.targets.cuda.realign import Realigned
from padc.targets.cuda.ring import RING_BARRIER_BYTES, Filler, Ring
from padc.targets.cuda.swizzle import Chunked
from padc.targets.gpu.lowering import GpuLowering
from padc.targets.gpu.products import Fma
from padc.targets.gpu.rewrites import by_lanes
from padc.targets.gpu.rows import Rows
from padc.targets.gpu.summed_factor import SummedFactor
from padc.targets.gpu.swizzle import Swizzle
from padc.targets.gpu.teams import Team
from padc.targets.gpu.values import SHARED, pointer, shared_memory

TEAM_WORKGROUPS = 2  # that a multiprocessor must have the registers for


class CudaLowering(GpuLowering):
    TARGET = "cuda"
    OPEN_SIZES = FACTOR_SUMS = True
    FLUSHES_POWERS = False  # whether `exp` may give zero in place of a subnormal number
    PRODUCTS = {
        "fma": Fma,
        "mma": Mma,
        "rows": Rows,
        "team": Team,
        "wgmma": wgmma.Wgmma,
        transposed.PRODUCT: transposed.Transposed,
    }

    def __init__(self, kernel: func.FuncOp) -> None:
        super().__init__(kernel, HOPPER)
        if self.ring_ops and not edit.find(kernel, dma.SidesOp):
            raise IRError(kernel, "has no producer: run --specialize first")
        if stages.find(kernel, Stage.FACTOR_SUMS) and not self.ring_ops:
            raise IRError(kernel, "has the sums of a factor, so it must copy its factors")
        self.threads += WARPGROUP if self.ring_ops else 0
        self.rings: dict[ir.Value, Ring] = {}
        self.in_flight = False  # whether `wgmma` may still be reading a slot

    @property
    def scratch_bytes(self) -> int:
        """A descriptor for each ring of each worker, and room to align them."""
        count = self.workers * len(self.ring_ops)
        return count and (count + 1) * tma.DESCRIPTOR_BYTES

    def attributes(self) -> dict[str, ir.Attribute]:
        attributes = super().attributes()
        if self.ring_ops:  # ptxas honours `setmaxnreg` only if it knows how many there are.
            attributes["nvvm.minctasm"] = ir.IntegerAttr.get(int_type(32), 1)
        elif self.tiling.team:  # Or else it would save registers by waiting for each load in turn.
            attributes["nvvm.minctasm"] = ir.IntegerAttr.get(int_type(32), TEAM_WORKGROUPS)
        return attributes

    def thread_number(self) -> Int:
        return device.thread_number(self.threads)

    def prefetch(self, memory: ir.Value, offset: Int) -> None:
        device.prefetch(memory, offset)

    def start(self, scratch: ir.Value | None) -> None:
        super().start(scratch)
        if scratch is None:
            return self.follow_predecessor()
        self.start_producer(scratch)

    def follow_predecessor(self) -> None:
        device.wait_for_predecessor()
        device.let_successor_start()

    def readers(self, ring: dma.RingOp) -> int:
        """How many threads read each slot of `ring`."""
        return HOPPER.computing_threads

    def start_producer(self, scratch: ir.Value) -> None:
        device.comment(f"{EARLY_BYTES} {self.scratch_bytes}")
        # After the tiles come the rings' barriers, then the drafts of the descriptors.
        end = self.kernel.attributes[L1_BYTES].value
        shared = shared_memory(end + RESERVED_BYTES, HOPPER.l1_alignment)
        device.trap_if_misaligned(shared)
        for op in self.ring_ops:
            self.rings[op.result] = Ring(op, shared, end, self.readers(op))
            end += RING_BARRIER_BYTES
        for op in stages.find(self.kernel, Stage.FACTOR_SUMS):
            self.summed = self.summing(op, shared, end + len(self.rings) * tma.DESCRIPTOR_BYTES)
        drafts = pointer(shared, Int.of(end), SHARED)
        self.producer = Producer(self.thread, drafts, scratch, self.worker_number * len(self.rings))

    def build(self, bindings: Sequence[ir.Value], worker: Int) -> None:
        super().build(bindings, worker)
        function = ir.InsertionPoint.current.block.owner
        natives.approximate_activations(function)
        if str(self.epilogue_op.outputs[0].type.element_type) in ("f16", "bf16"):
            natives.approximate_erf(function)
            natives.approximate_exp(function, flushes=self.FLUSHES_POWERS)
            natives.divide_without_branches(function)

    def lower(self, op: ir.OpView) -> Any:
        match op:
            case dma.RingOp():
                return self.rings[op.result]
            case dma.SidesOp():
                return self.split_warpgroups(op)
            case dma.AcquireOp():
                return None  # The threads that copy wait for the slot.
            case dma.StartTransferOp() if isinstance(op.target.owner, dma.AcquireOp):
                ring = op.target.owner.ring
                is_constant = self.tiling.packed and name_of(ring) == Name.FILTER
                window, slots = self.values[op.source], self.rings[ring.result]
                return self.producer.copy(window, slots, self.swizzle(ring), is_constant)
            case dma.PublishOp():
                return self.rings[op.ring.result].advance()
            case dma.WaitForSlotOp():
                return self.wait_for_slot(self.rings[op.ring.result])
            case dma.ReleaseOp():
                return self.release(self.rings[op.ring.result])
            case linalg.FillOp() if stages.holds_factor_sums(op.outputs[0]):
                return self.summed.reset()
            case linalg.GenericOp() if stages.stage_of(op) == Stage.FACTOR_SUMS:
                (factor,) = filter(None, self.generic(op).inputs)
                return self.summed.add(factor)
            case memref.CopyOp() if stages.holds_factor_sums(op.source):
                return self.summed.store(self.values[op.target])
        return super().lower(op)

    def summing(
        self, op: linalg.GenericOp, shared: ir.Value, free: int
    ) -> ColumnSums | SummedFactor:
        """How the tile product gives a factor's sums. `shared` is unused from the byte `free`."""
        if isinstance(self.tile_product, transposed.Transposed):
            return ColumnSums(self.tile_product, op, shared, free)
        if not isinstance(self.tile_product, Fma):
            raise IRError(op, f"needs the product '{transposed.PRODUCT}' or 'fma'")
        return SummedFactor(HOPPER, op, self.thread)

    def swizzle(self, ring: dma.RingOp) -> Swizzle:
        if self.tiling.product == transposed.PRODUCT or name_of(ring) in self.tiling.unpermuted:
            return Chunked.of(ring.slot.shape)
        itemsize = edit.element_bytes(ring.slot.element_type)
        return self.tile_product.swizzle(self.tiling, name_of(ring), itemsize)

    def product(self, op: linalg.GenericOp) -> None:
        super().product(op)
        if self.tiling.product == "fma" and self.ring_ops:
            # LLVM would sink the FMAs into the guarded stores, and keep every factor until then.
            for variable in self.tile_product.accumulators:
                if isinstance(edit.element_of(variable.kind), ir.F32Type):
                    variable.set(by_lanes(wgmma.pinned, variable.get()))

    def storing(self, epilogue: Generic) -> Generic:
        product = self.tile_product
        if not isinstance(product, wgmma.Wgmma) or product.width != realign.WIDTH:
            return epilogue

        def best(output: Operand | None) -> Operand | None:
            if output is None or not realign.is_needed(output):
                return output
            whole = output.memory.source if isinstance(output.memory, Window) else None
            features = whole.shape[-1] if whole else product.columns
            return Realigned(output.memory, output.axes, self.thread, product.columns, features)

        output, *further = map(best, [epilogue.output, *epilogue.further_outputs])
        return replace(epilogue, output=output, further_outputs=further)

    def consume(self, block: ir.Block) -> None:
        self.block(block)

    def split_warpgroups(self, op: dma.SidesOp) -> None:
        def produce() -> list[ir.Value]:
            self.producer.begin()
            self.block(op.copying)
            self.producer.end()
            return []

        def consume() -> list[ir.Value]:
            registers = (HOPPER.registers - self.producer.registers) // 2
            nvvm.SetMaxRegisterOp(registers, nvvm.SetMaxRegisterAction.increase)
            self.follow_predecessor()
            self.consume(op.computing)
            return []

        is_producer = device.uniform(self.thread) >= HOPPER.computing_threads
        index.branch(is_producer, [], produce, consume)

    def wait_for_slot(self, ring: Ring) -> Buffer:
        ring.wait_until_full()
        if ring.filler is Filler.CP_ASYNC and self.tile_product.ASYNCHRONOUS:
            device.fence_shared_for_async()
        return ring.slot()

    def release(self, ring: Ring) -> None:
        if self.in_flight and ring.depth > 1:
            return ring.release_later()
        if self.in_flight:
            wgmma.wait(0)
        ring.release(self.thread % WARP < 1, ordinary_reads=not self.tile_product.ASYNCHRONOUS)

    def wait_for_products(self, in_flight: int) -> None:
        """Wait for all but the latest products, and release the slots that they read."""
        if self.tile_product.ASYNCHRONOUS:
            wgmma.wait(in_flight)
            for ring in self.rings.values():
                if ring.depth > 1:
                    ring.release_held(self.thread % WARP < 1)
            self.in_flight = in_flight > 0
