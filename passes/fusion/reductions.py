"""Sums, maxima and minima along any axes become poolings that absorb their producers.

Producers that read further tensors, as a variance reads its mean, become the kernel's prologue.
No worker of a kernel sees another's accumulators, so a long reduction with few results runs in
stages. Each stage is a kernel that reduces some of the dims, and stores partial results.

A dim that does not divide well is reduced in windows, the last filled up with the reduction's
neutral element.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import gcd, isqrt

from iree.compiler import ir
from iree.compiler.dialects import linalg

from padc.passes.fusion.dims import Dim, build_in_order, flat, operand_dims, volume
from padc.passes.fusion.expression import Apply, Expression, operands_of
from padc.passes.fusion.fusible import erase_with_producers, is_storable
from padc.passes.fusion.group import fuse
from padc.passes.fusion.kernel_body import stored_type
from padc.passes.fusion.materialize import Materializer, is_strided, narrowest_source
from padc.passes.fusion.open_reductions import fuse_open_reduction
from padc.passes.fusion.pairs import add_pairs, packed
from padc.passes.fusion.policy import FusionPolicy
from padc.passes.fusion.producers import Trace
from padc.passes.fusion.reduction_stages import (
    FEWEST_LOADS,
    MOST_LOADS,
    SHORT_LOADS,
    Reads,
    Reduction,
    build_stage,
    stage_root,
)
from padc.passes.graph.totals import EXTREMES, PARTS, SUMS, finish
from padc.passes.support import edit, maps, shapes
from padc.passes.support.kernel import ceil_div
from padc.passes.support.symbolic import fixed, is_open
from padc.passes.support.views import View, is_static, num_elements

LOAD_LANES = 8  # the elements that one load is taken to bring
FIRST_TEAM = 4  # Before the last stage, more threads to a result would read too short rows.
FEW_ELEMENTS = 1 << 19  # So many are read in no time even in the short rows of a large team.
# A stage divides an axis evenly, unless that has a prime factor larger than this: for a core that
# reads in order, and for a GPU's thread, which would wait for one load after the other.
LARGEST_PRIME, LARGEST_PRIME_OF_THREADS = 2048, 64


class ViewTrace(Trace):
    """Looks through the ops that rearrange a tensor, and through no others."""

    def absorbs(self, op: maps.Structured, at: Sequence[Dim]) -> bool:
        return False


def fuse_reduction(op: ir.OpView, materializer: Materializer) -> bool:
    """Replace `op` by a kernel for each stage, if it is a large reduction."""
    policy, is_contraction = materializer.policy, maps.LOOPS in op.attributes
    is_product = is_contraction and edit.has_uses(op.regions[0].blocks[0].arguments[1])
    traced = policy.reduction_threads and not is_product and trace_operands(op, materializer)
    if not traced:
        return False
    reduction, trace, term = traced
    kept, reads = flat(sum(reduction.kept, [])), reads_of(term, trace)
    order = [trace.dims[axis] for axis in operands_of(term)[0].storage_order()]
    if any(is_open(dim.extent) for dim in order if dim not in kept):
        return fuse_open_reduction(op, reduction, term, reads, order, materializer)
    if indivisible(order, kept, policy) and (is_contraction or policy.reduce_innermost_first):
        return False
    wants_single_stage = (
        policy.single_stage_reductions and not is_contraction
    ) or PARTS in op.attributes
    if is_last_stage(order, kept, replace(policy, reduction_team=1)) and not wants_single_stage:
        return False
    with ir.InsertionPoint(op), op.location:
        stages, order = build_stages(reduction, term, reads, policy)
        op.results[0].replace_all_uses_with(as_result(stages[-1].result, order, reduction, op))
    erase_with_producers(op)
    for stage in stages:
        fuse(stage_root(stage), materializer.outliner)
    return True


def reads_of(term: Expression, trace: Trace) -> Reads:
    return [(view.base, stored_dims(view, trace.dims)) for view in operands_of(term)]


def build_stages(
    reduction: Reduction, term: Expression, reads: Reads, policy: FusionPolicy
) -> tuple[list[linalg.GenericOp], list[Dim]]:
    """The stages, and the order in which the last stores the kept dims."""
    kept, order = flat(sum(reduction.kept, [])), list(reads[0][1])
    loads, stages = first_loads(order, policy), []
    while True:
        if dim := indivisible(order, kept, policy):
            window = min(loads, SHORT_LOADS, fixed(dim.extent) // 2) // FEWEST_LOADS * FEWEST_LOADS
            stages.append(build_stage(reduction, term, reads, flat(order), [dim], window))
            windows = Dim(ceil_div(fixed(dim.extent), window))
            order = [windows if each is dim else each for each in flat(order)]
        else:
            reduced = choose_stage(flat(order), kept, policy, loads)
            is_filter = has_transposed_factor(reads, policy)
            stages.append(
                build_stage(reduction, term, reads, flat(order), reduced, has_filter=is_filter)
            )
            order = [dim for dim in flat(order) if dim not in reduced]
        if len(order) == len(kept):
            return stages, order
        partials = stages[-1].result
        reads, term, loads = (
            [(partials, order)],
            View(partials, []),
            later_loads(order, kept, policy),
        )


def as_result(totals: ir.Value, order: list[Dim], reduction: Reduction, op: ir.OpView) -> ir.Value:
    """`totals`, which has its dims in `order`, in the shape and type of the result of `op`."""
    return finish(build_in_order(totals, order, reduction.kept), op.results[0], None)


def first_loads(order: Sequence[Dim], policy: FusionPolicy) -> int:
    """The most loads for a result of the first stage, which must keep the threads busy."""
    each = volume(order) // (LOAD_LANES * policy.reduction_threads)
    team = min(policy.reduction_team, FIRST_TEAM)
    return fixed(min(max(each * team, FEWEST_LOADS), MOST_LOADS * team))


def later_loads(order: Sequence[Dim], kept: Sequence[Dim], policy: FusionPolicy) -> int:
    loads = min(max(2 * isqrt(fixed(volume(order) // volume(kept))), FEWEST_LOADS), SHORT_LOADS)
    return loads * min(policy.reduction_team, FIRST_TEAM)


def indivisible(order: Sequence[Dim], kept: Sequence[Dim], policy: FusionPolicy) -> Dim | None:
    """A reduced dim that no stage could divide evenly."""
    largest = LARGEST_PRIME if policy.reduce_innermost_first else LARGEST_PRIME_OF_THREADS
    reduced = (dim for dim in flat(order) if dim not in kept)
    return next((dim for dim in reduced if has_prime_factor_over(largest, fixed(dim.extent))), None)


def trace_operands(
    op: ir.OpView,
    materializer: Materializer,
    partner: ir.OpView | None = None,
    *,
    absorbs_arithmetic: bool = True,
) -> tuple[Reduction, Trace, Expression] | None:
    """`op` with its term over tensors in memory, the first of which has every dim.

    With a `partner`, which must sum a tensor of the same shape, the term is the pair of theirs.
    """
    reduction, again = read(op), partial(trace_operands, op, materializer, partner)
    if reduction is None:
        return None
    if not (PARTS in op.attributes or materializer.policy.is_large(volume(reduction.dims))):
        return None
    if not all(map(materializer.policy.takes, op.operands)):
        return None
    consumers = [op, partner] if partner else [op]
    if partner:
        reads = [(each.operands[0], reduction.reads[0][1]) for each in consumers]
        reduction = replace(reduction, combiner=add_pairs, term=Apply(packed, []), reads=reads)
    trace = (Trace if absorbs_arithmetic else ViewTrace)(op.operation.block, reduction.dims)
    arguments = trace.of(*reduction.reads)
    if materializer.materialize_producer(
        trace, arguments, *(each.results[0] for each in consumers)
    ):
        return again()
    term = replace(reduction.term, arguments=arguments)
    operands = sorted(operands_of(term), key=lambda view: -num_elements(view.base))
    fits = len(operands) <= 1 + materializer.policy.prologue_inputs
    kinds = [edit.element_of(view.base.type) for view in operands]
    is_loadable = all(is_storable(kind) and stored_type(kind) == kind for kind in kinds)
    stored = [(view.base, stored_dims(view, trace.dims)) for view in operands]
    is_read = has_transposed_factor(stored, materializer.policy) and not partner
    if not (fits and is_loadable) or not is_read and is_better_stored(trace, consumers, operands):
        if any(materializer.materialize(narrowest_source(value)) for value, _ in reduction.reads):
            return again()
        if absorbs_arithmetic:  # IREE computes the terms.
            return again(absorbs_arithmetic=False)
        if not fits:
            return None
    if not operands or num_elements(operands[0].base) != volume(trace.dims):
        return None
    if not is_loadable or not all(materializer.policy.takes(view.base) for view in operands):
        return None
    return reduction, trace, Apply(lambda *values: values[-1], [*operands, term])


def has_transposed_factor(reads: Reads, policy: FusionPolicy) -> bool:
    """Whether `reads` are two whole tensors of f32 whose innermost dims differ."""
    if not policy.transposed_factors or len(reads) != 2:
        return False
    first, second = (flat(dims) for _, dims in reads)
    is_plain = all(is_static(x) and str(x.type.element_type) == "f32" for x, _ in reads)
    return is_plain and set(first) == set(second) and first[-1:] != second[-1:]


def is_better_stored(trace: Trace, consumers: list[ir.OpView], operands: Sequence[View]) -> bool:
    """Whether a prologue on `operands` would transpose one, or repeat much of another op's work."""
    if len(operands) < 2:
        return False
    innermost = trace.dims[operands[0].storage_order()[-1]]
    inside = {*consumers, *(value.owner for value, _ in trace.fused)}
    return any(is_strided(view, trace, innermost) for view in operands[1:]) or any(
        len(operands_of(expression)) > 2 and not inside.issuperset(edit.users(value))
        for (value, _), expression in trace.fused.items()
    )


