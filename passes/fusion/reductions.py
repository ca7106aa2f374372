"""Sums, maxima and minima along any axes, as poolings that take in the ops before them.

No thread of a kernel sees another's sums, so a long reduction with few results runs in stages.
Each takes the outermost cells that are left, and neighbouring threads read neighbouring cells.
For a lone thread, which reads memory in order, each takes the innermost but for a few vectors.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import gcd, isqrt

from iree.compiler import ir
from iree.compiler.dialects import linalg, tensor

from padc.passes.fusion import fusion, roots
from padc.passes.fusion.epilogue import Apply, Expression, evaluate, is_storable, sides_of
from padc.passes.fusion.fusion import Digit, Trace, cells, flat, volume
from padc.passes.fusion.kernel_body import stored_type
from padc.passes.fusion.layout import Problem, argument
from padc.passes.fusion.streams import Streams, erase_upwards
from padc.passes.graph.totals import EXTREMES, SUMS, finish
from padc.passes.support import edit, maps, views
from padc.passes.support.kernel import REDUCE, loop_order
from padc.passes.support.views import View

LANES, RUN = 8, 64  # the cells that one of many threads loads at once, and that a lone one does
# The loads of one thread in one stage. The fewer they are, the less a sum is rounded too.
FEWEST_LOADS, SHORT_LOADS, MOST_LOADS = 32, 128, 256
LARGEST_PRIME = 2048  # A stage must divide an axis evenly.


@dataclass(frozen=True)
class Reduction:
    """`combiner` over a `term` of the cells that `reads` name."""

    combiner: type
    start: ir.Value
    term: Apply  # Its arguments are still to be traced.
    reads: Sequence[tuple[ir.Value, Sequence[Digit]]]
    digits: Sequence[Digit]
    kept: list[list[Digit]]  # for each axis of the result


def form(op: ir.OpView, streams: Streams) -> bool:
    """Replace `op` by kernels, if it is a large reduction.

    A pooling of one stage stays as it is. For a lone thread, so does any reduction of one stage.
    """
    threads = streams.threads
    is_product = maps.LOOPS in op.attributes and edit.users(op.regions[0].blocks[0].arguments[1])
    if not threads or is_product or not (traced := trace_operands(op, streams)):
        return False
    reduction, trace, term = traced
    kept, operands = flat(sum(reduction.kept, [])), sides_of(term)
    order = [trace.digits[axis] for axis in operands[0].storage_order()]
    if (maps.LOOPS in op.attributes or threads == 1) and is_last_stage(order, kept, threads):
        return False
    loads = min(max(volume(order) // (LANES * threads), FEWEST_LOADS), MOST_LOADS)
    reads = [(view.base, stored_digits(view, trace.digits)) for view in operands]
    stages = []
    with ir.InsertionPoint(op), op.location:
        while True:
            reduced = choose_stage(flat(order), kept, threads, loads)
            stages.append(build_stage(reduction, term, reads, flat(order), reduced))
            order = [digit for digit in flat(order) if digit not in reduced]
            if len(order) == len(kept):
                break
            reads, term = [(stages[-1].result, order)], View(stages[-1].result, [])
            left = volume(order) // volume(kept)
            loads = min(max(2 * isqrt(left), FEWEST_LOADS), SHORT_LOADS)
        totals = fusion.build_in_order(stages[-1].result, order, reduction.kept)
        op.results[0].replace_all_uses_with(finish(totals, op.results[0], None))
    erase_upwards(op)
    for stage in map(maps.Structured.read, stages):
        image, second = (argument(View.whole(value), axes) for value, axes in stage.inputs)
        weights = second if edit.has_uses(stage.body.arguments[1]) else None
        root = roots.Root(
            REDUCE, stage.op.result, stage.output[1], stage.extents, image, weights, stage
        )
        roots.form(root, streams.outliner)
    return True


def trace_operands(op: ir.OpView, streams: Streams) -> tuple[Reduction, Trace, Expression] | None:
    """The term, over at most two tensors in memory, of which the first has every digit."""
    reduction = read(op)
    if reduction is None or volume(reduction.digits) < streams.least:
        return None
    trace = Trace(op.operation.block, reduction.digits, shifts=False)
    arguments = trace.of(reduction.reads)
    if streams.store_shared(trace, arguments, None):
        return trace_operands(op, streams)
    term = replace(reduction.term, arguments=arguments)
    operands = sorted(sides_of(term), key=lambda view: -cells(view.base))
    if len(operands) > 2:
        stores = (streams.store(value) for value, _ in reduction.reads)
        return trace_operands(op, streams) if any(stores) else None
    if not operands or cells(operands[0].base) != volume(trace.digits):
        return None
    kinds = [edit.element_of(view.base.type) for view in operands]
    if not all(is_storable(kind) and stored_type(kind) == kind for kind in kinds):
        return None
    if not all(views.is_static(view.base) for view in operands):
        return None
    return reduction, trace, Apply(lambda *values: values[-1], [*operands, term])


def read(op: ir.OpView) -> Reduction | None:
    """`op`, if no windows of it overlap. The places of a maximum may be a result, if unused."""
    count, body = len(op.operands) - len(op.results), op.regions[0].blocks[0]
    if not op.results or not all(map(views.is_static, op.operands)):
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
    loops = {loop: [Digit(extent)] for loop, extent in extents.items()}
    used = [n for n in range(count) if edit.has_uses(body.arguments[n])]
    reads = [(op.operands[n], fusion.read_along(accesses[n], loops)) for n in used]
    output, digits = accesses[count], sum(loops.values(), [])
    if not maps.is_whole(output) or any(at is None for _, at in reads):
        return None
    if not all(maps.is_projection([{n: 1} for n in maps.loops_in(a)]) for _, a in accesses):
        return None
    kept = [sum((loops[loop] for loop in terms), []) for terms in output[1]]
    reduced = [digit for digit in flat(digits) if digit not in sum(kept, [])]
    if not reduced or any(is_rough(digit.extent) for digit in reduced):
        return None

    def term(*values: ir.Value) -> ir.Value:
        given = dict(zip(used, values))
        return edit.inline(body, [given.get(n) for n in range(count)], terms[0])

    known = [(value, at or []) for value, at in reads]
    return Reduction(type(combiner), start, Apply(term, []), known, digits, kept)


def is_rough(extent: int) -> bool:
    for factor in range(2, min(extent, LARGEST_PRIME) + 1):
        while extent % factor == 0:
            extent //= factor
    return extent > 1


def stored_digits(view: View, digits: Sequence[Digit]) -> list[Digit]:
    return [digits[axis] for axis in view.storage_order() if view.axes[axis].is_stored]


def is_last_stage(order: Sequence[Digit], kept: Sequence[Digit], threads: int) -> bool:
    """Whether threads that each finish some results would be many enough, or soon done."""
    lanes, busy, loads = gcd(order[-1].extent, LANES), volume(kept), volume(order) // volume(kept)
    busy, loads = (busy // lanes, loads) if order[-1] in kept else (busy, loads // lanes)
    return loads <= (MOST_LOADS if 2 * busy >= threads else SHORT_LOADS)


def choose_stage(order: list[Digit], kept: list[Digit], threads: int, loads: int) -> list[Digit]:
    """The digits that the next stage reduces, with up to `loads` trips. It splits them off."""
    left = [digit for digit in order if digit not in kept]
    if is_last_stage(order, kept, threads):
        return left
    taken: list[Digit] = []
    for digit in left if threads > 1 else reversed(left):
        # The innermost cells stay apart, as the lanes of vectors.
        lanes = gcd(digit.extent, LANES if threads > 1 else RUN) if digit is order[-1] else 1
        free = digit.extent // lanes
        trips = max(n for n in range(1, loads // volume(taken) + 1) if free % n == 0)
        if trips > 1:
            outer = 1 if threads > 1 else free // trips
            taken.append(digit.split(outer)[1].split(trips)[0])
    if taken:
        return taken
    trips = next(n for n in range(2, left[0].extent + 1) if left[0].extent % n == 0)
    return [left[0].split(trips)[0]]


def build_stage(
    reduction: Reduction,
    term: Expression,
    reads: Sequence[tuple[ir.Value, Sequence[Digit]]],
    order: list[Digit],
    reduced: list[Digit],
) -> linalg.GenericOp:
    """A contraction whose result has the digits of `order` that are not `reduced`."""
    names = {d: f"{'r' if d in reduced else 'p'}{number}" for number, d in enumerate(order)}
    kept = [digit for digit in order if digit not in reduced]
    trace = Trace(reads[0][0].owner, order)
    image, *rest, output = (
        argument(trace.stored(value, digits, ()), maps.identity(names.values()))
        for value, digits in [*reads, (reads[0][0], kept)]
    )
    problem = Problem({names[d]: d.extent for d in order}, image, None, rest, output)
    for outer, inner in pairwise(names.values()):
        problem = problem.joined(outer, inner) if outer[0] == inner[0] else problem
    inputs = [(views.build_reshape(x.base, x.shape), x.axes) for x in problem.inputs]
    if not rest:
        inputs.append((tensor.empty([], ir.F32Type.get()), []))
    start = reduction.start
    if reduction.combiner in SUMS:
        start = edit.zero(edit.sum_type(start.type))
    totals = linalg.fill(start, outs=[tensor.empty(problem.output.shape, start.type)])
    leaves: list[Expression] = [*sides_of(term)]

    def body(*values: ir.Value) -> ir.Value:
        cell = evaluate(term, lambda leaf: values[leaves.index(leaf)])
        return reduction.combiner(values[-1], edit.convert_float(cell, start.type)).result

    loops = sorted(problem.extents, key=loop_order)
    return maps.generic(loops, inputs, (totals, problem.output.axes), body)
