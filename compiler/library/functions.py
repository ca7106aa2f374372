"""The functions that the header declares. They read all that is a model's own from `layout.py`.

They are compiled for the architecture's baseline, so they can refuse a processor without crashing.
"""

from collections.abc import Callable

from iree.compiler import ir
from iree.compiler.dialects import llvm

from padc.library.header import Interface, Status
from padc.library.layout import MAX_THREADS, PAGE, Base, Control, Layout, Table
from padc.library.native import DATA, INT, WORD, Unit, count, each, equal, select, store, unequal
from padc.library.pool import Pool, add
from padc.library.processor import Probe
from padc.passes.support import index
from padc.passes.support.edit import int_type
from padc.passes.support.index import Condition, Int
from padc.runtime.cpu.features import Needs
from padc.runtime.cpu.queue import LIBRARY_VERSION, LINE, Job, Library
from padc.targets.cpu.walk import load, pointer

READ_WRITE, PRIVATE_ANONYMOUS, HUGE_PAGES = 0x3, 0x22, 14  # for `mmap` and `madvise`
MOVE_TO = 0x3  # for `mremap`
HUGE_PAGE, LEAST_FOR_HUGE_PAGES = 2 << 20, 4 << 20


class Functions:
    def __init__(self, layout: Layout, interface: Interface, needs: Needs) -> None:
        self.layout, self.interface, self.needs = layout, interface, needs

    def build(self) -> ir.Module:
        self.unit = unit = Unit(self.needs.architecture)
        self.pool = Pool(unit, self.needs.architecture)
        unit.define("lack", WORD, [], self.lack)
        for name, result, arguments, body in (
            ("destroy", INT, [WORD], self.destroy),
            ("reset", INT, [WORD], self.reset),
            ("create", INT, [WORD, INT, WORD], self.create),
            ("run", INT, [WORD] * 3, self.run),
            ("message", WORD, [INT], self.message),
        ):
            unit.define(name, result, arguments, body)
            unit.export(name, f"{self.interface.prefix}_{name}")
        return unit.lowered()

    def data(self, offset: Int | int) -> Int:
        return self.unit.address(DATA) + offset

    def row(self, table: Table, number: Int, columns: int) -> list[Int]:
        start = self.data(table.offset) + number * (8 * columns)
        return [load(start + 8 * column) for column in range(columns)]

    def string(self, text: str) -> Int:
        return self.data(self.layout.data.string(f"{self.interface.prefix}: {text}"))

    def lack(self) -> Int:
        """A message that names the weightiest feature which this processor lacks, or null."""
        probe, found = Probe(self.unit, self.needs.architecture), Int()
        for feature in reversed(self.needs.features):
            text = f"this processor lacks {feature}: compile the model for it, with --cpu"
            found = index.choose(probe.has(feature), found, self.string(text))
        return found

    def message(self, status: Int) -> Int:
        found = self.string("unknown status")
        for known in Status:
            found = index.choose(equal(status, known), self.string(known.message), found)
        lack = select(equal(status, Status.WRONG_PROCESSOR), lambda: self.unit.call("lack"), Int)
        return index.choose(equal(lack, 0), found, lack)

    def create(self, interface: Int, threads: Int, result: Int) -> Int:
        with index.when(unequal(result, 0)):
            store(result, 0)
        checks = [
            (unequal(result, 0), Status.NULL_POINTER),
            (equal(interface, self.interface.checksum), Status.WRONG_HEADER),
            (index.all_of(threads >= 1, threads < MAX_THREADS + 1), Status.WRONG_THREADS),
            (equal(self.unit.call("lack"), 0), Status.WRONG_PROCESSOR),
        ]
        used = threads if self.layout.is_parallel else Int.of(1)
        return provided(checks, lambda: self.allocate(used, result))

    def allocate(self, threads: Int, result: Int) -> Int:
        layout, call = self.layout, self.unit.call
        counter_bytes = (threads + 1) * (LINE * max(layout.setup.rows, layout.call.rows))
        l1 = (counter_bytes + layout.fixed_bytes + PAGE - 1) // PAGE * PAGE
        size = l1 + threads * layout.l1_bytes
        context = call("mmap", 0, size, READ_WRITE, PRIVATE_ANONYMOUS, -1, 0)

        def start() -> Int:
            with index.when(size >= LEAST_FOR_HUGE_PAGES):
                call("madvise", context, size, HUGE_PAGES)
            store(context + Control.SIZE, size)
            describe_job(context, threads=threads, counters=context + layout.fixed_bytes)
            describe_job(context, l1=context + l1, l1_bytes=layout.l1_bytes)
            describe_job(context, copy=self.unit.address("mempcpy"))
            describe_job(context, rest=self.unit.address("sched_yield"))
            return select(self.pool.start(context, threads - 1), finish, give_up)

        def finish() -> Int:
            self.move_weights()
            self.initialize(context)
            store(result, context)
            return Int.of(Status.OK)

        def give_up() -> Int:
            call("destroy", context)
            return Int.of(Status.NO_THREAD)

        return provided([(unequal(context, -1), Status.NO_MEMORY)], start)

    def move_weights(self) -> None:
        """Once, replace the file's pages of the data by huge ones, which miss the TLB less often.

        The addresses and the bytes stay the same, so other threads may read them meanwhile.
        """
        call, data_bytes = self.unit.call, self.layout.data.arena.size
        if data_bytes < LEAST_FOR_HUGE_PAGES:
            return
        with index.when(equal(add(self.data(self.layout.creations), 1), 0)):
            start = (self.data(0) // HUGE_PAGE + 1) * HUGE_PAGE
            size = self.data(data_bytes) // HUGE_PAGE * HUGE_PAGE - start
            room = call("mmap", 0, size + HUGE_PAGE, READ_WRITE, PRIVATE_ANONYMOUS, -1, 0)
            with index.when(unequal(room, -1)):
                copy = room // HUGE_PAGE * HUGE_PAGE + HUGE_PAGE
                call("munmap", room, copy - room)
                call("munmap", copy + size, room + HUGE_PAGE - copy)
                call("madvise", copy, size, HUGE_PAGES)
                call("mempcpy", copy, start, size)
                with index.when(equal(call("mremap", copy, size, size, MOVE_TO, start), -1)):
                    call("munmap", copy, size)

    def initialize(self, context: Int) -> None:
        layout = self.layout
        store(base(context, Base.CONTEXT), context)
        store(base(context, Base.DATA), self.data(0))
        store(base(context, Base.STATE), context + layout.states[0])
        store(base(context, Base.NEXT_STATE), context + layout.states[1])
        if layout.kernels:
            self.find_kernels(context)
        image = self.data(layout.image_source)
        self.unit.call("mempcpy", context + layout.image_at, image, len(layout.image))
        self.relocate(context, layout.once)
        self.unit.call("reset", context)
        self.execute(context, layout.setup)

    def find_kernels(self, context: Int) -> None:
        """Look each kernel up by its name, in the table that IREE has compiled with them."""
        layout, call = self.layout, self.unit.call
        table = call("iree_hal_executable_library_query", LIBRARY_VERSION, 0)
        exports = Int.of(llvm.load(int_type(32), pointer(table + Library.count.offset)))
        names, functions = (load(table + x.offset) for x in (Library.names, Library.functions))

        def find(kernel: Int) -> None:
            name = self.data(self.row(layout.kernel_names, kernel, 1)[0])

            def compare(export: Int) -> None:
                with index.when(equal(call("strcmp", name, load(names + export * 8)), 0)):
                    store(base(context, kernel + layout.first_kernel), load(functions + export * 8))

            each(0, exports, compare)

        each(0, len(layout.kernels), find)

    def relocate(self, context: Int, table: Table) -> None:
        def apply(number: Int) -> None:
            at, which, offset = self.row(table, number, 3)
            address = load(base(context, which)) + offset
            with index.when(unequal(load(context + at), address)):  # The workers keep the line.
                store(context + at, address)

        each(0, table.rows, apply)

    def execute(self, context: Int, steps: Table) -> None:
        if steps.rows:
            threads = load(context + Control.JOB + Job.threads.offset)
            counters = context + self.layout.fixed_bytes
            self.unit.call("bzero", counters, (threads + 1) * (LINE * steps.rows))
            describe_job(context, steps=context + steps.offset, count=steps.rows)
            self.pool.run(context)

    def reset(self, context: Int) -> Int:
        with index.when(unequal(context, 0)):
            state, initial = load(base(context, Base.STATE)), self.data(self.layout.initial_state)
            self.unit.call("mempcpy", state, initial, self.layout.state_bytes)
        return Int()

    def destroy(self, context: Int) -> Int:
        with index.when(unequal(context, 0)):
            self.pool.stop(context)
            self.unit.call("munmap", context, load(context + Control.SIZE))
        return Int()

    def run(self, context: Int, inputs: Int, outputs: Int) -> Int:
        layout = self.layout
        first_output, tensors = layout.input_count, layout.tensors.rows

        def given(tensor: Int) -> Int:
            is_input = tensor < first_output
            return load(index.choose(is_input, inputs, outputs - 8 * first_output) + tensor * 8)

        def checked() -> Int:
            nulls = count(0, tensors, lambda tensor: equal(given(tensor), 0))
            return provided([(equal(nulls, 0), Status.NULL_POINTER)], call)

        def call() -> Int:
            each(0, first_output, lambda tensor: self.bind_input(context, tensor, given(tensor)))
            each(first_output, tensors, lambda n: self.bind_output(context, n, given(n)))
            self.relocate(context, layout.each_call)
            self.execute(context, layout.call)
            each(first_output, tensors, lambda n: self.deliver(context, n, given(n)))
            now, following = base(context, Base.STATE), base(context, Base.NEXT_STATE)
            old, new = load(now), load(following)
            store(now, new)
            store(following, old)
            return Int.of(Status.OK)

        pointers = [context, outputs, *([inputs] if first_output else [])]
        return provided([(unequal(x, 0), Status.NULL_POINTER) for x in pointers], checked)

    def bind_input(self, context: Int, tensor: Int, given: Int) -> None:
        """The kernels need aligned memory, so any other input is staged."""
        size, staging = self.row(self.layout.tensors, tensor, 2)
        store(base(context, tensor + Base.TENSORS), given)
        with index.when(given % LINE >= 1):
            self.unit.call("mempcpy", context + staging, given, size)
            store(base(context, tensor + Base.TENSORS), context + staging)

    def bind_output(self, context: Int, tensor: Int, given: Int) -> None:
        """An output is staged if it is not aligned, or if it overlaps a tensor that is bound."""
        size, staging = self.row(self.layout.tensors, tensor, 2)

        def overlaps(other: Int) -> Condition:
            start = load(base(context, other + Base.TENSORS))
            end = start + self.row(self.layout.tensors, other, 2)[0]
            return index.all_of(start < given + size, given < end)

        in_place = index.all_of(equal(given % LINE, 0), equal(count(0, tensor, overlaps), 0))
        store(
            base(context, tensor + Base.TENSORS), index.choose(in_place, given, context + staging)
        )

    def deliver(self, context: Int, tensor: Int, given: Int) -> None:
        bound = load(base(context, tensor + Base.TENSORS))
        with index.when(unequal(bound, given)):
            self.unit.call("mempcpy", given, bound, self.row(self.layout.tensors, tensor, 2)[0])


def provided(checks: list[tuple[Condition, Status]], body: Callable[[], Int]) -> Int:
    """The status of the first check that does not hold, or else that of `body`."""
    if not checks:
        return body()
    (holds, failure), *rest = checks
    return select(holds, lambda: provided(rest, body), lambda: Int.of(failure))


def base(context: Int, number: Int | int) -> Int:
    """Where the context holds the address of a base."""
    return context + Control.BASES + Int.of(number) * 8


def describe_job(context: Int, **fields: Int | int) -> None:
    for name, value in fields.items():
        store(context + Control.JOB + getattr(Job, name).offset, value)
