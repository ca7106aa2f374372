"""The bits of constant tensors, to NumPy and back.

While `outside` is in force, the bits of a new constant stay in NumPy, and the IR has only a name:

    arith.constant dense_resource<padc_weight_3> : tensor<64x64xf32>
"""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from math import prod

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, func

from padc.dialects.diagnostics import IRError
from padc.passes.support import edit

# Computes a weight, as arrays whose elements follow each other in row-major order.
Weight = Callable[[], Iterable[np.ndarray]]

# A weight's number. MLIR adds a suffix to a resource's name each time that it declares it again.
WEIGHT = re.compile(r"dense_resource<padc_weight_(\d+)[_\d]*>")

LARGE_BYTES = 1 << 14  # A smaller literal costs little in the IR, where it may fold.

_weights: ContextVar[list[Weight] | None] = ContextVar("weights", default=None)


@contextlib.contextmanager
def outside(weights: list[Weight] | None) -> Iterator[None]:
    """Add new constants to `weights` and look old ones up there. With None, the IR holds them."""
    token = _weights.set(weights)
    try:
        yield
    finally:
        _weights.reset(token)


def is_constant(value: ir.Value) -> bool:
    op = value.owner
    if not isinstance(op, arith.ConstantOp):
        return False
    return isinstance(op.value, ir.DenseElementsAttr) or is_resource(op.value)


def is_resource(attribute: ir.Attribute) -> bool:
    try:
        ir.DenseResourceElementsAttr(attribute)  # The bindings never downcast one themselves.
    except ValueError:
        return False
    return True


def weight_number(attribute: ir.Attribute) -> int | None:
    """None unless `attribute` names a weight that is outside the IR."""
    found = WEIGHT.match(str(attribute)) if is_resource(attribute) else None
    return int(found[1]) if found else None


def read_bits(value: ir.Value) -> np.ndarray:
    """The elements of a constant, as integers of their width. The array must not be written."""
    op, shape = value.owner, value.type.shape
    width = edit.element_bytes(value.type.element_type)
    dtype = np.dtype(f"i{width}" if width <= 8 else f"V{width}")
    weights, number = _weights.get(), weight_number(op.value)
    if weights is not None and number is not None:
        first, *rest = weights[number]()
        whole = np.concatenate([first, *rest], axis=None) if rest else first
        return whole.view(dtype).reshape(shape)
    if is_resource(op.value):
        return read_resource(op).view(dtype).reshape(shape)
    # The bindings have no buffer of bf16, so MLIR folds a cast to integers first.
    module = ir.Module.create()
    bits = ir.RankedTensorType.get(shape, ir.IntegerType.get_signless(8 * dtype.itemsize))
    function = func.FuncOp("bits", ([], [bits]), ip=ir.InsertionPoint(module.body))
    with ir.InsertionPoint(function.add_entry_block()):
        func.return_([arith.bitcast(bits, op.clone().result)])
    edit.run_upstream(function, "canonicalize")
    return np.array(edit.yielded(function.entry_block).owner.value).reshape(shape)


def read_resource(op: arith.ConstantOp) -> np.ndarray:
    """The bytes of a resource. The bindings show them only as text, after an alignment."""
    module = ir.Module.create()
    op.clone(ip=ir.InsertionPoint(module.body))
    blob = re.search(r'"0x[0-9A-F]{8}', text := module.operation.get_asm())
    if blob is None:
        raise IRError(op, "has a resource with no data")
    data = bytes.fromhex(text[blob.end() : text.index('"', blob.end())])
    if len(data) != (size := stored_bytes(op.type)):
        raise IRError(op, f"has a resource of {len(data)} bytes, but its type takes {size}")
    return np.frombuffer(data, np.uint8)


def stored_bytes(kind: ir.RankedTensorType) -> int:
    """IREE packs elements of two or four bits."""
    width = getattr(kind.element_type, "width", None)
    bits = width if width in (2, 4) else 8 * edit.element_bytes(kind.element_type)
    return -(-prod(kind.shape) * bits // 8)


def build_constant(bits: np.ndarray, element: ir.Type) -> ir.Value:
    """`bits` may be a view in any order, which is not copied until the artifact is written."""
    return build_lazily(bits.shape, element, lambda: [bits])


def build_lazily(shape: Sequence[int], element: ir.Type, weight: Weight) -> ir.Value:
    kind = ir.RankedTensorType.get(shape, element)
    return arith.ConstantOp(kind, resource(kind, weight)).result


def resource(kind: ir.RankedTensorType, weight: Weight) -> ir.Attribute:
    if (weights := _weights.get()) is None:
        data = np.concatenate(list(weight()), axis=None)
        return ir.DenseResourceElementsAttr.get_from_buffer(data, "packed", kind)
    weights.append(weight)
    return ir.Attribute.parse(f"dense_resource<padc_weight_{len(weights) - 1}> : {kind}")


def bytes_of(weights: Iterable[Weight]) -> Iterator[memoryview]:
    return (piece.ravel().view(np.uint8).data for weight in weights for piece in weight())


def move_outside(module: ir.Operation) -> None:
    """Take the host's resources and large literals out of the IR. `outside` must be in force."""
    for op in filter(edit.is_used, edit.find(module, arith.ConstantOp, host_only=True)):
        if is_resource(op.value) and weight_number(op.value) is None:
            op.attributes["value"] = resource(op.type, [read_resource(op)].copy)
        elif is_large_literal(op):
            op.attributes["value"] = resource(op.type, [read_bits(op.result)].copy)


def is_large_literal(op: arith.ConstantOp) -> bool:
    if not isinstance(op.value, ir.DenseElementsAttr) or not isinstance(
        op.type, ir.RankedTensorType
    ):
        return False
    is_whole_bytes = getattr(op.type.element_type, "width", 0) in (8, 16, 32, 64)
    return is_whole_bytes and not op.value.is_splat and stored_bytes(op.type) >= LARGE_BYTES


def require_inside(module: ir.Operation) -> None:
    """In a module from a file, a weight's name would be taken for that of another weight."""
    for op in edit.find(module, arith.ConstantOp):
        if weight_number(op.value) is not None:
            raise IRError(op, "names a weight that padc kept outside this file")
