"""Sums, maxima and minima along any axes become poolings that absorb their producers.

Producers that read further tensors, as a variance reads its mean, become the kernel's prologue.
No thread of a kernel sees another's accumulators, so a long reduction with few results runs in
stages. Each stage is a kernel that reduces some of the dims, and stores partial results.

A dim that does not divide well is reduced in windows, the last filled up with the reduction's neutral
element. So are open dims. The number of stages cannot follow their size, so IREE does the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import gcd, isqrt

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg

from padc.dialects import dma
from padc.dialects.kernel import Role
from padc.passes.fusion.dims import Dim, build_in_order, flat, operand_dims, volume
from padc.passes.fusion.expression import Apply, Expression, evaluate, operands_of
from padc.passes.fusion.fusible import HOST, erase_with_producers, is_storable
from padc.passes.fusion.group import Root, fuse
from padc.passes.fusion.kernel_body import build_map, stored_type, unread_window
from padc.passes.fusion.layout import Problem, argument
from padc.passes.fusion.materialize import Materializer, is_strided
from padc.passes.fusion.policy import FusionPolicy
from padc.passes.fusion.producers import Trace
from padc.passes.graph.totals import EXTREMES, SUMS, finish
from padc.passes.support import edit, maps, pads, shapes, views
from padc.passes.support.kernel import REDUCE, ceil_div, loop_order
from padc.passes.support.symbolic import fixed, is_open
from padc.passes.support.views import View, num_elements

LOAD_LANES = 8  # the elements that one load is taken to bring
# The loads of one thread in one stage. The fewer they are, the less a sum is rounded too.
FEWEST_LOADS, SHORT_LOADS, MOST_LOADS = 32, 128, 256
# A stage divides an axis evenly, unless that has a prime factor larger than this: for a core that
# reads in order, and for a GPU's thread, which would wait for one load after the other.
LARGEST_PRIME, LARGEST_PRIME_OF_THREADS = 2048, 64

PROLOGUE = "padc.prologue"  # on a generic in host code: it belongs to the stage that reads it

Reads = Sequence[tuple[ir.Value, Sequence[Dim]]]


@dataclass(frozen=True)
class Reduction:
    """`combiner` over a `term` of the tensors that `reads` names, each with its dims."""

    combiner: type
    start: ir.Value
    term: Apply  # Its arguments are still to be traced.
    reads: Reads
    dims: Sequence[Dim]
    kept: list[list[Dim]]  # for each axis of the result


class ViewTrace(Trace):
    """Looks through the ops that rearrange a tensor, and through no others."""

    def absorbs(self, op: maps.Structured, at: Sequence[Dim]) -> bool:
        return False


def fuse_reduction(op: ir.OpView, materializer: Materializer) -> bool:
    """Replace `op` by a kernel for each stage, if it is a large reduction."""
    policy, threads = materializer.policy, materializer.policy.reduction_threads
    is_contraction = maps.LOOPS in op.attributes
    is_product = is_contraction and edit.has_uses(op.regions[0].blocks[0].arguments[1])
    if not threads or is_product or not (traced := trace_operands(op, materializer)):
        return False
    reduction, trace, term = traced
    kept, operands = flat(sum(reduction.kept, [])), operands_of(term)
    order = [trace.dims[axis] for axis in operands[0].storage_order()]
    reads = [(view.base, stored_dims(view, trace.dims)) for view in operands]
    if any(is_open(dim.extent) for dim in order if dim not in kept):
        return fuse_open_reduction(op, reduction, term, reads, order, materializer)
    if indivisible(order, kept, policy) and (is_contraction or policy.reduce_innermost_first):
        return False
    wants_single_stage = policy.single_stage_reductions and not is_contraction
    if is_last_stage(order, kept, threads) and not wants_single_stage:
        return False
    loads = first_loads(order, policy)
    stages = []
    with ir.InsertionPoint(op), op.location:
        while True:
            if dim := indivisible(order, kept, policy):
                window = (
                    min(loads, SHORT_LOADS, fixed(dim.extent) // 2) // FEWEST_LOADS * FEWEST_LOADS
                )
                stages.append(build_stage(reduction, term, reads, flat(order), [dim], window))
                windows = Dim(ceil_div(fixed(dim.extent), window))
                order = [windows if each is dim else each for each in flat(order)]
            else:
                reduced = choose_stage(flat(order), kept, policy, loads)
                stages.append(build_stage(reduction, term, reads, flat(order), reduced))
                order = [dim for dim in flat(order) if dim not in reduced]
            partials = stages[-1].result
            if len(order) == len(kept):
                break
            reads, term = [(partials, order)], View(partials, [])
            loads = later_loads(order, kept)
        partials = build_in_order(partials, order, reduction.kept)
        op.results[0].replace_all_uses_with(finish(partials, op.results[0], None))
    erase_with_producers(op)
    for stage in stages:
        fuse(stage_root(stage), materializer.outliner)
    return True


def first_loads(order: Sequence[Dim], policy: FusionPolicy) -> int:
    """The most loads of a thread in the first stage, which must keep the threads busy."""
    each = volume(order) // (LOAD_LANES * policy.reduction_threads)
    return fixed(min(max(each, FEWEST_LOADS), MOST_LOADS))


def later_loads(order: Sequence[Dim], kept: Sequence[Dim]) -> int:
    return min(max(2 * isqrt(fixed(volume(order) // volume(kept))), FEWEST_LOADS), SHORT_LOADS)


def indivisible(order: Sequence[Dim], kept: Sequence[Dim], policy: FusionPolicy) -> Dim | None:
    """A reduced dim that no stage could divide evenly."""
    largest = LARGEST_PRIME if policy.reduce_innermost_first else LARGEST_PRIME_OF_THREADS
    reduced = (dim for dim in flat(order) if dim not in kept)
    return next((dim for dim in reduced if has_prime_factor_over(largest, fixed(dim.extent))), None)


def fuse_open_reduction(
    op: ir.OpView,
    reduction: Reduction,
    term: Expression,
    reads: Reads,
    order: list[Dim],
    materializer: Materializer,
) -> bool:
    """Reduce windows of the innermost open dims in a kernel, unless those are innermost of all."""
    kept = flat(sum(reduction.kept, []))
    run = innermost_open_run(order, kept, reads)
    if run[-1] is order[-1] or maps.LOOPS in op.attributes:
        return False
    window = min(max(shapes.likely(volume(run)), FEWEST_LOADS), SHORT_LOADS)
    windows = Dim((volume(run) + window - 1) // window)
    left = [windows if dim is run[0] else dim for dim in order if dim not in run[1:]]
    with ir.InsertionPoint(op), op.location:
        stage = build_stage(reduction, term, reads, order, run, window)
        partials = views.build_reshape(stage.result, [dim.extent for dim in left])
        totals = build_totals(reduction, partials, left, edit.constant_fill(stage.outputs[0]))
        op.results[0].replace_all_uses_with(finish(totals, op.results[0], None))
    erase_with_producers(op)
    fuse(stage_root(stage), materializer.outliner)
    return True


def innermost_open_run(order: list[Dim], kept: list[Dim], reads: Reads) -> list[Dim]:
    """The last open dim that is reduced, and those before it that every operand joins to it."""

    def precedes(outer: Dim, inner: Dim) -> bool:
        return all(
            (outer, inner) in pairwise(dims) or not {outer, inner} & set(dims) for _, dims in reads
        )

    run: list[Dim] = []
    for dim in reversed([dim for dim in order if is_open(dim.extent) and dim not in kept]):
        if run and not precedes(dim, run[0]):
            break
        run.insert(0, dim)
    return run


def build_totals(
    reduction: Reduction, partials: ir.Value, dims: list[Dim], start: ir.Value
) -> ir.Value:
    """Combine `partials`, which has `dims`, into the reduction's result.

    A sum is kept in f64, which takes any number of f32 terms with no further stages.
    """
    if reduction.combiner is arith.AddFOp:
        start = edit.zero(ir.F64Type.get())
    kept = flat(sum(reduction.kept, []))
    initial = linalg.fill(start, outs=[shapes.empty([dim.extent for dim in kept], start.type)])
    loops = range(len(dims))
    totals = maps.generic(
        loops,
        [(partials, maps.identity(loops))],
        (initial, maps.identity(map(dims.index, kept))),
        lambda partial, total: (
            reduction.combiner(total, edit.convert_float(partial, total.type)).result
        ),
    )
    return build_in_order(totals.result, kept, reduction.kept)


def trace_operands(
    op: ir.OpView, materializer: Materializer, *, absorbs_arithmetic: bool = True
) -> tuple[Reduction, Trace, Expression] | None:
    """`op` with its term over tensors in memory, the first of which has every dim."""
    reduction = read(op)
    if reduction is None or not materializer.policy.is_large(volume(reduction.dims)):
        return None
    if not all(map(materializer.policy.takes, op.operands)):
        return None
    trace = (Trace if absorbs_arithmetic else ViewTrace)(op.operation.block, reduction.dims)
    arguments = trace.of(*reduction.reads)
    if materializer.materialize_producer(trace, arguments, op.results[0]):
        return trace_operands(op, materializer)
    term = replace(reduction.term, arguments=arguments)
    operands = sorted(operands_of(term), key=lambda view: -num_elements(view.base))
    fits = len(operands) <= 1 + materializer.policy.prologue_inputs
    if not fits or is_better_stored(trace, op, operands):
        if any(materializer.materialize(value) for value, _ in reduction.reads):
            return trace_operands(op, materializer)
        if absorbs_arithmetic:  # IREE computes the terms.
            return trace_operands(op, materializer, absorbs_arithmetic=False)
        if not fits:
            return None
    if not operands or num_elements(operands[0].base) != volume(trace.dims):
        return None
    kinds = [edit.element_of(view.base.type) for view in operands]
    if not all(is_storable(kind) and stored_type(kind) == kind for kind in kinds):
        return None
    if not all(materializer.policy.takes(view.base) for view in operands):
        return None
    return reduction, trace, Apply(lambda *values: values[-1], [*operands, term])


def is_better_stored(trace: Trace, reduction: ir.OpView, operands: Sequence[View]) -> bool:
    """Whether a prologue on `operands` would transpose one, or repeat much of another op's work."""
    if len(operands) < 2:
        return False
    innermost = trace.dims[operands[0].storage_order()[-1]]
    inside = {reduction, *(value.owner for value, _ in trace.fused)}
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

    known = [(value, at or []) for value, at in reads]
    return Reduction(type(combiner), start, Apply(term, []), known, dims, kept)


