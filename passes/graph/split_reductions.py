"""A weight gradient has a long reduction and few results, so it runs in parts.

    dw[p, k] = sum over r of x[r + p] * dy[r, k]
        ->    part[p, s, k] = sum over r < n of x[s*n + r + p] * dy[s, r, k]
              dw[p, k]      = sum over s of part[p, s, k]

The parts are the trips of a phase loop, so workers share them as they do any tiles. A second kernel
adds them up in a fixed order: no atomics, and so the same bits on every run.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import combinations
from itertools import product as every
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg

from padc.dialects.kernel import Role
from padc.passes.graph.totals import PARTS, longest_sum
from padc.passes.support import edit, maps, shapes, views, weight_gradients
from padc.passes.support.kernel import (
    ceil_div,
    divisors,
    is_reduction,
    loop_order,
)
from padc.passes.support.maps import Access, Structured

# A tile's sides are multiples of `TILE_SIDE`, and it takes terms in groups of `TERM_GROUP`.
TILE_SIDE, TERM_GROUP = 64, 8
# What else takes time, counted in multiplications: to copy an element of an operand, to store a
# partial sum and add it later, and to run a second kernel.
COPY_COST, PARTIAL_COST, KERNEL_COST = 80, 900, 8_000_000
FEWEST_TERMS = 256  # in a part
LONG_ROW_TAPS = 4  # in a tile, of a filter whose row is too long for one
CHEAP_RATIO = 32  # elements of the factors, for each partial sum that costs next to nothing

Parts = Mapping[str, int]  # of each reduction loop that is split


def split_reductions(
    module: ir.Operation, *, workers: int = 0, accumulators: int = 0, cheap_parts: int = 0
) -> None:
    """Split the sum of each weight gradient into parts.

    The parts are as many as keep `workers` busy, whose tiles have up to so many `accumulators`.
    With no workers, they are the fewest that keep the sum as accurate as its factors, or up
    to `cheap-parts` if their partial sums are small beside the factors.
    """
    for found in edit.find(module, linalg.GenericOp, host_only=True):
        op = weight_gradients.match(found)
        if op and (parts := Sum(op, workers, accumulators, cheap_parts).best()):
            with ir.InsertionPoint(found), found.location:
                edit.replace(found, in_parts(op, parts))
    edit.erase_unused(module)


@dataclass(frozen=True)
class Sum:
    """The ways to split the reduction of `op`, and an estimate of the time of each."""

    op: Structured
    workers: int
    accumulators: int
    cheap_parts: int

    @cached_property
    def reduced(self) -> dict[str, int]:
        return {n: size for n, size in self.op.extents.items() if is_reduction(n) and size > 1}

    @cached_property
    def terms(self) -> int:
        return prod(self.reduced.values())

    @cached_property
    def outer_loops(self) -> list[str]:
        """Parts along these have whole rows: the first loop, and the batch of a depthwise layer."""
        is_depthwise = self.op.extents.get("k", 1) == 1
        return [next(iter(self.reduced)), *["c"] * is_depthwise]

    def best(self) -> Parts:
        longest = longest_sum(edit.element_bytes(self.op.inputs[0][0].type.element_type))
        if Role.PHASE.among(self.op.loops) or self.terms <= 2 * FEWEST_TERMS:
            return {}
        ways = [parts for parts in self.ways() if self.terms <= longest * count(parts)]
        if not self.workers:
            for loop in self.outer_loops:
                if cheap := [x for x in ways if list(x) == [loop] and self.is_cheap(x)]:
                    return max(cheap, key=count)
            return min(ways, key=count, default={})
        cost = cache(self.cost)
        return min(ways, key=lambda x: cost(count(x)) * self.waste(x), default={})

    def is_cheap(self, parts: Parts) -> bool:
        """Whether the partial sums are few, and each part is long."""
        read = sum(views.num_elements(factor) for factor, _ in self.op.inputs)
        partial_sums = count(parts) * views.num_elements(self.op.op.result)
        is_long = count(parts) <= min(self.cheap_parts, self.terms // FEWEST_TERMS)
        return is_long and CHEAP_RATIO * partial_sums <= read

    def ways(self) -> Iterator[Parts]:
        """Equal parts of two loops at most. Those of the outer loops come first."""
        for split in range(3):
            for loops in combinations(self.reduced, split):
                choices = [divisors(self.reduced[loop])[1:] for loop in loops]
                yield from (dict(zip(loops, each)) for each in every(*choices))

    def waste(self, parts: Parts) -> float:
        """By what factor a part grows when it is rounded up to whole groups of terms.

        A group lies along the batch, or along a row of an image that is read without a stride.
        """
        left = {loop: extent // parts.get(loop, 1) for loop, extent in self.reduced.items()}
        steps = {loop: n for terms in self.op.inputs[0][1] for loop, n in terms.items()}
        rows = [loop for loop in Role.TAP.among(left)[-1:] if steps[loop] == 1]
        lengths = [left.get(loop, 1) for loop in [*rows, "c"]]
        rounding = min(TERM_GROUP * ceil_div(n, TERM_GROUP) / n for n in lengths)
        return rounding * max(FEWEST_TERMS / prod(left.values()), 1)

    def cost(self, parts: int) -> float:
        """The multiplications of the busiest worker, with the best of a few tiles."""
        extents = self.op.extents
        *taps, channels = [extents[loop] for loop in Role.PIXEL.among(extents)] or [1]
        sides, costs = range(TILE_SIDE, 4 * TILE_SIDE + 1, TILE_SIDE), []
        row = prod(taps[-1:])
        is_long_row = row * TILE_SIDE * TILE_SIDE > self.accumulators
        together = {1, LONG_ROW_TAPS if is_long_row else row, prod(taps)}
        for shared, width, columns in every(together, sides, sides):
            rows = 2 * TILE_SIDE * ceil_div(shared * min(width, channels), 2 * TILE_SIDE)
            if rows * columns > self.accumulators:
                continue
            tiles = ceil_div(prod(taps), shared) * ceil_div(channels, width) * extents.get("g", 1)
            tiles *= ceil_div(extents.get("k", 1), columns)
            term = max(rows * columns, COPY_COST * (width + columns))
            tile = self.terms / parts * term + PARTIAL_COST * rows * columns * (parts > 1)
            costs.append(ceil_div(tiles * parts, self.workers) * tile)
        return min(costs, default=0) + KERNEL_COST * (parts > 1)


def count(parts: Parts) -> int:
    return prod(parts.values())


def in_parts(op: Structured, parts: Parts) -> ir.Value:
    """The result of `op`, as the sum of a product with a phase loop for each loop of `parts`."""
    phases = {loop: f"s{number}" for number, loop in enumerate(parts)}
    extents = {loop: n // parts.get(loop, 1) for loop, n in op.extents.items()}
    extents |= {phase: parts[loop] for loop, phase in phases.items()}

    def split(access: Access) -> Access:
        """An axis of one loop becomes two. Along a window, each part starts further on."""
        value, axes = access
        groups: list[list[maps.Terms]] = []
        for terms in axes:
            own = [loop for loop in terms if loop in parts]
            shifts = {phases[loop]: terms[loop] * extents[loop] for loop in own}
            is_whole = own and terms == {own[0]: 1}
            groups.append([{phases[own[0]]: 1}, terms] if is_whole else [{**terms, **shifts}])
        return expanded(value, groups, extents)

    element, written = op.op.result.type.element_type, list(op.output[1])

    def zeros(axes: list[maps.Terms]) -> Access:
        empty = shapes.empty([maps.span(terms, extents) for terms in axes], element)
        return linalg.fill(edit.zero(element), outs=[empty]), axes

    kept = [*phases.values(), *maps.loops_in(written)]
    partials = maps.generic(
        sorted(extents, key=loop_order),
        list(map(split, op.inputs)),
        zeros(maps.identity(kept)),
        lambda *terms: edit.inline(op.body, terms),
    ).result
    return joined((partials, maps.identity(kept)), zeros(written))


def joined(parts: Access, totals: Access) -> ir.Value:
    """The sum of `parts` over the loops that `totals` lacks."""
    loops = maps.loops_in(parts[1])
    read, written = (
        (value, [{loops.index(loop): 1 for loop in terms} for terms in axes])
        for value, axes in (parts, totals)
    )
    total = maps.generic(range(len(loops)), [read], written, arith.addf)
    total.attributes[PARTS] = ir.UnitAttr.get()
    return total.result


def expanded(value: ir.Value, groups: list[list[maps.Terms]], extents: Parts) -> Access:
    """`value` with an axis for each of the terms in `groups`, which has a list for each old one."""
    axes = sum(groups, [])
    if len(axes) == len(groups):
        return value, axes
    shape = [
        size if len(group) == 1 else maps.span(terms, extents)
        for group, size in zip(groups, value.type.shape)
        for terms in group
    ]
    numbers = iter(range(len(axes)))
    return views.build_expand(value, [[next(numbers) for _ in g] for g in groups], shape), axes
