"""Kernels for all elementwise ops, on a device that IREE cannot compile for."""

from iree.compiler import ir

from padc.passes.fusion.fusible import elementwise, is_storable
from padc.passes.fusion.group import Root, fuse, grow
from padc.passes.fusion.policy import outliner_for
from padc.passes.support import edit, views
from padc.passes.support.kernel import MAP


def form_elementwise_kernels(module: ir.Operation) -> None:
    """Outline each run of elementwise ops, however small, as the epilogue of a copy.

    %s = sigmoid(%a + %b)    ->    %y = flow.dispatch @padc_map_0(%a, %b, %h)
    %y = %s * %h
    """
    outliner = outliner_for(module)
    while root := next(filter(None, map(copy_root, outliner.find(ir.OpView))), None):
        fuse(root, outliner)
        edit.erase_unused(module)


def copy_root(op: ir.OpView) -> Root | None:
    """Insert a copy of an operand that is as large as the result, if `op` then fuses with it."""
    structured = elementwise(op)
    if structured is None or views.viewed(op) is not None or not is_storable(op.results[0].type):
        return None
    for value, _ in structured.used_operands:
        is_full_size = views.num_elements(value) == views.num_elements(op.results[0])
        if is_full_size and views.is_static(value) and is_storable(value.type):
            copy = views.copy_operand(op, value)
            if len(grow(copy).ops) > 1:
                return Root.loading(MAP, copy, views.views_of(value)[0])
            destination = copy.owner.operands[1]
            edit.replace(copy.owner, value)
            edit.erase(destination.owner)
    return None
