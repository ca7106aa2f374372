"""The worker threads of a context, which help the caller's thread through the steps of a job.

    caller:  open the gate;  epoch += 1;  wake sleepers;  walk;  close the gate;  wait until empty
    worker:  wait for a new epoch, at first awake;  if the gate is open: enter, walk, leave

The caller waits only for workers that have entered. So one that is slow to wake delays nobody, and
in a forked child, which has no workers, the caller does all the work.
"""

from iree.compiler import ir
from iree.compiler.dialects import llvm

from padc.library.layout import Control
from padc.library.native import WORD, Unit, each, equal, select, stack, store, unequal
from padc.passes.support import index
from padc.passes.support.edit import int_type
from padc.passes.support.index import Condition, Int
from padc.runtime.cpu.queue import Job
from padc.targets.cpu.walk import SPINS, Walk, load, pointer, repeat, times

YIELDS = 2048  # after its spins and before it sleeps, which is about a millisecond on an idle core
FUTEX = {"x86_64": 202, "aarch64": 98}  # Linux's number for the system call
FUTEX_WAIT, FUTEX_WAKE = 128, 129  # among the threads of one process
SET_MASK, SIGNAL_SET_BYTES = 2, 128
ORDERED = llvm.AtomicOrdering.seq_cst


class NumberedWalk(Walk):
    """A walk by a thread that knows its number."""

    def build_as(self, thread: Int) -> Int:
        job, self.thread = self.job, thread
        self.describe(processor=thread, l1=job["l1"] + times(thread, job["l1_bytes"]))
        self.describe(l1_bytes=job["l1_bytes"])
        each(0, job["count"], self.step)
        return Int()


class Pool:
    def __init__(self, unit: Unit, architecture: str) -> None:
        self.unit, self.futex = unit, FUTEX[architecture]
        unit.define("walk", WORD, [WORD] * 2, lambda job, n: NumberedWalk(job).build_as(n))
        unit.define("worker", WORD, [WORD], self.worker)

    def start(self, context: Int, workers: Int) -> Condition:
        """Whether all have started. They block every signal, which is for the program's threads."""
        call, started = self.unit.call, context + Control.WORKERS
        blocked, before = stack(SIGNAL_SET_BYTES), stack(SIGNAL_SET_BYTES)
        store(context + Control.PROCESS, call("getpid"))
        call("sigfillset", blocked)
        call("pthread_sigmask", SET_MASK, blocked, before)

        def start_one(_: Int) -> None:
            handle = context + Control.HANDLES + load(started) * 8
            failure = call("pthread_create", handle, 0, self.unit.address("worker"), context)
            with index.when(equal(failure, 0)):
                store(started, load(started) + 1)

        each(0, workers, start_one)
        call("pthread_sigmask", SET_MASK, before, 0)
        return equal(load(started), workers)

    def stop(self, context: Int) -> None:
        call, handles = self.unit.call, context + Control.HANDLES
        with index.when(equal(call("getpid"), load(context + Control.PROCESS))):
            add(context + Control.STOP, 1)
            self.announce(context)
            workers = load(context + Control.WORKERS)
            each(0, workers, lambda number: call("pthread_join", load(handles + number * 8), 0))

    def run(self, context: Int) -> None:
        """Do the job in `context`, and return when no worker is left in it."""
        gate, job = context + Control.GATE, context + Control.JOB
        has_workers = load(job + Job.threads.offset) >= 2
        with index.when(has_workers):
            add(gate, 1)
            self.announce(context)
        self.unit.call("walk", job, 0)

        def wait(spins: Int) -> tuple[Condition, Int]:
            self.rest(spins)
            return peek(gate) >= 1, spins + 1

        with index.when(has_workers):
            add(gate, -1)
            repeat(wait)

    def announce(self, context: Int) -> None:
        add(context + Control.EPOCH, 1)
        with index.when(peek(context + Control.SLEEPERS) >= 1):
            self.unit.call("syscall", self.futex, context + Control.EPOCH, FUTEX_WAKE, 2**31 - 1, 0)

    def rest(self, spins: Int) -> None:
        with index.when(spins >= SPINS):
            self.unit.call("sched_yield")

    def worker(self, context: Int) -> Int:
        thread, gate = add(context + Control.NUMBERED, 1) + 1, context + Control.GATE

        def serve(seen: Int) -> tuple[Condition, Int]:
            epoch = self.next_epoch(context, seen)
            with index.when(enter(gate)):
                self.unit.call("walk", context + Control.JOB, thread)
                add(gate, -2)
            return equal(peek(context + Control.STOP), 0), epoch

        repeat(serve)
        return Int()

    def next_epoch(self, context: Int, seen: Int) -> Int:
        epoch, sleepers = context + Control.EPOCH, context + Control.SLEEPERS

        def sleep() -> None:
            add(sleepers, 1)
            # Linux compares the low half of the word, and returns at once if it has changed.
            self.unit.call("syscall", self.futex, epoch, FUTEX_WAIT, seen, 0)
            add(sleepers, -1)

        def wait(spins: Int) -> tuple[Condition, Int]:
            index.either(spins < SPINS + YIELDS, lambda: self.rest(spins), sleep)
            return equal(peek(epoch), seen), spins + 1

        repeat(wait)
        return peek(epoch)


def enter(gate: Int) -> Condition:
    """Count this thread in, unless the gate is closed."""

    def attempt(_: Int) -> tuple[Condition, Int]:
        before = peek(gate)
        is_open = before % 2

        def exchange() -> Int:
            words = before.cast(WORD), (before + 2).cast(WORD)
            pair = llvm.AtomicCmpXchgOp(pointer(gate), *words, ORDERED, ORDERED).result
            return Int.of(llvm.extractvalue(int_type(WORD), pair, ir.DenseI64ArrayAttr.get([0])))

        return unequal(select(is_open >= 1, exchange, lambda: before), before), is_open

    return repeat(attempt) >= 1


def peek(address: Int) -> Int:
    return load(address, ordering=ORDERED)


def add(address: Int, amount: int) -> Int:
    """What the word held before."""
    operand = Int.of(amount).cast(WORD)
    return Int.of(llvm.atomicrmw(llvm.AtomicBinOp.add, pointer(address), operand, ORDERED))
