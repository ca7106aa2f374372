"""Lowers torch's pads before IREE can: it turns every mode but constant into slices and gathers."""

import re
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import tensor

from padc.dialects import dma
from padc.frontends.program import find

MODES = {
    "torch.aten.constant_pad_nd": dma.Mode.CONSTANT,
    "torch.aten.reflection_pad": dma.Mode.REFLECT,
    "torch.aten.replication_pad": dma.Mode.REPLICATE,
}
# ONNX's names for the modes survive in `aten.pad`.
SPELLINGS = {"edge": dma.Mode.REPLICATE, "wrap": dma.Mode.CIRCULAR}


def capture(module: ir.Module) -> None:
    """Rewrite each pad whose amounts and shapes are static."""
    for op in find(module.operation, "torch.aten.pad", *MODES):
        mode = mode_of(op)
        amounts = constant_list(op.operands[1]) if mode else None
        source = builtin_type(op.operands[0].type)
        if mode and amounts is not None and source is not None:
            with ir.InsertionPoint(op), op.location:
                rewrite(op, source, mode, amounts)


def rewrite(op: ir.OpView, kind: ir.RankedTensorType, mode: dma.Mode, amounts: list[int]) -> None:
    """Crop by the negative amounts, then pad by the others.

    torch.aten.pad %x, [-1, 2], "reflect"    becomes    dma.pad (extract_slice %x), high = [2]
    """
    # torch lists the amounts from the last axis back.
    amounts = amounts + [0] * (2 * kind.rank - len(amounts))
    low, high = amounts[-2::-2], amounts[::-2]
    if mode == dma.Mode.CONSTANT and min(amounts, default=0) >= 0:
        return
    value = convert("torch_c.to_builtin_tensor", op.operands[0], kind)
    value = crop(value, [max(-n, 0) for n in low], [max(-n, 0) for n in high])
    low, high = [max(n, 0) for n in low], [max(n, 0) for n in high]
    if mode == dma.Mode.CONSTANT:
        op.operands[0] = convert("torch_c.from_builtin_tensor", value, with_shape(op, value.type))
        op.operands[1] = integer_list([max(amount, 0) for amount in amounts])
        return
    shape = [sum(sizes) for sizes in zip(low, value.type.shape, high)]
    padded = ir.RankedTensorType.get(shape, kind.element_type)
    value = dma.PadOp(padded, value, dma.Padding(low, high, mode)).result
    value = convert("torch_c.from_builtin_tensor", value, with_shape(op, padded))
    op.result.replace_all_uses_with(convert("torch.tensor_static_info_cast", value, op.result.type))
    op.erase()


def crop(value: ir.Value, low: list[int], high: list[int]) -> ir.Value:
    sizes = [size - before - after for size, before, after in zip(value.type.shape, low, high)]
    if sizes == value.type.shape:
        return value
    kind = ir.RankedTensorType.get(sizes, value.type.element_type)
    return tensor.extract_slice(kind, value, [], [], [], low, sizes, [1] * len(sizes))


def mode_of(op: ir.OpView) -> dma.Mode | None:
    name = op.operation.name
    if name == "torch.aten.pad":
        spelling = constant(op.operands[2])
        return SPELLINGS.get(spelling) or next((m for m in dma.Mode if m == spelling), None)
    return MODES.get(name.rstrip("123d") if name[-2].isdigit() else name)


def producer(value: ir.Value) -> str:
    return value.owner.operation.name if isinstance(value, ir.OpResult) else ""


def constant(value: ir.Value) -> Any:
    known = producer(value) in ("torch.constant.int", "torch.constant.str")
    return value.owner.attributes["value"].value if known else None


def constant_list(value: ir.Value) -> list[int] | None:
    if producer(value) != "torch.prim.ListConstruct":
        return None
    items = [constant(item) for item in value.owner.operands]
    return None if None in items else items


def integer_list(numbers: list[int]) -> ir.Value:
    integer, i64 = ir.Type.parse("!torch.int"), ir.IntegerType.get_signless(64)
    items = [
        ir.Operation.create("torch.constant.int", [integer], [], {"value": value}).result
        for value in (ir.IntegerAttr.get(i64, number) for number in numbers)
    ]
    kind = ir.Type.parse("!torch.list<int>")
    return ir.Operation.create("torch.prim.ListConstruct", [kind], items).result


def convert(name: str, value: ir.Value, kind: ir.Type) -> ir.Value:
    return ir.Operation.create(name, [kind], [value]).result


# The bindings have no classes for torch's types, so these two read and write their syntax.
VTENSOR = re.compile(r"!torch\.vtensor<\[([\d,]*)\],(.+)>")


def builtin_type(kind: ir.Type) -> ir.RankedTensorType | None:
    """The tensor type of a `!torch.vtensor` of static shape."""
    match = VTENSOR.fullmatch(str(kind))
    if not match:
        return None
    shape = [int(size) for size in match[1].split(",") if size]
    return ir.RankedTensorType.get(shape, ir.Type.parse(re.sub("^[su]i", "i", match[2])))


def with_shape(op: ir.OpView, like: ir.RankedTensorType) -> ir.Type:
    """The type of the source of `op`, with the shape of `like`."""
    return ir.Type.parse(re.sub(r"\[.*\]", str(like.shape), str(op.operands[0].type)))
