"""The bits of constant tensors, to NumPy and back."""

import re

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, func

from padc.dialects.diagnostics import IRError
from padc.passes.support import edit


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


def read_bits(value: ir.Value) -> np.ndarray:
    """The cells of a constant, as integers of their width."""
    op, shape = value.owner, value.type.shape
    dtype = np.dtype(f"i{edit.element_bytes(value.type.element_type)}")
    if is_resource(op.value):
        # The bindings show a resource only as text: its alignment, then its bytes.
        module = ir.Module.create()
        op.clone(ip=ir.InsertionPoint(module.body))
        blob = re.search(r'"0x[0-9A-F]{8}', text := module.operation.get_asm())
        if blob is None:
            raise IRError(op, "has a resource with no data")
        digits = text[blob.end() : text.index('"', blob.end())]
        return np.frombuffer(bytes.fromhex(digits), dtype).reshape(shape)
    # The bindings have no buffer of bf16, so MLIR folds a cast to integers first.
    module = ir.Module.create()
    bits = ir.RankedTensorType.get(shape, ir.IntegerType.get_signless(8 * dtype.itemsize))
    function = func.FuncOp("bits", ([], [bits]), ip=ir.InsertionPoint(module.body))
    with ir.InsertionPoint(function.add_entry_block()):
        func.return_([arith.bitcast(bits, op.clone().result)])
    edit.run_upstream(function, "canonicalize")
    return np.array(edit.yielded(function.entry_block).owner.value).reshape(shape)


def build_constant(bits: np.ndarray, element: ir.Type) -> ir.Value:
    kind = ir.RankedTensorType.get(bits.shape, element)
    data = np.ascontiguousarray(bits)
    return arith.ConstantOp(
        kind, ir.DenseResourceElementsAttr.get_from_buffer(data, "packed", kind)
    ).result
