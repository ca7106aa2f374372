"""Matching ops on a tensor that is taken as a matrix: reshapes keep the order of its elements."""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import tensor

from padc.passes.fusion import reductions
from padc.passes.fusion.dims import flat, volume
from padc.passes.fusion.fusible import elementwise
from padc.passes.fusion.group import is_reducing_generic
from padc.passes.fusion.producers import constant_of
from padc.passes.support import edit, views
from padc.passes.support.views import View, num_elements

RESHAPES = tensor.ExpandShapeOp, tensor.CollapseShapeOp

Operands = Sequence[ir.Value | float]


def unreshaped(value: ir.Value) -> ir.Value:
    return unreshaped(value.owner.src) if isinstance(value.owner, RESHAPES) else value


def applied(value: ir.Value | float | None, kind: type, row: int) -> Operands | None:
    """The operands of the one scalar op of `kind` that gives `value`, before their reshapes.

    The first must be in the order of `value`. A second must be a number, or have one element for
    each `row` of them.
    """
    op = elementwise(value.owner) if isinstance(value, ir.Value) else None
    scalar = edit.yielded(op.body).owner if op else None
    if op is None or scalar is None or not isinstance(scalar, kind):
        return None
    found: list[ir.Value | float] = []
    for position, operand in enumerate(scalar.operands):  # type: ignore[attr-defined]
        if (number := constant_of(operand)) is not None:
            found.append(float(number.value))
            continue
        if not isinstance(operand.owner, ir.Block) or operand.owner != op.body:
            return None
        source, axes = [*op.inputs, op.output][operand.arg_number]
        view = views.in_result_shape(op, View.whole(source), axes)
        if view is None or not repeats_each(view, row if position else 1):
            return None
        found.append(unreshaped(source))
    return found


def repeats_each(view: View, times: int) -> bool:
    """Whether `view` has the elements of its base in their order, each so many `times`."""
    rows = view.reshape([num_elements(view.base), times])
    return rows is not None and all(
        axis.stride == stride or axis.extent == 1 for axis, stride in zip(rows.axes, (1, 0))
    )


def row_reduction(
    value: ir.Value | float | None, combiner: type, start: float, terms: ir.Value, row: int
) -> ir.OpView | None:
    """The op that gives `value`, if that combines each `row` of `terms`."""
    op = value.owner if isinstance(value, ir.Value) else None
    reduction = reductions.read(op) if op and is_reducing_generic(op) else None
    if op is None or reduction is None or reduction.combiner is not combiner:
        return None
    body = op.regions[0].blocks[0]
    if len(body.operations) != 2 or len(reduction.reads) != 1:
        return None
    ((source, dims),), kept = reduction.reads, flat(sum(reduction.kept, []))
    is_by_rows = flat(dims)[: len(kept)] == kept and volume(reduction.dims) == volume(kept) * row
    starts_right = reduction.start.owner.value.value == start
    has_all = volume(dims) == volume(reduction.dims) and unreshaped(source) == terms
    return op if is_by_rows and starts_right and has_all else None
