"""The last step on a CPU: one thread copies a tile, multiplies it and stores the result."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, math, memref

from padc.codegen import blocks, executable
from padc.codegen.blocks import At, Generic
from padc.codegen.lowering import Lowering
from padc.codegen.memory import Buffer
from padc.codegen.windows import Window
from padc.dialects import dma
from padc.passes.support import edit, index, maps
from padc.passes.support.index import Int
from padc.passes.support.kernel import FINITE, PANELS, Name, is_reduction, name_of
from padc.targets.cpu import live_taps, moves, prefetch, winograd

Cells = list[dict[str, Int]]


def lower_to_cpu(module: ir.Operation) -> None:
    """Lower each kernel to loops over vectors, in an executable that IREE hands to LLVM."""
    for lowered in executable.lower_kernels(module, CpuLowering):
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


class CpuLowering(Lowering):
    MASKS = True

    def attributes(self) -> dict[str, ir.Attribute]:
        return {"translation_info": executable.no_pipeline()}

    def start(self, scratch: ir.Value | None) -> None:
        # A copy ends before the next op starts, so one slot of each ring is enough.
        rings = edit.find(self.kernel, dma.RingOp)
        self.l1 = {op.result: allocate(op.slot.element_type, op.slot.shape) for op in rings}
        product = next(iter(edit.find(self.kernel, linalg.GenericOp)))
        self.image: Window | None = None  # what the image's tile is a copy of
        self.winograd = None
        if self.tiling.product == winograd.NAME:
            self.winograd = winograd.Winograd(maps.Structured.read(product), self.tiling, allocate)
        self.fused = not self.winograd and self.fuses(product)
        for op in edit.find(self.kernel, memref.AllocOp):
            if name_of(op) != Name.TAPS and not (self.fused and name_of(op) == Name.SUMS):
                self.l1[op.result] = allocate(op.result.type.element_type, op.result.type.shape)

    def fuses(self, product: linalg.GenericOp) -> bool:
        """Whether sums can go from their start to the output without leaving the registers."""
        *_, epilogue = edit.find(self.kernel, linalg.GenericOp)
        along_lanes = maps.loops_in(maps.Structured.read(epilogue).output[1])[-1:] == [
            self.tiling.lanes
        ]
        return along_lanes and product.operation.block == epilogue.operation.block

    def lower(self, op: ir.OpView) -> Any:
        match op:
            case dma.RingOp() | memref.AllocOp():
                return self.l1.get(op.result)
            case dma.AcquireOp() | dma.WaitForSlotOp():
                return self.values[op.ring.result]
            case dma.PublishOp() | dma.ReleaseOp() | dma.WaitForTransferOp():
                return None
            case dma.StartTransferOp():
                if (
                    isinstance(op.target.owner, dma.AcquireOp)
                    and name_of(op.target.owner.ring) == Name.IMAGE
                ):
                    self.image = self.values[op.source]
                return moves.copy(self.values[op.source], self.values[op.target])
            case linalg.FillOp():
                self.initial = self.values[op.inputs[0]]
                return None if self.fused else moves.fill(self.initial, self.values[op.outputs[0]])
        return super().lower(op)

    def product(self, op: linalg.GenericOp) -> None:
        self.pending = product = self.generic(op)
        if self.winograd:
            return self.winograd.multiply(product)
        if self.fused:
            return
        lanes, width = self.tiling.lanes, blocks.sums_width(self.tiling)

        def block(origin: At, cells: Cells) -> None:
            assert product.output
            stored = product.output.shifted(origin)
            sums = [stored.load(cell, lanes, width) for cell in cells]
            for cell, total in zip(cells, self.accumulate(origin, sums)):
                stored.store(total, cell, lanes, width)

        self.for_each_block(product, block)

    def epilogue(self, op: linalg.GenericOp) -> None:
        if self.winograd:
            sums = self.values[op.inputs[0]]
            with index.when(winograd.any_not_finite(sums, self.tiling.block["k"])):
                self.repeat_plainly(op)
        epilogue = self.generic(op)
        if not self.fused:
            return moves.separate_epilogue(epilogue)
        lanes, width = self.tiling.lanes, self.tiling.width

        def block(origin: At, cells: Cells) -> None:
            start = [edit.splat(self.initial, width)] * len(cells)
            sums = self.accumulate(origin, start)
            channel = origin.get("k", Int()) + origin.get(PANELS, Int()) * self.tiling.panel
            here = blocks.shifted(epilogue, {**origin, "k": channel})
            for cell, total in zip(cells, sums):
                sides = blocks.load_sides(here, cell, lanes, width)
                blocks.finish(here, total, sides, cell, lanes, width)

        self.for_each_block(self.pending, block)

    def accumulate(self, origin: At, sums: list[ir.Value]) -> list[ir.Value]:
        product, taps = self.pending, {}
        if self.image and FINITE in self.kernel.attributes and blocks.fused_factors(product.op):
            taps = live_taps.spans(product.op, self.image, self.tiling.block, origin)
        fetch = prefetch.for_block(product, self.tiling, origin)
        return blocks.accumulate(product, self.tiling, origin, sums, taps, fetch)

    def repeat_plainly(self, epilogue: linalg.GenericOp) -> None:
        """Work out the tile's sums again, with the plain product."""
        assert self.winograd
        before = self.winograd, self.tiling, dict(self.values)
        block = {"k": self.tiling.block["k"]} | dict.fromkeys(self.winograd.sliding[-1:], 2)
        self.winograd, self.tiling = None, replace(self.tiling, block=block)
        ops = list(epilogue.operation.block.operations)
        (fill,) = edit.find(self.kernel, linalg.FillOp)
        self.emit(ops[ops.index(fill) : ops.index(epilogue)])
        self.winograd, self.tiling, self.values = before

    def for_each_block(self, product: Generic, body: Callable[[At, Cells], None]) -> None:
        loops = [loop for loop in product.op.loops if not is_reduction(loop)]
        steps, cells = (
            blocks.block_steps(loops, self.tiling),
            blocks.block_cells(loops, self.tiling),
        )
        if PANELS in loops:  # A panel serves all the pixels before the next is read.
            loops.sort(key=lambda loop: loop[0] == "p")
        ranges = {loop: range(0, product.op.extents[loop], steps[loop]) for loop in loops}
        index.for_each(ranges, lambda origin: body(origin, cells))


def allocate(element: ir.Type, shape: Sequence[int]) -> Buffer:
    space = ir.Attribute.parse("#iree_codegen.workgroup_local")
    flat = ir.MemRefType.get([prod(shape)], element, memory_space=space)
    return Buffer.dense(memref.alloc(flat, [], [], alignment=64), shape)
