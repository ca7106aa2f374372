"""The backward of a small pad, with the cells that an edge gathers listed at compile time.

A loop over them would wait for each load in turn. Listed, they are all in flight together with
the plain load, so a vector at an edge costs little more than any other.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from padc.passes.graph.adjoint import PaddedAxis
from padc.passes.support import edit, index
from padc.passes.support.index import Condition, Int

MOST_ROWS, MOST_CELLS = 32, 16  # that are listed: across the vectors, and along them

Axes = Sequence[PaddedAxis | None]
Load = Callable[[Sequence[Int], int], ir.Value]  # so many lanes from the padded coordinates


def can_unroll(axes: Axes, cell: Sequence[Int], along: int, width: int) -> bool:
    padded = {number: axis for number, axis in enumerate(axes) if axis}
    rows = prod(1 + axis.low + axis.high for number, axis in padded.items() if number != along)
    inner = padded.get(along)
    return (
        all(min(axis.low, axis.high) >= 0 for axis in padded.values())
        and rows <= MOST_ROWS
        and cell[along].divisor % width == 0
        and (inner is None or inner.low + inner.high <= MOST_CELLS)
    )


def border_cells(axis: PaddedAxis | None, width: int) -> dict[int, list[tuple[int, int]]]:
    """By the first source cell of a vector: each padded cell that adds to it, and to which lane."""
    found: dict[int, list[tuple[int, int]]] = {}
    if axis:
        for place in [*range(axis.low), *range(axis.size.offset - axis.high, axis.size.offset)]:
            source = index.fold_into_source(Int.of(place - axis.low), axis.extent, axis.mode).offset
            found.setdefault(source // width * width, []).append((place, source % width))
    return found


def is_at(i: Int, number: int) -> Condition:
    return index.all_of(i >= number, i < number + 1)


def sum_unrolled(
    axes: Axes, cell: Sequence[Int], along: int, width: int, load: Load, element: ir.Type
) -> ir.Value:
    """Like `adjoint.sum_filled`, for `width` source cells `along` an axis from `cell`."""
    is_float = isinstance(element, ir.FloatType)
    wide = edit.accumulator_type(element)
    add = arith.addf if is_float else arith.addi
    own = [i + (axis.low if axis else 0) for i, axis in zip(cell, axes)]

    def convert(value: ir.Value, to: ir.Type) -> ir.Value:
        kind = ir.VectorType.get([width], to) if isinstance(value.type, ir.VectorType) else to
        return edit.convert_float(value, kind)

    def moved(at: Sequence[Int], axis: int, place: int) -> list[Int]:
        return [Int.of(place) if number == axis else i for number, i in enumerate(at)]

    def row(at: Sequence[Int]) -> ir.Value:
        extras: list[tuple[ir.Value, int]] = []
        for first, cells in border_cells(axes[along], width).items():
            loaded = index.branch(
                is_at(cell[along], first),
                [element] * len(cells),
                partial(list, (load(moved(at, along, place), 1) for place, _ in cells)),
                partial(list, (edit.zero(element) for _ in cells)),
            )
            extras += zip(loaded, (lane for _, lane in cells))
        total = convert(load(at, width), wide)
        for extra, lane in extras:
            before = vector.extract(total, [], [lane]) if width > 1 else total
            after = add(before, convert(extra, wide))
            total = vector.insert(after, total, [], [lane]) if width > 1 else after
        return total

    def rows(axis: int, at: Sequence[Int]) -> ir.Value:
        if axis == len(axes):
            return row(at)
        total = rows(axis + 1, at)
        for source, cells in border_cells(None if axis == along else axes[axis], 1).items():
            more = (rows(axis + 1, moved(at, axis, place)) for place, _ in cells)
            total = add_if(is_at(cell[axis], source), total, more)
        return total

    def add_if(condition: Condition, total: ir.Value, more: Iterable[ir.Value]) -> ir.Value:
        return index.branch(
            condition, [total.type], lambda: [reduce(add, list(more), total)], lambda: [total]
        )[0]

    return convert(rows(0, own), element)
