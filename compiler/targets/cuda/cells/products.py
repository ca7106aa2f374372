"""Tile products of a few rows, in which the lanes of a warp share out the channels.

Each weight belongs to one thread, which keeps it in a register from step to step. Those that do not
fit are loaded again for each block of rows. The finished accumulator goes to L1.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, math, nvvm, vector

from padc.codegen.blocks import At, Generic
from padc.codegen.memory import SCALAR, Coordinates, Lanes
from padc.codegen.windows import Operand, Window
from padc.dialects.kernel import Role
from padc.passes.support import edit, index
from padc.passes.support.edit import int_type
from padc.passes.support.index import Condition, Int
from padc.passes.support.kernel import Name, ceil_div
from padc.passes.support.maps import Structured
from padc.passes.support.tiling import Tiling
from padc.targets.cuda import device, mma
from padc.targets.cuda.hopper import QUAD, WARP
from padc.targets.gpu.values import Variable, i32, i64

ROW, FEATURE = "p0", "k"
WEIGHT_REGISTERS = 136  # of a thread
STREAMED_LOADS = 12  # of the other weights, that a thread has in flight

Values = list[ir.Value]


class WarpProduct(ABC):
    """The channels are taken in chunks, each of which has a vector for each of `slices` lanes.

    The tiling's block is what one warp computes at a time.
    """

    slices: int
    slice: Int  # this thread's
    columns: Sequence[At]  # the gates and features whose weights this thread has

    def __init__(self, op: Structured, tiling: Tiling, thread: Int) -> None:
        self.tiling, self.width, self.rows = tiling, tiling.width, tiling.block.get(ROW, 1)
        self.gate = next(iter(Role.GATE.among(op.loops)), "q")
        self.channel = next(iter(Role.CHANNEL.among(op.loops)), "c")
        self.element = op.inputs[1][0].type.element_type
        self.depth = tiling.size(self.channel)
        self.image_in_place = Name.IMAGE in tiling.in_place
        self.held: list[list[Variable]] = []  # for each of the first chunks, and each column

    @staticmethod
    @abstractmethod
    def warps(tiling: Tiling) -> int: ...

    @abstractmethod
    def in_registers(self, weights: ir.Value) -> ir.Value:
        """A loaded vector of weights, in the form that `update` takes."""

    @abstractmethod
    def accumulators(self) -> int:
        """How many f32 this thread accumulates for a block of rows."""

    @abstractmethod
    def update(self, image: Operand, first: Int, weights: Values, totals: Values) -> Values:
        """Add the products of the chunk that starts at channel `first`."""

    @abstractmethod
    def store(self, totals: Values, accumulator: Operand) -> None: ...

    @property
    def chunk(self) -> int:
        return self.slices * self.width

    def reserve_registers(self) -> None:
        """Hold as many weights as fit, for as long as the worker's tiles have the same ones."""
        blank = self.in_registers(edit.zero(Lanes(width=self.width).kind(self.element)))
        size = prod(getattr(blank.type, "shape", [])) * edit.element_of(blank.type).width
        chunks = WEIGHT_REGISTERS // (len(self.columns) * ceil_div(size, 32))
        chunks = min(chunks, ceil_div(self.depth, self.chunk))
        self.held = [[Variable(blank) for _ in self.columns] for _ in range(chunks)]
        self.held_address = Variable(i64(-1))

    def load(self, operand: Operand, at: At, first: Int, in_order: bool = False) -> ir.Value:
        """This thread's vector of the chunk from channel `first`. Past the tile it is zero."""
        channel = first + self.slice * self.width
        is_whole = first.variable is not None or first.offset + self.chunk <= self.depth
        kind = Lanes(width=self.width).kind(operand.memory.element)
        at, wanted = {**at, self.channel: channel}, is_whole or channel < self.depth
        if in_order:
            return load_now(operand, at, wanted, operand.lanes(self.channel, self.width))
        return index.branch(
            wanted,
            [kind],
            lambda: [operand.load(at, self.channel, self.width)],
            lambda: [edit.zero(kind)],
        )[0]

    def load_image(self, image: Operand, row: Int, first: Int) -> ir.Value:
        """From main memory these loads stay behind a barrier, and the products with them."""
        return self.in_registers(self.load(image, {ROW: row}, first, in_order=self.image_in_place))

    def load_weights(self, weights: Operand, first: Int) -> Values:
        return [self.in_registers(self.load(weights, at, first)) for at in self.columns]

    def refresh(self, weights: Operand) -> None:
        tile = weights.memory
        start = tile.source.address(tile.origin) if isinstance(tile, Window) else tile.offset
        is_new = arith.cmpi(arith.CmpIPredicate.ne, start.cast(64), self.held_address.get())
        with index.when(is_new):
            self.held_address.set(start.cast(64))
            for number, variables in enumerate(self.held):
                loaded = self.load_weights(weights, Int.of(number * self.chunk))
                for variable, value in zip(variables, loaded):
                    variable.set(value)

    def multiply(self, product: Generic) -> None:
        (image, weights), accumulator = product.inputs, product.output
        assert image and weights and accumulator

        def block(at: dict[str, Int]) -> None:
            rows = image.shifted(at)
            totals = [edit.zero(ir.F32Type.get())] * self.accumulators()
            for number, variables in enumerate(self.held):
                held = [variable.get() for variable in variables]
                totals = self.update(rows, Int.of(number * self.chunk), held, totals)
            self.store(self.stream(rows, weights, totals), accumulator.shifted(at))

        index.for_each({ROW: range(0, self.tiling.size(ROW), self.rows)}, block)

    def stream(self, image: Operand, weights: Operand, totals: Values) -> Values:
        """Add the products of the weights that are not held. Only whole chunks are in a loop."""

        def batch(first: Int, totals: Values, size: int) -> Values:
            starts = [first + offset for offset in range(0, size, self.chunk)]
            for start, loaded in [(start, self.load_weights(weights, start)) for start in starts]:
                totals = self.update(image, start, loaded, totals)
            return totals

        start = len(self.held) * self.chunk
        size = max(STREAMED_LOADS // len(self.columns), 1) * self.chunk
        end = start + max(self.depth - start, 0) // size * size
        if end > start:
            totals = index.loop(start, end, size, totals, lambda c, sums: batch(c, sums, size))
        return batch(Int.of(end), totals, self.depth - end)


class WarpFma(WarpProduct):
    """A thread has all gates of one feature. Shuffles add up the slices."""

    def __init__(self, op: Structured, tiling: Tiling, thread: Int) -> None:
        super().__init__(op, tiling, thread)
        self.features = tiling.block.get(FEATURE, 1)
        self.slices = WARP // self.features
        # Lanes that read the same elements of the image are adjacent, so they share the read.
        self.lane = thread % WARP
        self.slice = self.lane // self.features
        feature = thread // WARP * self.features + thread % self.features
        gates = range(tiling.size(self.gate))
        self.columns = [{self.gate: Int.of(gate), FEATURE: feature} for gate in gates]

    @staticmethod
    def warps(tiling: Tiling) -> int:
        return tiling.size(FEATURE) // tiling.block.get(FEATURE, 1)

    def in_registers(self, weights: ir.Value) -> ir.Value:
        return edit.convert_float(weights, Lanes(width=self.width).kind(ir.F32Type.get()))

    def accumulators(self) -> int:
        return len(self.columns) * self.rows

    def update(self, image: Operand, first: Int, weights: Values, totals: Values) -> Values:
        rows = [self.load_image(image, Int.of(row), first) for row in range(self.rows)]
        for lane in range(self.width):
            gates, elements = ([element_of(x, lane) for x in each] for each in (weights, rows))
            pairs = [(weight, element) for weight in gates for element in elements]
            totals = [math.fma(*pair, total) for pair, total in zip(pairs, totals)]
        return totals

    def store(self, totals: Values, accumulator: Operand) -> None:
        sharing = self.slices // self.rows  # the slices that end with the same row
        sums = [
            self.add_slices(totals[n : n + self.rows]) for n in range(0, len(totals), self.rows)
        ]
        with index.when(self.slice % sharing < 1):
            for at, total in zip(self.columns, sums):
                accumulator.store(total, {**at, ROW: self.slice // sharing}, FEATURE, 1)

    def add_slices(self, rows: Values) -> ir.Value:
        """The total of one row in each lane: the first slices get the first row's, and so on."""
        distance = WARP // 2
        while distance >= self.features:
            pairs = [(rows[0], rows[0])]
            if half := len(rows) // 2:  # A lane keeps half of the rows, and sends the others.
                is_low = self.lane % (2 * distance) < distance
                pairs = [swap_unless(is_low, *pair) for pair in zip(rows[:half], rows[half:])]
            rows = [arith.addf(kept, shuffled(sent, distance)) for kept, sent in pairs]
            distance //= 2
        return rows[0]


class WarpMma(WarpProduct):
    """A warp has 16 features of one gate, which are the rows of the tensor cores' left operand.

    Both operands permute the channels alike, so that a thread's are one vector of 16 bytes.
    """

    FEATURES, ROWS, WIDTH = mma.ROWS, mma.COLUMNS, 8
    CHAINS = 2  # instructions for each chunk. Each has its own accumulators, so that they overlap.

    def __init__(self, op: Structured, tiling: Tiling, thread: Int) -> None:
        super().__init__(op, tiling, thread)
        warps = {self.gate: tiling.size(self.gate), FEATURE: tiling.size(FEATURE) // self.FEATURES}
        place = index.unravel(thread, {**warps, "quad": WARP // QUAD, "slice": QUAD})
        self.slices, self.slice, self.quad = QUAD, place["slice"], place["quad"]
        first = place[FEATURE] * self.FEATURES + self.quad
        self.columns = [{self.gate: place[self.gate], FEATURE: first + n} for n in (0, 8)]

    @staticmethod
    def warps(tiling: Tiling) -> int:
        return tiling.size("q") * tiling.size(FEATURE) // WarpMma.FEATURES

    def in_registers(self, weights: ir.Value) -> ir.Value:
        return llvm.bitcast(ir.VectorType.get([self.WIDTH // 2], int_type(32)), weights)

    def accumulators(self) -> int:
        return self.rows // self.ROWS * self.CHAINS * 4

    def update(self, image: Operand, first: Int, weights: Values, totals: Values) -> Values:
        def pairs(vectors: Values, chain: int) -> Values:
            words = [element_of(x, 2 * chain + half) for half in (0, 1) for x in vectors]
            return [llvm.bitcast(ir.VectorType.get([2], self.element), word) for word in words]

        updated: Values = []
        for row in range(0, self.rows, self.ROWS):
            elements = self.load_image(image, self.quad + row, first)
            for chain in range(self.CHAINS):
                own = totals[len(updated) : len(updated) + 4]
                updated += mma.instruction(pairs(weights, chain), pairs([elements], chain), own)
        return updated

    def store(self, totals: Values, accumulator: Operand) -> None:
        for block, row in enumerate(range(0, self.rows, self.ROWS)):
            own = totals[block * self.CHAINS * 4 :]
            for number in range(4):
                at = {**self.columns[number // 2], ROW: self.slice * 2 + row + number % 2}
                accumulator.store(arith.addf(own[number], own[number + 4]), at, FEATURE, 1)


PRODUCTS: dict[str, type[WarpProduct]] = {"warp_fma": WarpFma, "warp_mma": WarpMma}


def load_now(operand: Operand, at: At, wanted: Condition, lanes: Lanes = SCALAR) -> ir.Value:
    """A load from a cropped operand in main memory, which no compiler moves past a barrier."""
    source, place = operand.memory, operand.coordinates(at)
    if isinstance(source, Window):
        place, exists = source.locate(source.in_source(place))
        source, wanted = source.source, index.all_of(wanted, exists)

    def load(place: Coordinates, lanes: Lanes = SCALAR) -> ir.Value:
        if lanes.width > 1 and not source.is_run(lanes):
            return lanes.gather(place, load)
        kind, address = lanes.kind(source.element), source.address(place)
        return device.load_now(source.memory, address, kind, source.alignment(address))

    kind = lanes.kind(source.element)
    return index.branch(wanted, [kind], lambda: [load(place, lanes)], lambda: [edit.zero(kind)])[0]


def element_of(value: ir.Value, lane: int) -> ir.Value:
    return vector.extract(value, [], [lane]) if isinstance(value.type, ir.VectorType) else value


def swap_unless(condition: Condition, a: ir.Value, b: ir.Value) -> tuple[ir.Value, ir.Value]:
    return arith.select(condition, a, b), arith.select(condition, b, a)


def shuffled(value: ir.Value, distance: int) -> ir.Value:
    """`value` in the lane whose number differs from this one's by the bit `distance`."""
    return nvvm.ShflOp(i32(-1), value, i32(distance), i32(WARP - 1), nvvm.ShflKind.bfly).result
