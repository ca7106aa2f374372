"""Kernels for tensors that hold one value in every element."""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor, util

from padc.passes.fusion import fusible
from padc.passes.fusion.dims import Dim
from padc.passes.fusion.expression import Expression, operands_of, rooted_at
from padc.passes.fusion.group import MAX_EPILOGUE_INPUTS, Root, build_dispatch
from padc.passes.fusion.layout import argument
from padc.passes.fusion.policy import FusionPolicy
from padc.passes.fusion.producers import Trace
from padc.passes.support import dispatch, edit, maps, views
from padc.passes.support.views import View, num_elements


def form_fill_kernels(outliner: dispatch.Outliner, policy: FusionPolicy) -> None:
    """Outline each fill that is returned or stored. Any other is left for its users to absorb.

    %y = broadcast(%scalar) * 2    ->    %y = flow.dispatch @padc_fill_0(%scalar)
    return %y
    """
    for op in outliner.find(ir.OpView):
        for number in fusible.stored_operands(op):
            with ir.InsertionPoint(op), op.location:
                value = op.operands[number]
                if may_be_fill(value) and (
                    found := FillTrace(op.operation.block, []).of((value, []))
                ):
                    op.operands[number] = build_fill(value, found[0], outliner)
    edit.erase_unused(outliner.module)


class FillTrace(Trace):
    """Expresses a tensor over no loop at all, so each leaf must be a single element."""

    max_ops = 16  # They are computed again for each element.
    inlines_constants = False

    def reads_of(self, op: maps.Structured, at: Sequence[Dim]) -> list[list[Dim]] | None:
        return [[] for _ in op.op.operands] if maps.is_whole(op.output) else None

    def absorbs(self, op: maps.Structured, at: Sequence[Dim]) -> bool:
        return True

    def leaf(self, view: View) -> Expression | None:
        value = view.base
        if (number := fusible.splat_value(value)) is not None:
            with ir.InsertionPoint(value.owner), value.owner.location:
                value = arith.constant(value.type.element_type, number)
        is_tensor = isinstance(value.type, ir.ShapedType)
        is_one_element = not is_tensor or (views.is_static(value) and num_elements(value) == 1)
        return View(value, []) if is_one_element and fusible.is_storable(value.type) else None


def may_be_fill(value: ir.Value) -> bool:
    """Whether a fill kernel could store `value`. One computed element does not count as a fill."""
    if not (views.is_static(value) and fusible.is_storable(value.type)):
        return False
    if num_elements(value) > 1 or isinstance(value.owner, linalg.FillOp):
        return True
    structured = fusible.elementwise(value.owner)
    return structured is not None and fusible.reads_only_parameters(structured)


def build_fill(value: ir.Value, expression: Expression, outliner: dispatch.Outliner) -> ir.Value:
    """`value` from a kernel whose root broadcasts the first operand of `expression`."""
    first, *rest = operands_of(expression) or [View(edit.zero(value.type.element_type), [])]
    if len(rest) > MAX_EPILOGUE_INPUTS:
        return value
    source, constant, count = first.base, None, num_elements(value)
    if edit.is_constant(source) and not isinstance(source.type, ir.ShapedType):
        source, constant = tensor.empty([], source.type), source
    elif edit.is_constant(source):
        # IREE would compute a constant fill when the module loads, and copy it in each call.
        source = views.build_reshape(source, [])
        source = util.OptimizationBarrierOp([source.type], [source]).result
    root = Root("fill", value, maps.identity("g"), {"g": count}, argument(View(source, []), []))
    epilogue, layout = rooted_at(expression, first), View(value, [views.Axis(count, 1)])
    [stored] = build_dispatch(root, [epilogue], layout, value.type, outliner, constant)
    return views.build_reshape(stored, value.type.shape)