def read(op: ir.OpView) -> Reduction | None:
    """`op` as a reduction, if its windows do not overlap. It may have an unused argmax result."""
    count, body = len(op.operands) - len(op.results), op.regions[0].blocks[0]
    if not op.results or not all(map(shapes.is_known, op.operands)):
        return None
    combiner, total = edit.yielded(body).owner, body.arguments[count]
    start = edit.constant_fill(op.operands[count])
    if not isinstance(combiner, SUMS + EXTREMES) or start is None or not is_storable(start.type):
        return None
    terms = [value for value in combiner.operands if value != total]
    if len(terms) != 1 or (isinstance(combiner, SUMS) and not edit.is_zero(start)):
        return None
    if len(op.results) == 1:
        is_plain = edit.is_scalar_code(body) and len(list(total.uses)) == 1
    else:
        is_plain = terms[0] in list(body.arguments)[:count]
        is_plain &= not any(edit.users(result) for result in list(op.results)[1:])
    if not is_plain or stored_type(start.type) != start.type:
        return None
    affine = [attribute.value for attribute in linalg.get_indexing_maps(op)]
    numbers = range(affine[0].n_dims)
    axes = [[maps.read_terms(e, numbers) for e in each.results] for each in affine]
    if any(None in each for each in axes):
        return None
    accesses = [(x, [terms or {} for terms in each]) for x, each in zip(op.operands, axes)]
    extents = maps.Structured(op, numbers, accesses[:-1], accesses[-1]).extents
    loops = {loop: [Dim(extent)] for loop, extent in extents.items()}
    used = [n for n in range(count) if edit.has_uses(body.arguments[n])]
    reads = [(op.operands[n], operand_dims(accesses[n], loops)) for n in used]
    output, dims = accesses[count], sum(loops.values(), [])
    if not maps.is_whole(output) or any(at is None for _, at in reads):
        return None
    if not all(maps.is_projection([{n: 1} for n in maps.loops_in(a)]) for _, a in accesses):
        return None
    kept = [sum((loops[loop] for loop in terms), []) for terms in output[1]]
    reduced = [dim for dim in flat(dims) if dim not in sum(kept, [])]
    if not reduced:
        return None

    def term(*values: ir.Value) -> ir.Value:
        given = dict(zip(used, values))
        return edit.inline(body, [given.get(n) for n in range(count)], terms[0])

    joins_kept = PARTS not in op.attributes
    known = [(value, at or []) for value, at in reads]
    return Reduction(type(combiner), start, Apply(term, []), known, dims, kept, joins_kept)


