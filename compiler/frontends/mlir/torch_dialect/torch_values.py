"""Reading and building values of the torch dialect, for which the bindings have no classes."""

import re
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith

from padc.dialects.dma import DYNAMIC
from padc.passes.support import edit

VTENSOR = re.compile(r"!torch\.vtensor<\[([\d,?]*)\],(?!unk)(.+)>")

# The ops that give a constant tensor, and the attribute that holds it.
LITERALS = {"torch.vtensor.literal": "value", "onnx.Constant": "torch.onnx.value"}


def name_of(op: ir.OpView) -> str:
    """An op that the dialect lacks is a `torch.operator`, with its name in an attribute."""
    name = op.operation.name
    return op.attributes["name"].value if name == "torch.operator" else name


def producer(value: ir.Value) -> str:
    return name_of(value.owner) if isinstance(value, ir.OpResult) else ""


def literal(value: ir.Value) -> Any:
    """The attribute with the elements of a constant tensor, or else None."""
    key = LITERALS.get(producer(value))
    return value.owner.attributes[key] if key and key in value.owner.attributes else None


def constant(value: ir.Value) -> Any:
    """The Python value of a constant or a list of them, or else None."""
    if producer(value) == "torch.prim.ListConstruct":
        items = [constant(item) for item in value.owner.operands]
        return None if None in items else items
    known = producer(value) in [f"torch.constant.{k}" for k in ("int", "float", "bool", "str")]
    return value.owner.attributes["value"].value if known else None


def builtin_type(value: ir.Value) -> Any:
    """The tensor type of a `!torch.vtensor` whose rank and element type are known, or None."""
    match = VTENSOR.fullmatch(str(value.type))
    if not match:
        return None
    shape = [DYNAMIC if size == "?" else int(size) for size in match[1].split(",") if size]
    return ir.RankedTensorType.get(shape, ir.Type.parse(re.sub("^[su]i", "i", match[2])))


def is_static(value: ir.Value) -> bool:
    """Whether `value` is a tensor whose sizes are all known, and none of them zero."""
    kind = builtin_type(value)
    return kind is not None and kind.has_static_shape and all(kind.shape)


def is_static_float(value: ir.Value) -> bool:
    return is_static(value) and isinstance(builtin_type(value).element_type, ir.FloatType)


def is_unsigned(value: ir.Value) -> bool:
    return ",ui" in str(value.type)


def is_none(value: ir.Value) -> bool:
    return str(value.type) == "!torch.none"


def to_builtin(value: ir.Value) -> ir.Value:
    elements, kind = literal(value), builtin_type(value)
    if elements is not None and elements.type == kind:
        return arith.ConstantOp(kind, elements).result
    return ir.Operation.create("torch_c.to_builtin_tensor", [kind], [value]).result


def from_builtin(value: ir.Value, like: ir.Value) -> ir.Value:
    """`value` as a `!torch.vtensor` with the element type of `like`, which has the sign."""
    sizes = ",".join("?" if size == DYNAMIC else str(size) for size in value.type.shape)
    kind = ir.Type.parse(re.sub(r"\[.*\]", f"[{sizes}]", str(like.type)))
    return ir.Operation.create("torch_c.from_builtin_tensor", [kind], [value]).result


def replace(op: ir.OpView, *tensors: ir.Value) -> list[ir.Value]:
    """Replace the results of `op` by builtin `tensors`, and return what stands for each."""
    replacements = []
    for result, value in zip(op.results, tensors):
        if is_none(result):
            new = ir.Operation.create("torch.constant.none", [result.type])
        else:
            typed = from_builtin(value, result if builtin_type(result) else op.operands[0])
            new = ir.Operation.create("torch.tensor_static_info_cast", [result.type], [typed])
        result.replace_all_uses_with(new.result)
        replacements.append(new.result)
    edit.erase(op)
    return replacements
