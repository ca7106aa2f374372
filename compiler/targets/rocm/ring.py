"""A ring of buffers in LDS, and the copies that fill one slot while the other is multiplied."""

from collections.abc import Iterator
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm

from padc.codegen.memory import Buffer
from padc.codegen.windows import Window
from padc.dialects import dma
from padc.passes.memory.plan_l1 import SLOT_BYTES
from padc.passes.support import edit, index
from padc.passes.support.index import Condition, Int
from padc.passes.support.kernel import OFFSET, ceil_div
from padc.targets.gpu.swizzle import Swizzle
from padc.targets.gpu.values import SHARED, Variable, i32, pointer, view_as
from padc.targets.rocm import device
from padc.targets.rocm.cdna import CHUNK, THREADS, WAVE, Cdna
from padc.targets.rocm.gather import RocmGather


class Ring:
    """A ring of at most two slots, so at most one copy into it is in flight.

    Where a window is made of aligned 16-byte chunks, the threads take the chunks in the order in
    which they lie in LDS, and apply the swizzle to where they load from. On gfx950 those loads go
    straight to LDS. On gfx942 they wait in registers until the product is done. Any other window is
    gathered at once.
    """

    def __init__(
        self, op: dma.RingOp, chip: Cdna, lds: ir.Value, swizzle: Swizzle, thread: Int
    ) -> None:
        self.chip, self.swizzle, self.thread = chip, swizzle, thread
        self.wave = device.wave_number(thread)
        self.depth, self.shape = op.depth, op.slot.shape
        self.memory = view_as(lds, op.slot.element_type)
        self.itemsize = edit.element_bytes(op.slot.element_type)
        offset, pitch = (op.attributes[name].value for name in (OFFSET, SLOT_BYTES))
        self.start, self.pitch = offset // self.itemsize, pitch // self.itemsize
        self.filling, self.reading = Variable(i32(0)), Variable(i32(0))  # the numbers of slots
        self.width = CHUNK // self.itemsize  # the elements of a chunk
        self.chunks = ceil_div(prod(self.shape), self.width)
        rounds = 0 if chip.has_direct_loads else ceil_div(self.chunks, THREADS)
        self.staged = [Variable(llvm.mlir_undef(device.words(CHUNK))) for _ in range(rounds)]
        self.is_staged = Variable(index.as_value(False))

    def slot(self, number: Variable) -> Buffer:
        offset = Int() if self.depth == 1 else Int.of(number.get()) * self.pitch
        return Buffer.dense(self.memory, self.shape, offset + self.start)

    def advance(self, number: Variable) -> None:
        number.set(arith.xori(number.get(), i32(1)))

    def start_copy(self, window: Window) -> None:
        """Start filling the next slot with `window`."""
        slot = self.slot(self.filling)
        gather = RocmGather(self.chip, window, slot, self.swizzle)
        lanes = gather.asynchronous_lanes()
        if lanes is None or lanes.width != self.width:
            gather.start(self.thread)
        elif self.chip.has_direct_loads:
            for first, in_slot in self.rounds():
                target = pointer(self.memory, slot.offset + first * self.width, SHARED)
                source = self.locate(gather, first)
                with index.when(in_slot):
                    gather.resource.load_to_lds(*source, target)
        else:
            for (first, _), staged in zip(self.rounds(), self.staged):
                staged.set(gather.resource.load(*self.locate(gather, first), CHUNK))
            self.is_staged.set(index.as_value(True))

    def finish_copy(self) -> Buffer:
        """The next slot to read, in which this thread's share has landed."""
        slot = self.slot(self.reading)
        if self.chip.has_direct_loads:
            device.wait_for_loads()
            return slot
        with index.when(self.is_staged.get()):
            for (first, in_slot), staged in zip(self.rounds(), self.staged):
                place = slot.offset + (first + self.thread % WAVE) * self.width
                with index.when(in_slot):
                    llvm.store(staged.get(), pointer(self.memory, place, SHARED), alignment=CHUNK)
        self.is_staged.set(index.as_value(False))
        return slot

    def rounds(self) -> Iterator[tuple[Int, Condition]]:
        """The first chunk of each run that this wave copies, and whether the slot has that run.

        A slot takes up whole runs, so the last one may end past the tile.
        """
        own = self.wave * WAVE
        for start in range(0, self.chunks, THREADS):
            has_all_waves = start + THREADS - WAVE < self.chunks
            yield own + start, has_all_waves or own + start < self.chunks

    def locate(self, gather: RocmGather, first: Int) -> tuple[Int, Condition]:
        """The source of this thread's chunk in the run from `first`. A swizzle undoes itself."""
        number = first + self.thread % WAVE
        element = self.swizzle.place(number * self.width, self.itemsize)
        in_tile = first.offset + THREADS <= self.chunks or element < self.chunks * self.width
        source = gather.window.simplified()
        if isinstance(source, Buffer) and is_dense(source):  # as a packed filter's tile is
            return source.offset + element, in_tile
        counts = [*self.shape[:-1], self.shape[-1] // self.width]
        *outer, inner = index.unravel(element // self.width, dict(enumerate(counts))).values()
        offset, found = gather.locate_unchecked([*outer, inner * self.width])
        return offset, index.all_of(in_tile, found)


def is_dense(buffer: Buffer) -> bool:
    dense = Buffer.dense(buffer.memory, buffer.shape)
    axes = zip(buffer.shape, buffer.strides, dense.strides)
    return all(size == 1 or stride == wanted for size, stride, wanted in axes)
