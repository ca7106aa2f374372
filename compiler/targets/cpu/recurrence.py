"""A recurrence on a CPU: all gates of a tile of units are summed in registers, then joined."""

from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, math, vector

from padc.codegen import executable
from padc.codegen.memory import Buffer, Lanes
from padc.codegen.recurrence import RecurrenceLowering, lower_all
from padc.passes.recurrences.recurrence import Gate, Product, Recurrence, State
from padc.passes.support import edit, index
from padc.passes.support.index import Int
from padc.passes.support.kernel import ceil_div
from padc.targets.cpu import machine, tickets
from padc.targets.cpu.lower import compute_in_f32

SPARE_REGISTERS = 4  # for the factors
ENOUGH_SUMS = 6  # vectors of them, to hide the latency of an FMA
SLICE_ROWS = 32  # about so many rows share one reading of a tile of weights
WORKER_PRODUCTS = 50_000  # in each step, the fewest that are worth a thread
MAX_WORKERS = 16


def lower(module: ir.Operation) -> None:
    processor = machine.machine(machine.recorded_cpu(module))
    for lowered in lower_all(module, lambda found: CpuRecurrence(found, processor)):
        for op in edit.find(lowered, (arith.MaximumFOp, math.PowFOp)):
            if str(op.result.type).endswith("xf16>"):
                compute_in_f32(op)


class CpuRecurrence(RecurrenceLowering):
    def __init__(self, found: Recurrence, processor: machine.Machine) -> None:
        super().__init__(found)
        gates = max(product.gates for product in found.products)
        most = max((processor.registers - SPARE_REGISTERS) // gates, 1)
        self.block_rows = ceil_div(found.rows, ceil_div(found.rows, most))
        vectors = ceil_div(ENOUGH_SUMS, gates * self.block_rows)
        lanes = processor.vector_bytes // edit.element_bytes(self.sum_type)
        self.tile = lanes * min(vectors, ceil_div(found.units, lanes))
        self.slice_rows = ceil_div(SLICE_ROWS, self.block_rows) * self.block_rows
        tiles, bands = ceil_div(found.units, self.tile), ceil_div(found.rows, self.slice_rows)
        self.grid, self.slices = {"band": bands, "tile": tiles}, bands * tiles
        products = found.rows * found.units * sum(p.gates * p.depth for p in found.products)
        self.workers = max(min(products // WORKER_PRODUCTS, self.slices, MAX_WORKERS), 1)
        if self.workers > 1 and found.steps == 1:
            self.workers = self.slices
        elif self.workers > 1:
            self.flag_words = tickets.flag_words(self.slices)

    def attributes(self) -> dict[str, ir.Attribute]:
        return {"translation_info": executable.no_pipeline()}

    def run(self, worker: Int) -> None:
        if self.flags is not None:
            tickets.Tickets(self.flags, self.found.steps, self.slices).run(self.slice)
        elif self.workers > 1:  # A single step waits for nothing.
            self.slice(Int(), worker)
        else:
            tickets.run_alone(self.found.steps, self.slices, self.slice)

    def slice(self, step: Int, number: Int) -> None:
        found, at = self.found, index.unravel(number, self.grid)
        start = at["band"] * self.slice_rows
        end = least(start + self.slice_rows, found.rows)

        def from_factors(factors: list[Buffer]) -> None:
            def block(row: Int, carried: list[ir.Value]) -> list[ir.Value]:
                self.block(step, factors, row, at["tile"])
                return carried

            index.loop(start, end, self.block_rows, [], block)

        def later() -> None:
            from_factors([self.sequence.part([Int.of(-1)], [], [1, 1, 1])])

        first = [self.buffer(product.factor) for product in found.products]
        index.either(found.steps == 1 or step < 1, lambda: from_factors(first), later)

    def block(self, step: Int, factors: list[Buffer], row: Int, tile: Int) -> None:
        """A row past the end is multiplied as the last one, and then dropped."""
        found, rows = self.found, [row + n for n in range(self.block_rows)]
        spare = -found.rows % self.block_rows  # of the last block's rows
        exists = [n < self.block_rows - spare or x < found.rows for n, x in enumerate(rows)]
        rows = [index.choose(real, x, Int.of(found.rows - 1)) for real, x in zip(exists, rows)]
        sums: list[dict[Any, ir.Value]] = [{} for _ in rows]
        for product, factor in zip(found.products, factors):
            totals = iter(self.multiply(product, factor, step, rows, tile))
            for gates in sums:
                gates |= {Gate(product, number): next(totals) for number in range(product.gates)}

        def finish(width: int) -> None:
            for row, real, gates in zip(rows, exists, sums):
                with index.when(real):
                    self.cell([step, row, tile * self.tile], Lanes(2, width), gates, factors[0])

        whole, rest = divmod(found.units, self.tile)
        is_whole = not rest or (whole > 0 and tile < whole)
        index.either(is_whole, lambda: finish(self.tile), lambda: finish(rest))

    def multiply(
        self, product: Product, factor: Buffer, step: Int, rows: list[Int], tile: Int
    ) -> list[ir.Value]:
        """The sums of each gate of each row."""
        lanes = Lanes(3, self.tile)
        kind = lanes.kind(self.sum_type)

        def add(c: Int, totals: list[ir.Value]) -> list[ir.Value]:
            places = [[tile, c, Int.of(gate), Int()] for gate in range(product.gates)]
            weights = [self.weights[product].load(at, lanes) for at in places]
            cells = [edit.splat(factor.load([step, row, c]), self.tile) for row in rows]
            pairs = [(cell, weight) for cell in cells for weight in weights]
            return [
                math.fma(*(edit.convert_float(x, kind) for x in pair), total)
                for pair, total in zip(pairs, totals)
            ]

        return index.loop(0, product.depth, 1, [edit.zero(kind)] * len(rows) * product.gates, add)

    def cell(self, at: list[Int], lanes: Lanes, gates: dict[Any, ir.Value], state: Buffer) -> None:
        leaves = {gate: first_lanes(total, lanes.width) for gate, total in gates.items()}
        if State(0) in self.found.initial:
            leaves[State(0)] = state.load(at, lanes)
        new = self.found.next_states(self.load_leaves(at, lanes) | leaves)
        self.store_states([edit.splat(x, lanes.width) for x in new], at, lanes)


def least(number: Int, bound: int) -> Int:
    return index.choose(number < bound, number, Int.of(bound))


def first_lanes(value: ir.Value, width: int) -> ir.Value:
    if width == 1:
        return vector.extract(value, [], [0])
    return value if width == value.type.shape[0] else vector.shuffle(value, value, range(width))
