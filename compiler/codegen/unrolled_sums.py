"""The backward of a small pad, with the elements that an edge gathers listed at compile time.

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

MOST_ROWS, MOST_ALONG = 49, 16  # that are listed: across the vectors, and along them

Axes = Sequence[PaddedAxis | None]
Load = Callable[[Sequence[Int], int], ir.Value]  # so many lanes from the padded coordinates


def can_unroll(axes: Axes, origin: Sequence[Int], along: int, width: int) -> bool:
    padded = {number: axis for number, axis in enumerate(axes) if axis}
    rows = prod(1 + axis.low + axis.high for number, axis in padded.items() if number != along)
    inner = padded.get(along)
    return (
        all(min(axis.low, axis.high) >= 0 for axis in padded.values())
        and rows <= MOST_ROWS
        and origin[along].divisor % width == 0
        and (inner is None or inner.low + inner.high <= MOST_ALONG)
    )


def border_terms(axis: PaddedAxis | None, width: int) -> dict[int, list[tuple[int, int]]]:
    """For the first source index of each vector, the padded indices that add to it, with lanes."""
    found: dict[int, list[tuple[int, int]]] = {}
    if axis:
        for place in [*range(axis.low), *range(axis.size.offset - axis.high, axis.size.offset)]:
            source = index.fold_into_source(Int.of(place - axis.low), axis.extent, axis.mode).offset
            found.setdefault(source // width * width, []).append((place, source % width))
    return found


def is_at(i: Int, number: int) -> Condition:
    return index.all_of(i >= number, i < number + 1)


def sum_unrolled(
    axes: Axes, origin: Sequence[Int], along: int, width: int, load: Load, element: ir.Type
) -> ir.Value:
    """Like `adjoint.sum_filled`, for `width` source elements `along` an axis from `origin`."""
    is_float = isinstance(element, ir.FloatType)
    wide = edit.accumulator_type(element)
    add = arith.addf if is_float else arith.addi
    own = [i + (axis.low if axis else 0) for i, axis in zip(origin, axes)]

    def convert(value: ir.Value, to: ir.Type) -> ir.Value:
        kind = ir.VectorType.get([width], to) if isinstance(value.type, ir.VectorType) else to
        return edit.convert_float(value, kind)

    def moved(at: Sequence[Int], axis: int, place: int) -> list[Int]:
        return [Int.of(place) if number == axis else i for number, i in enumerate(at)]

    def row(at: Sequence[Int]) -> ir.Value:
        extras: list[tuple[ir.Value, int]] = []
        for first, terms in border_terms(axes[along], width).items():
            loaded = index.branch(
                is_at(origin[along], first),
                [element] * len(terms),
                partial(list, (load(moved(at, along, place), 1) for place, _ in terms)),
                partial(list, (edit.zero(element) for _ in terms)),
            )
            extras += zip(loaded, (lane for _, lane in terms))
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
        for source, terms in border_terms(None if axis == along else axes[axis], 1).items():
            more = (rows(axis + 1, moved(at, axis, place)) for place, _ in terms)
            total = add_if(is_at(origin[axis], source), total, more)
        return total

    def add_if(condition: Condition, total: ir.Value, more: Iterable[ir.Value]) -> ir.Value:
        return index.branch(
            condition, [total.type], lambda: [reduce(add, list(more), total)], lambda: [total]
        )[0]

    return convert(rows(0, own), element)
