"""A pad, a contraction and the elementwise ops after it become one dispatch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir
from iree.compiler.dialects import flow, func, linalg, tensor

from padc.dialects import dma
from padc.dialects.diagnostics import remark
from padc.passes.support import constants, dispatch, edit, maps, pads, views
from padc.passes.support.epilogue import (
    Apply,
    Epilogue,
    Expression,
    Sums,
    is_storable,
    longest_epilogue,
)
from padc.passes.support.kernel import CONSTANT, KERNEL, is_reduction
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
    """Outline each contraction or pad, with the ops that fuse into it, as a `flow.dispatch`.

        %p = pad(transpose(%x))
        %s = contraction(%p, %w)          ->    %y = flow.dispatch @padc_conv_0(%x, %w, %bias)
        %y = relu(%s + broadcast(%bias))

    Transposes, reshapes and broadcasts around them turn into indexing maps, so operands are
    read as they lie in memory. A result that feeds further ops is stored with its channels
    last. Equal kernels are outlined once.
    """
    edit.erase_unused(module)
    outlined: dict[str, str] = {}
    generics = edit.find(module, linalg.GenericOp, host_only=True)
    for op in [op for op in generics if maps.LOOPS in op.attributes]:  # The others may be erased.
        if root := contraction_root(Structured.read(op)):
            form(root, module, outlined)
    edit.erase_unused(module)
    # Last first: a pad of a pad may be one kernel, which leaves the first unused.
    while root := next(filter(None, map(pad_root, reversed(find_pads(module)))), None):
        form(root, module, outlined)
        edit.erase_unused(module)


def find_pads(module: ir.Operation) -> list[ir.OpView]:
    return edit.find(module, pads.PAD_OPS, host_only=True)


def contraction_root(op: Structured) -> Root | None:
    if not all(views.is_static(value) for value in op.op.operands):
        remark(op.op, "left to IREE: a kernel needs static sizes, none of them zero")
        return None
    (image, image_axes), (weights, filter_axes) = op.inputs
    pools = not any(True for _ in op.body.arguments[1].uses)
    if not all(is_storable(value.type) for value in [image, op.op.result, *[weights][pools:]]):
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
    """The deepest view of an operand that still stores every axis which is summed over."""
    summed = [any(map(is_reduction, terms)) for terms in axes]
    return next(
        argument(view, axes)
        for view in views.views_of(value, padded=padded)
        if all(axis.stride or axis.extent == 1 for axis, s in zip(view.axes, summed) if s)
    )


def pad_root(op: ir.OpView) -> Root | None:
    if views.viewed(op, padded=True) is None or not is_storable(op.result.type):
        return None
    view = views.views_of(op.result, padded=True)[0]
    if not view.is_padded:
        return None
    *outer, inner = view.storage_order()
    names = {axis: f"p{number}" for number, axis in enumerate(outer)} | {inner: "g"}
    axes = maps.identity(names[axis] for axis in range(len(names)))
    extents = {name: view.shape[axis] for axis, name in names.items()}
    return Root("pad", op.result, axes, extents, argument(view, axes))


def form(root: Root, module: ir.Operation, outlined: dict[str, str]) -> None:
    epilogue, fused = longest_epilogue(root.result)
    consumers = edit.users(epilogue.value)
    as_written = epilogue.among_sums(View.whole(epilogue.value))
    feeds_ops = all(
        op.operation.name.startswith(("linalg.", "tensor.", "dma.")) for op in consumers
    )
    layout = channels_last(root) if feeds_ops or as_written is None else as_written
    sides = epilogue.sides()
    problem = Problem(
        root.extents,
        root.image,
        root.filter,
        [argument(view, root.axes) for view in sides],
        argument(layout, root.axes),
    ).simplified()
    with ir.InsertionPoint.after(fused[-1]), root.result.owner.location:
        operands = [views.build_reshape(a.base, a.shape) for a in problem.inputs]
        fill = problem.image.fill
        if fill is not None and not edit.is_constant(fill):
            operands.append(views.build_reshape(fill, []))
        result = ir.RankedTensorType.get(problem.output.shape, epilogue.value.type.element_type)
        function = func.FuncOp("kernel", ([v.type for v in operands], [result]), ip=False)
        function.attributes[KERNEL] = ir.StringAttr.get(root.kind)
        if root.filter and constants.is_constant(root.filter.base):
            function.attributes[CONSTANT] = ir.UnitAttr.get()
        with ir.InsertionPoint(function.add_entry_block()):
            func.return_([build_body(function.arguments, root, problem, epilogue)])
        name = dispatch.outline(function, f"padc_{root.kind}", module, outlined)
        stored = flow.DispatchOp([result], [], [[name, name]], operands, [], []).result
        epilogue.value.replace_all_uses_with(restore(stored, layout, epilogue))
    for op in reversed(fused):
        edit.erase(op)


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
    as_sums = views.build_view(replace(layout, base=stored))
    return views.build_view(replace(epilogue.view, base=as_sums))


def build_body(
    arguments: Sequence[ir.Value], root: Root, problem: Problem, epilogue: Epilogue
) -> ir.Value:
    image, *rest = arguments
    fill = problem.image.fill
    if fill is not None:
        fill = (
            fill.owner.clone().result if edit.is_constant(fill) else tensor.extract(rest.pop(), [])
        )
    padding = dma.Padding(problem.image.low, problem.image.high, problem.image.mode, fill)
    loops, extents = list(problem.extents), problem.extents
    kept = [loop for loop in loops if not is_reduction(loop)]
    if problem.filter:
        second = rest.pop(0), problem.filter.axes
    else:  # As in linalg's poolings, an operand that is never read gives the taps their extents.
        taps = loops[len(kept) :]
        second = tensor.empty([extents[r] for r in taps], ir.F32Type.get()), maps.identity(taps)

    reduction, element = root.reduction, root.result.type.element_type
    start = edit.constant_fill(reduction.output[0]) if reduction else None
    initial = edit.zero(element) if start is None else start.owner.clone().result
    sums = linalg.fill(initial, outs=[tensor.empty([extents[loop] for loop in kept], element)])
    sums = maps.generic(
        loops,
        [(pads.build_pad(image, padding), problem.image.axes), second],
        (sums, maps.identity(kept)),
        lambda *cells: edit.inline(reduction.body, cells) if reduction else cells[0],
    ).result

    def finish(total: ir.Value, *cells: ir.Value) -> ir.Value:
        sides, done = epilogue.sides(), dict[int, ir.Value]()

        def evaluate(expression: Expression) -> ir.Value:
            if isinstance(expression, Sums):
                return total
            if not isinstance(expression, Apply):
                return cells[sides.index(expression)]
            if id(expression) not in done:
                operands = [argument and evaluate(argument) for argument in expression.arguments]
                done[id(expression)] = edit.inline(expression.body, operands)
            return done[id(expression)]

        return evaluate(epilogue.expression)

    output = tensor.empty(problem.output.shape, epilogue.value.type.element_type)
    inputs = [(sums, maps.identity(kept)), *zip(rest, (side.axes for side in problem.sides))]
    return maps.generic(kept, inputs, (output, problem.output.axes), finish).result
