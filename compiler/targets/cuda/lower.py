"""The last step on Hopper: one warpgroup copies tiles into rings, and two multiply them."""

from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, func, linalg, memref, nvvm

from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.passes.support import edit, index, maps
from padc.passes.support.index import Int
from padc.passes.support.kernel import L1_BYTES, kernels, name_of
from padc.targets import blocks, executable
from padc.targets.cuda import device, gather, tma
from padc.targets.cuda.hopper import DEVICE_TARGETS, HOPPER, WARP
from padc.targets.cuda.products import Fma, Product
from padc.targets.cuda.ring import RING_BARRIER_BYTES, Ring
from padc.targets.cuda.wgmma import Wgmma
from padc.targets.lowering import Lowering
from padc.targets.memory import Window

PRODUCTS: dict[str, type[Product]] = {"fma": Fma, "wgmma": Wgmma}
EARLY_LOAD_BYTES = 256  # for each thread: the registers that a residual may wait in


def lower_to_cuda(module: ir.Operation) -> None:
    """Lower each kernel to TMA or gathers, rings with barriers, and `wgmma` or vector FMAs."""
    if kernels(module, bufferized=True):
        module.attributes["hal.device.targets"] = ir.Attribute.parse(DEVICE_TARGETS)
    executable.lower_kernels(module, CudaLowering)