def has_prime_factor_over(most: int, extent: int) -> bool:
    for factor in range(2, min(extent, most) + 1):
        while extent % factor == 0:
            extent //= factor
    return extent > 1


def stored_dims(view: View, dims: Sequence[Dim]) -> list[Dim]:
    return [dims[axis] for axis in view.storage_order() if view.axes[axis].is_stored]


def is_last_stage(order: Sequence[Dim], kept: Sequence[Dim], policy: FusionPolicy) -> bool:
    """Whether one stage can finish the reduction: it keeps enough threads busy, or is short."""
    lanes = LOAD_LANES if is_open(order[-1].extent) else gcd(fixed(order[-1].extent), LOAD_LANES)
    busy, loads = volume(kept), volume(order) // volume(kept)
    busy, loads = (busy // lanes, loads) if order[-1] in kept else (busy, loads // lanes)
    alone = MOST_LOADS if 2 * busy >= policy.reduction_threads else SHORT_LOADS
    team = policy.reduction_team if volume(order) <= FEW_ELEMENTS else FIRST_TEAM
    return loads <= max(alone, SHORT_LOADS * min(team, policy.reduction_team))


def choose_stage(order: list[Dim], kept: list[Dim], policy: FusionPolicy, loads: int) -> list[Dim]:
    """Split off and return the dims that the next stage reduces, in up to `loads` iterations."""
    left = [dim for dim in order if dim not in kept]
    if is_last_stage(order, kept, policy):
        return left
    taken: list[Dim] = []
    for dim in reversed(left) if policy.reduce_innermost_first else left:
        lanes = gcd(fixed(dim.extent), policy.accumulator_lanes) if dim is order[-1] else 1
        free, most = fixed(dim.extent // lanes), fixed(loads // volume(taken))
        iterations = max(n for n in range(1, most + 1) if free % n == 0)
        if iterations > 1:
            outer = free // iterations if policy.reduce_innermost_first else 1
            taken.append(dim.split(outer)[1].split(iterations)[0])
    if taken:
        return taken
    extent = fixed(left[0].extent)
    iterations = next(n for n in range(2, extent + 1) if extent % n == 0)
    return [left[0].split(iterations)[0]]
