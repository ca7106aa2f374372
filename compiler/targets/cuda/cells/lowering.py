"""The last step for a cell: all threads of a worker copy, multiply and apply the epilogue in turn.

The workers of a step loop wait for each other, so they are launched cooperatively. On a GPU that
cannot hold them all the grid is smaller, and each block takes more tiles.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import func, gpu, linalg, math, memref, nvvm, scf

from padc.codegen import executable
from padc.codegen.blocks import At
from padc.codegen.lowering import Lowering
from padc.codegen.memory import Buffer
from padc.codegen.windows import Operand, Window
from padc.dialects import dma
from padc.dialects.kernel import PreviousOp
from padc.passes.support import edit, index, stages
from padc.passes.support.edit import int_type
from padc.passes.support.index import Condition, Int
from padc.passes.support.kernel import L1_BYTES, OFFSET, WORKERS
from padc.passes.support.maps import Structured
from padc.passes.support.stages import Stage
from padc.runtime.commands import COOPERATIVE
from padc.targets.cuda import device, natives
from padc.targets.cuda.cells import exchange
from padc.targets.cuda.cells.exchange import Exchange
from padc.targets.cuda.cells.products import FEATURE, PRODUCTS, ROW, load_now
from padc.targets.cuda.cells.requirements import check, multiplied_state
from padc.targets.cuda.hopper import HOPPER, WARP
from padc.targets.gpu.rewrites import replace_in_f32
from padc.targets.gpu.values import i32, shared_memory, view_as


class CellLowering(Lowering):
    MASKS = False
    PRODUCTS = PRODUCTS
    SEVERAL_RESULTS = SEVERAL_STAGES = True

    def __init__(self, kernel: func.FuncOp) -> None:
        super().__init__(kernel)
        check(kernel, self.tiling)
        self.threads = WARP * PRODUCTS[self.tiling.product].warps(self.tiling)
        self.state = multiplied_state(kernel)
        (self.epilogue_op,) = stages.find(kernel, Stage.EPILOGUE)

    @property
    def flag_words(self) -> int:
        return exchange.SETS * prod(self.state.result.type.shape) if self.state else 0

    def attributes(self) -> dict[str, ir.Attribute]:
        size = f"workgroup_size = [{self.threads}, 1, 1] subgroup_size = {WARP}"
        # Unless ptxas knows that one block is enough, it delays loads to save registers.
        one_block = ir.IntegerAttr.get(int_type(32), 1)
        return {"translation_info": executable.no_pipeline(size), "nvvm.minctasm": one_block}

    def build(self, bindings: Sequence[ir.Value], worker: Int) -> None:
        super().build(bindings, worker)
        # Each step waits for the cell's arithmetic. With no branch in that, the gates overlap.
        function = ir.InsertionPoint.current.block.owner
        expand_tanh(function)
        natives.approximate_exp(function)
        natives.divide_without_branches(function)

    def start(self, scratch: ir.Value | None) -> None:
        self.thread = device.thread_number(self.threads)
        self.shared = shared_memory(self.kernel.attributes[L1_BYTES].value, HOPPER.l1_alignment)
        kind = PRODUCTS[self.tiling.product]
        self.products = {
            op.operation: kind(Structured.read(op), self.tiling, self.thread)
            for op in stages.find(self.kernel, Stage.PRODUCT)
        }
        self.early: list[dict[int, ir.Value]] = []
        if self.state:
            assert self.flags is not None
            device.comment(COOPERATIVE)
            shape = self.state.result.type.shape
            self.exchange = Exchange(self.flags, shape, self.thread, self.threads)
            for product in self.products.values():
                product.reserve_registers()

    def lower(self, op: ir.OpView) -> Any:
        match op:
            case dma.RingOp():
                return self.in_l1(op, op.slot)
            case memref.AllocOp():
                return self.in_l1(op, op.result.type)
            case dma.AcquireOp() | dma.WaitForSlotOp():
                return self.values[op.ring.result]
            case dma.StartTransferOp():
                self.exchange.copy(self.values[op.source], self.values[op.target], self.step)
                return gpu.barrier()
            case dma.PublishOp() | dma.ReleaseOp():
                return None  # The barrier before the epilogue frees the one slot.
            case linalg.FillOp():
                return self.load_early()  # The product overwrites the accumulator.
        return super().lower(op)

    def in_l1(self, op: ir.OpView, kind: ir.MemRefType) -> Buffer:
        offset = op.attributes[OFFSET].value // edit.element_bytes(kind.element_type)
        return Buffer.dense(view_as(self.shared, kind.element_type), kind.shape, offset)

    def steps(self, op: scf.ForOp) -> None:
        self.loop(op)

    def previous(self, op: PreviousOp) -> Buffer:
        self.step = self.values[op.step]
        return super().previous(op)

    def loop(self, op: scf.ForOp) -> None:
        if WORKERS not in op.attributes or not self.state:
            return super().loop(op)
        grid = Int.of(nvvm.GridDimXOp().result)
        tiles = scf.ForOp(self.worker_number.value, self.values[op.upperBound].value, grid.value)
        with ir.InsertionPoint(tiles.body):
            self.values[op.induction_variable] = Int.of(tiles.induction_variable)
            self.block(op.body)
            scf.yield_([])

    def product(self, op: linalg.GenericOp) -> None:
        product, operands = self.products[op.operation], self.generic(op)
        if product.held and operands.inputs[1]:
            product.refresh(operands.inputs[1])
        product.multiply(operands)

    def elements(self) -> Sequence[tuple[At, Condition]]:
        """The elements of a tile that this thread finishes, and whether the tile has each."""
        sizes = {loop: self.tiling.size(loop) for loop in (ROW, FEATURE)}
        count, found = prod(sizes.values()), []
        for first in range(0, count, self.threads):
            number = self.thread + first
            exists = first + self.threads <= count or number < count
            found.append((index.unravel(number, sizes), exists))
        return found

    def load_early(self) -> None:
        """Start the epilogue's loads from main memory, which arrive while the state is awaited."""
        if self.early:  # for an earlier product
            return
        inputs = {
            number: operand
            for number, (value, axes) in enumerate(Structured.read(self.epilogue_op).inputs)
            if dma.space_of(value.type) != dma.Space.L1 and (operand := self.operand((value, axes)))
        }
        self.early = [
            {number: load_now(operand, at, exists) for number, operand in inputs.items()}
            for at, exists in self.elements()
        ]
        if not self.state:
            # It frees the accumulators, and keeps ptxas from moving the loads behind the products.
            gpu.barrier()

    def epilogue(self, op: linalg.GenericOp) -> None:
        epilogue = self.generic(op)
        gpu.barrier()
        for (at, exists), early in zip(self.elements(), self.early):
            with index.when(exists):
                inputs = [
                    early[number] if number in early else operand and operand.load(at, FEATURE, 1)
                    for number, operand in enumerate(epilogue.inputs)
                ]
                self.store(epilogue.op, edit.inline_all(epilogue.op.body, inputs), at)
        if self.state:
            # Otherwise idle lanes could run ahead, and poll for what their warp has yet to store.
            nvvm.SyncWarpOp(i32(-1))
        elif edit.find(self.kernel, PreviousOp):
            gpu.barrier()  # The next step loads what this one stored.

    def store(self, epilogue: Structured, results: Sequence[ir.Value], at: At) -> None:
        outputs = [Operand(self.values[value], axes) for value, axes in epilogue.outputs]
        if self.state:
            state, value = (each[self.state.result_number] for each in (outputs, results))
            assert isinstance(state.memory, Window)
            self.exchange.publish(value, state.memory, state.coordinates(at), self.step)
        for output, result in zip(outputs, results):
            output.store(result, at, FEATURE, 1)


def expand_tanh(kernel: ir.OpView) -> None:
    """Expand each `tanh` as IREE would later, so that its division can be seen."""
    module, f32 = ir.Module.create(), ir.F32Type.get()
    sample = func.FuncOp("sample", ([f32], [f32]), ip=ir.InsertionPoint(module.body))
    with ir.InsertionPoint(sample.add_entry_block()):
        func.return_([math.tanh(sample.arguments[0])])
    edit.run_upstream(sample, "iree-codegen-math-transform")
    replace_in_f32(kernel, math.TanhOp, lambda x: edit.inline(sample.entry_block, [x]))
