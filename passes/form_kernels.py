"""A pad, a contraction and the elementwise ops after it become one dispatch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import flow, linalg, tensor, util

from padc.dialects.diagnostics import IRError, remark
from padc.passes.support import dispatch, edit, fills, maps, pads, shapes, views
from padc.passes.support.epilogue import HOST, Epilogue, is_storable, longest_epilogue, sides_of
from padc.passes.support.kernel import is_contraction, is_reduction
from padc.passes.support.kernel_body import Blueprint, recast, stored_type
from padc.passes.support.layout import Argument, Problem, argument
from padc.passes.support.maps import Structured
from padc.passes.support.views import View


@dataclass(frozen=True)
class Root:
    """The op that a kernel grows from: a contraction, or a pad that no contraction took."""

    kind: str
    result: ir.Value
    axes: Sequence[maps.Terms]  # of the result
    extents: dict[str, int]
    image: Argument
    filter: Argument | None = None
    reduction: Structured | None = None


def form_kernels(module: ir.Operation) -> None:
    """Outline each contraction, pad or fill, with the ops that fuse into it, as a `flow.dispatch`.

        %p = pad(transpose(%x))
        %s = contraction(%p, %w)          ->    %y = flow.dispatch @padc_conv_0(%x, %w, %bias)
        %y = relu(%s + broadcast(%bias))

    Transposes, reshapes and broadcasts around them turn into indexing maps, so operands are
    read as they lie in memory, and before any cast that widens them. A result that feeds further
    ops is stored with its channels last. A fill is a kernel only where its result must be in
    memory. Equal kernels are outlined once.
    """
    if module.name != "builtin.module":
        raise IRError(module, "is no module, so it cannot hold the kernels")
    edit.erase_unused(module)
    shapes.refine_pads(module)
    outliner = dispatch.Outliner(module)
    generics = outliner.find(linalg.GenericOp)
    for op in [op for op in generics if maps.LOOPS in op.attributes]:  # The others may be erased.
        if root := contraction_root(Structured.read(op)):
            form(root, outliner)
    edit.erase_unused(module)
    # Last first: a pad of a pad may be one kernel, which leaves the first unused.
    while root := next(filter(None, map(pad_root, reversed(outliner.find(pads.PAD_OPS)))), None):
        form(root, outliner)
        edit.erase_unused(module)
    for op in outliner.find(ir.OpView):
        for number in fills.stores(op):
            with ir.InsertionPoint(op), op.location:
                op.operands[number] = form_fill(op.operands[number], outliner)
    edit.erase_unused(module)


def contraction_root(op: Structured) -> Root | None:
    if not is_contraction(op):
        raise IRError(op.op, f"has '{maps.LOOPS}', but is not the contraction that they describe")
    if not all(views.is_static(value) for value in op.op.operands):
        remark(op.op, "left to IREE: a kernel needs static sizes, none of them zero")
        return None
    if HOST in op.op.attributes:
        remark(op.op, "left to IREE: the target lacks its arithmetic")
        return None
    (image, image_axes), (weights, filter_axes) = op.inputs
    pools = not any(True for _ in op.body.arguments[1].uses)
    kinds = [value.type.element_type for value in [image, op.op.result, *[weights][pools:]]]
    if not all(is_storable(kind) and stored_type(kind) == kind for kind in kinds):
        remark(op.op, "left to IREE: kernels do not take this element type")
        return None
    if not edit.is_scalar_code(op.body) or edit.constant_fill(op.output[0]) is None:
        remark(op.op, "left to IREE: its body or its initial value is not constant")
        return None
    slides = not maps.is_projection(image_axes)
    return Root(
        "pool" if pools else "conv" if slides else "matmul",
        op.op.result,
        op.output[1],
        op.extents,
        contracted(image, image_axes, padded=True),
        None if pools else contracted(weights, filter_axes, padded=False),
        op,
    )


def contracted(value: ir.Value, axes: Sequence[maps.Terms], *, padded: bool) -> Argument:
    """The deepest view of an operand that still stores every axis which the product needs."""
    needed = [any(is_reduction(loop) or loop == "k" for loop in terms) for terms in axes]
    return next(
        argument(view, axes)
        for view in views.views_of(value, padded=padded, widened=True)
        if is_storable(view.base.type)
        and all(axis.stride or axis.extent == 1 for axis, n in zip(view.axes, needed) if n)
    )


def pad_root(op: ir.OpView) -> Root | None:
    if views.viewed(op, padded=True) is None or not is_storable(op.result.type):
        return None
    view = views.views_of(op.result, padded=True)[0]
    if not view.is_padded or (view.mode.sums and str(op.result.type.element_type) == "i1"):
        return None
    *outer, inner = view.storage_order()
    names = {axis: f"p{number}" for number, axis in enumerate(outer)} | {inner: "g"}
    axes = maps.identity(names[axis] for axis in range(len(names)))
    extents = {name: view.shape[axis] for axis, name in names.items()}
    kind = "unpad" if view.mode.sums else "pad"
    return Root(kind, op.result, axes, extents, argument(view, axes))


def form(root: Root, outliner: dispatch.Outliner) -> None:
    epilogue, fused = longest_epilogue(root.result)
    as_written = epilogue.among_sums(View.whole(epilogue.value))
    feeds_ops = all(
        op.operation.name.startswith(("linalg.", "tensor.", "dma."))
        and not isinstance(op, tensor.CastOp)
        for op in edit.users(epilogue.value)
    )
    layout = channels_last(root) if feeds_ops or as_written is None else as_written
    sides = [argument(view, root.axes) for view in sides_of(epilogue.expression)]
    problem = Problem(root.extents, root.image, root.filter, sides, argument(layout, root.axes))
    element = epilogue.value.type.element_type
    kernel = Blueprint(
        root.kind, problem.simplified(), root.reduction, epilogue.expression, element
    )
    with ir.InsertionPoint.after(fused[-1]), root.result.owner.location:
        epilogue.value.replace_all_uses_with(restore(call(kernel, outliner), layout, epilogue))
    for op in reversed(fused):
        edit.erase(op)


def form_fill(value: ir.Value, outliner: dispatch.Outliner) -> ir.Value:
    """`value`, from a kernel if it is a fill. Its image is the one cell, seen from everywhere."""
    fill = fills.read_fill(value)
    if fill is None:
        return value
    (cell, expression), count = fill, prod(value.type.shape)
    known = cell if edit.is_constant(cell) and not isinstance(cell.type, ir.ShapedType) else None
    # IREE would compute a constant fill when the module loads, and copy it in each call.
    if edit.is_constant(cell):
        cell = views.build_reshape(cell, [])
        cell = util.OptimizationBarrierOp([cell.type], [cell]).result
    image, *sides = (argument(view, []) for view in [View(cell, []), *sides_of(expression)])
    output = argument(View(value, [views.Axis(count, 1)]), maps.identity("g"))
    problem = Problem({"g": count}, image, None, sides, output).simplified()
    kernel = Blueprint("fill", problem, None, expression, value.type.element_type, known)
    return views.build_reshape(call(kernel, outliner), value.type.shape)


def call(kernel: Blueprint, outliner: dispatch.Outliner) -> ir.Value:
    operands = kernel.build_operands()
    function = kernel.build_function(operands)
    results = function.type.results
    name = outliner.outline(function, f"padc_{kernel.kind}")
    stored = flow.DispatchOp(results, [], [[name, name]], operands, [], []).result
    return recast(stored, kernel.element)


def channels_last(root: Root) -> View:
    """The layout of the result in which the loops run in their own order."""
    stride, axes = 1, {}
    for loop in reversed([loop for loop in root.extents if not is_reduction(loop)]):
        axes[loop] = views.Axis(root.extents[loop], stride)
        stride *= root.extents[loop]
    unit = views.Axis(1, 1)
    return View(root.result, [axes[next(iter(terms))] if terms else unit for terms in root.axes])


def restore(stored: ir.Value, layout: View, epilogue: Epilogue) -> ir.Value:
    """The epilogue's value, from what the kernel `stored` in `layout`."""
    if layout.base == epilogue.value and layout == epilogue.among_sums(View.whole(layout.base)):
        return views.build_reshape(stored, epilogue.value.type.shape)
    # As one view where it can be, so that the next kernel sees through it to what was stored.
    sums, order = replace(layout, base=stored), epilogue.view.storage_order()
    if direct := sums.reshape(epilogue.view.select(order).shape):
        return views.build_view(direct.select([order.index(axis) for axis in range(len(order))]))
    return views.build_view(replace(epilogue.view, base=views.build_view(sums)))
