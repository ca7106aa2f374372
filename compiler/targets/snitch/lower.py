"""The last step on Snitch: the DMA core copies, eight cores compute, and a barrier joins them.

All nine cores run the loops that `pipeline-copies` has made, so those are lowered twice: without
the arithmetic for the DMA core, and without the copies for the others.

    DMA core        copies in for step n; fill borders; wait | barrier | copy out a tile; wait
    compute cores   product n - 1; perhaps an epilogue       | barrier | product n

The engine would hang if a copy in started while a copy out is under way. It never does, since the
pass waits for each copy out at once, after a barrier that has waited for all copies in.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import func, gpu, linalg, memref

from padc.codegen import executable
from padc.codegen.lowering import Lowering
from padc.codegen.memory import Buffer
from padc.codegen.windows import Operand, Window
from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.passes.memory.pipeline_copies import needs_pipelining, pipeline_copies
from padc.passes.memory.plan_l1 import SLOT_BYTES, plan_l1
from padc.passes.support import edit, index, maps
from padc.passes.support.index import Int
from padc.passes.support.kernel import L1_BYTES, OFFSET, Name, is_reduction, kernels, name_of
from padc.runtime.snitch.hardware import COMPUTE_CORES, CORES, DMA_BYTES, DMA_CORE, PLAN_BYTES
from padc.targets.snitch import arithmetic, bitcasts, instructions, transfers
from padc.targets.snitch.accumulators import Accumulators, Elementwise, InL1, InRegisters, OneStep
from padc.targets.snitch.instructions import Variable
from padc.targets.snitch.literals import Literals
from padc.targets.snitch.products import FrepProduct, Product
from padc.targets.snitch.shares import Share, finish

SLOTS = 2


def lower_to_snitch(module: ir.Operation) -> None:
    """Lower each kernel to Xdma transfers, FREP loops on streams, and the cluster's barrier."""
    unscheduled = filter(needs_pipelining, kernels(module, bufferized=True))
    if any(L1_BYTES in kernel.attributes for kernel in unscheduled):
        # The pass may be left out. It adds a slot for the output, so L1 is planned again.
        pipeline_copies(module)
        plan_l1(module, l1_bytes=PLAN_BYTES, alignment=DMA_BYTES)
    executable.lower_kernels(module, SnitchLowering)


class Slots:
    """Two buffers in L1, the second `pitch` bytes after the first, and a core's place in them."""

    def __init__(self, first: Buffer, pitch: int) -> None:
        self.first, self.pitch = first, pitch
        self.place = Variable(Int().cast(32))  # in bytes, which saves a shift in each step

    def current(self) -> Buffer:
        place = Int.of(self.place.load()) // self.first.itemsize
        return replace(self.first, offset=self.first.offset + place)

    def advance(self) -> None:
        self.place.store((Int.of(self.pitch) - Int.of(self.place.load())).cast(32))