class CudaLowering(Lowering):
    MASKS = False

    def __init__(self, kernel: func.FuncOp) -> None:
        super().__init__(kernel)
        self.ring_ops = edit.find(kernel, dma.RingOp)
        if not edit.find(kernel, dma.SidesOp):
            raise IRError(kernel, "has no copying side: run --specialize first")
        if self.tiling.product not in PRODUCTS or self.tiling.accumulator != dma.Space.REGISTERS:
            raise IRError(kernel, "is not tiled for cuda: run --choose-tiles=target=cuda")
        self.kind = PRODUCTS[self.tiling.product]
        *_, self.epilogue_op = edit.find(kernel, linalg.GenericOp)
        self.descriptors: list[ir.Value] = []
        self.in_flight = False  # whether `wgmma` may still be reading a slot
        self.early: dict[int, list[ir.Value]] = {}  # the side operands that are loaded already

    @property
    def scratch_bytes(self) -> int:
        """A descriptor for each ring of each worker, and room to align them."""
        return (self.workers * len(self.ring_ops) + 1) * tma.DESCRIPTOR_BYTES

    def attributes(self) -> dict[str, ir.Attribute]:
        size = f"workgroup_size = [{HOPPER.threads}, 1, 1] subgroup_size = {WARP}"
        # ptxas honours `setmaxnreg` only if it knows how many registers a kernel starts with.
        one = ir.IntegerAttr.get(device.int_type(32), 1)
        return {"translation_info": executable.no_pipeline(size), "nvvm.minctasm": one}

    def start(self, scratch: ir.Value | None) -> None:
        self.scratch = scratch
        self.thread = Int.of(nvvm.ThreadIdXOp(range=thread_range()).result)
        self.tiles_bytes = self.kernel.attributes[L1_BYTES].value
        size = self.tiles_bytes + HOPPER.reserved_bytes
        self.shared = memref.alloc(shared_type(size, device.int_type(8)), [], [], alignment=1024)
        self.rings: dict[ir.Value, Ring] = {}
        for number, op in enumerate(self.ring_ops):
            element = op.slot.element_type
            cells = shared_type(size // edit.element_bytes(element), element)
            memory = memref.view(cells, self.shared, index.constant(0), [])
            barriers = self.tiles_bytes + number * RING_BARRIER_BYTES
            self.rings[op.result] = Ring(op, memory, self.shared, barriers)
        fill = next(iter(edit.find(self.kernel, linalg.FillOp)))
        loops = list(maps.Structured.read(self.epilogue_op).loops)
        self.sums = self.kind(self.tiling, loops, edit.zero(fill.inputs[0].type), self.thread)

    def lower(self, op: ir.OpView) -> Any:
        match op:
            case dma.RingOp():
                return self.rings[op.result]
            case dma.SidesOp():
                return self.sides(op)
            case dma.AcquireOp() | memref.AllocOp():
                return None  # The threads that copy wait for the slot; the sums are in registers.
            case dma.StartTransferOp() if isinstance(op.target.owner, dma.AcquireOp):
                return self.copy_in(self.values[op.source], op.target.owner.ring)
            case dma.PublishOp():
                return self.values[op.ring.result].advance()
            case dma.WaitForSlotOp():
                return self.wait_for_slot(self.values[op.ring.result])
            case dma.ReleaseOp():
                return self.release(self.values[op.ring.result])
            case linalg.FillOp():
                self.load_early()
                return self.sums.reset(self.values[op.inputs[0]])
        return super().lower(op)

    def sides(self, op: dma.SidesOp) -> None:
        # How barriers and descriptors start out is known once each copy has been lowered.
        self.copier = self.thread - HOPPER.computing_threads
        self.drives_tma = index.all_of(self.copier >= 0, self.copier < 1)
        with index.when(self.drives_tma):
            device.fence_shared_for_async()
            self.barrier_setup = ir.InsertionPoint.at_block_begin(ir.InsertionPoint.current.block)
        nvvm.BarrierOp()

        def computing() -> list[ir.Value]:
            nvvm.SetMaxRegisterOp(HOPPER.computing_registers, nvvm.SetMaxRegisterAction.increase)
            self.block(op.computing)
            return []

        def copying() -> list[ir.Value]:
            nvvm.SetMaxRegisterOp(HOPPER.copying_registers, nvvm.SetMaxRegisterAction.decrease)
            with index.when(self.drives_tma):
                setup = ir.InsertionPoint.current.block
            self.descriptor_setup = ir.InsertionPoint.at_block_terminator(setup)
            self.block(op.copying)
            if self.descriptors:
                with self.descriptor_setup:
                    tma.publish_descriptors(self.descriptors)
            nvvm.CpAsyncCommitGroupOp()
            nvvm.CpAsyncWaitGroupOp(0)  # A thread must outlive its copies.
            return []

        index.branch(
            device.uniform(self.thread) >= HOPPER.computing_threads, [], copying, computing
        )

    def copy_in(self, window: Window, op: dma.RingOp) -> None:
        ring = self.rings[op.result]
        row_bytes = [1, *op.slot.shape][-1] * window.source.itemsize
        swizzle = self.kind.swizzle(self.tiling, name_of(op), row_bytes)
        box = tma.plan(window, swizzle)
        with self.barrier_setup:
            ring.initialize(1 if isinstance(box, tma.Box) else gather.THREADS)
        if isinstance(box, tma.Box):
            number = len(self.descriptors)
            with self.descriptor_setup:
                self.descriptors.append(self.descriptor(number))
                at = self.tiles_bytes + HOPPER.reserved_bytes - (number + 1) * tma.DESCRIPTOR_BYTES
                draft = device.pointer(self.shared, Int.of(at), device.SHARED)
                tma.write_descriptor(box, draft, self.descriptors[-1])
            with index.when(self.drives_tma):
                ring.wait_until_free()
                tma.start(box, self.descriptor(number), ring.slot(), ring.full())
            return
        with index.when(self.copier >= WARP):
            ring.wait_until_free()
            copy = gather.Gather(window, ring.slot(), swizzle)
            ring.needs_fence = (
                copy.start(self.copier - WARP, ring.full()) and self.kind.ASYNCHRONOUS
            )

    def descriptor(self, number: int) -> ir.Value:
        """Where this worker keeps a descriptor, in the scratch binding."""
        size = tma.DESCRIPTOR_BYTES
        base = arith.index_cast(ir.IndexType.get(), device.base_address(self.scratch, 64))
        at = (self.worker_number * len(self.ring_ops) + number + 1) * size - Int.of(base) % size
        return device.pointer(self.scratch, at, device.GLOBAL)

    def wait_for_slot(self, ring: Ring) -> Any:
        ring.wait_until_full()
        if ring.needs_fence:
            device.fence_shared_for_async()
        return ring.slot()

    def leads_warp(self) -> index.Condition:
        return self.thread % WARP < 1

    def release(self, ring: Ring) -> None:
        if self.in_flight and ring.depth > 1:
            return ring.release_later()
        self.sums.wait(0) if self.in_flight else None
        ring.release(self.leads_warp())

    def settle(self, in_flight: int) -> None:
        """Wait for all but the latest products, and release the slots that they read."""
        if self.kind.ASYNCHRONOUS:
            self.sums.wait(in_flight)
            for ring in self.rings.values():
                if ring.depth > 1:
                    ring.release_held(self.leads_warp())
            self.in_flight = in_flight > 0

    def product(self, op: linalg.GenericOp) -> None:
        self.sums.multiply(self.generic(op))
        self.settle(1)

    def load_early(self) -> None:
        """Start loading a residual now, so that it arrives while the tile is multiplied."""
        epilogue, pieces = self.generic(self.epilogue_op), self.sums.pieces()
        room = EARLY_LOAD_BYTES if self.kind.ASYNCHRONOUS else 0
        for number, side in enumerate(epilogue.inputs):
            if side and set(maps.loops_in(side.axes)) == set(epilogue.op.loops):
                room -= sum(p.width for p in pieces) * edit.element_bytes(side.memory.element)
                if room >= 0:
                    self.early[number] = [side.load(p.at, p.loop, p.width) for p in pieces]

    def epilogue(self, op: linalg.GenericOp) -> None:
        epilogue = self.generic(op)
        self.settle(0)
        with index.when(self.sums.takes_part()):
            loaded: dict[tuple[int | Int, ...], ir.Value] = {}
            for count, (piece, sums) in enumerate(zip(self.sums.pieces(), self.sums.values())):
                sides = []
                for number, side in enumerate(epilogue.inputs):
                    if number in self.early:
                        sides.append(self.early[number][count])
                    elif side:
                        key = (
                            number,
                            *(piece.at.get(loop, Int()) for loop in maps.loops_in(side.axes)),
                        )
                        if key not in loaded:
                            loaded[key] = side.load(piece.at, piece.loop, piece.width)
                        sides.append(loaded[key])
                blocks.finish(epilogue, sums, sides, piece.at, piece.loop, piece.width)


def shared_type(size: int, element: ir.Type) -> ir.MemRefType:
    space = ir.Attribute.parse("#gpu.address_space<workgroup>")
    return ir.MemRefType.get([size], element, memory_space=space)


def thread_range() -> ir.Attribute:
    return ir.Attribute.parse(f"#llvm.constant_range<i32, 0, {HOPPER.threads}>")
