"""Reductions along open dims.

The first stage reduces windows of them. The number of stages cannot follow their size, so the last
takes however many partial results are left: as a kernel if the policy has `open_taps`, or else as
host code for IREE.
"""

from dataclasses import replace
from itertools import pairwise

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg

from padc.passes.fusion.dims import Dim, build_in_order, flat, volume
from padc.passes.fusion.expression import Expression
from padc.passes.fusion.fusible import erase_with_producers
from padc.passes.fusion.group import fuse
from padc.passes.fusion.materialize import Materializer
from padc.passes.fusion.reduction_stages import (
    FEWEST_LOADS,
    SHORT_LOADS,
    Reads,
    Reduction,
    build_stage,
    stage_root,
)
from padc.passes.graph.totals import finish
from padc.passes.support import edit, maps, shapes, views
from padc.passes.support.symbolic import is_open
from padc.passes.support.views import View


def fuse_open_reduction(
    op: ir.OpView,
    reduction: Reduction,
    term: Expression,
    reads: Reads,
    order: list[Dim],
    materializer: Materializer,
) -> bool:
    """Replace `op` by stages, unless IREE, which would do the last one, is as good at the first."""
    kept, has_open_taps = flat(sum(reduction.kept, [])), materializer.policy.open_taps
    run: list[Dim] | None = innermost_open_run(order, kept, reads)
    if maps.LOOPS in op.attributes or (not has_open_taps and run and run[-1] is order[-1]):
        return False
    stages = []
    with ir.InsertionPoint(op), op.location:
        while run:
            window = min(max(shapes.likely(volume(run)), FEWEST_LOADS), SHORT_LOADS)
            windows = Dim((volume(run) + window - 1) // window)
            if windows.extent == 1:
                stages.append(build_stage(reduction, term, reads, order, run))
                order = [dim for dim in order if dim not in run]
            else:
                stages.append(build_stage(reduction, term, reads, order, run, window))
                order = [windows if dim is run[0] else dim for dim in order if dim not in run[1:]]
            partials = views.build_reshape(stages[-1].result, [dim.extent for dim in order])
            reads, term = [(partials, order)], View(partials, [])
            reduced = [dim for dim in order if dim not in kept]
            run = too_long_for_a_thread(reduced) if has_open_taps else None
        # A sum ends in f64, which takes any number of f32 terms with no further stages.
        start = edit.constant_fill(stages[0].outputs[0])
        start = edit.zero(ir.F64Type.get()) if reduction.combiner is arith.AddFOp else start
        last = replace(reduction, start=start)
        if has_open_taps:
            stages.append(build_stage(last, term, reads, order, reduced))
            left = [dim for dim in order if dim in kept]
            totals = build_in_order(stages[-1].result, left, reduction.kept)
        else:
            totals = build_totals(last, partials, order)
        op.results[0].replace_all_uses_with(finish(totals, op.results[0], None))
    erase_with_producers(op)
    for stage in stages:
        fuse(stage_root(stage), materializer.outliner)
    return True


def too_long_for_a_thread(reduced: list[Dim]) -> list[Dim] | None:
    """The dim for a further stage to shorten, if the last stage would likely be long."""
    if shapes.likely(volume(reduced)) <= FEWEST_LOADS:
        return None
    return [max(reduced, key=lambda dim: shapes.likely(dim.extent))]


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


def build_totals(reduction: Reduction, partials: ir.Value, dims: list[Dim]) -> ir.Value:
    """Combine `partials`, which has `dims`, into the reduction's result, in host code."""
    kept, start = flat(sum(reduction.kept, [])), reduction.start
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
