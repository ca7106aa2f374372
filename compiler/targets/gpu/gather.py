"""The copy that takes any window: threads bring it to shared memory in chunks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import gcd, prod

from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from padc.codegen.memory import Buffer, Lanes
from padc.codegen.windows import Window
from padc.passes.support import edit, index
from padc.passes.support.edit import int_type
from padc.passes.support.index import Condition, Int
from padc.passes.support.kernel import ceil_div
from padc.targets.gpu.machine import Gpu
from padc.targets.gpu.swizzle import Swizzle
from padc.targets.search import even_split

LOADS_IN_FLIGHT = 40  # for each thread, when elements pass through its registers

Finish = Callable[[], None]


@dataclass(frozen=True)
class Schedule:
    """The threads spread over all but the first `rows` axes, and each walks along those.

    The padding of a thread's own columns is then worked out once, not for each row.
    """

    rows: int
    unroll: int  # the chunks that a thread has in flight
    cycles: float


def schedule(gpu: Gpu, chunks: Sequence[int], loads: int) -> Schedule:
    """The fastest schedule for a box of `chunks`, each of which takes `loads` into registers."""
    costs = gpu.costs

    def with_rows(rows: int) -> Schedule:
        rounds = ceil_div(prod(chunks[rows:]), gpu.gather_threads)
        walked = [rounds] + [n for n in chunks[:rows] if n > 1]
        *outer, inner = walked
        unroll = even_split(inner, min(LOADS_IN_FLIGHT // loads, 12) if loads else 4)
        batches = prod(outer) * ceil_div(inner, unroll)
        each = costs.gather_row + loads * costs.gather_element
        batch = unroll * each + (costs.gather_batch if loads else 0)
        return Schedule(rows, unroll, rounds * costs.gather_address + batches * batch)

    return min(map(with_rows, range(len(chunks) + 1)), key=lambda plan: plan.cycles)


@dataclass(frozen=True)
class Gather(ABC):
    """A copy of `window` to `slot`. A vendor's subclass supplies the instructions."""

    gpu: Gpu
    window: Window
    slot: Buffer
    swizzle: Swizzle

    @abstractmethod
    def copy_async(self, at: list[Int], source: Int, found: Condition, size: int) -> Finish:
        """Copy `size` bytes from the offset `source` to `target(at)`; zeros, unless `found`."""

    @abstractmethod
    def load_now(self, offset: Int, kind: ir.Type, alignment: int) -> ir.Value:
        """A load from the window's source that no compiler moves past `end_loads`."""

    @abstractmethod
    def end_loads(self) -> None:
        """Keep the loads of a batch ahead of its first store, so that all are in flight at once."""

    def start(self, thread: Int) -> bool:
        """Copy this thread's share of the window. Tell whether the copies are asynchronous."""
        if lanes := self.asynchronous_lanes():
            self.for_each_chunk(thread, lanes, 0, lambda at: self.copy_directly(at, lanes))
            return True
        *_, inner = [1, *self.slot.shape]
        chunk = self.lanes(gcd(inner, self.gpu.vector_bytes // self.slot.itemsize))
        self.for_each_chunk(thread, chunk, chunk.width, lambda at: self.copy_elements(at, chunk))
        return False

    def lanes(self, width: int) -> Lanes:
        return Lanes(len(self.slot.shape) - 1, width)

    def is_one_load(self, lanes: Lanes) -> bool:
        """Whether each chunk is one aligned run of the source, or else all padding."""
        window, source, width = self.window, self.window.source, lanes.width
        if window.mode.is_backward:
            return False
        run = window.in_source_lanes(lanes)
        others = [stride for stride, n in zip(source.strides[:-1], source.shape) if n > 1]
        return width == 1 or (
            all(n % width == 0 for n in [*others, window.origin[-1].divisor, window.shape[-1]])
            and source.is_run(run)
            and window.is_uniform(window.origin, run)
        )

    def asynchronous_lanes(self) -> Lanes | None:
        """The widest chunk that an asynchronous copy takes. Those fill in only zeros."""
        itemsize = self.slot.itemsize
        widths = [size // itemsize for size in self.gpu.async_copy_bytes if size >= itemsize]
        chunks = map(self.lanes, widths if self.window.fill is None else [])
        return next(filter(self.is_one_load, chunks), None)

    def for_each_chunk(
        self, thread: Int, lanes: Lanes, loads: int, begin: Callable[[list[Int]], Finish]
    ) -> None:
        """`begin` a batch of chunks, then finish them. Adjacent threads take adjacent ones."""
        shape, strides = self.slot.shape, self.window.source.strides
        scale = [lanes.width if axis == lanes.axis else 1 for axis in range(len(shape))]
        order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        chunks = [(axis, shape[axis] // scale[axis]) for axis in order]
        plan, threads = (
            schedule(self.gpu, [count for _, count in chunks], loads),
            self.gpu.gather_threads,
        )
        columns = dict(chunks[plan.rows :])
        rounds = -1  # among the axes that a thread walks along
        walked = {rounds: ceil_div(prod(columns.values()), threads)}
        walked |= {axis: count for axis, count in chunks[: plan.rows] if count > 1}
        *_, inner = walked

        def begin_at(at: dict[int, Int]) -> tuple[Condition, Finish]:
            number, count = at[rounds] * threads + thread, prod(columns.values())
            has_column = count % (threads * (plan.unroll if inner == rounds else 1)) == 0
            in_columns = has_column or number < count
            in_rows = (
                inner == rounds or walked[inner] % plan.unroll == 0 or at[inner] < walked[inner]
            )
            # Past the last chunk a thread loads from the first, and stores nothing.
            chunk = at | {inner: index.choose(in_rows, at[inner], Int())}
            chunk |= index.unravel(index.choose(in_columns, number, Int()), columns)
            place = [chunk.get(axis, Int()) * step for axis, step in enumerate(scale)]
            return index.all_of(in_columns, in_rows), begin(place)

        def batch(at: dict[int, Int]) -> None:
            begun = [begin_at(at | {inner: at[inner] + turn}) for turn in range(plan.unroll)]
            if loads:
                self.end_loads()
            for wanted, finish in begun:
                with index.when(wanted):
                    finish()

        steps = {axis: plan.unroll if axis == inner else 1 for axis in walked}
        index.for_each({axis: range(0, n, steps[axis]) for axis, n in walked.items()}, batch)

    def target(self, at: list[Int]) -> Int:
        within = Buffer.dense(self.slot.memory, self.slot.shape).address(at)
        return self.slot.offset + self.swizzle.place(within, self.slot.itemsize)

    def locate(self, at: list[Int]) -> tuple[Int, Condition]:
        """The offset of the source element at `at` and whether there is one; if not, a safe one."""
        place, found = self.window.locate(self.window.in_source(at))
        return index.choose(found, self.window.source.address(place), Int()), found

    def copy_directly(self, at: list[Int], lanes: Lanes) -> Finish:
        source, found = self.locate(at)
        return self.copy_async(at, source, found, lanes.width * self.slot.itemsize)

    def copy_elements(self, at: list[Int], lanes: Lanes) -> Finish:
        """Load a chunk with no branch, so that the loads of a whole batch are in flight at once."""
        window, source, target = self.window, self.window.source, self.target(at)
        first = window.in_source(at)
        if window.mode.is_backward:
            total = window.load(at, lanes)
            return lambda: self.store(total, target, lanes)
        if window.is_uniform(first, window.in_source_lanes(lanes)):
            return self.copy_run(at, lanes, lanes.width, target)
        if first[-1].variable is None and window.steps[-1] == 1 and not window.borders[-1].interior:
            # Only channels that are known to be missing, such as a fourth after three.
            start, border = first[-1].offset, window.borders[-1]
            if not (border.low or border.high) and start < border.end:
                return self.copy_run(at, lanes, min(border.end - start, lanes.width), target)
        places = [lanes.at(at, lane) for lane in range(lanes.width)]
        located = list(map(self.locate, places))
        loaded = [self.load(address, 1) for address, _ in located]

        def finish() -> None:
            elements = list(map(self.or_padding, loaded, (found for _, found in located), places))
            self.store(vector.from_elements(lanes.kind(source.element), elements), target, lanes)

        return finish

    def copy_run(self, at: list[Int], lanes: Lanes, present: int, target: Int) -> Finish:
        """Copy a chunk whose first `present` lanes are all inside or all outside; zero the rest."""
        source, (address, found) = self.window.source, self.locate(at)
        apart = source.strides[-1] * self.window.steps[-1] if present > 1 else 1
        runs = [(0, present)] if apart == 1 else [(n * apart, 1) for n in range(present)]
        loaded = [self.load(address + offset, width) for offset, width in runs]

        def finish() -> None:
            kind = Lanes(0, present).kind(source.element)
            value = loaded[0] if apart == 1 else vector.from_elements(kind, loaded)
            value = self.or_padding(value, found, at)
            if present < lanes.width:
                value = vector.broadcast(ir.VectorType.get([present], source.element), value)
                zeros = edit.splat(edit.zero(source.element), lanes.width)
                kept = [*range(present), *[present] * (lanes.width - present)]
                value = vector.shuffle(value, zeros, kept)
            self.store(value, target, lanes)

        return finish

    def load(self, address: Int, width: int) -> ir.Value:
        source = self.window.source
        bits = Lanes(0, width).kind(int_type(8 * source.itemsize))
        value = self.load_now(address, bits, source.alignment(address))
        kind = Lanes(0, width).kind(source.element)
        return value if kind == bits else arith.bitcast(kind, value)

    def store(self, value: ir.Value, target: Int, lanes: Lanes) -> None:
        flat(self.slot).store(value, [target], Lanes(0, lanes.width))

    def or_padding(self, value: ir.Value, found: Condition, at: list[Int]) -> ir.Value:
        if found is True:
            return value
        width = getattr(value.type, "shape", [1])[0]
        outside = edit.splat(self.window.outside(self.window.in_source(at)), width)
        return arith.select(index.as_value(found), value, outside)


def flat(buffer: Buffer) -> Buffer:
    return Buffer(buffer.memory, buffer.memory.type.shape, [1])
