"""One stage of a reduction: a pooling that reduces some of its dims and stores partial results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from iree.compiler import ir
from iree.compiler.dialects import linalg

from padc.dialects import dma
from padc.dialects.kernel import Role
from padc.passes.fusion.dims import Dim
from padc.passes.fusion.expression import Apply, Expression, evaluate, operands_of
from padc.passes.fusion.fusible import HOST
from padc.passes.fusion.group import Root
from padc.passes.fusion.kernel_body import build_map, unread_window
from padc.passes.fusion.layout import Problem, argument
from padc.passes.fusion.producers import Trace
from padc.passes.graph.totals import SUMS
from padc.passes.support import edit, maps, pads, shapes, views
from padc.passes.support.kernel import REDUCE, is_reduction, loop_order
from padc.passes.support.views import View

# The loads of one thread in one stage. The fewer they are, the less a sum is rounded too.
FEWEST_LOADS, SHORT_LOADS, MOST_LOADS = 32, 128, 256

PROLOGUE = "padc.prologue"  # on a generic in host code: it belongs to the stage that reads it

Reads = Sequence[tuple[ir.Value, Sequence[Dim]]]


@dataclass(frozen=True)
class Reduction:
    """`combiner` over a `term` of the tensors that `reads` names, each with its dims."""

    combiner: Callable[[ir.Value, ir.Value], ir.OpView]
    start: ir.Value
    term: Apply  # Its arguments are still to be traced.
    reads: Reads
    dims: Sequence[Dim]
    kept: list[list[Dim]]  # for each axis of the result
    joins_kept: bool = True  # If they stay apart, the epilogue can store them in any order.


def build_stage(
    reduction: Reduction,
    term: Expression,
    reads: Reads,
    order: list[Dim],
    reduced: list[Dim],
    window: int = 0,
    *,
    has_filter: bool = False,
) -> linalg.GenericOp:
    """Build a pooling whose result has the dims of `order` that are not `reduced`.

    With a `window`, it reduces only so many elements at a time, and has an axis for the windows.
    If it `has_filter`, that is the second of its two `reads`, and it has no prologue.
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
        if outer[0] == inner[0] and (reduction.joins_kept or is_reduction(outer)):
            problem = problem.joined(outer, inner)
    inputs = [(views.build_reshape(x.base, x.shape), x.axes) for x in problem.inputs]
    start = reduction.start
    if reduction.combiner in SUMS:
        start = edit.zero(edit.accumulator_type(start.type))
    leaves: list[Expression] = [*operands_of(term)]

    def compute_term(*elements: ir.Value) -> ir.Value:
        [element] = evaluate([term], lambda leaf: elements[leaves.index(leaf)])
        return edit.convert_float(element, start.type)

    def accumulate(element: ir.Value, second: ir.Value, total: ir.Value) -> ir.Value:
        own = element if has_prologue else compute_term(element, second)
        return reduction.combiner(total, own).result

    # A function of the image alone stays in the reduction, so a tile holds the narrow elements.
    is_as_stored = isinstance(term, View) and image.base.type.element_type == start.type
    is_one_op = isinstance(reduction.combiner, type)
    has_prologue = bool(rest or ((window or not is_one_op) and not is_as_stored)) and not has_filter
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
    operands = [image_access, inputs[1] if has_filter else unread_window(taps)]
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
    second, along = op.inputs[1]
    factor = argument(View.whole(second), along) if edit.has_uses(op.body.arguments[1]) else None
    return Root(
        REDUCE, stage.result, op.output[1], op.extents, image, factor, op, prologue, further
    )
