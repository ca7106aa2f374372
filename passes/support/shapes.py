"""The shape of a tensor with each dynamic size as a `Symbolic`, and the size that is likely.

A size is read from the op that gives the tensor, back to the arguments of its function. Where an
op has no rule here, the extent of its result is a symbol of its own.
"""

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import affine, arith, flow, linalg, memref, tensor

from padc.dialects import dma
from padc.passes.support import edit
from padc.passes.support.symbolic import Opaque, Quotient, Size, Sum, Symbolic, open_among

# On a tensor argument of a model: the shape of its example, for which the cost models choose.
LIKELY_SHAPE = "padc.likely_shape"
# A kernel with open sizes takes them as its first arguments. These two attributes of its function
# give the number of that argument for each `?` of its type in turn, and each one's likely value.
SIZES, LIKELY = "padc.sizes", "padc.likely"
USUAL_EXTENT = 64  # what is taken as likely where there is no example

Shape = Sequence[Size]

ARITHMETIC: dict[type, Callable[[Any, Any], Size]] = {
    arith.AddIOp: operator.add,
    arith.SubIOp: operator.sub,
    arith.MulIOp: operator.mul,
}
AFFINE: dict[type, Callable[[Any, Any], Size]] = {
    ir.AffineAddExpr: operator.add,
    ir.AffineMulExpr: operator.mul,
    ir.AffineModExpr: operator.mod,
    ir.AffineFloorDivExpr: operator.floordiv,
    ir.AffineCeilDivExpr: lambda dividend, divisor: (dividend + divisor - 1) // divisor,
}


def read(index: dma.Index, given: Mapping[ir.Value, Size] | None = None) -> Size:
    """An index or a 64-bit integer as an expression, with the sizes that are `given` for values."""
    if isinstance(index, int):
        return index
    if given and index in given:
        return given[index]
    op = index.owner
    if isinstance(op, arith.ConstantOp):
        return int(op.value.value)
    if isinstance(op, tensor.DimOp) and isinstance(op.source.type, ir.RankedTensorType):
        axis = read(op.index)
        if isinstance(axis, int) and 0 <= axis < op.source.type.rank:
            return shape_of(op.source)[axis]
    if isinstance(op, arith.IndexCastOp) and is_size_type(op.in_.type):
        return read(op.in_, given)
    if type(op) in ARITHMETIC:
        return ARITHMETIC[type(op)](read(op.lhs, given), read(op.rhs, given))
    if isinstance(op, arith.FloorDivSIOp) and (divisor := read(op.rhs, given)):
        return read(op.lhs, given) // divisor
    if isinstance(op, arith.DivSIOp | arith.DivUIOp) and (divisor := read(op.rhs, given)):
        dividend = read(op.lhs, given)
        if not dividend % divisor:
            return dividend // divisor
    if isinstance(op, affine.AffineApplyOp):
        operands, indexing = [read(x, given) for x in op.operands], op.map.value
        return evaluate(
            indexing.results[0], operands[: indexing.n_dims], operands[indexing.n_dims :]
        )
    return Symbolic.of(Opaque(index))


def evaluate(expression: ir.AffineExpr, dims: Shape, symbols: Shape) -> Size:
    if isinstance(expression, ir.AffineConstantExpr):
        return int(expression.value)
    if isinstance(expression, ir.AffineDimExpr | ir.AffineSymbolExpr):
        return (dims if isinstance(expression, ir.AffineDimExpr) else symbols)[expression.position]
    operands = (evaluate(side, dims, symbols) for side in (expression.lhs, expression.rhs))
    return AFFINE[type(expression)](*operands)


def is_size_type(kind: ir.Type) -> bool:
    return isinstance(kind, ir.IndexType) or str(kind) == "i64"


def shape_of(value: ir.Value) -> list[Any]:
    """The `Size` of each axis. A scalar has no axes."""
    shape = getattr(value.type, "shape", [])
    if dma.DYNAMIC not in shape:
        return shape
    found = derived_shape(value) or [Symbolic.of(Opaque(value, axis)) for axis in range(len(shape))]
    return [size if declared == dma.DYNAMIC else declared for declared, size in zip(shape, found)]


def is_known(value: ir.Value) -> bool:
    """Whether `value` is a tensor with no axis that is always empty, and a symbol for each `?`.

    The symbol must grow with the inputs, or else sizes would not sort as they should.
    """
    kind = value.type
    if not isinstance(kind, ir.RankedTensorType) or kind.encoding is not None:
        return False
    shape = shape_of(value)
    return static(shape) == kind.shape and all(size > 0 for size in shape)


