"""Two sums along the same axes of terms from the same tensor, in one pass over it.

    %a = sum(%dy)
    %b = sum(%dy * (%x - %mean))    ->    %a, %b = flow.dispatch @padc_reduce_0(%dy, %x, %mean)

They are what the backward of a batch, group or layer norm takes.
"""

from dataclasses import replace

from iree.compiler import ir
from iree.compiler.dialects import arith

from padc.passes.fusion import reductions
from padc.passes.fusion.fusible import erase_with_producers, sources
from padc.passes.fusion.group import fuse, is_reducing_generic
from padc.passes.fusion.materialize import Materializer
from padc.passes.fusion.pairs import pair_type
from padc.passes.fusion.reduction_stages import stage_root
from padc.passes.fusion.statistics import fuse_statistics, halves
from padc.passes.support import edit, maps, views


def is_plain_sum(op: ir.OpView) -> bool:
    """Whether `op` adds up the elements of one f32 tensor of static size, as they are."""
    if not is_reducing_generic(op) or maps.LOOPS in op.attributes or len(op.operands) != 2:
        return False
    reduction = reductions.read(op) if all(map(views.is_static, op.operands)) else None
    is_sum = reduction is not None and reduction.combiner is arith.AddFOp
    is_f32 = str(op.operands[0].type.element_type) == "f32"
    return is_sum and is_f32 and len(op.regions[0].blocks[0].operations) == 2


def are_partners(first: ir.OpView, second: ir.OpView) -> bool:
    """Whether the later op could be summed along with the `first`, and in its place."""
    if not (is_plain_sum(first) and is_plain_sum(second)):
        return False
    same_types = [x.type for x in first.operands] == [x.type for x in second.operands]
    if not same_types or first.indexing_maps != second.indexing_maps:
        return False
    size, read = views.num_elements(first.operands[0]), sources(second.operands[0])
    shares = any(views.num_elements(x) == size for x in read & sources(first.operands[0]))
    return shares and all(edit.precedes(x, first) for x in read)


def fuse_pair(first: ir.OpView, second: ir.OpView, materializer: Materializer) -> bool:
    """Replace both sums by a kernel for each stage."""
    traced = reductions.trace_operands(first, materializer, second)
    if traced is None:
        return False
    reduction, trace, term = traced
    reads = reductions.reads_of(term, trace)
    if not all(edit.precedes(value, first) for value, _ in reads):
        return False
    with ir.InsertionPoint(first), first.location:
        reduction = replace(reduction, start=edit.zero(pair_type()))
        stages, order = reductions.build_stages(reduction, term, reads, materializer.policy)
        for op, totals in zip((first, second), halves(stages[-1].result)):
            op.results[0].replace_all_uses_with(reductions.as_result(totals, order, reduction, op))
    for op in (second, first):
        erase_with_producers(op)
    for stage in stages[:-1]:
        fuse(stage_root(stage), materializer.outliner)
    fuse_statistics(stage_root(stages[-1]), materializer.outliner)
    return True