def has_prime_factor_over(most: int, extent: int) -> bool:
    for factor in range(2, min(extent, most) + 1):
        while extent % factor == 0:
            extent //= factor
    return extent > 1


def stored_dims(view: View, dims: Sequence[Dim]) -> list[Dim]:
    return [dims[axis] for axis in view.storage_order() if view.axes[axis].is_stored]


def is_last_stage(order: Sequence[Dim], kept: Sequence[Dim], threads: int) -> bool:
    """Whether one stage can finish the reduction: it keeps enough threads busy, or is short."""
    lanes = LOAD_LANES if is_open(order[-1].extent) else gcd(fixed(order[-1].extent), LOAD_LANES)
    busy, loads = volume(kept), volume(order) // volume(kept)
    busy, loads = (busy // lanes, loads) if order[-1] in kept else (busy, loads // lanes)
    return loads <= (MOST_LOADS if 2 * busy >= threads else SHORT_LOADS)


def choose_stage(order: list[Dim], kept: list[Dim], policy: FusionPolicy, loads: int) -> list[Dim]:
    """Split off and return the dims that the next stage reduces, in up to `loads` iterations."""
    left = [dim for dim in order if dim not in kept]
    if is_last_stage(order, kept, policy.reduction_threads):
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


def build_stage(
    reduction: Reduction,
    term: Expression,
    reads: Reads,
    order: list[Dim],
    reduced: list[Dim],
    window: int = 0,
) -> linalg.GenericOp:
    """Build a pooling whose result has the dims of `order` that are not `reduced`.

    With a `window`, it reduces only so many elements at a time, and has an axis for the windows.
    """
    names = {d: f"{'r' if d in reduced else 'p'}{number}" for number, d in enumerate(order)}
    kept = [dim for dim in order if dim not in reduced]
    trace = Trace(reads[0][0].owner, order)
    image, *rest, output = (
        argument(trace.view(value, dims), maps.identity(names.values()))
        for value, dims in [*reads, (reads[0][0], kept)]
    )
    problem = Problem({names[d]: d.extent for d in order}, image, None, [], [output], rest)
    for outer, inner in pairwise(names.values()):
        problem = problem.joined(outer, inner) if outer[0] == inner[0] else problem
    inputs = [(views.build_reshape(x.base, x.shape), x.axes) for x in problem.inputs]
    start = reduction.start
    if reduction.combiner in SUMS:
        start = edit.zero(edit.accumulator_type(start.type))
    leaves: list[Expression] = [*operands_of(term)]

    def compute_term(*elements: ir.Value) -> ir.Value:
        [element] = evaluate([term], lambda leaf: elements[leaves.index(leaf)])
        return edit.convert_float(element, start.type)

    def accumulate(element: ir.Value, _: ir.Value, total: ir.Value) -> ir.Value:
        return reduction.combiner(total, element if has_prologue else compute_term(element)).result

    # A function of the image alone stays in the reduction, so a tile holds the narrow elements.
    is_as_stored = isinstance(term, View) and image.base.type.element_type == start.type
    has_prologue = bool(rest or (window and not is_as_stored))
    terms = build_map(inputs, start.type, compute_term) if has_prologue else inputs[0][0]
    if has_prologue:  # The first mark keeps the stage before from absorbing it.
        terms.owner.attributes[HOST] = terms.owner.attributes[PROLOGUE] = ir.UnitAttr.get()
    image_access, extents, taps = (terms, problem.image.axes), dict(problem.extents), {}
    if window:
        (tap,) = Role.TAP.among(extents)
        pixel, taps = f"p{tap[1:]}", {tap: window}
        extents |= {pixel: (extents[tap] + window - 1) // window, **taps}
        image_access = in_windows(image_access, pixel, tap, window, start)
    loops = sorted(extents, key=loop_order)
    pixels = Role.PIXEL.among(loops)
    partials = linalg.fill(start, outs=[shapes.empty([extents[n] for n in pixels], start.type)])
    operands = [image_access, unread_window(taps)]
    return maps.generic(loops, operands, (partials, maps.identity(pixels)), accumulate)


def in_windows(image: maps.Access, pixel: str, tap: str, size: int, fill: ir.Value) -> maps.Access:
    """`image`, with its axis for `tap` read in windows of `size`, and padded to hold the last."""
    value, axes = image
    high = [(size - 1) * (tap in terms) for terms in axes]
    padded = pads.build_pad(value, dma.Padding([0] * len(high), high, dma.Mode.CONSTANT, fill))
    return padded, [{pixel: size, tap: 1} if tap in terms else terms for terms in axes]


def stage_root(stage: linalg.GenericOp) -> Root:
    op = maps.Structured.read(stage)
    terms, axes = op.inputs[0]
    pad = pads.read_pad(terms.owner) if not maps.is_projection(axes) else None
    terms = pad.source if pad else terms
    prologue, inputs = None, [(terms, axes)]
    if isinstance(terms.owner, linalg.GenericOp) and PROLOGUE in terms.owner.attributes:
        del terms.owner.attributes[HOST]
        numbered = maps.Structured.read(terms.owner)  # Its loops number the axes of its result.
        prologue = numbered.body
        inputs = [(x, [axes[n] for n in maps.loops_in(along)]) for x, along in numbered.inputs]
    image, *further = (argument(View.whole(value), along) for value, along in inputs)
    if pad and (padded := View.whole(image.base).pad(pad.padding)):
        image = argument(padded, axes)
    return Root(REDUCE, stage.result, op.output[1], op.extents, image, None, op, prologue, further)
