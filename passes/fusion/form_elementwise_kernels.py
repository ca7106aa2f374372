"""Elementwise ops that no contraction took become kernels of their own."""

from math import prod

from iree.compiler import ir
from iree.compiler.dialects import linalg, tensor

from padc.dialects.diagnostics import IRError
from padc.passes.fusion.epilogue import elementwise, is_storable, longest_epilogue, used_operands
from padc.passes.fusion.layout import argument
from padc.passes.fusion.roots import Root, form
from padc.passes.support import dispatch, edit, maps, views


def form_elementwise_kernels(module: ir.Operation) -> None:
    """Outline each run of elementwise ops as a `flow.dispatch`, for a device that IREE cannot use.

        %s = sigmoid(%a + %b)    ->    %y = flow.dispatch @padc_map_0(%a, %b, %h)
        %y = %s * %h

    One operand of the first op is the kernel's image, and the ops are its epilogue.
    """
    if module.name != "builtin.module":
        raise IRError(module, "is no module, so it cannot hold the kernels")
    outliner = dispatch.Outliner(module)
    while root := next(filter(None, map(elementwise_root, outliner.find(ir.OpView))), None):
        form(root, outliner)
        edit.erase_unused(module)


def elementwise_root(op: ir.OpView) -> Root | None:
    """A copy, put in front of `op`, of an operand that is as large as its result."""
    structured = elementwise(op)
    if structured is None or views.viewed(op) is not None or not is_storable(op.results[0].type):
        return None
    for value, _ in used_operands(structured):
        is_whole = views.is_static(value) and prod(value.type.shape) == prod(
            op.results[0].type.shape
        )
        if is_whole and is_storable(value.type) and (root := copy_root(op, value)):
            return root
    return None


def copy_root(op: ir.OpView, value: ir.Value) -> Root | None:
    with ir.InsertionPoint(op), op.location:
        empty = tensor.empty(value.type.shape, value.type.element_type)
        copy = linalg.copy(value, outs=[empty])
    op.operands[list(op.operands).index(value)] = copy
    if len(longest_epilogue(copy)[1]) == 1:
        edit.replace(copy.owner, value)
        edit.erase(empty.owner)
        return None
    view = views.views_of(value)[0]
    order = view.storage_order()
    names = {axis: f"p{number}" for number, axis in enumerate(order)}
    axes = maps.identity(names[axis] for axis in range(len(names)))
    extents = {name: view.shape[axis] for axis, name in names.items()}
    return Root("map", copy, axes, extents, argument(view, axes))
