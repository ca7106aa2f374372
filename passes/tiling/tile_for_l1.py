"""Carry out the tiling that is recorded on a kernel."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import func, linalg, tensor

from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.dialects.kernel import STEP, CarriedOp, PreviousOp, ReverseOp, Role
from padc.passes.graph import words
from padc.passes.support import edit, index, kernel_form, maps, pads, shapes, stages, views
from padc.passes.support.index import Int
from padc.passes.support.kernel import (
    ADJOINT,
    PANELS,
    STEPS,
    WORKERS,
    Kernel,
    Name,
    Operand,
    Product,
    Sizes,
    ceil_div,
    is_attention,
    is_tiled,
    kernels,
    named,
)
from padc.passes.support.maps import Access, Terms
from padc.passes.support.shapes import shape_of
from padc.passes.support.stages import Stage
from padc.passes.support.symbolic import Size, fixed, is_open
from padc.passes.support.tiling import Tiling, l1_order, to_attribute
from padc.passes.tiling.summed_factor import SummedFactor
from padc.passes.tiling.tiled import Position, Tiled, within_step

Values = list[ir.Value]
TileBody = Callable[[Position, Values], Values]


def tile_for_l1(module: ir.Operation) -> None:
    """Tile each kernel as its `padc.tiling` says, so that every tile has one static shape.

        for step:                                   if the kernel has a step loop
          for tile:                                 shared among the workers
            accumulator = for outer taps, channel block:
              a = slice(pad(image))                 with its halo, if there are inner taps
              for inner taps:
                accumulator = product(slice(a), slice(filter), accumulator)
            y = insert_slice(epilogue(accumulator, slice(inputs)), y)

    Extents are rounded up to whole tiles: with zeros for the image and the filter, and with
    poison for the rest. An open extent gets the most that it can need: one less than a tile.
    A resident filter is sliced once, outside the loop over pixels.
    """
    for function in kernels(module, bufferized=False):
        if not is_tiled(function) and not is_attention(function):
            kernel, tiling = Kernel.read(function), Tiling.read(function)
            check(function, kernel, tiling)
            with ir.InsertionPoint(kernel.epilogue.op), kernel.reduction.op.location:
                results = build_steps(kernel, tiling)
            for (old, _), new in zip(results_of(kernel), results):
                old.replace_all_uses_with(new)
            kernel_form.inline_stages(function)
            edit.erase_unused(function)
            for unused in edit.find(function, (CarriedOp, ReverseOp)):
                edit.erase(unused)
            if kernel.reversed_taps:
                function.attributes[ADJOINT] = ir.UnitAttr.get()


def results_of(kernel: Kernel) -> list[Access]:
    ops = filter(None, [kernel.epilogue, kernel.factor_sums])
    return [(value, axes) for op in ops for value, (_, axes) in zip(op.op.results, op.outputs)]


def check(function: func.FuncOp, kernel: Kernel, tiling: Tiling) -> None:
    # A tail of zeros along these loops would change a reduction.
    others = [
        product.op.loops
        for product in kernel.products
        if not (product.sums_products or words.read_dot(product.op.body))
    ]
    # A weight gradient's taps are a whole image, and zeros in both factors may round them up.
    taps = [] if kernel.is_weight_gradient else kernel.taps
    exact = [*taps, *(loop for loops in others for loop in Role.CHANNEL.among(loops))]
    for loop in Role.GATE.among(kernel.extents):
        if tiling.size(loop) != kernel.extent(loop):
            raise IRError(function, f"needs a tile with all {kernel.extent(loop)} gates of {loop}")
    if tiling.size(STEP) > 1:
        raise IRError(function, "must take its steps one at a time")
    if kernel.open_extents and kernel.is_recurrent:
        raise IRError(function, "has an open size, so it can have no steps")
    if tiling.resident and not kernel.has_static_filter:
        raise IRError(function, "has a filter of open size, which cannot be resident")
    if kernel.is_recurrent and (tiling.resident or tiling.panel):
        raise IRError(function, "is a recurrent cell, which can have no resident filter or panels")
    if kernel.reversed_taps and tiling.packed:
        raise IRError(function, "reverses its filter, which therefore cannot be packed")
    for loop, size in tiling.tile.items():
        extent = kernel.extent(loop)
        if loop not in kernel.extents and size > 1:
            raise IRError(function, f"cannot tile loop {loop} of {extent} trips by {size}")
        if loop in kernel.reversed_taps and size > 1:
            raise IRError(function, f"needs a tile of 1 for {loop}, which is reversed")
        if loop in exact and loop in kernel.open_extents and size > 1:
            raise IRError(function, f"needs a tile of 1 for {loop}, whose extent is open")
        if loop in exact and extent % size:
            raise IRError(function, f"needs a tile of {loop} that divides {extent}, not {size}")
    if panel := tiling.panel:
        panels, rest = divmod(tiling.size("k"), panel)
        if rest or ceil_div(kernel.extent("k"), panel) % panels:
            raise IRError(function, f"needs a tile of k that divides the panels of {panel} evenly")
        if panel != tiling.block.get("k") or not tiling.packed or tiling.resident:
            raise IRError(function, "has panels, which must be the blocks of a packed filter")
    for loop, size in tiling.block.items() if tiling.product == "fma" else ():
        if tiling.size(loop) % size:
            tile = tiling.size(loop)
            raise IRError(function, f"needs a block of {loop} that divides {tile}, not {size}")
    if tiling.product == "fma" and (block := tiling.block.get(tiling.lanes, 1)) % tiling.width:
        raise IRError(function, f"needs a width that divides {block}, not {tiling.width}")


def build_steps(kernel: Kernel, tiling: Tiling) -> Values:
    """The kernel's results, from a loop over its steps that holds the loop over its tiles."""
    rounded: dict[str, Any] = {
        n: ceil_div(size, tiling.size(n)) * tiling.size(n) for n, size in kernel.extents.items()
    }
    rounded |= {n: size + (tiling.size(n) - 1) for n, size in kernel.open_extents.items()}
    for product in kernel.products:
        if prologue := product.image.prologue:
            stages.marked(prologue.op, Stage.PROLOGUE)

    def empty(result: Access) -> ir.Value:
        value, axes = result
        return shapes.empty([maps.span(terms, rounded) for terms in axes], value.type.element_type)

    def step(number: Int, outputs: Values) -> Values:
        return Tiler(kernel, tiling, rounded, number, outputs).build()

    results = results_of(kernel)
    outputs = list(map(empty, results))
    outputs = index.loop(0, kernel.steps, 1, outputs, step, {STEPS: ir.UnitAttr.get()})
    return [pads.build_crop(y, shape_of(result)) for y, (result, _) in zip(outputs, results)]


