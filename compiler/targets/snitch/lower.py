"""The last step on Snitch: the DMA core copies, eight cores compute, and a barrier joins them.

The loop nest is lowered once for each side. All nine cores meet before every tile product:

    DMA core        copies in for step n; fill borders; wait | barrier | copy out a tile; wait
    compute cores   product n - 1; perhaps an epilogue       | barrier | product n

So copies run one step ahead of the products, results leave one step behind, and two slots of
every tile are enough. The engine would hang if a copy in started while a copy out is under way.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import func, linalg, memref

from padc.codegen import executable
from padc.codegen.lowering import Lowering
from padc.codegen.memory import Buffer
from padc.codegen.windows import Operand, Window
from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.passes.memory.plan_l1 import SLOT_BYTES
from padc.passes.support import edit, index, maps
from padc.passes.support.index import Int
from padc.passes.support.kernel import L1_BYTES, OFFSET, Name, is_reduction, name_of
from padc.runtime.snitch.hardware import COMPUTE_CORES, CORES, DMA_CORE, PLAN_BYTES
from padc.targets.snitch import arithmetic, bitcasts, instructions, transfers
from padc.targets.snitch.accumulators import Accumulators, Elementwise, InL1, InRegisters, OneStep
from padc.targets.snitch.instructions import Variable
from padc.targets.snitch.literals import Literals
from padc.targets.snitch.products import Product, StreamedProduct
from padc.targets.snitch.shares import Share, finish

SLOTS = 2


def lower_to_snitch(module: ir.Operation) -> None:
    """Lower each kernel to Xdma transfers, FREP loops on streams, and the cluster's barrier."""
    executable.lower_kernels(module, SnitchLowering)


class Counter(Variable):
    """A core's own mutable index, at first zero."""

    def __init__(self) -> None:
        super().__init__(Int().cast(32))

    def get(self) -> Int:
        return Int.of(self.load())

    def set(self, value: Int) -> None:
        self.store(value.cast(32))


class Slots:
    """Two buffers in L1, the second `pitch` bytes after the first, and a core's place in them."""

    def __init__(self, first: Buffer, pitch: int) -> None:
        self.first, self.pitch, self.place = first, pitch // first.itemsize, Counter()

    def current(self) -> Buffer:
        return replace(self.first, offset=self.first.offset + self.place.get())

    def advance(self) -> None:
        self.place.set(Int.of(self.pitch) - self.place.get())


class SnitchLowering(Lowering):
    MASKS = False

    def __init__(self, kernel: func.FuncOp) -> None:
        super().__init__(kernel)
        tiling, self.rings = self.tiling, edit.find(kernel, dma.RingOp)
        self.allocs = {name_of(op): op for op in edit.find(kernel, memref.AllocOp)}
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
        spare = self.allocs[Name.OUTPUT].attributes[SLOT_BYTES].value
        self.buffer_bytes = kernel.attributes[L1_BYTES].value + spare
        if self.scratch_bytes > PLAN_BYTES:
            raise IRError(kernel, f"needs {self.scratch_bytes} bytes of L1, but has {PLAN_BYTES}")

    @property
    def workers(self) -> int:
        """Each core is a workgroup, whose ID tells it its part."""
        return CORES

    @property
    def scratch_bytes(self) -> int:
        """The last binding is L1: the plan, the second slot of the output, and the literals."""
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
        sums, output = self.allocs[Name.SUMS], self.allocs[Name.OUTPUT]
        self.sums = place(sums, sums.result.type)
        pitch = self.kernel.attributes[L1_BYTES].value - output.attributes[OFFSET].value
        self.output = Slots(place(output, output.result.type), pitch)
        # Whether a tile is waiting to be copied out, and where to.
        self.finished, self.origin = Counter(), [Counter() for _ in output.result.type.shape]
        self.literals.place(scratch, self.buffer_bytes)
        self.accumulators = self.choose_accumulators()

    def choose_accumulators(self) -> Accumulators:
        kind = StreamedProduct if self.tiling.product == "frep" else Product
        product = kind(self.reduction, self.share, self.literals)
        sums = Operand(self.sums, self.reduction.output[1])
        if self.has_steps:
            return (InRegisters if self.share.blocks <= COMPUTE_CORES else InL1)(product, sums)
        is_elementwise = kind is Product and len(self.parallel) == len(self.reduction.extents)
        return (Elementwise if is_elementwise else OneStep)(product, sums)

    def block(self, block: ir.Block) -> None:
        if block != self.kernel.entry_block:
            return super().block(block)
        index.branch(self.share.core < DMA_CORE, [], self.computing_side, self.copying_side)

    def computing_side(self) -> list[ir.Value]:
        self.copies, self.side = False, ir.InsertionPoint.current.block
        super().block(self.kernel.entry_block)
        self.meet()
        return []

    def copying_side(self) -> list[ir.Value]:
        self.copies = True
        self.literals.copy_in(self.function)
        super().block(self.kernel.entry_block)
        with self.if_finished:
            self.copy_out()
        instructions.barrier()
        self.copy_out()
        return []

    def meet(self) -> None:
        """Go to the barrier, once all that this core has begun is done."""
        if self.copies:
            instructions.fence()
            instructions.wait_for_transfers()
        else:
            instructions.wait_for_fpu()
            instructions.fence()
        instructions.barrier()

    def lower(self, op: ir.OpView) -> Any:
        match op:
            case dma.RingOp():
                return self.slots[op.result]
            case memref.AllocOp() if name_of(op) == Name.OUTPUT:
                return self.output.current()
            case memref.AllocOp():
                return self.sums if name_of(op) == Name.SUMS else None
            case dma.AcquireOp() | dma.WaitForSlotOp():
                return self.slots[op.ring.result].current()
            case dma.ReleaseOp():
                return self.slots[op.ring.result].advance()
            case dma.PublishOp() | dma.WaitForTransferOp():
                return None  # The next barrier does both.
            case dma.StartTransferOp():
                return self.transfer(self.values[op.source], self.values[op.target])
            case linalg.FillOp():
                return None if self.copies else self.accumulators.fill(self.values[op.inputs[0]])
        return super().lower(op)

    def transfer(self, source: Any, target: Any) -> None:
        if isinstance(target, Window):
            self.finished.set(Int.of(1))
            for variable, coordinate in zip(self.origin, target.origin):
                variable.set(coordinate)
            self.destination = target
            if not self.copies:
                self.output.advance()
        elif self.copies:
            transfers.copy_in(source, target)

    def copy_out(self) -> None:
        """Copy the tile that the compute cores finished before the last barrier."""
        window = replace(self.destination, origin=[variable.get() for variable in self.origin])
        transfers.copy_out(self.output.current(), window)
        instructions.wait_for_transfers()
        self.output.advance()
        self.finished.set(Int())

    def product(self, op: linalg.GenericOp) -> None:
        self.meet()
        if self.copies:
            with index.when(self.finished.get() >= 1):
                block = ir.InsertionPoint.current.block
            self.if_finished = ir.InsertionPoint.at_block_terminator(block)
            return
        generic = self.generic(op)
        with ir.InsertionPoint.at_block_begin(self.side):
            self.accumulators.product.prepare(generic)
        self.accumulators.multiply(generic)

    def epilogue(self, op: linalg.GenericOp) -> None:
        if not self.copies:
            self.accumulators.close()
            finish(self.generic(op), self.share, self.literals, self.accumulators.read)
