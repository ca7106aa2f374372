"""Tensors that have one value in every cell."""

from math import prod

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from padc.passes.fusion import epilogue
from padc.passes.fusion.epilogue import Apply, Expression, Sums
from padc.passes.support import edit, views
from padc.passes.support.views import View

MAX_DEPTH = 8  # the most ops between a fill's value and its result


def stores(op: ir.OpView) -> list[int]:
    """The numbers of the operands that `op` needs in memory, and cannot compute as it goes."""
    if isinstance(op, tensor.InsertSliceOp):
        return [0]
    name = op.operation.name
    keeps = name in ("func.return", "util.return") or name.endswith("global.store")
    return list(range(len(op.operands))) if keeps or name.startswith("hal.tensor.") else []


def read_fill(value: ir.Value) -> tuple[ir.Value, Expression] | None:
    """A scalar or a tensor of one cell, and each cell of `value` as an expression of it.

    In the expression it stands where the sums do. The scalar of a splat constant is built.
    """
    if not (views.is_static(value) and epilogue.is_storable(value.type)):
        return None
    op, found = value.owner, []
    if prod(value.type.shape) == 1 and not isinstance(op, linalg.FillOp):
        structured = epilogue.elementwise(op)
        if structured is None or not epilogue.reads_only_parameters(structured):
            return None

    def uniform(value: ir.Value, depth: int) -> Expression | None:
        op = value.owner
        if depth < MAX_DEPTH and (source := views.viewed(op)) is not None:
            return uniform(source, depth + 1)
        if depth < MAX_DEPTH and (structured := epilogue.elementwise(op)):
            used = [edit.has_uses(argument) for argument in structured.body.arguments]
            arguments = [uniform(v, depth + 1) if u else None for v, u in zip(op.operands, used)]
            if all(argument is not None for argument, u in zip(arguments, used) if u):
                return Apply(structured.body, arguments)
        if is_splat(op):
            with ir.InsertionPoint(op), op.location:
                value = arith.constant(value.type.element_type, op.value.get_splat_value())
        if isinstance(value.type, ir.ShapedType) and not (
            views.is_static(value) and prod(value.type.shape) == 1
        ):
            return None
        if not epilogue.is_storable(value.type):
            return None
        found.append(value)
        return Sums() if value == found[0] else View(value, [])

    expression = uniform(value, 0)
    if expression is None or len(epilogue.sides_of(expression)) > epilogue.MAX_SIDES:
        return None
    return (found[0] if found else edit.zero(value.type.element_type)), expression


def is_splat(op: ir.OpView | ir.Block) -> bool:
    dense = isinstance(op, arith.ConstantOp) and isinstance(op.value, ir.DenseElementsAttr)
    return dense and op.value.is_splat