def derived_shape(value: ir.Value) -> Shape | None:
    op = value.owner
    match op:
        case ir.Block():
            return argument_shape(value)
        case tensor.EmptyOp():
            return with_sizes(value.type, op.operands)
        case tensor.ExpandShapeOp():
            return list(map(read, edit.mixed(op.static_output_shape, op.output_shape)))
        case tensor.CollapseShapeOp():
            source = shape_of(op.src)
            return [prod(source[axis.value] for axis in group) for group in op.reassociation]
        case tensor.ExtractSliceOp():  # Only static axes are ever dropped.
            return with_sizes(value.type, op.sizes)
        case tensor.InsertSliceOp() | tensor.InsertOp():
            return shape_of(op.dest)
        case tensor.CastOp() if isinstance(op.source.type, ir.RankedTensorType):
            return shape_of(op.source)
        case memref.TransposeOp():
            return [shape_of(op.in_)[axis.position] for axis in op.permutation.value.results]
        case tensor.ConcatOp():
            shapes, axis = list(map(shape_of, op.inputs)), op.dim.value
            return [*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :]]
        case tensor.PadOp():
            low, high = edit.mixed(op.static_low, op.low), edit.mixed(op.static_high, op.high)
            return padded_shape(op.source, dma.Padding(low, high, dma.Mode.POISON))
        case dma.PadOp() | dma.UnpadOp() | dma.StartTensorCopyOp():
            whole = padded_shape(op.source, op.padding)
            return list(map(read, op.window.sizes)) if op.window else whole
        case dma.WaitForTensorCopyOp():
            return shape_of(op.start.pending)
        case flow.TensorBitCastOp() | flow.TensorReshapeOp() | flow.TensorSliceOp():
            return with_sizes(value.type, op.result_dims)
        case flow.TensorUpdateOp():
            return with_sizes(value.type, op.target_dims)
        case flow.TensorCloneOp():
            return shape_of(op.operands[0])
        case flow.TensorTieShapeOp():
            return with_sizes(value.type, op.dynamic_dims)
        case flow.DispatchOp():
            before = count_dynamic(list(op.results.types)[: value.result_number])
            return with_sizes(value.type, list(op.result_dims)[before:])
        case _ if linalg.get_indexing_maps(op) is not None:
            return shape_of(op.operands[len(op.operands) - len(op.results) + value.result_number])
    return None


def with_sizes(kind: ir.ShapedType, dynamic: Iterable[ir.Value]) -> list[Size]:
    return list(map(read, edit.mixed(kind.shape, dynamic)))


def count_dynamic(kinds: Iterable[ir.Type]) -> int:
    return sum(getattr(kind, "shape", []).count(dma.DYNAMIC) for kind in kinds)


def padded_shape(source: ir.Value, padding: dma.Padding) -> list[Size]:
    amounts = enumerate(zip(padding.low, shape_of(source), padding.high))
    return [
        read(low) + padding.spread(axis, extent) + read(high) + padding.tail_of(axis)
        for axis, (low, extent, high) in amounts
    ]


def argument_shape(
    argument: ir.Value, given: Mapping[ir.Value, Size] | None = None
) -> Shape | None:
    """The shape of an argument of a kernel, in terms of the sizes that the kernel takes."""
    block = argument.owner
    if SIZES not in block.owner.attributes:
        return None
    before = count_dynamic(list(block.arguments.types)[: argument.arg_number])
    numbers = list(block.owner.attributes[SIZES])[before:]
    sizes = edit.mixed(argument.type.shape, [block.arguments[number] for number in numbers])
    return [read(size, given) for size in sizes]


def static(shape: Shape) -> list[int]:
    """`shape` as a type has it."""
    return [dma.DYNAMIC if isinstance(size, Symbolic) else size for size in shape]


def dynamic(shape: Shape) -> list[ir.Value]:
    """Compute the sizes that `static` leaves out."""
    return [size.value for size in open_among(shape)]


def mixed(shape: Shape) -> list[dma.Index]:
    return edit.mixed(static(shape), dynamic(shape))


def tensor_type(shape: Shape, element: ir.Type) -> ir.RankedTensorType:
    return ir.RankedTensorType.get(static(shape), element)


def empty(shape: Shape, element: ir.Type) -> ir.Value:
    return tensor.empty(mixed(shape), element)


def likely(size: Size) -> int:
    """What `size` is for the model's example inputs, or else a guess. It guides only speed."""
    if isinstance(size, int):
        return size
    return size.scale * prod(map(likely_factor, size.factors.elements()))


def likely_factor(factor: Sum) -> int:
    if (example := in_example(Symbolic(1, Counter([factor])))) is not None:
        return max(example, 1)
    is_batch = isinstance(factor.atom, Opaque) and factor.atom.axis == 0
    return 1 if is_batch and factor.atom.value.type.rank > 1 else USUAL_EXTENT  # type: ignore[union-attr]


def in_example(size: Size | Opaque | Quotient) -> int | None:
    """None if `size` depends on the data, or on an input that has no example."""
    if isinstance(size, int):
        return size
    if isinstance(size, Opaque):
        return opaque_in_example(size)
    if isinstance(size, Quotient):
        dividend, divisor = in_example(size.dividend), in_example(size.divisor)
        return None if dividend is None or not divisor else dividend // divisor
    total = size.scale
    for factor in size.factors.elements():
        found = [in_example(atom) for atom in factor.terms]
        if None in found:
            return None
        total *= factor.constant + sum(map(operator.mul, found, factor.terms.values()))
    return total


def opaque_in_example(atom: Opaque) -> int | None:
    value, owner = atom.value, atom.value.owner
    if isinstance(owner, arith.MaxSIOp | arith.MinSIOp):
        found = [n for x in owner.operands if (n := in_example(read(x))) is not None]
        extreme = max if isinstance(owner, arith.MaxSIOp) else min
        return extreme(found) if len(found) == 2 else None
    if not isinstance(owner, ir.Block):
        return None
    attributes = owner.owner.attributes
    if atom.axis is None:
        return attributes[LIKELY][value.arg_number] if LIKELY in attributes else None
    own = attributes["arg_attrs"][value.arg_number] if "arg_attrs" in attributes else {}
    return own[LIKELY_SHAPE][atom.axis] if LIKELY_SHAPE in own else None
