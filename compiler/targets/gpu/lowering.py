"""The part of the last step that GPUs share: accumulators in registers, and their epilogue."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from iree.compiler import ir
from iree.compiler.dialects import func, linalg, memref, scf

from padc.codegen import executable
from padc.codegen.blocks import Generic
from padc.codegen.lowering import Lowering, trip_count
from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.passes.support import edit, index, maps, stages
from padc.passes.support.index import Int
from padc.passes.support.kernel import WORKERS, ceil_div
from padc.passes.support.stages import Stage
from padc.targets.gpu.epilogue import Epilogue
from padc.targets.gpu.machine import Gpu
from padc.targets.gpu.products import Product
from padc.targets.gpu.rows import Rows

UNBOUNDED = 2**31  # or more: how often an op runs in a loop over an open size


class GpuLowering(Lowering):
    """A vendor's subclass adds the copies into rings, and the barriers that guard them."""

    MASKS = False
    PROLOGUES = SEVERAL_RESULTS = True
    TARGET: ClassVar[str]
    PRODUCTS: ClassVar[Mapping[str, type[Product]]]  # by their names in a `Tiling`

    def __init__(self, kernel: func.FuncOp, gpu: Gpu) -> None:
        super().__init__(kernel)
        self.gpu, self.threads = gpu, gpu.computing_threads
        self.ring_ops = edit.find(kernel, dma.RingOp)
        in_registers = self.tiling.accumulator == dma.Space.REGISTERS
        if self.tiling.product not in self.PRODUCTS or not in_registers:
            advice = f"run --choose-tiles=target={self.TARGET}"
            raise IRError(kernel, f"is not tiled for {self.TARGET}: {advice}")
        if any(ring.depth > gpu.max_depth for ring in self.ring_ops):
            raise IRError(kernel, f"has a ring of more than {gpu.max_depth} slots")
        if self.ring_ops and stages.find(kernel, Stage.PROLOGUE):
            raise IRError(kernel, "has a prologue, so it must keep its operands in place")
        *_, self.epilogue_op = edit.find(kernel, linalg.GenericOp)

    @abstractmethod
    def thread_number(self) -> Int:
        """The number of this thread within its workgroup."""

    @abstractmethod
    def prefetch(self, memory: ir.Value, offset: Int) -> None:
        """Start bringing the line of an element of a binding to L2, if the GPU can."""

    def thread_in_tile(self) -> Int:
        """The number of this thread among those that share a tile."""
        return self.thread

    def wait_for_products(self, in_flight: int) -> None:
        """Block until at most `in_flight` of the latest tile products are unfinished."""

    def attributes(self) -> dict[str, ir.Attribute]:
        size = f"workgroup_size = [{self.threads}, 1, 1] subgroup_size = {self.gpu.warp}"
        return {"translation_info": executable.no_pipeline(size)}

    def start(self, scratch: ir.Value | None) -> None:
        self.thread = self.thread_number()
        epilogue = maps.Structured.read(self.epilogue_op)
        zero = edit.zero(self.epilogue_op.inputs[0].type.element_type)
        product = self.PRODUCTS[self.tiling.product]
        self.tile_product = product(self.gpu, self.tiling, epilogue, zero, self.thread_in_tile())
        # What runs a known number of times for a tile, and so can pace the epilogue's early loads.
        guards = [op for op in edit.find(self.kernel, scf.IfOp) if stages.find(op, Stage.PRODUCT)]
        self.pacemaker = (guards or stages.find(self.kernel, Stage.PRODUCT))[0]
        count = most_runs(self.pacemaker, per_tile=True)
        count = count if count < UNBOUNDED else 0
        self.tile_epilogue = Epilogue(self.epilogue_op, self.tile_product, count, self.prefetch)

    def lower(self, op: ir.OpView) -> Any:
        match op:
            case memref.AllocOp():
                return None  # The accumulators are in registers.
            case linalg.FillOp():
                self.tile_epilogue.begin(self.generic(self.epilogue_op))
                return self.tile_product.reset(self.values[op.inputs[0]])
            case scf.IfOp() if op == self.pacemaker:
                super().lower(op)
                return self.tile_epilogue.after_product()
        return super().lower(op)

    def product(self, op: linalg.GenericOp) -> None:
        self.tile_product.multiply(self.generic(op))
        if op == self.pacemaker:
            self.tile_epilogue.after_product()
        self.wait_for_products(1)

    def epilogue(self, op: linalg.GenericOp) -> None:
        if isinstance(self.tile_product, Rows):
            return self.tile_product.finish(self.generic(op))
        self.wait_for_products(0)
        with index.when(self.tile_product.takes_part()):
            self.tile_epilogue.end(self.storing(self.generic(op)))

    def storing(self, epilogue: Generic) -> Generic:
        """`epilogue`, with its outputs as this GPU stores to them best."""
        return epilogue


def most_runs(op: ir.OpView, *, per_tile: bool = False) -> int:
    """How often one worker runs `op` at most: in the whole kernel, or for one of its tiles."""
    loop = op.operation.parent.opview
    if isinstance(loop, scf.IfOp):
        return most_runs(loop, per_tile=per_tile)
    if not isinstance(loop, scf.ForOp) or (per_tile and WORKERS in loop.attributes):
        return 1
    if not loop.results and not edit.is_constant(loop.upperBound):
        return UNBOUNDED
    trips = trip_count(loop)
    workers = loop.attributes[WORKERS].value if WORKERS in loop.attributes else 1
    return ceil_div(trips, workers) * most_runs(loop, per_tile=per_tile)
