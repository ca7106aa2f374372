"""Does arithmetic on unsigned integers in wider signed ones. IREE takes many of them as signed.

%y = div(%x: ui8, 255)   ->   %y = div(extui(%x), 255)
"""

import re

from iree.compiler import ir
from iree.compiler.dialects import arith

from padc.frontends.mlir.torch_dialect import torch_values as values
from padc.passes.support import edit

# The signed type that holds each unsigned one.
WIDER = {"ui8": "si32", "ui16": "si32", "ui32": "si64"}

# The ops that only move elements, convert them, or ask for a size. Any other is widened.
KEPT = re.compile(
    r"to|_to_copy|type_as|clone|contiguous|detach|alias|lift_fresh_copy|size|dim|numel|item|Int"
    r"|view|_unsafe_view|reshape|flatten|unflatten|(un)?squeeze|expand|broadcast_to|permute|t"
    r"|transpose|(slice|select|diagonal|as_strided)(_scatter)?|fill|\w+_like|new_\w+"
    r"|\w*pad\w*|int_repr|\w*quantize\w*"
)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def widen(module: ir.Module) -> None:
    for op in edit.find_named(module.operation, "torch.aten."):
        stem = op.name.split(".")[2]
        if stem in ("cat", "stack"):
            widen_pieces(op)
        narrow = next((kind for kind in map(element_of, op.operands) if kind in WIDER), None)
        if narrow and not KEPT.fullmatch(stem):
            with ir.InsertionPoint(op), op.location:
                widen_operands(op, narrow, stem)
            with ir.InsertionPoint.after(op), op.location:
                for result in op.results:
                    widen_result(result)
    if edit.find(module.operation, arith.ExtUIOp):
        edit.run_upstream(module.operation, "convert-elementwise-to-linalg")


def widen_operands(op: ir.OpView, narrow: str, stem: str) -> None:
    """As in torch, a whole number that meets an unsigned tensor first wraps round to its type."""
    stays_narrow = stem in COMPARISONS or element_of(op.results[0]) == narrow
    wraps = stays_narrow and "Scalar" in op.name
    for number, operand in enumerate(list(op.operands)):
        if (kind := element_of(operand)) in WIDER:
            op.operands[number] = cast(operand, WIDER[kind])
        elif wraps and number == 1 and values.producer(operand) == "torch.constant.int":
            op.operands[number] = integer(values.constant(operand) % 2 ** int(narrow[2:]))


def widen_pieces(op: ir.OpView) -> None:
    """Those that are joined to pieces of a wider type."""
    listed = op.operands[0]
    if values.producer(listed) == "torch.prim.ListConstruct":
        kinds, whole = list(map(element_of, listed.owner.operands)), element_of(op.result)
        if any(kind in WIDER and kind != whole for kind in kinds):
            with ir.InsertionPoint(op), op.location:
                pieces = [
                    cast(x, WIDER[kind]) if kind in WIDER else x
                    for x, kind in zip(listed.owner.operands, kinds)
                ]
                op.operands[0] = edit.copy_op(listed.owner, pieces).result


def widen_result(result: ir.Value) -> None:
    if (kind := element_of(result)) in WIDER:
        uses = [(use.owner, use.operand_number) for use in result.uses]
        result.set_type(with_element(result, WIDER[kind]))
        narrowed = cast(result, kind)
        for user, number in uses:
            user.operands[number] = narrowed


def element_of(value: ir.Value) -> str:
    match = values.VTENSOR.fullmatch(str(value.type))
    return match[2] if match else ""


def with_element(value: ir.Value, element: str) -> ir.Type:
    return ir.Type.parse(re.sub(r"\w+>$", f"{element}>", str(value.type)))


def cast(value: ir.Value, element: str) -> ir.Value:
    """On builtin tensors: the dialect's own cast knows no unsigned type but ui8."""
    elements = values.to_builtin(value)
    kind = ir.RankedTensorType.get(elements.type.shape, ir.Type.parse(element[1:]))
    elements = (arith.trunci if element in WIDER else arith.extui)(kind, elements)
    result = with_element(value, element)
    return ir.Operation.create("torch_c.from_builtin_tensor", [result], [elements]).result


def integer(number: int) -> ir.Value:
    value = {"value": ir.IntegerAttr.get(ir.IntegerType.get_signless(64), number)}
    return ir.Operation.create(
        "torch.constant.int", [ir.Type.parse("!torch.int")], [], value
    ).result
