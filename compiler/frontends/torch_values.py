"""Reading and building values of the torch dialect, for which the bindings have no classes."""

import re
from collections.abc import Sequence
from typing import Any

from iree.compiler import ir

from padc.dialects.dma import DYNAMIC
from padc.passes.support import edit

VTENSOR = re.compile(r"!torch\.vtensor<\[([\d,?]*)\],(?!unk)(.+)>")


def producer(value: ir.Value) -> str:
    return value.owner.operation.name if isinstance(value, ir.OpResult) else ""


def constant(value: ir.Value) -> Any:
    """The Python value of a constant or a list of them, or else None."""
    if producer(value) == "torch.prim.ListConstruct":
        items = [constant(item) for item in value.owner.operands]
        return None if None in items else items
    known = producer(value) in ("torch.constant.int", "torch.constant.bool", "torch.constant.str")
    return value.owner.attributes["value"].value if known else None


def integer_list(numbers: Sequence[int]) -> ir.Value:
    integer, i64 = ir.Type.parse("!torch.int"), ir.IntegerType.get_signless(64)
    items = [
        ir.Operation.create("torch.constant.int", [integer], [], {"value": value}).result
        for value in (ir.IntegerAttr.get(i64, number) for number in numbers)
    ]
    kind = ir.Type.parse("!torch.list<int>")
    return ir.Operation.create("torch.prim.ListConstruct", [kind], items).result


def builtin_type(value: ir.Value) -> Any:
    """The tensor type of a `!torch.vtensor` whose rank and element type are known, or None."""
    match = VTENSOR.fullmatch(str(value.type))
    if not match:
        return None
    shape = [DYNAMIC if size == "?" else int(size) for size in match[1].split(",") if size]
    return ir.RankedTensorType.get(shape, ir.Type.parse(re.sub("^[su]i", "i", match[2])))


def to_builtin(value: ir.Value) -> ir.Value:
    return ir.Operation.create("torch_c.to_builtin_tensor", [builtin_type(value)], [value]).result


def from_builtin(value: ir.Value, like: ir.Value) -> ir.Value:
    """`value` as a `!torch.vtensor` with the element type of `like`, which has the sign."""
    sizes = ",".join("?" if size == DYNAMIC else str(size) for size in value.type.shape)
    kind = ir.Type.parse(re.sub(r"\[.*\]", f"[{sizes}]", str(like.type)))
    return ir.Operation.create("torch_c.from_builtin_tensor", [kind], [value]).result


def replace(op: ir.OpView, value: ir.Value) -> None:
    """Replace `op` by the builtin tensor `value`, which has the element type of operand 0."""
    result = from_builtin(value, op.operands[0])
    cast = ir.Operation.create("torch.tensor_static_info_cast", [op.result.type], [result])
    edit.replace(op, cast.result)
