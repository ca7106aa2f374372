"""Which ops a kernel can absorb, and which values must be in memory."""

from collections.abc import Iterable
from operator import sub

from iree.compiler import ir
from iree.compiler.dialects import arith, tensor

from padc.passes.fusion import lookups
from padc.passes.support import edit, maps, shapes, views
from padc.passes.support.shapes import shape_of
from padc.passes.support.symbolic import open_among

HOST = "padc.host"  # on a linalg op: no kernel may take it
MAX_OPS = 100  # the most ops that fuse into one kernel
STORABLE = ("f8E4M3FN", "f8E5M2", "f16", "bf16", "f32", "f64", "i1", "i8", "i16", "i32", "i64")


def is_storable(kind: ir.Type) -> bool:
    """Whether kernels read and write elements of this type."""
    return str(edit.element_of(kind)) in STORABLE


def elementwise(op: ir.OpView | ir.Block) -> maps.Structured | None:
    """`op`, if it is an elementwise op of known sizes whose body a kernel can compute."""
    structured = maps.Structured.match(op)
    if structured is None or not structured.is_elementwise or len(op.results) != 1:
        return None
    tensors = [value for value in op.operands if isinstance(value.type, ir.ShapedType)]
    is_simple = edit.is_scalar_code(structured.body) and all(map(shapes.is_known, tensors))
    return structured if is_simple and HOST not in op.attributes else None


def is_fusible(op: ir.OpView | ir.Block) -> bool:
    """Whether `op` is elementwise, or only moves the elements of tensors of known sizes."""
    if isinstance(op, tensor.ConcatOp | tensor.ExtractSliceOp):
        return shifts_by_constants(op)
    return views.viewed(op) is not None or elementwise(op) is not None


def shifts_by_constants(op: tensor.ConcatOp | tensor.ExtractSliceOp) -> bool:
    """Whether the result is each source with a static amount added or cut off at either end."""
    is_slice = isinstance(op, tensor.ExtractSliceOp)
    sources = [op.source] if is_slice else list(op.inputs)
    if not all(map(shapes.is_known, [*sources, op.result])):
        return False
    if is_slice and (len(op.offsets) or len(op.strides)):
        return False
    if all(map(views.is_static, [*sources, op.result])):
        return True
    shape = shape_of(op.result)
    return all(
        len(shape) == source.type.rank and not open_among(map(sub, shape_of(source), shape))
        for source in sources
    )


def reads_only_parameters(op: maps.Structured) -> bool:
    """Whether `op` reads one constant or argument at most, so that no kernel ends in it."""
    bases = [views.views_of(value)[0].base for value, _ in op.used_operands]
    return len(bases) <= 1 and all(map(is_parameter, bases))


def is_cast_of_parameter(op: maps.Structured) -> bool:
    """Whether `op` ends a run of single scalar ops from one constant or argument, or from none."""
    if len(op.body.operations) > 2 or len(op.used_operands) > 1:
        return False
    producers = [elementwise(views.views_of(x)[0].base.owner) for x, _ in op.used_operands]
    return reads_only_parameters(op) or any(map(is_cast_of_parameter, filter(None, producers)))


def reads_only_arguments(op: maps.Structured) -> bool:
    """Whether `op` follows from the function's arguments by elementwise ops, and from no kernel."""
    read = sources(op.op.results[0])
    return all(map(is_parameter, read)) and not all(map(edit.is_constant, read))


def sources(value: ir.Value) -> set[ir.Value]:
    """The tensors that `value` comes from by elementwise ops and views."""
    seen, pending, found = {value}, [value], set()
    while pending:
        last = pending.pop()
        if not is_fusible(last.owner):
            found.add(last)
            continue
        operands = {x for x in last.owner.operands if is_data(x)} - seen
        seen |= operands
        pending += operands
    return found


def is_data(value: ir.Value) -> bool:
    is_tensor = isinstance(value.type, ir.RankedTensorType)
    return is_tensor and getattr(value.owner, "name", "") != "tensor.empty"


def is_parameter(value: ir.Value) -> bool:
    return edit.is_constant(value) or isinstance(value.owner, ir.Block)


def splat_value(value: ir.Value) -> ir.Attribute | None:
    """The number in every element of `value`, if that is a splat constant."""
    op = value.owner
    is_dense = isinstance(op, arith.ConstantOp) and isinstance(op.value, ir.DenseElementsAttr)
    return op.value.get_splat_value() if is_dense and op.value.is_splat else None


def stored_operands(op: ir.OpView) -> range:
    """The numbers of the operands that a host op stores or returns, and so needs in memory."""
    if isinstance(op, tensor.InsertSliceOp):
        return range(1)
    name = op.operation.name
    escapes = name in ("func.return", "util.return") or name.endswith("global.store")
    return range(len(op.operands) if escapes or name.startswith("hal.tensor.") else 0)


def erase_unused(producers: Iterable[ir.OpView | ir.Block]) -> None:
    """Erase those of `producers` that are fusible and have lost their last user."""
    for op in [op for op in producers if is_fusible(op) and not edit.is_used(op)]:
        erase_with_producers(op)


def erase_with_producers(op: ir.OpView) -> None:
    """Erase `op`, and the fusible ops that only it needed."""
    pending = [op]
    while pending:
        last = pending.pop()
        lookup = lookups.read(last)
        read = [*last.operands, *([lookup.extract.tensor] if lookup else [])]
        producers = {value.owner for value in read}
        edit.erase(last)
        unused = [op for op in producers if isinstance(op, ir.OpView) and not edit.is_used(op)]
        pending += [op for op in unused if is_fusible(op) or lookups.read(op)]
