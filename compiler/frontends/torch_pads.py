"""Lowers torch's pads before IREE can: it turns every mode but constant into slices and gathers."""

from iree.compiler import ir

from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.frontends import torch_values as values
from padc.frontends.program import find
from padc.passes.support import pads

# The mode of each op, and of each spelling that `aten.pad` has in torch or in ONNX.
MODES = {
    "torch.aten.constant_pad_nd": dma.Mode.CONSTANT,
    **{f"torch.aten.reflection_pad{rank}d": dma.Mode.REFLECT for rank in (1, 2, 3)},
    **{f"torch.aten.replication_pad{rank}d": dma.Mode.REPLICATE for rank in (1, 2, 3)},
}
SPELLINGS = {
    "constant": dma.Mode.CONSTANT,
    "reflect": dma.Mode.REFLECT,
    "replicate": dma.Mode.REPLICATE,
    "edge": dma.Mode.REPLICATE,
    "circular": dma.Mode.CIRCULAR,
    "wrap": dma.Mode.CIRCULAR,
}


def capture(module: ir.Module) -> None:
    """Rewrite each pad whose amounts are constants."""
    for op in find(module.operation, "torch.aten."):
        mode = MODES.get(op.name)
        if op.name == "torch.aten.pad":
            mode = SPELLINGS.get(values.constant(op.operands[2]))
        if mode is None:
            continue
        kind, amounts = values.builtin_type(op.operands[0]), values.constant(op.operands[1])
        if kind is None or amounts is None:
            continue
        if len(amounts) % 2 or len(amounts) > 2 * kind.rank:
            raise IRError(op, f"has {len(amounts)} amounts for {kind.rank} axes")
        # The amounts come in pairs, from the last axis back.
        amounts += [0] * (2 * kind.rank - len(amounts))
        crops = min(amounts, default=0) < 0
        with ir.InsertionPoint(op), op.location:
            if crops and not kind.has_static_shape:
                continue
            if mode.reads_source:
                make_opaque(op, mode, amounts[-2::-2], amounts[::-2])
            elif crops:
                cropped = crop(
                    op, values.to_builtin(op.operands[0]), amounts[-2::-2], amounts[::-2]
                )
                op.operands[0] = values.from_builtin(cropped, op.operands[0])
                op.operands[1] = values.integer_list(positive(amounts))


def make_opaque(op: ir.OpView, mode: dma.Mode, low: list[int], high: list[int]) -> None:
    """torch.aten.pad %x, [-1, 2], "reflect"   ->   extract_slice (dma.pad %x, high = [2])

    Torch wraps a circular pad around what is left after cropping. The other modes read the whole.
    """
    value = values.to_builtin(op.operands[0])
    if mode == dma.Mode.CIRCULAR:
        value = crop(op, value, low, high)
    padding = dma.Padding(positive(low), positive(high), mode)
    shape = [
        size if size == dma.DYNAMIC else before + size + after
        for before, size, after in zip(positive(low), value.type.shape, positive(high))
    ]
    value = dma.PadOp(
        ir.RankedTensorType.get(shape, value.type.element_type), value, padding
    ).result
    values.replace(op, value if mode == dma.Mode.CIRCULAR else crop(op, value, low, high))


def crop(op: ir.OpView, value: ir.Value, low: list[int], high: list[int]) -> ir.Value:
    """Take the negative amounts off `value`."""
    before, after = positive([-n for n in low]), positive([-n for n in high])
    if not any(before + after):
        return value
    sizes = [size - first - last for size, first, last in zip(value.type.shape, before, after)]
    if min(sizes) < 0:
        raise IRError(op, f"cannot crop {value.type.shape} by {before} and {after}")
    return pads.build_slice(value, dma.Window(before, sizes, [1] * len(sizes))).result


def positive(amounts: list[int]) -> list[int]:
    return [max(amount, 0) for amount in amounts]
