"""Kernels for the elementwise ops and data movement that no epilogue took."""

from iree.compiler import ir
from iree.compiler.dialects import flow

from padc.passes.fusion.fusible import elementwise, is_fusible, stored_operands
from padc.passes.fusion.materialize import Layout, Materializer
from padc.passes.fusion.policy import FusionPolicy
from padc.passes.support import dispatch, edit, views


def form_map_kernels(outliner: dispatch.Outliner, policy: FusionPolicy) -> None:
    """Outline the ops that lead up to each large result, and to each large operand of a kernel.

    %s = %a + %b
    %y = tanh(transpose(%s))    ->    %y = flow.dispatch @padc_map_0(%a, %b)
    return %y
    """
    ops = outliner.find(ir.OpView)
    for op in [op for op in ops if isinstance(op, flow.DispatchOp) or stored_operands(op)]:
        Materializer(outliner, policy).materialize_operands(op)
    edit.erase_unused(outliner.module)


def form_fp8_kernels(outliner: dispatch.Outliner, policy: FusionPolicy) -> None:
    """Outline each elementwise op on fp8, however small, since IREE cannot compile it everywhere.

    A policy that wants no map kernel gets none of these either.
    """
    materializer = Materializer(outliner, FusionPolicy(min_elements=1), forced=True)
    while policy.min_elements and any(
        materializer.materialize(value, Layout.row_major(value))
        for op in reversed(outliner.find(ir.OpView))
        if computes_on_fp8(op)
        for value in (end_of_chain(op.results[0]), op.results[0])
    ):
        edit.erase_unused(outliner.module)


def computes_on_fp8(op: ir.OpView) -> bool:
    kinds = [edit.element_of(value.type) for value in op.operands]
    has_fp8 = any(isinstance(kind, ir.FloatType) and kind.width == 8 for kind in kinds)
    return has_fp8 and elementwise(op) is not None and views.viewed(op) is None


def end_of_chain(value: ir.Value) -> ir.Value:
    """The last value in the run of fusible ops after `value` that are each the only user."""
    while len(users := edit.users(value)) == 1 and is_fusible(users[0]):
        value = users[0].results[0]
    return value
