"""Software pipelining, for a target whose threads all run one program."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import func, gpu, linalg, memref, scf

from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.dialects.kernel import PreviousOp
from padc.passes.support import edit, index
from padc.passes.support.index import Condition, Int
from padc.passes.support.kernel import WORKERS, kernels, name_of, named
from padc.passes.support.stages import Stage, stage_of

Step = Sequence[Int]  # a trip of each loop of a nest, from the outermost


def pipeline_copies(module: ir.Operation) -> None:
    """Start each copy in ahead of its product, and each copy out a tile late, around one barrier.

        for tile:                           copy_in(first step)
          for step:                         for tile:
            copy_in(step)                     for step:
            wait_for_slot           ->          wait_for_slot; gpu.barrier
            product                             if first step: copy_out(previous tile)
          epilogue                              copy_in(next step), which may be in the next tile
          copy_out(tile)                        product
                                              epilogue
                                            gpu.barrier; copy_out(last tile)

    Copies in run as many steps ahead as the rings allow. A copy out gets a ring of two slots, and
    is waited for before the next copy in starts. The barrier shows the copied tiles to all threads,
    and frees the slots that they have released. A copy stays where it is, behind a barrier of its
    own, if its ring has one slot or if it lies outside the innermost loop that workers share.
    """
    for function in kernels(module, bufferized=True):
        if needs_pipelining(function):
            with function.location:
                require_independent_copies(function)
                Pipeline(function).build()
            edit.run_upstream(function, "canonicalize,cse")


def needs_pipelining(function: func.FuncOp) -> bool:
    is_scheduled = edit.find(function, (gpu.BarrierOp, dma.SidesOp))
    carries_state = edit.find(function, PreviousOp)  # No copy of it can run ahead of its step.
    return bool(edit.find(function, dma.StartTransferOp)) and not (is_scheduled or carries_state)


def require_independent_copies(function: func.FuncOp) -> None:
    """Refuse a kernel in which a copy in could overtake the write that it depends on."""
    transfers = edit.find(function, dma.StartTransferOp)
    written = [transfer.target for transfer in transfers if goes_out(transfer)]
    for op in edit.find(function, linalg.GenericOp):
        written += op.outputs if stage_of(op) != Stage.PROLOGUE else []
    for transfer in transfers:
        if not goes_out(transfer) and root_of(transfer.source) in map(root_of, written):
            raise IRError(transfer, "reads what the kernel writes, so it cannot be pipelined")


@dataclass(frozen=True)
class Copy:
    transfer: dma.StartTransferOp
    end: dma.PublishOp | dma.WaitForTransferOp
    level: int  # how many loops of the nest lie around it


class Pipeline:
    """The loops around a kernel's innermost copy, taken as one sequence of steps."""

    def __init__(self, function: func.FuncOp) -> None:
        transfers = edit.find(function, dma.StartTransferOp)
        waits = edit.find(function, dma.WaitForSlotOp)
        # The barrier of each step follows its last wait, or with no copy in opens its block.
        place = ir.InsertionPoint.at_block_begin(transfers[-1].operation.block)
        with ir.InsertionPoint.after(waits[-1]) if waits else place:
            self.barrier = gpu.BarrierOp()
        around = loops_around(self.barrier)
        outside = max((n for n, loop in enumerate(around) if workers_of(loop) > 1), default=0)
        self.loops = around[outside:]
        self.trips = list(map(trips_of, self.loops))
        self.workers = workers_of(self.loops[0]) if self.loops else 1
        self.incoming: list[Copy] = []
        self.outgoing: list[Copy] = []
        self.unmoved: list[dma.StartTransferOp] = []
        self.order = edit.find(function, ir.OpView).index
        for transfer in transfers:
            own, ends = loops_around(transfer), edit.users(transfer.result)
            is_outgoing = goes_out(transfer)
            ending = dma.WaitForTransferOp if is_outgoing else dma.PublishOp
            if len(ends) != 1 or not isinstance(ends[0], ending):
                raise IRError(transfer, "fills no ring: run --assign-ring-slots first")
            users = edit.users(transfer.source) if is_outgoing else [transfer]
            comes_late = min(map(self.order, users)) > self.order(self.barrier)
            if own != around[: len(own)] or comes_late != is_outgoing:
                raise IRError(transfer, "must come in before the products, or go out after them")
            if len(own) <= outside or not (is_outgoing or ends[0].ring.depth > 1):
                self.unmoved.append(transfer)
            else:
                copies = self.outgoing if is_outgoing else self.incoming
                copies.append(Copy(transfer, ends[0], len(own) - outside))

    def build(self) -> None:
        for transfer in self.unmoved:
            is_outgoing = goes_out(transfer)
            if is_outgoing or loops_around(transfer):
                with ir.InsertionPoint(transfer if is_outgoing else transfer.target.owner):
                    gpu.barrier()
        rings = list(map(self.ring_for_output, self.outgoing))
        ahead = [(c.end.ring.depth - 1) * prod(self.trips[c.level :]) for c in self.incoming]
        distance = min(ahead, default=0)
        with ir.InsertionPoint.after(self.barrier):
            step = [Int.of(loop.induction_variable) for loop in self.loops]
            for copy, ring in zip(self.outgoing, rings):
                previous, exists = self.shifted(step[: copy.level], -1)
                with index.when(index.all_of(exists, is_first(step[copy.level :]))):
                    self.copy_out(copy, ring, previous)
            if distance:
                self.copy_in(*self.shifted(step, distance))
        if distance:
            self.prologue(distance)
        if self.outgoing or (distance and loops_around(self.loops[0])):
            self.drain(rings)
        for copy in self.incoming + self.outgoing:
            source, target = copy.transfer.source.owner, copy.transfer.target.owner
            for op in (copy.end, copy.transfer, source, target):
                if isinstance(op, ir.OpView) and not edit.is_used(op):
                    edit.erase(op)

    def shifted(self, step: Step, distance: int) -> tuple[Step, Condition]:
        """The step that the same worker takes `distance` steps later, and whether there is one."""
        trips, carry, goes_back = list(step), Int(), distance < 0
        for level in reversed(range(1, len(step))):
            distance, within = divmod(distance, self.trips[level])
            total = step[level] + carry + within
            trips[level], carry = total % self.trips[level], total // self.trips[level]
        trips[0] += (carry + distance) * self.workers
        return trips, trips[0] >= 0 if goes_back else trips[0] < self.trips[0]

    def prologue(self, distance: int) -> None:
        """Start the copies of the first `distance` steps of each worker."""
        outermost, shared = self.loops[0], self.workers > 1
        with ir.InsertionPoint(outermost.body.operations[0] if shared else outermost):
            trip = Int.of(outermost.induction_variable) if shared else Int()
            first = [trip, *[Int()] * (len(self.loops) - 1)]
            with index.when(trip < self.workers):
                for number in range(distance):
                    self.copy_in(*self.shifted(first, number))

    def drain(self, rings: Sequence[dma.RingOp]) -> None:
        """After the last step of each worker, free all slots and copy the last tile out."""
        outermost, shared = self.loops[0], self.workers > 1
        end = outermost.body.operations[-1]
        with ir.InsertionPoint(end) if shared else ir.InsertionPoint.after(outermost):
            last = [Int.of(trips - 1) for trips in self.trips]
            last[0] = Int.of(outermost.induction_variable) if shared else last[0]
            with index.when(last[0] >= self.trips[0] - self.workers):
                gpu.barrier()
                for copy, ring in zip(self.outgoing, rings):
                    self.copy_out(copy, ring, last[: copy.level])

    def copy_in(self, step: Step, exists: Condition) -> None:
        """Start the copies that the unpipelined loops start between `step` and the one before."""
        with index.when(exists):
            for copy in self.incoming:
                with index.when(is_first(step[copy.level :])), copy.transfer.location:
                    window, ring = self.at_step(copy.transfer.source, step), copy.end.ring
                    transfer = dma.StartTransferOp(window, dma.AcquireOp(ring).result)
                    dma.PublishOp(ring, transfer.result)

    def copy_out(self, copy: Copy, ring: dma.RingOp, step: Step) -> None:
        with copy.transfer.location:
            window = self.at_step(copy.transfer.target, step)
            transfer = dma.StartTransferOp(dma.AcquireOp(ring).result, window)
            dma.WaitForTransferOp(transfer.result)
            dma.PublishOp(ring, transfer.result)

    def ring_for_output(self, copy: Copy) -> dma.RingOp:
        """Make the source of `copy` a ring, whose slots all start out with the consumer."""
        buffer = copy.transfer.source.owner
        with ir.InsertionPoint(loops_around(copy.transfer)[0]):
            ring = named(dma.RingOp(buffer.result.type, 2), name_of(buffer))
        with ir.InsertionPoint(min(edit.users(buffer.result), key=self.order)):
            edit.replace(buffer, dma.WaitForSlotOp(ring).result)
        with ir.InsertionPoint(copy.transfer):
            dma.ReleaseOp(ring)
        return ring

    def at_step(self, value: ir.Value, step: Step) -> ir.Value:
        """Compute again, for the trips `step`, a value that depends on the loops of the nest."""
        known = {loop.induction_variable: trip.value for loop, trip in zip(self.loops, step)}

        def compute(value: ir.Value) -> ir.Value:
            if value not in known:
                op = value.owner
                if isinstance(op, ir.Block) or self.loops[0] not in loops_around(op):
                    return value
                clone = edit.copy_op(op, list(map(compute, op.operands)))
                known.update(zip(op.results, clone.results))
            return known[value]

        return compute(value)


