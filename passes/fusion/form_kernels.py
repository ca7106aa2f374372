"""A pad, a contraction and the elementwise ops after it become one dispatch."""

from collections.abc import Sequence
from math import inf, prod

from iree.compiler import ir
from iree.compiler.dialects import linalg, tensor, util

from padc.dialects.diagnostics import IRError, remark
from padc.passes.fusion import fills, reductions, shapes
from padc.passes.fusion.epilogue import HOST, is_storable, sides_of
from padc.passes.fusion.kernel_body import Blueprint, stored_type
from padc.passes.fusion.layout import Argument, Problem, argument
from padc.passes.fusion.roots import Root, call, form
from padc.passes.fusion.streams import Streams
from padc.passes.support import dispatch, edit, maps, pads, views
from padc.passes.support.kernel import is_contraction, is_reduction
from padc.passes.support.maps import Structured
from padc.passes.support.views import View


def form_kernels(
    module: ir.Operation, *, stream_cells: int = 0, threads: int = 0, features: int = 0
) -> None:
    """Outline each contraction, pad or fill, with the ops that fuse into it, as a `flow.dispatch`.

        %p = pad(transpose(%x))
        %s = contraction(%p, %w)          ->    %y = flow.dispatch @padc_conv_0(%x, %w, %bias)
        %y = relu(%s + broadcast(%bias))

    Transposes, reshapes and broadcasts around them turn into indexing maps, so operands are
    read as they lie in memory, and before any cast that widens them. A result that feeds further
    ops is stored with its channels last. A fill is a kernel only where its result must be in
    memory. Equal kernels are outlined once.

    With `stream-cells`, the elementwise ops, rearrangements and concatenations that are left become
    kernels too, on tensors of so many cells or more. With `threads` as well, so do reductions, in
    stages if one would keep fewer threads busy than that. For a lone thread, transposes and short
    reductions are left to IREE. With `features`, the output channels that one copy of a tile
    serves, an image that such copies would transpose again and again is transposed once, before.
    """
    if module.name != "builtin.module":
        raise IRError(module, "is no module, so it cannot hold the kernels")
    edit.erase_unused(module)
    shapes.refine_pads(module)
    outliner = dispatch.Outliner(module)
    streams = Streams(outliner, stream_cells or inf, threads, features)
    # Elementwise ops may be erased on the way, so they are not listed.
    for op in [op for op in outliner.find(ir.OpView) if is_root(op)]:
        if isinstance(op, pads.PAD_OPS):
            if stream_cells:
                form_pad(op, streams)
        elif reductions.form(op, streams) or maps.LOOPS not in op.attributes:
            continue
        elif root := contraction_root(Structured.read(op)):
            if streams.store_operands(root.result):
                root = contraction_root(Structured.read(op)) or root
            form(root, outliner)
    edit.erase_unused(module)
    # Last first: a pad of a pad may be one kernel, which leaves the first unused.
    while any(form_pad(op, streams) for op in reversed(outliner.find(pads.PAD_OPS))):
        edit.erase_unused(module)
    for op in outliner.find(ir.OpView):
        for number in fills.stores(op):
            with ir.InsertionPoint(op), op.location:
                op.operands[number] = form_fill(op.operands[number], outliner)
    edit.erase_unused(module)
    if stream_cells:
        streams.store_the_rest()
        edit.erase_unused(module)


def is_root(op: ir.OpView) -> bool:
    """Whether the kernels after `op` need to know how its result lies in memory."""
    if isinstance(op, pads.PAD_OPS):
        return sum(isinstance(user, tensor.ExtractSliceOp) for user in edit.users(op.result)) > 1
    if not isinstance(op, linalg.GenericOp):
        return isinstance(op, linalg.ReduceOp)
    return maps.LOOPS in op.attributes or "reduction" in str(op.iterator_types)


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
    pools = not edit.has_uses(op.body.arguments[1])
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


def form_pad(op: ir.OpView, streams: Streams) -> bool:
    root = pad_root(op)
    if root and streams.store(root.image.base):
        root = pad_root(op)
    if root:
        form(root, streams.outliner)
    return root is not None


def form_fill(value: ir.Value, outliner: dispatch.Outliner) -> ir.Value:
    """`value`, from a kernel if it is a fill. Its image is the one cell, seen from everywhere."""
    fill = fills.read_fill(value)
    if fill is None:
        return value
    (cell, expression), count = fill, prod(value.type.shape)
    known = cell if edit.is_constant(cell) and not isinstance(cell.type, ir.ShapedType) else None
    if known is not None:
        cell = tensor.empty([], cell.type)  # It is never read.
    elif edit.is_constant(cell):
        # IREE would compute a constant fill when the module loads, and copy it in each call.
        cell = views.build_reshape(cell, [])
        cell = util.OptimizationBarrierOp([cell.type], [cell]).result
    image, *sides = (argument(view, []) for view in [View(cell, []), *sides_of(expression)])
    output = argument(View(value, [views.Axis(count, 1)]), maps.identity("g"))
    problem = Problem({"g": count}, image, None, sides, output).simplified()
    kernel = Blueprint("fill", problem, None, expression, value.type.element_type, known)
    return views.build_reshape(call(kernel, outliner), value.type.shape)
