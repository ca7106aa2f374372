"""The copy that takes any window: threads bring it to shared memory in chunks."""

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd, prod

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from padc.passes.support import index
from padc.passes.support.index import Int
from padc.passes.support.kernel import ceil_div
from padc.targets.cuda import device
from padc.targets.cuda.device import Barrier
from padc.targets.cuda.hopper import WARP, WARPGROUP
from padc.targets.cuda.swizzle import CHUNK, Swizzle
from padc.targets.memory import Buffer, Lanes, Window

THREADS = WARPGROUP - WARP  # the copying warpgroup, less the warp that drives TMA
LOADS_IN_FLIGHT = 32  # for each thread, when cells pass through its registers


@dataclass(frozen=True)
class Gather:
    window: Window
    slot: Buffer
    swizzle: Swizzle

    def start(self, thread: Int, full: Barrier) -> bool:
        """Copy this thread's share and arrive at `full`; tell whether `cp.async` did it."""
        if lanes := self.asynchronous_lanes():
            self.for_each_chunk(thread, lanes, 4, lambda at: self.copy_async(at, lanes))
            full.arrive_after_copies()
            return True
        *_, inner = [1, *self.slot.shape]
        lanes = self.lanes(gcd(inner, CHUNK // self.slot.itemsize))
        unroll = max(LOADS_IN_FLIGHT // lanes.width, 1)
        self.for_each_chunk(thread, lanes, min(unroll, 8), lambda at: self.copy_cells(at, lanes))
        if self.swizzle.row_bytes:
            device.fence_shared_for_async()
        full.arrive()
        return False

    def lanes(self, width: int) -> Lanes:
        return Lanes(len(self.slot.shape) - 1, width)

    def asynchronous_lanes(self) -> Lanes | None:
        """The widest chunk that is one aligned run of the source, or else all zeros."""
        window, source = self.window, self.window.source
        for size in (16, 8, 4) if window.fill is None and window.shape else ():
            width = size // source.itemsize
            if not width or window.shape[-1] % width:
                continue
            run = window.in_source_lanes(self.lanes(width))
            others = [stride for stride, n in zip(source.strides[:-1], source.shape) if n > 1]
            aligned = all(n % width == 0 for n in [*others, window.origin[-1].divisor])
            if width == 1 or (
                aligned and source.is_run(run) and window.is_uniform(window.origin, run)
            ):
                return self.lanes(width)
        return None

    def for_each_chunk(
        self,
        thread: Int,
        lanes: Lanes,
        unroll: int,
        begin: Callable[[list[Int]], Callable[[], None]],
    ) -> None:
        """`begin` `unroll` chunks, then end them. Adjacent threads take adjacent source cells."""
        shape, strides = self.slot.shape, self.window.source.strides
        order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        chunks = {axis: shape[axis] // (lanes.width if axis == lanes.axis else 1) for axis in order}
        count = prod(chunks.values())
        rounds = ceil_div(count, THREADS)
        unroll = ceil_div(rounds, ceil_div(rounds, unroll))

        def batch(at: dict[str, Int]) -> None:
            ends = []
            for turn in range(unroll):
                number = at["first"] + thread + turn * THREADS
                # Past the last chunk a thread loads the first again, and stores nothing.
                wanted = count % (unroll * THREADS) == 0 or number < count
                digits = index.unravel(index.choose(wanted, number, Int()), chunks)
                cell = [digits[n] * (lanes.width if n == lanes.axis else 1) for n in sorted(digits)]
                ends.append((wanted, begin(cell)))
            for wanted, end in ends:
                with index.when(wanted):
                    end()

        index.for_each({"first": range(0, count, unroll * THREADS)}, batch)

    def target(self, at: list[Int]) -> Int:
        within = Buffer.dense(self.slot.memory, self.slot.shape).address(at)
        return self.slot.offset + self.swizzle.place(within, self.slot.itemsize)

    def copy_async(self, at: list[Int], lanes: Lanes) -> Callable[[], None]:
        source, size = self.window.source, lanes.width * self.slot.itemsize
        cell, found = self.window.locate(self.window.in_source(at))
        address = index.choose(found, source.address(cell), Int())
        wanted = None if found is True else index.choose(found, Int.of(size), Int()).cast(32)
        cache = nvvm.LoadCacheModifierKind.CG if size == CHUNK else nvvm.LoadCacheModifierKind.CA

        def end() -> None:
            target = device.pointer(self.slot.memory, self.target(at), device.SHARED)
            origin = device.pointer(source.memory, address, device.GLOBAL)
            nvvm.CpAsyncOp(target, origin, size, cache, cpSize=wanted)

        return end

    def copy_cells(self, at: list[Int], lanes: Lanes) -> Callable[[], None]:
        value: ir.Value = self.window.load(at, lanes)
        flat = Buffer(self.slot.memory, [0], [1])
        return lambda: flat.store(value, [self.target(at)], Lanes(0, lanes.width))
