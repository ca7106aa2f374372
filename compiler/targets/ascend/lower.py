"""The last step of the kernels for Ascend: each becomes a function in HIVM.

    %w = dma.window %x, reflect                 scf.for %run
    dma.start_transfer %w, %slot                  hivm.hir.load ins(%box of %x) outs(%box of %slot)
    linalg.generic { addf, truncf }       ->    hivm.hir.vadd;  hivm.hir.vcast
    dma.start_transfer %tile, %out              hivm.hir.store ins(%tile) outs(%box of %y)

The vendor's compiler gives the buffers their addresses, and orders the core's pipes with flags.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import func, linalg, memref, scf

from padc.codegen.lowering import Lowering, trip_count
from padc.codegen.memory import Buffer, Coordinates
from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.passes.support import edit, maps, stages
from padc.passes.support.kernel import kernels
from padc.targets.ascend import chip, epilogue, hivm, transfers
from padc.targets.ascend.tiling import DEPTH
from padc.targets.ascend.transfers import Tile


def lower_to_ascend(module: ir.Operation) -> None:
    """Lower each kernel to HIVM, in a function that every vector core runs."""
    for kernel in kernels(module, bufferized=True):
        with ir.InsertionPoint(kernel), kernel.location:
            lowering = AscendLowering(kernel)
            function = hivm.entry(kernel.name.value, kernel.type.inputs, lowering.workers)
            with ir.InsertionPoint(function.add_entry_block()):
                lowering.build(function.arguments, hivm.block_index())
                func.return_([])
        if lowering.used_bytes > chip.UB_BYTES:
            needs = f"needs {lowering.used_bytes} bytes of L1 with its temporaries"
            raise IRError(kernel, f"{needs}, but there are {chip.UB_BYTES}")
        edit.erase(kernel)
        edit.run_upstream(function, "cse")


class AscendLowering(Lowering):
    MASKS = False

    def __init__(self, kernel: func.FuncOp) -> None:
        super().__init__(kernel)
        _, product, finish = stages.plain_form(kernel)
        copy, last = maps.Structured.read(product), maps.Structured.read(finish)
        if edit.yielded(copy.body) != copy.body.arguments[0] or copy.loops != last.loops:
            raise IRError(product, "must only copy its image: ascend has no kernel for a product")
        if self.tiling.in_place:
            raise IRError(kernel, "cannot keep an operand in place on ascend")
        # The axes of every tile are those along which the output's is longer than 1.
        self.loops = [n for n in maps.loops_in(last.output[1]) if last.extents[n] > 1]
        self.shape = [last.extents[loop] for loop in self.loops]
        self.axes = dict([copy.inputs[0], *last.inputs, last.output])  # of each tile
        copied = [tile.type.element_type for tile, axes in self.axes.items() if axes]
        if (
            not self.shape
            or self.shape[-1] * min(map(edit.element_bytes, copied)) % chip.BLOCK_BYTES
        ):
            raise IRError(kernel, f"needs a tile whose rows are blocks of {chip.BLOCK_BYTES} bytes")
        # A core that has a single tile has nothing to overlap.
        self.overlaps = prod(map(trip_count, edit.find(kernel, scf.ForOp))) > self.workers
        self.used_bytes = 0

    def attributes(self) -> dict[str, ir.Attribute]:
        return {}

    def start(self, scratch: ir.Value | None) -> None:
        waits = edit.find(self.kernel, dma.WaitForSlotOp)
        self.slots = {op.ring.result: op.result for op in waits}

    def allocate(self, shape: Sequence[int], element: ir.Type, depth: int = 1) -> ir.Value:
        depth = depth if self.overlaps else 1
        self.used_bytes += depth * prod(shape) * edit.element_bytes(element)
        return hivm.allocate(shape, element, depth)

    def window_axes(self, tile: ir.Value) -> list[int | None]:
        by_loop = {loop: axis for axis, terms in enumerate(self.axes[tile]) for loop in terms}
        return [by_loop.get(loop) for loop in self.loops]

    def lower(self, op: ir.OpView) -> Any:
        match op:
            case dma.AcquireOp():
                slot = self.slots[op.ring.result]
                axes = self.window_axes(slot)
                shape = [1 if axis is None else slot.type.shape[axis] for axis in axes]
                buffer = self.allocate(shape, slot.type.element_type, op.ring.depth)
                self.values[slot] = Tile(buffer, axes)
                return self.values[slot]
            case dma.WaitForSlotOp():
                return self.values[op.result]
            case dma.StartTransferOp():
                source, target = self.values[op.source], self.values[op.target]
                if isinstance(source, Tile):
                    return transfers.copy_out(source, target)
                return transfers.copy_in(source, target, self.allocate)
            case dma.RingOp() | dma.PublishOp() | dma.ReleaseOp() | dma.WaitForTransferOp():
                return None
            case memref.LoadOp():
                return load_scalar(self.values[op.memref], self.indices(op.indices))
            case memref.AllocOp() | linalg.FillOp():
                return None  # The product and the epilogue say what their results stand for.
        return super().lower(op)

    def product(self, op: linalg.GenericOp) -> None:
        self.values[op.outputs[0]] = self.values[op.inputs[0]]

    def epilogue(self, op: linalg.GenericOp) -> None:
        body, output = op.regions[0].blocks[0], op.outputs[0]
        inputs = [
            self.whole(self.values[value]) if edit.has_uses(argument) else None
            for value, argument in zip(op.inputs, body.arguments)
        ]
        given = dict(zip(body.arguments, inputs))
        result = given.get(edit.yielded(body))
        if result is None or not isinstance(result.type, ir.MemRefType):
            result = self.allocate(self.shape, output.type.element_type, DEPTH)
            epilogue.emit(
                body,
                {argument: flat(value) for argument, value in given.items() if value is not None},
                hivm.flattened(result),
                lambda element: self.allocate([prod(self.shape)], element),
                self.values.__getitem__,
            )
        self.values[output] = Tile(result, self.window_axes(output))

    def whole(self, operand: Tile | Buffer) -> ir.Value:
        """An input as a buffer of the output's shape, or as a scalar if it has no axes."""
        if isinstance(operand, Buffer):
            return load_scalar(operand, [])
        if operand.buffer.type.shape == self.shape:
            return operand.buffer
        spread = self.allocate(self.shape, operand.buffer.type.element_type)
        hivm.broadcast(operand.buffer, spread)
        return spread


def load_scalar(buffer: Buffer, at: Coordinates) -> ir.Value:
    """`Buffer.load` states an alignment, which the vendor's older MLIR cannot parse."""
    return memref.load(buffer.memory, [buffer.address(at).value])


def flat(value: ir.Value) -> ir.Value:
    return hivm.flattened(value) if isinstance(value.type, ir.MemRefType) else value