class Tiler:
    """Builds one step. `outputs` are the results so far, with their extents `rounded` up."""

    def __init__(
        self, kernel: Kernel, tiling: Tiling, rounded: Sizes, step: Int, outputs: Values
    ) -> None:
        self.kernel, self.tiling, self.rounded = kernel, tiling, rounded
        self.step, self.outputs = step, outputs
        self.time = step * -1 + (kernel.steps - 1) if kernel.backwards else step
        self.tile = {loop: tiling.size(loop) for loop in kernel.extents}
        self.trips = {loop: n // self.tile[loop] for loop, n in rounded.items()}
        self.inner = [loop for loop in kernel.taps if loop in tiling.halo]
        self.outer = [loop for loop in kernel.reduced if loop not in self.inner]
        self.images = [self.prepare(Name.IMAGE, product.image) for product in kernel.products]
        self.filters = [self.prepare_filter(product.filter) for product in kernel.products]
        self.inputs = [
            self.prepare(Name.EPILOGUE_INPUT, operand) for operand in kernel.epilogue_inputs
        ]

    def in_this_step(self, operand: Operand) -> Operand:
        """A state becomes what the step before left. Any other operand stays as it is."""
        state = operand.source.owner
        if not isinstance(state, CarriedOp):
            return operand
        number, backwards = state.result_number, self.kernel.backwards
        operands = state.initial, self.outputs[number], self.step.value
        previous = PreviousOp(*operands, number, backwards=backwards).result
        kept = range(len(operand.axes) - previous.type.rank, len(operand.axes))
        return Operand(previous, operand.axes[kept.start :], operand.padding.transposed(kept))

    def prepare(self, name: Name, operand: Operand) -> Tiled:
        operand = self.in_this_step(operand)
        order = (
            list(range(len(operand.axes)))
            if name == Name.EPILOGUE_INPUT or name in self.tiling.unpermuted
            else l1_order(operand.axes, self.tiling.lanes)
        )
        axes = [operand.axes[axis] for axis in order]
        value = views.build_transpose(operand.source, order)
        value = pads.build_pad(value, operand.padding.transposed(order))
        tail = list(map(self.tail, axes, shape_of(value)))
        rounding = dma.Padding([0] * len(tail), tail, dma.Mode.POISON)
        if (name != Name.EPILOGUE_INPUT or operand.is_padded) and any(tail):
            rounding = replace(rounding, mode=dma.Mode.CONSTANT, fill=edit.zero(operand.element))
        return Tiled(name, pads.build_pad(value, rounding), axes, self.tile)

    def tail(self, terms: Terms, size: Size) -> int:
        """How far the last tile may reach past the end of an axis of `size` elements."""
        needed = maps.span(terms, self.rounded)
        if not is_open(needed) and not is_open(size):
            return max(fixed(needed - size), 0)
        return needed - maps.span(terms, {**self.kernel.extents, **self.kernel.open_extents})

    def prepare_filter(self, operand: Operand | None) -> Tiled | None:
        if operand is None:
            return None
        return self.pack(operand) if self.tiling.packed else self.prepare(Name.FILTER, operand)

    def pack(self, operand: Operand) -> Tiled:
        """The filter tile by tile, in the order in which the loops take the tiles."""
        loops = maps.loops_in(operand.axes)
        nest = self.kernel.parallel + self.outer + self.inner
        outer = [loop for loop in nest if loop in loops]
        outer.sort(key=lambda loop: loop == "k" and self.tiling.panel > 0)
        inner = [loops[axis] for axis in l1_order(operand.axes, self.tiling.lanes)]
        tile = self.tile | ({"k": self.tiling.panel} if self.tiling.panel else {})
        shape = [self.rounded[loop] // tile[loop] for loop in outer] + [tile[n] for n in inner]
        packed = linalg.pack(
            operand.source,
            tensor.empty(shape, operand.element),
            [loops.index(loop) for loop in inner],
            [tile[loop] for loop in inner],
            padding_value=edit.zero(operand.element),
            outer_dims_perm=[loops.index(loop) for loop in outer],
        )
        return Tiled(Name.FILTER, packed, maps.identity(outer + inner), tile, len(outer))

    def build(self) -> Values:
        kernel, tiling = self.kernel, self.tiling
        pixels = {loop: self.trips[loop] for loop in kernel.pixels}
        filters = {loop: self.trips[loop] for loop in kernel.parallel if loop not in pixels}
        workers = tiling.workers or prod([*pixels.values(), *filters.values()])

        def share_out(trips: Sizes, workers: int, outputs: Values, body: TileBody) -> Values:
            count = prod(trips.values())
            mark = {WORKERS: to_attribute(0 if is_open(workers) else min(count, workers))}
            return index.loop(
                0, count, 1, outputs, lambda n, y: body(index.unravel(n, trips), y), mark
            )

        def with_resident_filter(block: Position, outputs: Values) -> Values:
            whole = {loop: self.trips[loop] for loop in self.outer + self.inner}
            weights = self.filters[0].copied(block, whole) if self.filters[0] else None
            sharing = max(workers // prod(filters.values()), 1)
            return share_out(
                pixels, sharing, outputs, lambda at, y: self.tile_at({**block, **at}, y, weights)
            )

        if tiling.resident:
            return share_out(filters, workers, self.outputs, with_resident_filter)
        trips = filters | pixels if tiling.filters_outer else pixels | filters
        return share_out(trips, workers, self.outputs, lambda at, y: self.tile_at(at, y, None))

    def empty(self, name: Name, axes: Sequence[Terms], element: ir.Type) -> Access:
        sizes = [maps.span(terms, self.tile) for terms in axes]
        return named(tensor.EmptyOp(sizes, element), name).result, within_step(axes)

    def tile_at(self, at: Position, outputs: Values, resident: Tiled | None) -> Values:
        kernel, epilogue, at = self.kernel, self.kernel.epilogue, {**at, STEP: self.time}
        inputs = [operand.copied(at, {}).access({}) for operand in self.inputs]
        summed = SummedFactor(kernel, self.tile, at) if kernel.factor_sums else None
        first, *others = zip(kernel.products, self.images, self.filters)
        accumulator, sums = self.reduce(*first, at, resident, summed)
        accumulators = [accumulator, *(self.reduce(*each, at, resident)[0] for each in others)]
        op = maps.generic_with_outputs(
            [loop for loop in epilogue.loops if loop != STEP],
            [*(gate_of(accumulators[n], gate) for n, gate in kernel.gates), *inputs],
            [self.empty(Name.OUTPUT, output.axes, output.element) for output in kernel.outputs],
            lambda *elements: edit.inline_all(epilogue.body, elements),
        )
        stages.marked(op, Stage.EPILOGUE)
        written = [
            Tiled(Name.OUTPUT, whole, output.axes, self.tile).with_tile(at, tile)
            for tile, whole, output in zip(op.results, outputs, kernel.outputs)
        ]
        return [*written, summed.insert(sums[0], outputs[-1])] if summed else written

    def reduce(
        self,
        product: Product,
        image: Tiled,
        weights: Tiled | None,
        at: Position,
        resident: Tiled | None,
        summed: SummedFactor | None = None,
    ) -> tuple[Access, Values]:
        """The accumulator of `product` for the tile `at`, and the sums of any `summed` factor."""
        loops = [loop for loop in product.op.loops if loop != STEP]
        parallel, inner_loops, outer_loops = (
            [loop for loop in group if loop in loops]
            for group in (self.kernel.parallel, self.inner, self.outer)
        )
        axes = maps.identity(sorted(parallel, key=lambda loop: loop == self.tiling.lanes))
        empty, _ = self.empty(Name.ACCUMULATOR, axes, product.accumulator)
        filled = linalg.fill(edit.constant_fill(product.op.output[0]), outs=[empty])
        written = axes
        if panel := self.tiling.panel:
            loops.insert(loops.index("k"), PANELS)
            written = [{**terms, PANELS: panel} if "k" in terms else terms for terms in axes]

        def second_operand(trip: Position) -> Access:
            taps = product.filter.reversed_taps if product.filter else ()
            trip = {**trip, **{tap: trip[tap] * -1 + (self.trips[tap] - 1) for tap in taps}}
            if resident:
                return resident.access(trip)
            if weights and panel:
                return weights.panels({**at, **trip}, self.tile["k"] // panel)
            if weights:
                return weights.copied({**at, **trip}, {}).access({})
            return self.empty(Name.TAPS, maps.identity(outer_loops + inner_loops), ir.F32Type.get())

        def outer_trip(outer: Position, carried: Values) -> Values:
            halo = image.copied({**at, **outer}, {tap: self.trips[tap] for tap in inner_loops})

            def inner_trip(inner: Position, carried: Values) -> Values:
                factors = [halo.access(inner), second_operand({**outer, **inner})]
                op = maps.generic(
                    loops,
                    factors,
                    (carried[0], written),
                    lambda *elements: edit.inline(product.op.body, elements),
                )
                total = stages.marked(op, Stage.PRODUCT).result
                return [total, summed.add(factors, carried[1])] if summed else [total]

            return index.loop_nest(self.ranges(inner_loops), carried, inner_trip)

        start = [filled, summed.zeros()] if summed else [filled]
        total, *sums = index.loop_nest(self.ranges(outer_loops), start, outer_trip)
        return (total, axes), sums

    def ranges(self, loops: Sequence[str]) -> dict[str, index.Span]:
        return {loop: index.Span(Int(), Int.of(self.trips[loop]), 1) for loop in loops}


def gate_of(accumulator: Access, number: int | None) -> Access:
    """The part of an accumulator at trip `number` of its gate loop, or else all of it."""
    if number is None:
        return accumulator
    value, axes = accumulator
    is_gate = [any(map(Role.GATE.has, terms)) for terms in axes]
    sizes = [1 if gate else size for gate, size in zip(is_gate, value.type.shape)]
    window = dma.Slice([number * gate for gate in is_gate], sizes, [1] * len(sizes))
    gate_axes = [{} if gate else terms for gate, terms in zip(is_gate, axes)]
    return pads.build_slice(value, window).result, gate_axes
