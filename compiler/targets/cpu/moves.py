"""Passes over a whole tile on the CPU: its copy, its fill, and an epilogue that is not fused."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any, TypeGuard

from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from padc.codegen import blocks
from padc.codegen.blocks import At, Generic
from padc.codegen.memory import Buffer, Lanes
from padc.codegen.windows import Border, Operand, Window
from padc.dialects import dma
from padc.passes.support import edit, index, maps
from padc.passes.support.index import Int, Key
from padc.passes.tiling.pack_constants import EXPONENTS
from padc.targets.cpu import live_tiles

COPY_BYTES = 256  # the most that one step of a copy moves
EPILOGUE_LANES = 16
SQUARE = 8  # the least edge of a transposition in registers


def for_each_box(
    extents: Mapping[Key, int],
    box: Mapping[Key, int],
    body: Callable[[dict[Key, Int]], None],
    live: Mapping[Key, Int] | None = None,
) -> None:
    """Cover `extents` with boxes, or their `live` part. The last box may overlap another."""

    def visit(at: dict[Key, Int]) -> None:
        for key, size in box.items():
            if (last := extents[key] - size) % size:
                at[key] = index.choose(at[key] < last, at[key], Int.of(last))
        body(at)

    ranges = {key: range(0, n, box.get(key, 1)) for key, n in extents.items()}
    index.for_each(live_tiles.cut(ranges, live or {}), visit)


def widest(extent: int, most: int) -> int:
    return min(1 << extent.bit_length() - 1, most)


def square_edge(width: int, *extents: int) -> int:
    """A square of twice the least edge takes whole cache lines, if a vector of `width` does."""
    return 2 * SQUARE if min(width, *extents) >= 2 * SQUARE else SQUARE


def transposed(rows: Sequence[ir.Value]) -> list[ir.Value]:
    """Swap ever smaller blocks across the diagonal of a square."""
    rows, size = list(rows), len(rows)
    for half in (size >> n for n in range(1, size.bit_length())):
        upper = [size + n - half if n & half else n for n in range(size)]
        lower = [size + n if n & half else n + half for n in range(size)]
        for first in (n for n in range(size) if not n & half):
            pair = rows[first], rows[first + half]
            rows[first], rows[first + half] = (vector.shuffle(*pair, m) for m in (upper, lower))
    return rows


def as_window(buffer: Buffer) -> Window:
    borders, rank = [Border(extent, 0, 0, 0) for extent in buffer.shape], len(buffer.shape)
    return Window(
        buffer, borders, dma.Mode.POISON, None, [Int()] * rank, buffer.shape, [1] * rank, True
    )


def copy(
    given: Buffer | Window, target: Buffer | Window, live: Mapping[int, Int], width: int
) -> None:
    """Along an axis that `live` names, only so many elements are needed. A vector has `width`."""
    if not target.shape:
        return target.store(given.load([]), [])
    source = given if isinstance(given, Window) else as_window(given)
    if isinstance(target, Buffer) and not is_dense(target):
        strides = target.strides
        order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
        source, target = permuted(source, order), target.transposed(order)
        live = {order.index(axis): count for axis, count in live.items()}
    while has_whole_rows(source) and is_dense(target):
        *_, rows, row = range(len(source.shape))
        live = {n: count * (source.shape[row] if n == rows else 1) for n, count in live.items()}
        source, target = with_rows_joined(source), Buffer.dense(target.memory, joined(target.shape))
    extents, last = dict(enumerate(target.shape)), len(target.shape) - 1
    runs = (n for n, step in enumerate(source.steps) if source.source.strides[n] * step == 1)
    across = max(runs, key=extents.__getitem__, default=last)
    if across == last or min(extents[across], extents[last]) < SQUARE or source.mode.is_backward:
        lanes = Lanes(last, widest(extents[last], COPY_BYTES // source.source.itemsize))

        def run(at: dict[int, Int]) -> None:
            target.store(source.load(list(at.values()), lanes), list(at.values()), lanes)

        return for_each_box(extents, {last: lanes.width}, run, live)
    edge = square_edge(width, extents[across], extents[last])
    read, written = Lanes(across, edge), Lanes(last, edge)

    def square(at: dict[int, Int]) -> None:
        corner = [at[axis] for axis in extents]
        rows = [source.load(written.at(corner, n), read) for n in range(edge)]
        for number, column in enumerate(transposed(rows)):
            target.store(column, read.at(corner, number), written)

    order = sorted(extents, key=lambda axis: -source.source.strides[axis])
    box = {across: edge, last: edge}
    for_each_box({axis: extents[axis] for axis in order}, box, square, live)


def permuted(window: Window, order: Sequence[int]) -> Window:
    names = "borders", "origin", "shape", "steps"
    moved: dict[str, Any] = {name: [getattr(window, name)[n] for n in order] for name in names}
    return replace(window, source=window.source.transposed(order), **moved)


def with_innermost(buffer: Buffer, axis: int) -> Buffer:
    """The memory of a dense `buffer`, laid out so that the elements along `axis` are adjacent."""
    order = sorted(range(len(buffer.shape)), key=lambda n: n == axis % len(buffer.shape))
    stored = Buffer.dense(buffer.memory, [buffer.shape[n] for n in order])
    return stored.transposed([order.index(n) for n in range(len(order))])


def is_dense(target: Buffer | Window) -> TypeGuard[Buffer]:
    return isinstance(target, Buffer) and target == Buffer.dense(target.memory, target.shape)


def has_whole_rows(window: Window) -> bool:
    """Whether the last two axes are one run of short rows, with padding only at its ends."""
    source, borders = window.source, window.borders
    return (
        len(window.shape) > 1
        and source.is_stored
        and window.mode in (dma.Mode.CONSTANT, dma.Mode.POISON)
        and window.shape[-1] == source.shape[-1] == source.strides[-2]
        and window.shape[-1] * source.itemsize < COPY_BYTES // 4
        and [source.strides[-1], *window.steps[-2:]] == [1, 1, 1]
        and borders[-1] == Border(source.shape[-1], 0, 0, 0)
        and not borders[-2].interior
    )


def joined(shape: Sequence[int]) -> list[int]:
    return [*shape[:-2], shape[-2] * shape[-1]]


def with_rows_joined(window: Window) -> Window:
    source, elements, edge = window.source, window.shape[-1], window.borders[-2]
    border = Border(*(n * elements for n in (edge.extent, edge.low, edge.high, edge.tail)))
    return replace(
        window,
        source=replace(source, shape=joined(source.shape), strides=[*source.strides[:-2], 1]),
        borders=[*window.borders[:-2], border],
        origin=[*window.origin[:-2], window.origin[-2] * elements],
        shape=joined(window.shape),
        steps=window.steps[:-1],
    )


def fill(value: ir.Value, target: Buffer) -> None:
    size = prod(target.shape)
    flat, lanes = Buffer.dense(target.memory, [size]), Lanes(0, widest(size, EPILOGUE_LANES))
    filled = edit.splat(value, lanes.width)
    for_each_box({0: size}, {0: lanes.width}, lambda at: flat.store(filled, [at[0]], lanes))


def separate_epilogue(epilogue: Generic, live: live_tiles.Live) -> None:
    """A pass over the accumulator in L1, in the order of the output."""
    accumulator = epilogue.inputs[0]
    assert isinstance(accumulator, Operand)
    extents = {loop: epilogue.op.extents[loop] for loop in maps.loops_in(epilogue.op.output[1])}
    lanes, across = (["", *loops][-1] for loops in (extents, maps.loops_in(accumulator.axes)))
    turns = across != lanes and min(extents[across], extents[lanes]) >= SQUARE
    width = SQUARE if turns else widest(extents.get(lanes, 1), EPILOGUE_LANES)

    def finish(total: ir.Value, at: At) -> None:
        inputs = blocks.load_inputs(epilogue, at, lanes, width)
        blocks.finish(epilogue, total, inputs, at, lanes, width)

    def square(at: At) -> None:
        rows = [accumulator.load({**at, lanes: at[lanes] + n}, across, width) for n in range(width)]
        for number, column in enumerate(transposed(rows)):
            finish(column, {**at, across: at[across] + number})

    if turns:
        for_each_box(extents, {lanes: width, across: width}, square, live)
    else:
        box = {lanes: width} if extents else {}
        for_each_box(extents, box, lambda at: finish(accumulator.load(at, lanes, width), at), live)


def all_finite(buffer: Buffer, width: int) -> ir.Value:
    """An infinity and a NaN have all the bits of their exponent set, so theirs is the largest."""
    count = prod(buffer.shape)
    flat, lanes = Buffer.dense(buffer.memory, [count]), Lanes(0, widest(count, width))
    bits = ir.IntegerType.get_signless(8 * buffer.itemsize)
    kind = lanes.kind(bits)
    mask = index.constant(EXPONENTS[str(buffer.element)], bits)

    def raise_largest(first: Int, largest: list[ir.Value]) -> list[ir.Value]:
        elements = arith.bitcast(kind, flat.load([index.least(first, count - lanes.width)], lanes))
        return [arith.maxui(arith.andi(elements, edit.splat(mask, lanes.width)), largest[0])]

    (largest,) = index.loop(0, count, lanes.width, [edit.zero(kind)], raise_largest)
    if lanes.width > 1:
        largest = vector.reduction(bits, vector.CombiningKind.MAXUI, largest)
    return arith.cmpi(arith.CmpIPredicate.ult, largest, mask)
