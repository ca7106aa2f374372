"""A ring of buffers in shared memory, with a pair of barriers for each slot."""

from enum import Enum, auto

from iree.compiler import ir
from iree.compiler.dialects import arith, nvvm

from padc.codegen.memory import Buffer
from padc.dialects import dma
from padc.passes.memory.plan_l1 import SLOT_BYTES
from padc.passes.support import edit, index
from padc.passes.support.index import Condition, Int
from padc.passes.support.kernel import OFFSET
from padc.targets.cuda import device
from padc.targets.cuda.device import Barrier
from padc.targets.cuda.hopper import HOPPER, WARP
from padc.targets.gpu.lowering import most_runs
from padc.targets.gpu.values import SHARED, Variable, i32, pointer, view_as

BARRIER_BYTES = 8
RING_BARRIER_BYTES = 2 * HOPPER.max_depth * BARRIER_BYTES


class Filler(Enum):
    """What writes a ring's slots, which decides where a proxy fence must stand."""

    TMA = auto()  # in the async proxy: after ordinary reads of a slot, before it is released
    CP_ASYNC = auto()  # in the generic proxy: after the wait for a slot, before `wgmma` reads it
    STORES = auto()  # The threads that store have fenced already.


class Ring:
    """A ring, in which each thread keeps its own place and the parity to wait for."""

    def __init__(self, op: dma.RingOp, shared: ir.Value, barriers: int, readers: int) -> None:
        """The ring's barriers start at the byte `barriers` of `shared`.

        So many threads are the `readers` of each slot.
        """
        self.readers = readers
        self.depth, self.shape = op.depth, op.slot.shape
        self.memory = view_as(shared, op.slot.element_type)
        self.shared, self.barriers = shared, barriers
        itemsize = edit.element_bytes(op.slot.element_type)
        self.start, self.pitch = (op.attributes[n].value // itemsize for n in (OFFSET, SLOT_BYTES))
        self.place, self.parity = Variable(i32(0)), Variable(i32(0))
        self.held = Variable(i32(-1))  # a slot that is released once `wgmma` is done with it
        acquires = [user for user in edit.users(op.result) if isinstance(user, dma.AcquireOp)]
        uses = sum(map(most_runs, acquires))
        self.refills = Variable(i32(min(uses - self.depth, 2**31 - 1)))  # at most so many are left
        self.filler: Filler | None = None  # known once the producer has been lowered

    def number(self) -> Int:
        return Int() if self.depth == 1 else Int.of(self.place.get())

    def slot(self) -> Buffer:
        return Buffer.dense(self.memory, self.shape, self.number() * self.pitch + self.start)

    def barrier(self, number: Int) -> Barrier:
        at = number * BARRIER_BYTES + self.barriers
        return Barrier(pointer(self.shared, at, SHARED))

    def full(self) -> Barrier:
        return self.barrier(self.number())

    def initialize(self, copying_threads: int) -> None:
        for number in range(self.depth):
            self.barrier(Int.of(number)).initialize(copying_threads)
            self.barrier(Int.of(number + self.depth)).initialize(self.readers // WARP)

    def wait_until_free(self) -> None:
        """Wait until the consumers have released the slot. On the first lap that is at once."""
        self.barrier(self.number() + self.depth).wait(arith.xori(self.parity.get(), i32(1)))

    def wait_until_full(self) -> None:
        self.full().wait(self.parity.get())

    def advance(self, slots: int = 1) -> None:
        laps, rest = divmod(slots, self.depth)
        following = arith.addi(self.place.get(), i32(rest))
        wraps = arith.cmpi(arith.CmpIPredicate.sge, following, i32(self.depth))
        self.place.set(arith.select(wraps, arith.subi(following, i32(self.depth)), following))
        flips = arith.xori(arith.extui(self.parity.kind, wraps), i32(laps % 2))
        self.parity.set(arith.xori(self.parity.get(), flips))

    def release(self, leads_warp: Condition, ordinary_reads: bool) -> None:
        """Give the slot back. This thread has read it with `ordinary_reads`, or with `wgmma`."""
        if ordinary_reads and self.filler is Filler.TMA:
            self.fence_if_refilled()
        nvvm.SyncWarpOp(i32(-1))
        with index.when(leads_warp):
            self.barrier(self.number() + self.depth).arrive()
        self.advance()

    def fence_if_refilled(self) -> None:
        """Order this thread's reads of the slot before TMA's next write to it.

        No write follows in the last lap, and a short kernel has few other laps.
        """
        refills = self.refills.get()
        with index.when(Int.of(refills) >= 1):
            device.fence_shared_for_async()
        self.refills.set(arith.subi(refills, i32(1)))

    def release_later(self) -> None:
        self.held.set(self.place.get())
        self.advance()

    def release_held(self, leads_warp: Condition) -> None:
        held = Int.of(self.held.get())
        with index.when(index.all_of(leads_warp, held >= 0)):
            self.barrier(held + self.depth).arrive()
        self.held.set(i32(-1))
