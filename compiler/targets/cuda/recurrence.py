"""A recurrence on Hopper: each warp owns a unit, and keeps that unit's weights in registers.

Each worker is a block, and a cooperative launch makes them all resident. On a GPU that cannot hold
so many, the grid is smaller: a block then does each step for several workers in turn, and reads
their weights from L2.

The workers pass the state through main memory as 64-bit words that pair a cell with the number of
its step. A word is written and read whole, so it needs no fence. Steps use two sets of words by
turns. That is enough: a row's step t + 2 is written only by a worker that has read all of its step
t + 1, which each worker wrote after it had read all of step t.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, gpu, llvm, math, nvvm, scf

from padc.codegen import atomics, executable
from padc.codegen.atomics import Ordering
from padc.codegen.memory import SCALAR, Buffer, Lanes
from padc.codegen.recurrence import RecurrenceLowering, lower_all
from padc.errors import Error
from padc.passes.recurrences.recurrence import Gate, Product, Recurrence, State
from padc.passes.support import edit, index
from padc.passes.support.index import Int
from padc.passes.support.kernel import ceil_div
from padc.runtime.commands import COOPERATIVE
from padc.targets.cuda import device, natives
from padc.targets.cuda.hopper import DEVICE_TARGETS, HOPPER, WARP
from padc.targets.cuda.local_gpu import multiprocessors
from padc.targets.gpu import rewrites
from padc.targets.gpu.values import GLOBAL, i32, i64, int_type, pointer, shared_memory, view_as

SCOPE = "device"
# After so many looks at a word, some 20 s, the kernel fails: IREE, whose launches are not
# cooperative, has found no room to start a worker.
PATIENCE = 2**26


@dataclass(frozen=True)
class Limits:
    warps: int = 4  # of a worker. With fewer, more workers poll each word.
    weight_registers: int = 96  # of a thread. More weights than that come from L2 in each step.
    rows: int = 8  # that a worker multiplies at a time
    staged_cells: int = 4096  # of several rows
    loads: int = 16  # of the state or of one gate's weights, that a thread has in flight


LIMITS = Limits()


def lower(module: ir.Operation) -> None:
    module.attributes["hal.device.targets"] = ir.Attribute.parse(DEVICE_TARGETS)
    for lowered in lower_all(module, lambda found: CudaRecurrence(found, LIMITS)):
        rewrites.use_native_arithmetic(lowered)
        natives.divide_without_branches(lowered)
        rewrites.narrow_indices(lowered)


class CudaRecurrence(RecurrenceLowering):
    """The grid is bands of rows by groups of units. A worker takes its band a block at a time."""

    def __init__(self, found: Recurrence, limits: Limits) -> None:
        super().__init__(found)
        if str(self.sum_type) != "f32":
            raise Error("cuda has no recurrence in f64: run --form-recurrences=f64=false")
        self.limits = limits
        self.warps = limits.warps
        self.threads = self.warps * WARP
        # The units of each warp. No group is empty, so every worker holds the others back.
        self.turns = ceil_div(found.units, self.warps * multiprocessors())
        self.groups = ceil_div(found.units, self.warps * self.turns)
        band = ceil_div(found.rows, multiprocessors() // self.groups)
        # In shared memory a row has the factors of all products, each rounded up with zeros.
        self.starts, self.row_cells = {}, 0
        for product in found.products:
            self.starts[product] = self.row_cells
            self.row_cells += ceil_div(product.depth, WARP) * WARP
        most = min(limits.rows, 2 * band - 1, max(limits.staged_cells // self.row_cells, 1))
        self.block_rows = 1 << most.bit_length() - 1
        self.blocks = ceil_div(band, self.block_rows)
        self.bands = ceil_div(found.rows, self.blocks * self.block_rows)
        self.workers = self.bands * self.groups
        registers = sum(p.gates * ceil_div(p.depth, WARP) for p in found.products)
        self.weights_fit = self.turns == 1 and registers <= limits.weight_registers
        self.flag_words = 2 * found.rows * found.units * (found.steps > 1)

    def attributes(self) -> dict[str, ir.Attribute]:
        size = f"workgroup_size = [{self.threads}, 1, 1] subgroup_size = {WARP}"
        return {"translation_info": executable.no_pipeline(size)}

    def run(self, worker: Int) -> None:
        self.thread = device.thread_number(self.threads)
        self.lane = self.thread % WARP
        # Blocks take two slots by turns, so the one barrier of a block also frees the other slot.
        shape = [2, self.block_rows, self.row_cells]
        shared = shared_memory(2 * self.block_rows * self.row_cells * 4, HOPPER.l1_alignment)
        self.staged = Buffer.dense(view_as(shared, self.sum_type), shape)
        if not self.flag_words:  # A single step waits for no other worker.
            return self.run_one_worker(worker)
        llvm.inline_asm(None, [], COOPERATIVE, "", has_side_effects=True)
        grid = Int.of(nvvm.GridDimXOp().result)
        index.either(
            grid >= self.workers,
            lambda: self.run_one_worker(worker),
            lambda: self.run_several_workers(worker, grid),
        )

    def run_one_worker(self, worker: Int) -> None:
        first_row = self.become(worker)
        self.held = {
            (product, c): self.load_weights(product, self.first_unit, Int.of(c))
            for product in (self.found.products if self.weights_fit else ())
            for c in range(0, product.depth, WARP)
        }

        def visit(at: dict[str, Int]) -> None:
            row = first_row + at["block"] * self.block_rows
            self.block(at["step"], row, (at["step"] * self.blocks + at["block"]) % 2)

        index.for_each({"step": range(self.found.steps), "block": range(self.blocks)}, visit)

    def run_several_workers(self, first: Int, stride: Int) -> None:
        """Do each step for the workers `first`, `first + stride` and so on."""
        self.held = {}

        def visit(step: Int, worker: Int, block: Int) -> None:
            self.block(step, self.become(worker) + block * self.block_rows, Int())
            gpu.barrier()  # frees the one slot

        def each_worker(at: dict[str, Int]) -> None:
            loop = scf.ForOp(first.value, index.constant(self.workers), stride.value)
            with ir.InsertionPoint(loop.body):
                worker, blocks = Int.of(loop.induction_variable), {"block": range(self.blocks)}
                index.for_each(blocks, lambda inner: visit(at["step"], worker, inner["block"]))
                scf.yield_([])

        index.for_each({"step": range(self.found.steps)}, each_worker)

    def become(self, worker: Int) -> Int:
        """Take on the units of `worker`, and give the first row of its band."""
        place = index.unravel(worker, {"band": self.bands, "group": self.groups})
        self.first_unit = place["group"] * (self.warps * self.turns) + self.thread // WARP
        return place["band"] * (self.blocks * self.block_rows)

    def block(self, step: Int, first_row: Int, slot: Int) -> None:
        found, sharing = self.found, WARP // self.block_rows  # lanes that finish the same row
        own = self.lane // sharing if self.block_rows > 1 else Int()
        row = first_row + own

        def load_leaves(unit: Int) -> dict[Any, ir.Value]:
            return self.load_leaves([step, below(row, found.rows), below(unit, found.units)])

        # These arrive while the worker waits for the state.
        early = load_leaves(self.first_unit) if self.turns == 1 else None
        self.stage(step, first_row, slot)
        gpu.barrier()

        def finish(turn: dict[str, Int]) -> None:
            unit = self.first_unit + turn["turn"] * self.warps
            leaves = load_leaves(unit) if early is None else dict(early)
            if State(0) in found.initial:
                state = self.staged.load([slot, own, below(unit, found.units)])
                leaves[State(0)] = edit.convert_float(state, found.element)
            for product in found.products:
                for number, sums in enumerate(self.multiply(product, unit, slot)):
                    leaves[Gate(product, number)] = self.across_warp(sums)
            new, at = found.next_states(leaves), [step, row, unit]
            stores = index.all_of(self.lane % sharing < 1, row < found.rows, unit < found.units)
            with index.when(stores):
                if self.flags is not None:
                    self.publish(new[0], at)
                self.store_states(new, at)
            # Otherwise the other lanes could run ahead, and poll for what these have yet to store.
            nvvm.SyncWarpOp(i32(-1))

        index.for_each({"turn": range(self.turns)}, finish)

    def word(self, step: Int, row: Int, unit: Int) -> ir.Value:
        cell = ((step % 2) * self.found.rows + row) * self.found.units + unit
        return pointer(self.flags, cell, GLOBAL)

    def publish(self, new: ir.Value, at: list[Int]) -> None:
        """The high half is the number of the step that reads the cell, which is never zero."""
        bits = arith.bitcast(int_type(32), edit.convert_float(new, self.sum_type))
        tag = arith.shli((at[0] + 1).cast(64), i64(32))
        atomics.store(
            arith.ori(tag, arith.extui(tag.type, bits)), self.word(*at), Ordering.monotonic, SCOPE
        )

    def poll(self, step: Int, cells: list[tuple[Int, Int, index.Condition]]) -> list[ir.Value]:
        """Wait for those cells of the state whose conditions hold. The others are zero."""
        half, tag = int_type(32), step.cast(32)
        words = [(self.word(step + 1, row, unit), wanted) for row, unit, wanted in cells]
        absent = arith.shli(step.cast(64), i64(32))

        def read(word: ir.Value, wanted: index.Condition) -> ir.Value:
            def now() -> list[ir.Value]:
                return [atomics.load(word, Ordering.monotonic, SCOPE)]

            return index.branch(wanted, [absent.type], now, lambda: [absent])[0]

        def look(carried: list[ir.Value]) -> tuple[index.Condition, list[ir.Value]]:
            seen, looks = [read(*word) for word in words], Int.of(carried[0]) + 1
            tags = [arith.trunci(half, arith.shrui(word, i64(32))) for word in seen]
            stale = [arith.cmpi(arith.CmpIPredicate.ne, found, tag) for found in tags]
            return index.all_of(reduce(arith.ori, stale), looks < PATIENCE), [looks.value, *seen]

        looks, *seen = atomics.repeat([index.constant(0), *[absent] * len(words)], look)
        with index.when(Int.of(looks) >= PATIENCE):
            llvm.intr_trap()
        return [arith.bitcast(self.sum_type, arith.trunci(half, word)) for word in seen]

    def stage(self, step: Int, first_row: Int, slot: Int) -> None:
        """Bring a block of rows of each product's factor to shared memory."""
        for product in self.found.products:
            size = self.block_rows * ceil_div(product.depth, WARP) * WARP
            count = min(ceil_div(size, self.threads), self.limits.loads)

            def batch(at: dict[str, Int], product: Product = product, count: int = count) -> None:
                numbers = [at["first"] + self.thread + n * self.threads for n in range(count)]
                self.stage_cells(product, step, first_row, slot, numbers)

            index.for_each({"first": range(0, size, count * self.threads)}, batch)

    def stage_cells(
        self, product: Product, step: Int, first_row: Int, slot: Int, numbers: list[Int]
    ) -> None:
        found, width = self.found, ceil_div(product.depth, WARP) * WARP
        places = [(number // width, number % width) for number in numbers]
        cells = []
        for row, c in places:
            real = row < self.block_rows, first_row + row < found.rows, c < product.depth
            cells.append((first_row + row, c, index.all_of(*real)))

        def given() -> list[ir.Value]:
            factor = self.buffer(product.factor)
            return [
                self.widened(factor, [Int(), below(row, found.rows), below(c, product.depth)], real)
                for row, c, real in cells
            ]

        kinds = [self.sum_type] * len(cells)
        is_first = found.steps == 1 or step < 1
        values = index.branch(is_first, kinds, given, lambda: self.poll(step, cells))
        for (row, c), value in zip(places, values):
            with index.when(row < self.block_rows):
                self.staged.store(value, [slot, row, c + self.starts[product]])

    def load(self, buffer: Buffer, at: Sequence[Int], lanes: Lanes = SCALAR) -> ir.Value:
        return device.load_now(buffer.memory, buffer.address(at), buffer.element, buffer.itemsize)

    def widened(self, buffer: Buffer, at: list[Int], real: index.Condition) -> ir.Value:
        value = edit.convert_float(self.load(buffer, at), self.sum_type)
        return value if real is True else arith.select(real, value, edit.zero(self.sum_type))

    def load_weights(self, product: Product, unit: Int, first: Int) -> list[ir.Value]:
        """This lane's weight of each gate, among the 32 from `first`."""
        c, unit = first + self.lane, below(unit, self.found.units)
        inside = first.variable is not None or first.offset + WARP <= product.depth
        real, c = (True, c) if inside else (c < product.depth, below(c, product.depth))
        places = [[Int.of(gate), unit, c] for gate in range(product.gates)]
        return [self.widened(self.weights[product], at, real) for at in places]

    def multiply(self, product: Product, unit: Int, slot: Int) -> list[list[ir.Value]]:
        """This lane's share of the sums, for each gate and row."""
        rows = self.block_rows

        def add(first: Int, totals: list[ir.Value], count: int) -> list[ir.Value]:
            starts = [first + n * WARP for n in range(count)]
            loaded = [
                self.held[product, c.offset] if self.held else self.load_weights(product, unit, c)
                for c in starts
            ]
            for c, weights in zip(starts, loaded):
                column = c + self.lane + self.starts[product]
                cells = [self.staged.load([slot, Int.of(row), column]) for row in range(rows)]
                pairs = [(weight, cell) for weight in weights for cell in cells]
                totals = [math.fma(*pair, total) for pair, total in zip(pairs, totals)]
            return totals

        # A loop takes only whole runs of 32, so the tail's place is known at compile time.
        count = max(2 * self.limits.loads // product.gates, 1)
        looped = 0 if self.held else product.depth // (count * WARP) * count * WARP
        totals = [edit.zero(self.sum_type)] * (product.gates * rows)
        if looped:
            totals = index.loop(0, looped, count * WARP, totals, lambda c, t: add(c, t, count))
        totals = add(Int.of(looped), totals, ceil_div(product.depth - looped, WARP))
        return [totals[gate * rows :][:rows] for gate in range(product.gates)]

    def across_warp(self, sums: list[ir.Value]) -> ir.Value:
        """The total of one row in each lane: the first lanes get the first row's, and so on."""
        for distance in (16, 8, 4, 2, 1):
            pairs = [(sums[0], sums[0])]
            if half := len(sums) // 2:  # A lane keeps half of the rows, and hands over the others.
                low = self.lane % (2 * distance) < distance
                both = zip(sums[:half], sums[half:])
                pairs = [(arith.select(low, a, b), arith.select(low, b, a)) for a, b in both]
            sums = [arith.addf(kept, exchange(sent, distance)) for kept, sent in pairs]
        return sums[0]


def exchange(value: ir.Value, distance: int) -> ir.Value:
    operands = i32(-1), value, i32(distance), i32(WARP - 1)
    return nvvm.ShflOp(*operands, nvvm.ShflKind.bfly).result


def below(number: Int, extent: int) -> Int:
    """What lies past the end reads the last cell, and is not used."""
    return index.choose(number < extent, number, Int.of(extent - 1))
