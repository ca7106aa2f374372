"""Each dynamic size is computed from the sizes of the model's inputs, in one normal form."""

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, func, linalg, tensor, util

from padc.dialects import dma
from padc.passes.support import edit, maps, shapes, symbolic, views
from padc.passes.support.symbolic import is_open

# Besides the ops that give a tensor, these take sizes whose form is worth knowing.
COMPARISONS = arith.CmpIOp, arith.MaxSIOp, arith.MinSIOp
SIGNED = [arith.CmpIPredicate[name] for name in ("eq", "ne", "slt", "sle", "sgt", "sge")]
# New sizes after one of these would keep a kernel from absorbing it.
PADS = tensor.PadOp, dma.PadOp, dma.WaitForTensorCopyOp


def resolve_sizes(module: ir.Operation) -> None:
    """Replace each `tensor.dim` of a computed tensor by arithmetic on those of the arguments.

        %p = tensor.pad %x low[1] high[1]
        %n = tensor.dim %p, 0             ->    %n = tensor.dim %x, 0
        %y = tensor.empty(%n - 2)               %y = tensor.empty(%n)

    A tensor is then used only for its elements, so it can be fused away. Sizes that are equal
    become one value, and those that are constant become static.
    """
    for function in edit.find(module, (func.FuncOp, util.FuncOp), host_only=True):
        if edit.find(function, tensor.DimOp, host_only=True):
            resolve(function)


def resolve(function: ir.OpView) -> None:
    for op in edit.find(function, ir.OpView, host_only=True):
        if edit.in_scalar_code(op):
            continue
        with ir.InsertionPoint(op), op.location:
            if isinstance(op, tensor.DimOp):
                op.result.replace_all_uses_with(symbolic.build(shapes.read(op.result)))
            elif isinstance(op, COMPARISONS) and shapes.is_size_type(op.lhs.type):
                decide(op)
                normalise_operands(op)
            elif op.operation.name.startswith(("tensor.", "dma.")):
                normalise_operands(op)
    edit.run_upstream(function, "canonicalize,cse")
    # This comes last, since a reshape that renames only one size would be folded away.
    for op in edit.find(function, ir.OpView, host_only=True):
        if structured := maps.Structured.match(op, several_outputs=True):
            with ir.InsertionPoint(op), op.location:
                unify_operands(structured)


def decide(op: ir.OpView) -> None:
    """Make the outcome of comparing two sizes plain to MLIR, if they differ by a constant."""
    left = shapes.read(op.lhs)
    if isinstance(left, int) or not isinstance(difference := left - shapes.read(op.rhs), int):
        return
    if isinstance(op, arith.CmpIOp) and op.predicate.value in SIGNED:
        for number, size in enumerate((difference, 0)):
            op.operands[number] = arith.constant(op.operands[number].type, size)
    elif not isinstance(op, arith.CmpIOp):
        takes_left = (difference > 0) == isinstance(op, arith.MaxSIOp)
        op.result.replace_all_uses_with(op.lhs if takes_left else op.rhs)


def unify_operands(op: maps.Structured) -> None:
    """Give each open axis the size of the loop along it. A check before `op` found them equal."""
    if not shapes.count_dynamic(value.type for value in op.op.operands):
        return
    extents = op.extents
    for number, (value, axes) in enumerate(op.inputs):
        shape, wanted = shapes.shape_of(value), shapes.shape_of(value)
        for axis, terms in enumerate(axes):
            extent = extents[min(terms)] if list(terms.values()) == [1] else None
            if is_open(shape[axis]) and is_open(extent):
                wanted[axis] = extent
        if wanted != shape and shapes.is_known(value) and not isinstance(value.owner, PADS):
            op.op.operands[number] = with_sizes(value, wanted)


def with_sizes(value: ir.Value, wanted: shapes.Shape) -> ir.Value:
    """`value`, with other names for its sizes. A transpose comes after, so a kernel absorbs it."""
    if isinstance(transpose := value.owner, linalg.TransposeOp):
        order = list(transpose.permutation)
        before = [wanted[order.index(axis)] for axis in range(len(order))]
        return views.build_transpose(with_sizes(transpose.input, before), order)
    # A `tie_shape` would not do: IREE would take its sizes for the check's too.
    sizes = shapes.dynamic(shapes.shape_of(value)), shapes.dynamic(wanted)
    return flow.TensorReshapeOp(value.type, value, *sizes).result


def normalise_operands(op: ir.OpView) -> None:
    for number, operand in enumerate(op.operands):
        is_index = isinstance(operand.type, ir.IndexType)
        if is_index or isinstance(op, COMPARISONS):
            size = symbolic.build(shapes.read(operand))
            op.operands[number] = size if is_index else arith.index_cast(operand.type, size)
