"""Reductions whose results only go back to the rows that they came from become one kernel.

    %mean = sum(%x) / n
    %variance = sum((%x - %mean)^2) / n           ->    %y = flow.dispatch @padc_rows_0(%x, %weight)
    %y = (%x - %mean) * rsqrt(%variance) * %weight

It is a map kernel whose epilogue has a `kernel.all_reduce` for each reduction, so a layer norm, an
RMS norm or a softmax reads its input once. A row must be the innermost axis in memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from iree.compiler import ir

from padc.dialects.kernel import AllReduceOp
from padc.passes.fusion import reductions
from padc.passes.fusion.dims import Dim, build_in_order, by_axis, flat, volume
from padc.passes.fusion.expression import Apply, Expression, operands_of, rooted_at
from padc.passes.fusion.fusible import MAX_OPS, erase_with_producers, is_fusible, is_storable
from padc.passes.fusion.group import Root, build_dispatch, is_reducing_generic
from padc.passes.fusion.layout import argument
from padc.passes.fusion.materialize import (
    MAX_OPERANDS,
    Materializer,
    is_strided,
    narrowest_source,
    order_of,
)
from padc.passes.fusion.producers import Shift, Trace
from padc.passes.support import edit, maps, shapes, views
from padc.passes.support.kernel import ROWS
from padc.passes.support.shapes import shape_of
from padc.passes.support.symbolic import Size, fixed, is_open
from padc.passes.support.views import View, num_elements


class RowTrace(Trace):
    """Also absorbs the `members` that are reductions, if each runs along the same one dim."""

    def __init__(self, block: ir.Block, dims: Sequence[Dim], members: set[ir.Value]) -> None:
        super().__init__(block, dims)
        self.members = members
        self.rows: dict[ir.OpView, Dim] = {}  # the dim of each reduction that was absorbed

    def absorbs(self, op: maps.Structured, at: Sequence[Dim]) -> bool:
        return op.op.results[0] in self.members or super().absorbs(op, at)

    def through_producer(
        self, value: ir.Value, at: Sequence[Dim], shifts: Sequence[Shift]
    ) -> Expression | None:
        if value not in self.members or not is_reducing_generic(value.owner):
            return super().through_producer(value, at, shifts)
        reduction, axes = reductions.read(value.owner), by_axis(at, shape_of(value))
        assert reduction
        along = [dim for dim in flat(self.dims) if dim not in flat(at)]
        own = {dim: axis for kept, axis in zip(reduction.kept, axes or []) for dim in flat(kept)}
        reduced = [dim for dim in flat(reduction.dims) if dim not in own]
        if axes is None or len(along) != 1 or [dim.extent for dim in reduced] != [along[0].extent]:
            return None
        self.rows[value.owner], own[reduced[0]] = along[0], along
        terms = [
            self.express(operand, sum((own[dim] for dim in flat(dims)), []), ())
            for operand, dims in reduction.reads
        ]
        combiner = reduction.combiner.OPERATION_NAME  # type: ignore[attr-defined]
        all_reduce = partial(build_all_reduce, combiner, along[0].extent)
        return Apply(all_reduce, [Apply(reduction.term.body, terms)])


def build_all_reduce(combiner: str, extent: Size, term: ir.Value) -> ir.Value:
    return AllReduceOp(term, combiner, None if is_open(extent) else fixed(extent)).result


@dataclass(frozen=True)
class Rows:
    value: ir.Value  # what the kernel stores
    trace: RowTrace
    axes: list[list[Dim]]  # of `value`
    expression: Expression
    image: View
    order: list[Dim]  # in which `image` and the result are stored. The row is last.

    @property
    def reductions(self) -> list[ir.OpView]:
        return list(self.trace.rows)


def match(op: ir.OpView, materializer: Materializer) -> Rows | None:
    """The largest kernel that starts with the reduction `op`. This may store its operands."""
    reduction = read_row_reduction(op) if materializer.policy.row_elements else None
    if reduction is None or not all(map(materializer.policy.takes, op.operands)):
        return None
    size = volume(reduction.dims)
    length = size // num_elements(op.results[0])
    if not materializer.policy.takes_rows_of(length):
        return None
    members, ends = spread(op, size)
    for value in reversed(ends):
        dims = [Dim(extent) for extent in shape_of(value)]
        trace = RowTrace(op.operation.block, dims, members)
        [expression] = trace.of((value, dims))
        if rows := laid_out(value, trace, [flat([dim]) for dim in dims], expression, op):
            is_stale = store_shared_producer(rows, materializer)
            return match(op, materializer) if is_stale else rows
    return None


def read_row_reduction(op: ir.OpView) -> reductions.Reduction | None:
    is_plain = is_reducing_generic(op) and maps.LOOPS not in op.attributes and len(op.results) == 1
    reduction = reductions.read(op) if is_plain and all(map(shapes.is_known, op.operands)) else None
    if reduction is None or str(reduction.start.type) != "f32":
        return None
    neutral = AllReduceOp.COMBINERS.get(reduction.combiner.OPERATION_NAME)  # type: ignore[attr-defined]
    return reduction if reduction.start.owner.value.value == neutral else None


def spread(reduction: ir.OpView, size: Size) -> tuple[set[ir.Value], list[ir.Value]]:
    """The values that follow from `reduction`, and those of `size` that could end its kernel.

    Nothing after such an end needs a value before it.
    """
    members = {reduction.results[0]}
    ends: list[ir.Value] = []
    consumers = set(edit.users(reduction.results[0]))
    while consumers and len(members) < MAX_OPS:
        if any(op.operation.block != reduction.operation.block for op in consumers):
            break
        op = edit.first_in_block(consumers)
        is_elementwise = is_fusible(op) and shapes.is_known(op.results[0])
        if not (is_elementwise or read_row_reduction(op)) or num_elements(op.results[0]) > size:
            break
        if needs_later_kernel(op, members, reduction):
            break
        consumers.remove(op)
        members.add(value := op.results[0])
        is_end = not consumers and num_elements(value) == size and is_storable(value.type)
        if is_end and not (ends and (views.widens(op) or views.viewed(op) is not None)):
            ends.append(value)
        consumers.update(edit.users(value))
    return members, ends


def needs_later_kernel(op: ir.OpView, members: set[ir.Value], first: ir.OpView) -> bool:
    """Whether `op` reads a contraction or reduction after `first`, whose layout is not settled."""
    pending, seen = [op], set(members)
    while pending:
        for operand in set(pending.pop().operands) - seen:
            seen.add(operand)
            source = operand.owner
            is_here = (
                isinstance(source, ir.OpView) and source.operation.block == first.operation.block
            )
            if is_here and first.is_before_in_block(source):
                if is_reducing_generic(source):
                    return True
                pending.append(source)
    return False


def laid_out(
    value: ir.Value,
    trace: RowTrace,
    axes: list[list[Dim]],
    expression: Expression,
    first: ir.OpView,
) -> Rows | None:
    """The kernel for `value`, if it holds all its members and reads each row in order."""
    operands, along = operands_of(expression), set(flat(trace.rows.values()))
    is_whole = first in trace.rows and not any(view.base in trace.members for view in operands)
    if not is_whole or len(along) != 1 or not 0 < len(operands) <= MAX_OPERANDS:
        return None
    (row,), image = along, max(operands, key=lambda view: num_elements(view.base))
    order = flat(order_of(dict(zip(trace.dims, image.axes)), axes))
    is_loadable = all(is_storable(view.base.type) for view in operands)
    is_read_in_order = order[-1] is row and not is_strided(image, trace, row)
    has_every_element = num_elements(image.base) == num_elements(value)
    fits = is_loadable and is_read_in_order and has_every_element
    return Rows(value, trace, axes, expression, image, order) if fits else None


def store_shared_producer(rows: Rows, materializer: Materializer) -> bool:
    """Give a kernel of its own to a producer that this one should not compute again."""
    members = rows.trace.members
    inside = {value.owner for value in [*members, *(value for value, _ in rows.trace.fused)]}
    for (value, _), expression in rows.trace.fused.items():
        if value not in members and not inside.issuperset(edit.users(value)):
            size = num_elements(value)
            large = [view for view in operands_of(expression) if num_elements(view.base) >= size]
            if len(large) > 1 and materializer.materialize(narrowest_source(value)):
                return True
    return any(materializer.materialize(view.base) for view in operands_of(rows.expression))


def fuse_rows(rows: Rows, materializer: Materializer) -> None:
    value, trace, reduced = rows.value, rows.trace, rows.reductions
    loops = {dim: f"p{number}" for number, dim in enumerate(rows.order)}
    loops[rows.order[-1]] = AllReduceOp.LOOP
    along = maps.identity(loops[dim] for dim in trace.dims)
    extents = {loop: dim.extent for dim, loop in loops.items()}
    root = Root(ROWS, value, along, extents, argument(rows.image, along))
    with ir.InsertionPoint(value.owner), value.owner.location:
        epilogue, output = rooted_at(rows.expression, rows.image), trace.view(value, rows.order)
        [stored] = build_dispatch(root, [epilogue], output, value.type, materializer.outliner)
        value.replace_all_uses_with(build_in_order(stored, rows.order, rows.axes))
    erase_with_producers(value.owner)
    while reduced:
        unused = next(op for op in reduced if not edit.is_used(op))
        reduced.remove(unused)
        erase_with_producers(unused)
