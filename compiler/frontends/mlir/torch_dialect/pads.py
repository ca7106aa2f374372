"""Lowers torch's pads before IREE can: it turns every mode but constant into slices and gathers.

Their gradients, which IREE does not lower at all, become `dma.unpad`.
"""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith

from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.frontends.mlir.torch_dialect import torch_values as values
from padc.passes.support import edit

# The mode of each op, and of each spelling that `aten.pad` has in torch or in ONNX.
MODES = {
    "torch.aten.constant_pad_nd": dma.Mode.CONSTANT,
    **{f"torch.aten.reflection_pad{rank}d": dma.Mode.REFLECT for rank in (1, 2, 3)},
    **{f"torch.aten.replication_pad{rank}d": dma.Mode.REPLICATE for rank in (1, 2, 3)},
}
GRADIENTS = {
    "torch.padc.circular_pad_backward": dma.Mode.CIRCULAR,
    **{f"{name}_backward": mode for name, mode in MODES.items() if mode.reads_source},
}
SPELLINGS = {
    "constant": dma.Mode.CONSTANT,
    "reflect": dma.Mode.REFLECT,
    "replicate": dma.Mode.REPLICATE,
    "edge": dma.Mode.REPLICATE,
    "circular": dma.Mode.CIRCULAR,
    "wrap": dma.Mode.CIRCULAR,
}

Amounts = Sequence[int]


def capture(module: ir.Module) -> None:
    """Rewrite each pad, and each gradient of one, whose amounts are constants."""
    for op in edit.find_named(module.operation, "torch.aten.", "torch.operator"):
        name = values.name_of(op)
        with ir.InsertionPoint(op), op.location:
            if name in GRADIENTS:
                lower_gradient(op, GRADIENTS[name])
            elif name in MODES:
                lower(op, MODES[name])
            elif name == "torch.aten.pad" and values.constant(op.operands[2]) in SPELLINGS:
                lower(op, SPELLINGS[values.constant(op.operands[2])])


def read_amounts(op: ir.OpView, listed: ir.Value) -> tuple[Amounts, Amounts] | None:
    """The low and high amounts for each axis of operand 0, if padc can lower the pad."""
    kind, amounts = values.builtin_type(op.operands[0]), values.constant(listed)
    if kind is None or amounts is None:
        return None
    if len(amounts) % 2 or len(amounts) > 2 * kind.rank:
        raise IRError(op, f"has {len(amounts)} amounts for {kind.rank} axes")
    if min(amounts, default=0) < 0 and not kind.has_static_shape:
        return None
    # The amounts come in pairs, from the last axis back.
    amounts += [0] * (2 * kind.rank - len(amounts))
    return amounts[-2::-2], amounts[::-2]


def lower(op: ir.OpView, mode: dma.Mode) -> None:
    """torch.aten.pad %x, [-1, 2], "reflect"   ->   crop (dma.pad %x, high = [2]), low = [1]

    Torch wraps a circular pad around what is left after cropping. The other modes read the whole.
    """
    amounts = read_amounts(op, op.operands[1])
    if amounts is None:
        return
    low, high = amounts
    if mode == dma.Mode.CONSTANT:
        fill = constant_fill(op) if min([*low, *high], default=0) < 0 else None
        if fill is not None:  # IREE lowers the others well.
            values.replace(op, pad(values.to_builtin(op.operands[0]), low, high, mode, fill))
        return
    x = values.to_builtin(op.operands[0])
    if mode == dma.Mode.CIRCULAR:
        x = pad(crop(x, low, high), positive(low), positive(high), mode)
    else:
        x = crop(pad(x, positive(low), positive(high), mode), low, high)
    values.replace(op, x)


def lower_gradient(op: ir.OpView, mode: dma.Mode) -> None:
    gradient, source, listed = op.operands
    amounts = read_amounts(op, listed)
    if amounts is not None and all(map(values.is_static_float, (gradient, source))):
        result, padding = values.builtin_type(source), dma.Padding(*amounts, mode)
        x = values.to_builtin(gradient)
        is_padded = any([*padding.low, *padding.high])
        values.replace(op, dma.UnpadOp(result, x, padding).result if is_padded else x)


def constant_fill(op: ir.OpView) -> ir.Value | None:
    given, element = op.operands[-1], values.builtin_type(op.operands[0]).element_type
    number = 0 if values.is_none(given) else values.constant(given)
    if number is None or not isinstance(element, ir.FloatType | ir.IntegerType):
        return None
    if isinstance(element, ir.FloatType):
        return arith.constant(element, float(number))
    return arith.constant(element, int(bool(number) if element.width == 1 else number))


def pad(
    x: ir.Value, low: Amounts, high: Amounts, mode: dma.Mode, fill: ir.Value | None = None
) -> ir.Value:
    if not any([*low, *high]):
        return x
    shape = [n if n == dma.DYNAMIC else a + n + b for a, n, b in zip(low, x.type.shape, high)]
    result = ir.RankedTensorType.get(shape, x.type.element_type)
    return dma.PadOp(result, x, dma.Padding(low, high, mode, fill)).result


def crop(x: ir.Value, low: Amounts, high: Amounts) -> ir.Value:
    """Take the negative amounts off `x`. As a pad, that folds into the copy of a kernel."""
    low, high = ([min(n, 0) for n in side] for side in (low, high))
    return pad(x, low, high, dma.Mode.CONSTANT, edit.zero(x.type.element_type))


def positive(amounts: Amounts) -> list[int]:
    return [max(amount, 0) for amount in amounts]