def goes_out(transfer: dma.StartTransferOp) -> bool:
    return isinstance(transfer.source.owner, memref.AllocOp)


def is_first(trips: Step) -> Condition:
    return index.all_of(*(trip < 1 for trip in trips))


def loops_around(op: ir.OpView) -> list[scf.ForOp]:
    """The loops of a kernel that hold `op`, from the outermost."""
    parent = op.operation.parent.opview
    if isinstance(parent, func.FuncOp):
        return []
    if not isinstance(parent, scf.ForOp):
        raise IRError(op, "cannot be pipelined inside anything but 'scf.for'")
    return [*loops_around(parent), parent]


def trips_of(loop: scf.ForOp) -> int:
    bounds = [getattr(bound.owner, "literal_value", None) for bound in loop.operands[:3]]
    start, stop, step = bounds
    if loop.results or (start, step) != (0, 1) or not stop or stop < 0:
        raise IRError(loop, "must count from 0 to a constant, and carry nothing, to be pipelined")
    return stop


def workers_of(loop: scf.ForOp) -> int:
    count = loop.attributes[WORKERS] if WORKERS in loop.attributes else None  # noqa: SIM401
    return count.value if isinstance(count, ir.IntegerAttr) else 1


def root_of(view: ir.Value) -> ir.Value:
    """The buffer of which `view` is a window or another view."""
    is_view = isinstance(view.owner, ir.OpView) and len(view.owner.operands) > 0
    return root_of(view.owner.operands[0]) if is_view else view
