"""Carry out the tiling that is recorded on a kernel."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import func, linalg, tensor

from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.passes.support import edit, index, maps, pads, views
from padc.passes.support.index import Int
from padc.passes.support.kernel import (
    PANELS,
    PART,
    WORKERS,
    Kernel,
    Name,
    Operand,
    Sizes,
    ceil_div,
    footprint,
    is_tiled,
    kernels,
    named,
)
from padc.passes.support.maps import Access, Terms
from padc.passes.support.tiling import Tiling, to_attribute

# Which tile of each loop is meant. A loop that is not named is at its first.
Position = Mapping[str, Int]
TileBody = Callable[[Position, ir.Value], ir.Value]


def tile_for_l1(module: ir.Operation) -> None:
    """Tile each kernel as its `padc.tiling` says, so that every tile has one static shape.

        for tile:                                   dealt to the workers
          sums = for outer taps, channel block:
            a = slice(pad(image))                   with its halo, if there are inner taps
            for inner taps:
              sums = product(slice(a), slice(filter), sums)
          y = insert_slice(epilogue(sums, slice(sides)), y)

    Extents are rounded up to whole tiles: with zeros for the image and the filter, and with
    poison for the rest. A resident filter is sliced once, outside the loop over pixels.
    """
    for function in kernels(module, bufferized=False):
        if not is_tiled(function):
            kernel, tiling = Kernel.read(function), Tiling.read(function)
            check(function, kernel, tiling)
            with ir.InsertionPoint(kernel.epilogue.op), kernel.reduction.op.location:
                edit.replace(kernel.epilogue.op, Tiler(kernel, tiling).build())
            edit.erase_unused(function)


def check(function: func.FuncOp, kernel: Kernel, tiling: Tiling) -> None:
    exact = [*kernel.taps, *([] if kernel.is_product else ["c"])]
    for loop, size in tiling.tile.items():
        extent = kernel.extent(loop)
        if loop not in kernel.extents and size > 1:
            raise IRError(function, f"cannot tile loop {loop} of {extent} trips by {size}")
        if loop in exact and extent % size:
            raise IRError(function, f"needs a tile of {loop} that divides {extent}, not {size}")
    if panel := tiling.panel:
        panels, rest = divmod(tiling.size("k"), panel)
        if rest or ceil_div(kernel.extent("k"), panel) % panels:
            raise IRError(function, f"needs a tile of k that deals out panels of {panel} evenly")
        if panel != tiling.block.get("k") or not tiling.packed or tiling.resident:
            raise IRError(function, "has panels, which must be the blocks of a packed filter")
    for loop, size in tiling.block.items() if tiling.product == "fma" else ():
        if tiling.size(loop) % size:
            tile = tiling.size(loop)
            raise IRError(function, f"needs a block of {loop} that divides {tile}, not {size}")
    if tiling.product == "fma" and (block := tiling.block.get(tiling.lanes, 1)) % tiling.width:
        raise IRError(function, f"needs a width that divides {block}, not {tiling.width}")


@dataclass(frozen=True)
class Tiled:
    """An operand that is rounded up to whole tiles.

    A packed filter has two axes for each loop: the first `outer` of its axes count tiles, and the
    rest lie within a tile.
    """

    name: Name
    value: ir.Value
    axes: Sequence[Terms]
    tile: Sizes
    outer: int = 0

    def window(self, at: Position, trips: Sizes) -> dma.Window:
        """The window that holds `trips` tiles of each loop, from the tiles `at`."""
        origin = {loop: number * self.tile.get(loop, 1) for loop, number in at.items()}
        covered = {loop: size * trips.get(loop, 1) for loop, size in self.tile.items()}
        offsets, sizes, strides = [], [], []
        for axis, terms in enumerate(self.axes):
            first: Position = origin
            count: Sizes = covered
            if self.outer:
                first, count = (at, trips) if axis < self.outer else ({}, self.tile)
            size, stride = footprint(terms, count)
            offsets.append(maps.evaluate(terms, first).mixed)
            sizes.append(size)
            strides.append(stride)
        return dma.Window(offsets, sizes, strides)

    def copied(self, at: Position, trips: Sizes) -> "Tiled":
        """The part to bring to L1, as an operand of its own."""
        window = self.window(at, trips)
        if not self.axes:
            return self
        value = named(pads.build_slice(self.value, window), self.name).result
        return replace(self, value=value, axes=list(map(in_steps_of, self.axes, window.strides)))

    def panels(self, at: Position, count: int) -> Access:
        """One tile of a filter that is packed in panels, `count` to a tile."""
        part = self.copied({**at, "k": at["k"] * count}, {"k": count})
        outer = [{PANELS: 1} if "k" in terms else {} for terms in self.axes[: self.outer]]
        return part.value, [*outer, *self.axes[self.outer :]]

    def access(self, at: Position) -> Access:
        """One tile, for a generic."""
        window, value = self.window(at, {}), self.value
        if list(window.sizes) != value.type.shape:
            value = pads.build_slice(value, window).result
        axes = list(map(in_steps_of, self.axes, window.strides))
        return value, [{}] * self.outer + axes[self.outer :]


def in_steps_of(terms: Terms, stride: int) -> Terms:
    """An axis of a strided window. A loop whose step is no multiple of `stride` has one trip."""
    return {loop: 1 if scale % stride else scale // stride for loop, scale in terms.items()}


class Tiler:
    def __init__(self, kernel: Kernel, tiling: Tiling) -> None:
        self.kernel, self.tiling = kernel, tiling
        self.tile = {loop: tiling.size(loop) for loop in kernel.extents}
        self.trips = {loop: ceil_div(n, self.tile[loop]) for loop, n in kernel.extents.items()}
        self.rounded = {loop: n * self.tile[loop] for loop, n in self.trips.items()}
        self.inner = [loop for loop in kernel.taps if loop in tiling.halo]
        self.outer = [loop for loop in kernel.reduced if loop not in self.inner]
        self.image = self.prepare(Name.IMAGE, kernel.image)
        self.filter: Tiled | None = None
        if weights := kernel.filter:
            self.filter = (
                self.pack(weights) if tiling.packed else self.prepare(Name.FILTER, weights)
            )
        self.sides = [self.prepare(Name.SIDE, side) for side in kernel.sides]

    def l1_order(self, axes: Sequence[Terms]) -> list[int]:
        """The order of an operand's axes in L1: pixels, taps, g, c, k, but the lanes last."""

        def place(axis: int) -> tuple[bool, int, str]:
            roles = (("prgck".index(loop[0]), loop) for loop in axes[axis])
            role, loop = min(roles, default=(-1, ""))
            return self.tiling.lanes in axes[axis], role, loop

        return sorted(range(len(axes)), key=place)

    def prepare(self, name: Name, operand: Operand) -> Tiled:
        order = list(range(len(operand.axes))) if name == Name.SIDE else self.l1_order(operand.axes)
        axes = [operand.axes[axis] for axis in order]
        value = views.build_transpose(operand.source, order)
        value = pads.build_pad(value, operand.padding.transposed(order))
        tail = [max(maps.span(t, self.rounded) - n, 0) for t, n in zip(axes, value.type.shape)]
        rounding = dma.Padding([0] * len(tail), tail, dma.Mode.POISON)
        if (name != Name.SIDE or operand.is_padded) and any(tail):
            rounding = replace(rounding, mode=dma.Mode.CONSTANT, fill=edit.zero(operand.element))
        return Tiled(name, pads.build_pad(value, rounding), axes, self.tile)

    def pack(self, operand: Operand) -> Tiled:
        """The filter tile by tile, in the order in which the loops take the tiles."""
        loops = maps.loops_in(operand.axes)
        nest = self.kernel.parallel + self.outer + self.inner
        outer = [loop for loop in nest if loop in loops]
        outer.sort(key=lambda loop: loop == "k" and self.tiling.panel > 0)
        inner = [loops[axis] for axis in self.l1_order(operand.axes)]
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

    def build(self) -> ir.Value:
        kernel, tiling = self.kernel, self.tiling
        pixels = {loop: self.trips[loop] for loop in kernel.pixels}
        filters = {loop: self.trips[loop] for loop in kernel.parallel if loop not in pixels}
        shape = [maps.span(terms, self.rounded) for terms in kernel.output.axes]
        output = tensor.empty(shape, kernel.output.element)
        workers = tiling.workers or prod([*pixels.values(), *filters.values()])

        def deal(trips: Sizes, workers: int, output: ir.Value, body: TileBody) -> ir.Value:
            count = prod(trips.values())
            mark = {WORKERS: to_attribute(min(count, workers))}
            return index.loop(
                0, count, 1, [output], lambda n, y: [body(index.unravel(n, trips), y[0])], mark
            )[0]

        def with_resident_filter(block: Position, output: ir.Value) -> ir.Value:
            whole = {loop: self.trips[loop] for loop in self.outer + self.inner}
            weights = self.filter.copied(block, whole) if self.filter else None
            sharing = max(workers // prod(filters.values()), 1)
            return deal(
                pixels, sharing, output, lambda at, y: self.tile_at({**block, **at}, y, weights)
            )

        if tiling.resident:
            output = deal(filters, workers, output, with_resident_filter)
        else:
            trips = filters | pixels if tiling.filters_outer else pixels | filters
            output = deal(trips, workers, output, lambda at, y: self.tile_at(at, y, None))
        return pads.build_crop(output, kernel.output.source.type.shape)

    def empty(self, name: Name, axes: Sequence[Terms], element: ir.Type) -> Access:
        sizes = [maps.span(terms, self.tile) for terms in axes]
        return named(tensor.EmptyOp(sizes, element), name).result, axes

    def tile_at(self, at: Position, output: ir.Value, resident: Tiled | None) -> ir.Value:
        kernel, epilogue = self.kernel, self.kernel.epilogue
        sides = [side.copied(at, {}).access({}) for side in self.sides]
        sums = self.reduce(at, resident)
        result = self.empty(Name.OUTPUT, kernel.output.axes, kernel.output.element)
        op = maps.generic(
            epilogue.loops, [sums, *sides], result, lambda *cells: edit.inline(epilogue.body, cells)
        )
        op.attributes[PART] = ir.StringAttr.get("epilogue")
        window = Tiled(Name.OUTPUT, output, kernel.output.axes, self.tile).window(at, {})
        offsets, static_offsets = edit.split(window.offsets)
        return tensor.insert_slice(
            op.result, output, offsets, [], [], static_offsets, window.sizes, window.strides
        )

    def reduce(self, at: Position, resident: Tiled | None) -> Access:
        kernel, reduction = self.kernel, self.kernel.reduction
        axes = maps.identity(sorted(kernel.parallel, key=lambda loop: loop == self.tiling.lanes))
        empty, _ = self.empty(Name.SUMS, axes, kernel.accumulator)
        sums = linalg.fill(edit.constant_fill(reduction.output[0]), outs=[empty])
        loops, written = list(reduction.loops), axes
        if panel := self.tiling.panel:
            loops.insert(loops.index("k"), PANELS)
            written = [{**terms, PANELS: panel} if "k" in terms else terms for terms in axes]

        def second_operand(step: Position) -> Access:
            if resident:
                return resident.access(step)
            if self.filter and panel:
                return self.filter.panels({**at, **step}, self.tile["k"] // panel)
            if self.filter:
                return self.filter.copied({**at, **step}, {}).access({})
            return self.empty(Name.TAPS, maps.identity(self.outer + self.inner), ir.F32Type.get())

        def outer_step(outer: Position, carried: list[ir.Value]) -> list[ir.Value]:
            halo = self.image.copied({**at, **outer}, {r: self.trips[r] for r in self.inner})

            def inner_step(inner: Position, carried: list[ir.Value]) -> list[ir.Value]:
                op = maps.generic(
                    loops,
                    [halo.access(inner), second_operand({**outer, **inner})],
                    (carried[0], written),
                    lambda *cells: edit.inline(reduction.body, cells),
                )
                op.attributes[PART] = ir.StringAttr.get("product")
                return [op.result]

            return index.loop_nest(self.ranges(self.inner), carried, inner_step)

        return index.loop_nest(self.ranges(self.outer), [sums], outer_step)[0], axes

    def ranges(self, loops: Sequence[str]) -> dict[str, range]:
        return {loop: range(self.trips[loop]) for loop in loops}
