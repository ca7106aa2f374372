"""A kernel grows from a root op, and takes the elementwise ops after it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir
from iree.compiler.dialects import flow, tensor

from padc.passes.fusion.epilogue import Epilogue, longest_epilogue, sides_of
from padc.passes.fusion.kernel_body import Blueprint, recast
from padc.passes.fusion.layout import Argument, Problem, argument
from padc.passes.support import dispatch, edit, maps, views
from padc.passes.support.kernel import is_reduction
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