class SnitchLowering(Lowering):
    MASKS = False

    def __init__(self, kernel: func.FuncOp) -> None:
        super().__init__(kernel)
        tiling, self.rings = self.tiling, edit.find(kernel, dma.RingOp)
        generics = edit.find(kernel, linalg.GenericOp)
        self.reduction = maps.Structured.read(generics[0])
        # Whether a loop takes the reduction in several steps, each with a tile product.
        self.has_steps = generics[0].operation.block != generics[1].operation.block
        extents = self.reduction.extents
        self.parallel = {loop: n for loop, n in extents.items() if not is_reduction(loop)}
        self.along, self.block_size = next(iter(tiling.block.items()), ("", 1))
        if not (
            tiling.product in ("frep", "loops")
            and (super().workers, tiling.accumulator) == (1, dma.Space.L1)
            and not (tiling.in_place or edit.find(kernel, dma.SidesOp))
            and all(ring.depth == SLOTS for ring in self.rings)
            and len(tiling.block) <= 1
            and self.parallel.get(self.along, 1) % self.block_size == 0
        ):
            raise IRError(kernel, "is not tiled for snitch: run --choose-tiles=target=snitch")
        arithmetic.expand(kernel)
        self.literals = Literals(op.regions[0].blocks[0] for op in generics)
        self.buffer_bytes = kernel.attributes[L1_BYTES].value
        if self.scratch_bytes > PLAN_BYTES:
            raise IRError(kernel, f"needs {self.scratch_bytes} bytes of L1, but has {PLAN_BYTES}")

    @property
    def workers(self) -> int:
        """One workgroup for each core, whose ID tells the core what to do."""
        return CORES

    @property
    def scratch_bytes(self) -> int:
        """The last binding is L1: the planned buffers, and then the literals."""
        return self.buffer_bytes + self.literals.size

    def attributes(self) -> dict[str, ir.Attribute]:
        return {"translation_info": executable.no_pipeline()}

    def build(self, bindings: Sequence[ir.Value], worker: Int) -> None:
        self.function = ir.InsertionPoint.current.block.owner
        self.share = Share(worker, self.parallel, self.along, self.block_size)
        super().build(bindings, Int())
        bitcasts.lower(self.function)

    def start(self, scratch: ir.Value | None) -> None:
        def place(op: ir.OpView, kind: ir.MemRefType) -> Buffer:
            start = op.attributes[OFFSET].value // edit.element_bytes(kind.element_type)
            return Buffer.dense(instructions.view(scratch, kind.element_type), kind.shape, start)

        self.slots = {
            op.result: Slots(place(op, op.slot), op.attributes[SLOT_BYTES].value)
            for op in self.rings
        }
        self.buffers = {
            name_of(op): place(op, op.result.type)
            for op in edit.find(self.kernel, memref.AllocOp)
            if OFFSET in op.attributes
        }
        self.literals.place(scratch, self.buffer_bytes)
        self.accumulators = self.choose_accumulators()

    def choose_accumulators(self) -> Accumulators:
        kind = FrepProduct if self.tiling.product == "frep" else Product
        product = kind(self.reduction, self.share, self.literals)
        buffer = Operand(self.buffers[Name.ACCUMULATOR], self.reduction.output[1])
        if self.has_steps:
            return (InRegisters if self.share.blocks <= COMPUTE_CORES else InL1)(product, buffer)
        is_elementwise = kind is Product and len(self.parallel) == len(self.reduction.extents)
        return (Elementwise if is_elementwise else OneStep)(product, buffer)

    def block(self, block: ir.Block) -> None:
        if block != self.kernel.entry_block:
            return super().block(block)
        index.either(self.share.core < DMA_CORE, self.compute_core, self.dma_core)

    def compute_core(self) -> None:
        self.copies, self.compute_block = False, ir.InsertionPoint.current.block
        super().block(self.kernel.entry_block)

    def dma_core(self) -> None:
        self.copies = self.awaits_copies = True
        self.literals.copy_in(self.function)
        super().block(self.kernel.entry_block)

    def meet(self) -> None:
        """Go to the barrier, once all that this core has begun is done."""
        if not self.copies:
            instructions.wait_for_fpu()
            instructions.fence()
        elif self.awaits_copies:
            instructions.fence()
            instructions.wait_for_transfers()
        self.awaits_copies = False
        instructions.barrier()

    def lower(self, op: ir.OpView) -> Any:
        match op:
            case dma.RingOp():
                return self.slots[op.result]
            case memref.AllocOp():
                return self.buffers.get(name_of(op))
            case dma.AcquireOp():
                return self.slots[op.ring.result].current()
            case dma.WaitForSlotOp():
                self.awaits_copies = name_of(op.ring) != Name.OUTPUT  # The next barrier waits.
                return self.slots[op.ring.result].current()
            case gpu.BarrierOp():
                return self.meet()
            case dma.StartTransferOp() | dma.WaitForTransferOp() | dma.PublishOp():
                return self.on_dma_core(op) if self.copies else None
            case linalg.FillOp() | linalg.GenericOp() | dma.ReleaseOp() if self.copies:
                return None
            case dma.ReleaseOp():
                return self.slots[op.ring.result].advance()
            case linalg.FillOp():
                return self.accumulators.fill(self.values[op.inputs[0]])
        return super().lower(op)

    def on_dma_core(self, op: ir.OpView) -> None:
        if isinstance(op, dma.PublishOp):
            self.slots[op.ring.result].advance()
        elif isinstance(op, dma.WaitForTransferOp):
            instructions.wait_for_transfers()
        elif isinstance(self.values[op.target], Window):
            transfers.copy_out(self.values[op.source], self.values[op.target])
        else:
            transfers.copy_in(self.values[op.source], self.values[op.target])

    def product(self, op: linalg.GenericOp) -> None:
        generic = self.generic(op)
        with ir.InsertionPoint.at_block_begin(self.compute_block):
            self.accumulators.product.prepare(generic)
        self.accumulators.multiply(generic)

    def epilogue(self, op: linalg.GenericOp) -> None:
        self.accumulators.close()
        finish(self.generic(op), self.share, self.literals, self.accumulators.read)
