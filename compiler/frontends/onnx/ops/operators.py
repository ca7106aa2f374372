"""Lowers the ONNX ops of an MLIR module, as `iree-import-onnx` writes them, by the same table.

%y = torch.operator "onnx.Conv"(%x, %w) {torch.onnx.strides = [2, 2]}   ->   linalg on tensors
"""

from typing import Any

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith

from padc.dialects.diagnostics import IRError, source_line
from padc.frontends.mlir.torch_dialect import torch_values as values
from padc.frontends.onnx.ops import table
from padc.frontends.onnx.ops.random import RANDOM_OPS
from padc.frontends.primitives import dtypes
from padc.frontends.primitives.tensor import Tensor, constant
from padc.passes.support import constants, edit

PREFIX = "torch.onnx."
# IREE's lowerings of these ignore some operands and attributes, or are wrong at the borders.
WRONG_IN_IREE = ("GridSample", "LSTM", "RNN")
# ONNX Runtime has ops of these names too, with other operands.
STANDARD_SINCE_23 = ("Attention", "RotaryEmbedding")


def operators_in(module: ir.Module) -> list[ir.OpView]:
    found = edit.find_named(module.operation, "torch.operator")
    return [op for op in found if values.name_of(op).startswith("onnx.")]


def op_type(op: ir.OpView) -> str:
    return values.name_of(op).removeprefix("onnx.")


def capture(module: ir.Module) -> list[tuple[str, str]]:
    """Lower each op on ranked tensors that the table has. List the others, with their places."""
    lowered: dict[ir.Value, Tensor] = {}
    left = []
    for op in operators_in(module):
        if op_type(op) == "Constant":
            continue
        lowering = lowering_of(op)
        results = [y for y in op.results if not values.is_none(y)]
        has_tensors = all(str(y.type).startswith("!torch.vtensor") for y in results) and all(
            values.is_none(x) or x in lowered or is_known_tensor(x) for x in op.operands
        )
        if lowering and has_tensors and not op.regions:
            with ir.InsertionPoint(op), op.location:
                lower(op, lowering, lowered)
        elif op_type(op) in WRONG_IN_IREE:
            raise IRError(op, f"{op.attributes['name']} needs operands of known rank and type")
        else:
            left.append((op_type(op), source_line(op.location)))
    return left


def lowering_of(op: ir.OpView) -> table.Lowering | None:
    """An op does not say which domain it is of, but its function lists the opsets."""
    function = op.operation.parent
    while function.name not in ("func.func", "util.func"):
        function = function.parent
    meta = {
        name.removeprefix("torch.onnx_meta."): function.attributes[name]
        for name in function.attributes
    }
    opset = meta["opset_version"].value if "opset_version" in meta else 0
    is_standard = op_type(op) in STANDARD_SINCE_23 and opset >= 23
    if op_type(op) in RANDOM_OPS:  # An MLIR file has no state to count its calls in.
        return None
    if lowering := table.find("", op_type(op), opset):
        return lowering
    if table.MICROSOFT in meta.get("opset_versions", ()) and not is_standard:
        return table.find(table.MICROSOFT, op_type(op), 1)
    return None


def is_known_tensor(x: ir.Value) -> bool:
    kind = values.builtin_type(x)
    return kind is not None and str(kind.element_type) in dtypes.DTYPES


def lower(op: ir.OpView, lowering: table.Lowering, lowered: dict[ir.Value, Tensor]) -> None:
    """`lowered` keeps what is known of each result, such as its elements, for the ops after it."""
    operands = [
        None if values.is_none(x) else lowered[x] if x in lowered else tensor_of(x)
        for x in op.operands
    ]
    attributes = {
        name.removeprefix(PREFIX): attribute_value(op.attributes[name])
        for name in op.attributes
        if name.startswith(PREFIX)
    }
    try:
        results: Any = table.apply(lowering, operands, attributes, len(op.results))
    except dtypes.Unsupported as error:
        raise IRError(op, f"{op.attributes['name']}: {error}") from error
    for declared, y in zip(op.results, results):
        if not values.is_none(declared):
            require_fit(op, declared, y)
    lowered.update(
        zip(values.replace(op, *(None if y is None else y.value for y in results)), results)
    )


def require_fit(op: ir.OpView, declared: ir.Value, y: Tensor) -> None:
    kind = values.builtin_type(declared)
    sizes = [] if kind is None else list(zip(kind.shape, y.shape))
    differs = any(
        isinstance(own, int) and size not in (own, ir.ShapedType.get_dynamic_size())
        for size, own in sizes
    )
    if differs or (kind is not None and kind.rank != y.ndim):
        raise IRError(op, f"{op.attributes['name']} gives {y}, but its result is a {declared.type}")


def tensor_of(x: ir.Value) -> Tensor:
    if (elements := values.literal(x)) is not None:
        return constant_of(elements)
    dtype = dtypes.dtype_of(values.builtin_type(x).element_type)
    return Tensor.of(values.to_builtin(x), f"u{dtype.itemsize}" if values.is_unsigned(x) else dtype)


def constant_of(elements: ir.Attribute) -> Tensor:
    kind = elements.type
    element = str(kind.element_type)
    dtype = (
        np.dtype(f"uint{element[2:]}")
        if element.startswith("ui")
        else dtypes.dtype_of(ir.Type.parse(element.removeprefix("s")))
    )
    if 0 in kind.shape:
        return constant(np.empty(kind.shape, dtype))
    if isinstance(elements, ir.DenseIntElementsAttr):
        return constant(np.array(list(elements)).astype(dtype).reshape(kind.shape))
    holder = arith.ConstantOp(kind, elements)
    bits = constants.read_bits(holder.result)
    edit.erase(holder)
    return constant(bits.view(dtype))


def attribute_value(attribute: ir.Attribute) -> Any:
    if isinstance(attribute, ir.ArrayAttr):
        return list(map(attribute_value, attribute))
    is_tensor = isinstance(getattr(attribute, "type", None), ir.RankedTensorType)
    return constant_of(attribute) if is_tensor else attribute.value
