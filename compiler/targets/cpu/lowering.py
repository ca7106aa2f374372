"""A kernel on a CPU: one thread copies a tile, multiplies it and stores the result."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from math import gcd, prod
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, func, linalg, memref, scf

from padc.codegen import blocks, executable
from padc.codegen.blocks import At, Generic
from padc.codegen.lowering import Lowering, trip_count
from padc.codegen.memory import Buffer
from padc.codegen.windows import Operand, Window
from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.dialects.kernel import AnyNotFiniteOp, Role
from padc.passes.graph import words
from padc.passes.memory import expand_winograd as winograd
from padc.passes.support import edit, index, maps, stages
from padc.passes.support.index import Condition, Int, Span
from padc.passes.support.kernel import (
    FINITE,
    PANELS,
    STEPS,
    WORKERS,
    Name,
    Sizes,
    is_reduction,
    name_of,
)
from padc.passes.support.stages import Stage
from padc.passes.support.tiling import Tiling
from padc.targets.cpu import (
    codes,
    dots,
    live_taps,
    live_tiles,
    moves,
    prefetch,
    short_vectors,
    tables,
    tickets,
)
from padc.targets.target import HOST

Elements = list[dict[str, Int]]
Totals = Mapping[stages.Gate, list[ir.Value]]  # the vectors of each gate of each accumulator


class CpuLowering(Lowering):
    MASKS = PROLOGUES = SEVERAL_RESULTS = SEVERAL_STAGES = OPEN_SIZES = True
    HALF_BLOCKS = True  # whether a long block has a version of half its size, for an open tail

    def __init__(self, kernel: func.FuncOp, cpu: str = HOST) -> None:
        super().__init__(kernel)
        self.cpu = cpu
        loops = edit.find(kernel, scf.ForOp)
        self.has_steps = any(STEPS in loop.attributes for loop in loops)
        shared = [loop for loop in loops if WORKERS in loop.attributes]
        self.tiles_per_step = prod(map(trip_count, shared)) if self.has_steps else 0
        self.initial: dict[ir.Value, ir.Value] = {}  # what each accumulator is filled with
        self.pending: dict[ir.Value, Generic] = {}  # the products that the epilogue will run

    @property
    def flag_words(self) -> int:
        is_shared = self.has_steps and self.workers > 1
        return tickets.flag_words(self.tiles_per_step) if is_shared else 0

    def attributes(self) -> dict[str, ir.Attribute]:
        return {"translation_info": executable.no_pipeline()}

    def start(self, scratch: ir.Value | None) -> None:
        # A copy ends before the next op starts, so one slot of each ring is enough.
        rings = edit.find(self.kernel, dma.RingOp)
        self.l1 = {op.result: self.slot_of(op) for op in rings}
        for op in stages.find(self.kernel, Stage.EPILOGUE):
            for value, axes in maps.Structured.read(op).inputs:
                along = [n for n, terms in enumerate(axes) if self.tiling.lanes in terms]
                if isinstance(value.owner, dma.WaitForSlotOp) and along:  # Its copy transposes it.
                    ring = value.owner.ring.result
                    self.l1[ring] = moves.with_innermost(self.l1[ring], along[0])
        self.image: Window | None = None  # what the image's tile is a copy of
        self.panel: Operand | None = None  # what the latest transform of the filter has read
        self.live: live_tiles.Live = {}
        self.is_finite: Condition = False  # whether the latest product's weights are
        self.fused = self.keeps_accumulator_in_registers()
        for op in edit.find(self.kernel, memref.AllocOp):
            is_in_registers = self.fused and name_of(op) == Name.ACCUMULATOR
            if name_of(op) not in (Name.TAPS, Name.PROLOGUE) and not is_in_registers:
                self.l1[op.result] = allocate(op.result.type.element_type, op.result.type.shape)

    def run(self) -> None:
        super().run()
        products = stages.find(self.kernel, Stage.PRODUCT)
        if any(words.read_dot(op.regions[0].blocks[0]) is words.Element.BF16 for op in products):
            dots.round_by_instruction(self.cpu, ir.InsertionPoint.current.block.owner)

    def slot_of(self, ring: dma.RingOp) -> Buffer:
        return allocate(ring.slot.element_type, ring.slot.shape)

    def keeps_accumulator_in_registers(self) -> bool:
        """Whether each product runs once for a tile, in vectors along the output's last axis."""
        (epilogue,) = stages.find(self.kernel, Stage.EPILOGUE)
        output_loops = maps.loops_in(maps.Structured.read(epilogue).output[1])
        blocks_of_products = {op.operation.block for op in stages.find(self.kernel, Stage.PRODUCT)}
        runs_once = blocks_of_products == {epilogue.operation.block}
        is_plain = runs_once and not stages.find(self.kernel, Stage.TRANSFORM)
        if sum(map(is_accumulator, epilogue.inputs)) == 1 and not self.has_steps:
            return is_plain and output_loops[-1:] == [self.tiling.lanes]
        # A separate epilogue may compute an element twice, which would advance a state twice.
        has_all_gates = all(
            self.tiling.block.get(gate, 1) == self.tiling.size(gate)
            for gate in Role.GATE.among(self.tiling.tile)
        )
        if not (is_plain and has_all_gates) or is_reduction(self.tiling.lanes):
            raise IRError(self.kernel, "needs all its gates and channels in one register block")
        return True

    def lower(self, op: ir.OpView) -> Any:
        match op:
            case dma.RingOp() | memref.AllocOp():
                return self.l1.get(op.result)
            case dma.AcquireOp() | dma.WaitForSlotOp():
                return self.values[op.ring.result]
            case dma.PublishOp() | dma.ReleaseOp() | dma.WaitForTransferOp():
                return None
            case dma.StartTransferOp():
                source, slot = self.values[op.source], op.target.owner
                ring = slot.ring if isinstance(slot, dma.AcquireOp) else None
                if ring and name_of(ring) == Name.IMAGE:
                    self.image, source = source, self.as_copied(source)
                live = self.live_elements(ring) if ring else {}
                return moves.copy(source, self.values[op.target], live, self.tiling.width)
            case linalg.FillOp():
                initial = self.initial[op.outputs[0]] = self.values[op.inputs[0]]
                if self.fused or is_filled_for_one_product(op.outputs[0]):
                    return None
                return moves.fill(initial, self.values[op.outputs[0]])
            case scf.ForOp() if self.has_steps and WORKERS in op.attributes:
                self.values[op.induction_variable] = self.claimed_tile
                return self.block(op.body)
            case linalg.GenericOp() if stages.stage_of(op) == Stage.TRANSFORM:
                return self.transform(op)
            case AnyNotFiniteOp():
                is_finite = moves.all_finite(self.values[op.operands[0]], self.tiling.width)
                return arith.xori(is_finite, index.as_value(True))
        return super().lower(op)

    def trip(self, loop: scf.ForOp) -> None:
        for op in stages.find(self.kernel, Stage.EPILOGUE) if self.sizes else ():
            if op.operation.block == loop.body:
                self.lower_ahead(op.outputs[0])
                self.live = live_tiles.trips(self.operand(maps.Structured.read(op).output))
        super().trip(loop)

    def lower_ahead(self, view: ir.Value) -> None:
        """Find out what a view stands for, before the ops that precede it."""
        if view not in self.values:
            for operand in view.owner.operands:
                self.lower_ahead(operand)
            self.emit([view.owner])

    def live_elements(self, ring: dma.RingOp) -> dict[int, Int]:
        """How much of a slot of `ring` the live trips need."""
        block = self.tiling.block
        if self.tiling.product == winograd.NAME:
            block = {**block, **dict.fromkeys(Role.PIXEL.among(self.live), winograd.PATCH)}
        for op in map(maps.Structured.read, stages.find(self.kernel, Stage.PRODUCT)):
            for value, axes in op.inputs:
                if isinstance(value.owner, dma.WaitForSlotOp) and value.owner.ring == ring:
                    return live_tiles.elements_read(axes, op.extents, self.live, block)
        return {}

    def as_copied(self, image: Buffer | Window) -> Buffer | Window:
        """A tail that only feeds the result's tail may hold the fill, so one mask serves both."""
        products = stages.find(self.kernel, Stage.PRODUCT)
        if isinstance(image, Buffer) or image.fill is None or len(products) > 1:
            return image
        borders = [
            replace(border, high=border.high + border.tail, tail=0)
            if border.high >= 0 and not Role.CHANNEL.among(terms)
            else border
            for border, terms in zip(image.borders, maps.Structured.read(products[0]).inputs[0][1])
        ]
        return replace(image, borders=borders) if image.mode == dma.Mode.CONSTANT else image

    def steps(self, op: scf.ForOp) -> None:
        def run_tile(step: Int, tile: Int) -> None:
            self.values[op.induction_variable], self.claimed_tile = step, tile
            self.direction = tickets.direction(step)
            self.block(op.body)

        if self.flags is None:
            tickets.run_alone(trip_count(op), self.tiles_per_step, run_tile)
        else:
            tickets.Tickets(self.flags, trip_count(op), self.tiles_per_step).run(run_tile)

    def transform(self, op: linalg.GenericOp) -> None:
        """Vectors run along a transform's last loop."""
        extents, points = stages.read_transform(op)
        operands, lanes = list(map(self.point, points)), list(extents)[-1]
        width = gcd(extents[lanes], self.tiling.width)
        if PANELS in extents:
            self.panel = operands[0]
        patches = self.live_patches(extents)
        for number, point in enumerate(points):
            if patches and winograd.is_planes(point.buffer):
                operands[number] = live_tiles.without_gaps(operands[number], patches)

        def vector(at: At) -> None:
            here = [operand.shifted(at) for operand in operands]
            blocks.apply_transform(op.regions[0].blocks[0], here, {}, lanes, width)

        ranges = {n: range(0, extent, width if n == lanes else 1) for n, extent in extents.items()}
        index.for_each(live_tiles.cut(ranges, patches), vector)

    def live_patches(self, extents: Sizes) -> live_tiles.Live:
        """The live trips of a transform with these `extents`, whose pixel loops count patches."""
        live = {loop: self.live[loop] for loop in Role.PIXEL.among(extents) if loop in self.live}
        return live_tiles.in_blocks(live, {n: self.tiling.size(n) // extents[n] for n in live})

    def live_trips(self, product: maps.Structured) -> live_tiles.Live:
        """A product of Winograd's planes has one pixel loop, over all the live patches."""
        if not (self.live and winograd.is_planes(product.output[0])):
            return self.live
        extents, _ = stages.read_transform(stages.find(self.kernel, Stage.TRANSFORM)[0])
        patches = {n: Int.of(extents[n]) for n in Role.PIXEL.among(extents)}
        patches |= self.live_patches(extents)
        return {"p0": Int.of(reduce(arith.muli, (count.value for count in patches.values())))}

    def begin_product(self, op: linalg.GenericOp) -> Generic:
        product = self.pending[op.outputs[0]] = self.generic(op)
        self.is_finite = self.has_finite_filter(product)
        return product

    def product(self, op: linalg.GenericOp) -> None:
        product = self.begin_product(op)
        if self.fused:
            return
        lanes, width = self.tiling.lanes, blocks.accumulator_width(self.tiling)
        starts_here = is_filled_for_one_product(op.outputs[0])

        def block(origin: At, tiling: Tiling, elements: Elements) -> None:
            assert product.output
            stored = product.output.shifted(origin)
            if starts_here:
                totals = [edit.splat(self.initial[op.outputs[0]], width)] * len(elements)
            else:
                totals = [stored.load(element, lanes, width) for element in elements]
            for element, total in zip(elements, self.accumulate(product, origin, tiling, totals)):
                stored.store(total, element, lanes, width)

        self.for_each_block(product, block)

    def epilogue(self, op: linalg.GenericOp) -> None:
        epilogue = self.generic(op)
        tables.form_lookups(epilogue.op.body, self.cpu)
        codes.skip_round_trips(epilogue.op.body)
        if not self.fused:
            return moves.separate_epilogue(epilogue, self.live)
        lanes, width = self.tiling.lanes, self.tiling.width
        gates = [stages.gate_of(value) for value in op.inputs if is_accumulator(value)]
        packer = codes.Packer.of(epilogue.op.body, width, self.cpu)

        def finish(origin: At, tiling: Tiling, totals: Totals) -> None:
            channel = origin.get("k", Int()) + origin.get(PANELS, Int()) * self.tiling.panel
            here = blocks.shifted(epilogue, {**origin, "k": channel})
            elements = blocks.block_vectors(epilogue.op.loops, tiling)
            vectors = list(zip(elements, *(totals[gate] for gate in gates)))
            if packer:
                return packer.finish(here, vectors, lanes, width)
            group = short_vectors.group_size(epilogue.op.body, width, len(vectors), self.cpu)
            if group > 1:
                for start in range(0, len(vectors), group):
                    short_vectors.finish(here, vectors[start : start + group], lanes, width)
                return
            for element, first, *others in vectors:
                operands = blocks.load_inputs(here, element, lanes, width)
                blocks.finish(here, first, [*others, *operands], element, lanes, width)

        def block(origin: At, tiling: Tiling, _: Elements) -> None:
            if self.has_steps:
                prefetch.epilogue_operands(blocks.shifted(epilogue, origin), tiling)
            self.with_totals(origin, tiling, finish)

        self.for_each_block(next(iter(self.pending.values())), block)

    def with_totals(
        self, origin: At, tiling: Tiling, finish: Callable[[At, Tiling, Totals], None]
    ) -> None:
        """Run the products of the register block at `origin`, and `finish` it."""
        totals: dict[stages.Gate, list[ir.Value]] = defaultdict(list)
        for accumulator, product in self.pending.items():
            loops = [loop for loop in product.op.loops if not is_reduction(loop)]
            elements = blocks.block_vectors(loops, tiling)
            start = [edit.splat(self.initial[accumulator], tiling.width)] * len(elements)
            for element, total in zip(elements, self.accumulate(product, origin, tiling, start)):
                gate = next((element[loop].offset for loop in Role.GATE.among(loops)), None)
                totals[accumulator, gate].append(total)
        finish(origin, tiling, totals)

    def has_finite_filter(self, product: Generic) -> Condition:
        dot, weights = words.read_dot(product.op.body), product.inputs[1]
        if dot or not blocks.fused_factors(product.op):
            return dot in words.BYTES or (bool(dot) and FINITE in self.kernel.attributes)
        is_copied = isinstance(product.op.inputs[1][0].owner, dma.WaitForSlotOp)
        if self.tiling.skips_padding and is_copied and not self.tiling.packed:
            assert weights and isinstance(weights.memory, Buffer)
            return moves.all_finite(weights.memory, self.tiling.width)
        return FINITE in self.kernel.attributes

    def live_taps(self, product: Generic, origin: At, tiling: Tiling) -> dict[str, Span]:
        if not self.image:
            return {}
        return live_taps.spans(product.op, self.image, tiling.block, origin, self.is_finite)

    def accumulate(
        self, product: Generic, origin: At, tiling: Tiling, totals: list[ir.Value]
    ) -> list[ir.Value]:
        taps = self.live_taps(product, origin, tiling)
        if self.has_steps:
            fetch = prefetch.for_next_tile(product, self.tiling, origin, self.direction)
        else:
            fetch = prefetch.for_block(product, self.tiling, origin, self.live)
        dot = dots.instruction(self.cpu, product.op.body, tiling.width)
        return blocks.accumulate(product, tiling, origin, totals, taps, fetch, dot)

    def for_each_block(
        self, product: Generic, body: Callable[[At, Tiling, Elements], None]
    ) -> None:
        """Cover a product with register blocks. A loop's last block is shorter if it has to be."""
        loops = [loop for loop in product.op.loops if not is_reduction(loop)]
        whole = stages.block_of(product.op.op, self.tiling.block)
        nest = sorted(loops, key=Role.PIXEL.has) if PANELS in loops else loops  # a panel at a time
        ranges = {n: range(0, product.op.extents[n], whole.get(n, 1)) for n in nest}
        # The product of a transformed panel is the time in which to fetch the next.
        panel, self.panel = self.panel, None
        live = self.live_trips(product.op)

        def visit(origin: At, block: Sizes) -> None:
            if len(origin) == len(nest):
                if panel:
                    turn, turns = index.ravel(origin, ranges), prod(map(len, ranges.values()))
                    prefetch.share_of_next_panel(panel, turn, turns)
                tiling = replace(self.tiling, block=block)
                return body(origin, tiling, blocks.block_vectors(loops, tiling))
            loop = nest[len(origin)]
            extent, size = ranges[loop].stop, ranges[loop].step
            rest = extent % size

            def one(start: Int, trips: int) -> None:
                visit({**origin, loop: start}, {**block, loop: trips})

            if extent > rest:
                step = self.tiling.width if loop == self.tiling.lanes else 1
                step = step if self.HALF_BLOCKS else size
                live_tiles.cover(range(0, extent - rest, size), live.get(loop), step, one)
            if rest:
                with index.when(loop not in live or Int.of(extent - rest) < live[loop]):
                    one(Int.of(extent - rest), rest)

        visit({}, whole)


def is_accumulator(value: ir.Value) -> bool:
    """Whether an input of an epilogue is an accumulator, or one of its gates."""
    source = stages.gate_of(value)[0].owner
    return isinstance(source, memref.AllocOp) and name_of(source) == Name.ACCUMULATOR


def is_filled_for_one_product(buffer: ir.Value) -> bool:
    """Whether the only uses of `buffer` are a fill and the product that comes next."""
    users = edit.users(buffer)
    fills = [op for op in users if isinstance(op, linalg.FillOp)]
    products = [op for op in users if stages.stage_of(op) == Stage.PRODUCT]
    if not len(fills) == len(products) == len(users) - 1 == 1:
        return False
    ops = list(fills[0].operation.block.operations)
    return ops[ops.index(fills[0]) + 1] == products[0]


def allocate(element: ir.Type, shape: Sequence[int]) -> Buffer:
    space = ir.Attribute.parse("#iree_codegen.workgroup_local")
    flat = ir.MemRefType.get([prod(shape)], element, memory_space=space)
    return Buffer.dense(memref.alloc(flat, [], [], alignment=64), shape)
