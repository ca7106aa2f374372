"""The mean and the variance of long rows, from one pass over them.

    %sum = sum(%x)
    %squares = sum((%x - %sum / n)^2)    ->    stages, each from (mean, variance) pairs to fewer

A thread takes the first element of its part as a shift `s`, and adds up `x - s` and `(x - s)^2`.
The part is short and has `s` in it, so little cancels, however large the mean is. A stage has one
accumulator, which holds a pair.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, math

from padc.passes.fusion import reductions
from padc.passes.fusion.dims import Dim, build_in_order, flat, volume
from padc.passes.fusion.expression import Accumulator, Apply, evaluate, operands_of
from padc.passes.fusion.fusible import HOST, erase_with_producers
from padc.passes.fusion.group import Root, fuse, is_reducing_generic
from padc.passes.fusion.kernel_body import build_map, unread_window
from padc.passes.fusion.layout import argument
from padc.passes.fusion.materialize import Materializer
from padc.passes.fusion.pairs import Pair, add_pairs, packed, pair_type, unpacked
from padc.passes.fusion.row_patterns import applied, row_reduction, unreshaped
from padc.passes.fusion.statistics import fuse_statistics, halves
from padc.passes.support import edit, maps, shapes, views
from padc.passes.support.dispatch import Outliner
from padc.passes.support.edit import f32
from padc.passes.support.kernel import REDUCE, loop_order
from padc.passes.support.symbolic import fixed
from padc.passes.support.views import View, num_elements


def sum_before(squares: ir.OpView) -> ir.OpView | None:
    """The sum of the rows, if `squares` adds up their squared distances from their means."""
    if not is_reducing_generic(squares) or not all(map(views.is_static, squares.operands)):
        return None
    terms, result = unreshaped(squares.operands[0]), squares.results[0]
    length = fixed(num_elements(terms) // num_elements(result))
    factors = applied(terms, arith.MulFOp, 1)
    is_square = factors and all(isinstance(x, ir.Value) for x in factors) and len(set(factors)) == 1
    difference = applied(factors[0], arith.SubFOp, length) if factors and is_square else None
    mean = applied(difference[1], arith.DivFOp, 1) if difference else None
    if not (difference and mean and isinstance(mean[1], float) and mean[1] == length):
        return None
    is_f32 = str(result.type.element_type) == "f32"
    if not is_f32 or row_reduction(result, arith.AddFOp, 0, terms, length) is None:
        return None
    return row_reduction(mean[0], arith.AddFOp, 0, difference[0], length)


@dataclass(frozen=True)
class Partials:
    """A tensor with `dims`, and how to `read` a mean and a variance from an element of it."""

    tensor: ir.Value
    dims: Sequence[Dim]
    read: Callable[[ir.Value], Pair]


def fuse_moments(total: ir.OpView, squares: ir.OpView, materializer: Materializer) -> bool:
    """Replace both reductions by a kernel for each stage."""
    policy, traced = materializer.policy, reductions.trace_operands(total, materializer)
    if traced is None or len(operands := operands_of(traced[2])) > 1:
        return False
    reduction, trace, term = traced
    order, kept = reductions.stored_dims(operands[0], trace.dims), flat(sum(reduction.kept, []))
    if reductions.indivisible(order, kept, policy):
        return False

    if edit.element_bytes(operands[0].base.type.element_type) > 2:
        policy = replace(policy, reduction_team=1)  # Longer parts would cancel too much for f32.

    def first(element: ir.Value) -> Pair:
        return evaluate([term], lambda _: element)[0], f32(-0.0)

    partials, length = Partials(operands[0].base, order, first), volume(order) // volume(kept)
    loads, stages = reductions.first_loads(order, policy), []
    with ir.InsertionPoint(total), total.location:
        while True:
            reduced = reductions.choose_stage(flat(partials.dims), kept, policy, loads)
            left = [dim for dim in flat(partials.dims) if dim not in reduced]
            if len(left) == len(kept):
                break
            stages.append(build_stage(partials, reduced, packed))
            partials = Partials(stages[-1].result, left, unpacked)
            loads = reductions.later_loads(left, kept, policy)
        stages.append(build_stage(partials, reduced, partial(as_sums, fixed(length))))
        for op, totals in zip((total, squares), halves(stages[-1].result)):
            value = build_in_order(totals, left, reduction.kept)
            op.results[0].replace_all_uses_with(
                views.build_reshape(value, op.results[0].type.shape)
            )
    for stage in stages:
        stage.outline(fuse_statistics if stage is stages[-1] else fuse, materializer.outliner)
    for op in (squares, total):  # The first stage has read `term` from their producers until now.
        erase_with_producers(op)
    return True


def as_sums(length: int, *moments: ir.Value) -> ir.Value:
    """The pair of sums that the `moments` of so many elements are the means of."""
    return packed(*(arith.mulf(moment, f32(length)) for moment in moments))


@dataclass(frozen=True)
class Stage:
    """Its `result` is a placeholder, until `outline` replaces that by a dispatch."""

    result: ir.Value
    deviations: linalg.GenericOp  # the prologue
    sums: linalg.GenericOp
    root: Callable[[ir.Value], Root]  # from the tensor that it reads

    def outline(self, form: Callable[[Root, Outliner], None], outliner: Outliner) -> None:
        form(self.root(unreshaped(self.deviations.inputs[0])), outliner)
        for op in (self.sums, self.deviations):
            erase_with_producers(op)


def build_stage(partials: Partials, reduced: list[Dim], finish: Callable[..., ir.Value]) -> Stage:
    """Reduce the dims `reduced`. `finish` makes a result from a mean and a variance."""
    order, count = flat(partials.dims), fixed(volume(reduced))
    names = {dim: f"{'r' if dim in reduced else 'p'}{n}" for n, dim in enumerate(order)}
    kept = [dim for dim in order if dim not in reduced]
    extents = {names[dim]: dim.extent for dim in sorted(order, key=lambda d: loop_order(names[d]))}
    along, written = maps.identity(names.values()), maps.identity(names[dim] for dim in kept)

    def shift_of(first: ir.Value) -> ir.Value:
        mean, _ = partials.read(first)
        is_finite = arith.cmpf(arith.CmpFPredicate.OLT, math.absf(mean), f32(inf))
        return arith.select(is_finite, mean, f32(0))

    def deviation(element: ir.Value, first: ir.Value, _: ir.Value) -> ir.Value:
        mean, variance = partials.read(element)
        distance = arith.subf(mean, shift_of(first))
        return packed(distance, math.fma(distance, distance, variance))

    def accumulate(pair: ir.Value, _: ir.Value, before: ir.Value) -> ir.Value:
        return add_pairs(before, pair).result

    def moments(sums: ir.Value, first: ir.Value) -> ir.Value:
        distance, square = (arith.mulf(total, f32(1 / count)) for total in unpacked(sums))
        variance = arith.maximumf(math.fma(arith.negf(distance), distance, square), f32(0))
        return finish(arith.addf(shift_of(first), distance), variance)

    whole = views.build_reshape(partials.tensor, [dim.extent for dim in order])
    i64 = pair_type()
    deviations = build_map([(whole, along)] * 2, i64, deviation)
    deviations.owner.attributes[HOST] = ir.UnitAttr.get()  # The stage before must not absorb it.
    shape = [dim.extent for dim in kept]
    start = linalg.fill(edit.zero(i64), outs=[shapes.empty(shape, i64)])
    taps = unread_window({names[dim]: fixed(dim.extent) for dim in order if dim in reduced})
    sums = maps.generic(list(extents), [(deviations, along), taps], (start, written), accumulate)
    result = shapes.empty(shape, i64)

    axes = dict(zip(order, View.whole(whole).axes))

    def root(tensor: ir.Value) -> Root:
        view = View(tensor, list(axes.values()))
        # The reduced axes come last and have no loop, so they stay at their first element.
        firsts = View(tensor, [axes[dim] for dim in [*kept, *reduced]])
        image, shift = argument(view, along), argument(firsts, written)
        stage, prologue = maps.Structured.read(sums), deviations.owner.regions[0].blocks[0]
        epilogue = Apply(moments, [Accumulator(), firsts])
        return Root(
            REDUCE, result, written, extents, image, None, stage, prologue, [shift], epilogue
        )

    return Stage(result, deviations.owner, sums, root)
