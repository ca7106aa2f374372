"""One reading of the ops that pad: `tensor.pad`, `dma.pad`, `dma.unpad` and a waited-for copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import tensor

from padc.dialects import dma
from padc.passes.support import edit, shapes
from padc.passes.support.shapes import shape_of
from padc.passes.support.symbolic import Size, is_open

PAD_OPS = (tensor.PadOp, dma.PadOp, dma.UnpadOp, dma.WaitForTensorCopyOp)


@dataclass(frozen=True)
class Pad:
    source: ir.Value
    padding: dma.Padding
    window: dma.Slice | None = None


def depends_on_indices(pad: tensor.PadOp) -> bool:
    body = pad.region.blocks[0]
    return any(map(edit.has_uses, body.arguments))


def read_pad(op: ir.OpView | ir.Block) -> Pad | None:
    """What `op` pads and how, unless it is no pad or its value depends on its indices.

    A fill that a `tensor.pad` computes in its region is moved in front of it.
    """
    if isinstance(op, dma.WaitForTensorCopyOp):
        op = op.start
    if isinstance(op, dma.PadOp | dma.UnpadOp | dma.StartTensorCopyOp):
        return Pad(op.source, op.padding, op.window)
    if not isinstance(op, tensor.PadOp) or depends_on_indices(op):
        return None
    *computation, _ = op.region.blocks[0].operations
    for step in computation:
        step.move_before(op)
    fill = edit.yielded(op.region.blocks[0])
    low, high = edit.mixed(op.static_low, op.low), edit.mixed(op.static_high, op.high)
    if getattr(fill.owner, "name", None) == "ub.poison":
        return Pad(op.source, dma.Padding(low, high, dma.Mode.POISON))
    return Pad(op.source, dma.Padding(low, high, dma.Mode.CONSTANT, fill))


def static(indices: Sequence[dma.Index]) -> list[int]:
    """`indices`, with `dma.DYNAMIC` for each that is a value."""
    return edit.split(indices)[1]


def is_thin(part: int, whole: int) -> bool:
    return 0 < 4 * part < whole


def zeros_before_thin(op: ir.OpView | ir.Block) -> list[int]:
    """For each axis, if `op` puts zeros round a tensor that is a thin part of its static result."""
    if not (isinstance(op, tensor.PadOp) and len(op.operands) == 1):
        return []
    kinds, pad = (op.source.type, op.result.type), read_pad(op)
    if not (pad and edit.is_zero(pad.padding.fill) and all(x.has_static_shape for x in kinds)):
        return []
    return static(pad.padding.low) if is_thin(*(prod(x.shape) for x in kinds)) else []


def padded_type(source: ir.Value, padding: dma.Padding) -> ir.RankedTensorType:
    """The type of `source` after a pad by static amounts."""
    shape = [n if is_open(n) else max(n, 0) for n in shapes.padded_shape(source, padding)]
    return shapes.tensor_type(shape, source.type.element_type)


def build_dma_pad(source: ir.Value, padding: dma.Padding) -> dma.PadOp | dma.UnpadOp:
    if padding.mode.is_backward:
        return dma.UnpadOp(padded_type(source, padding), source, padding.adjoint())
    return dma.PadOp(padded_type(source, padding), source, padding)


def build_pad(source: ir.Value, padding: dma.Padding, result: ir.Type | None = None) -> ir.Value:
    """Pad `source`, with a `tensor.pad` if that can say it. Dynamic amounts need `result`."""
    low, high = static(padding.low), static(padding.high)
    if not any([*low, *high, *padding.interior]):
        return source
    if padding.mode.is_backward:
        return build_dma_pad(source, padding).result
    result = padded_type(source, padding) if result is None else result
    may_crop = min(low + high) < 0  # So may a dynamic amount, whose stand-in is negative.
    if padding.mode.reads_source or any(padding.interior) or may_crop:
        return dma.PadOp(result, source, padding).result
    fill = edit.poison(result.element_type) if padding.fill is None else padding.fill
    pad = tensor.PadOp(result, source, [], [], low, high)
    with ir.InsertionPoint(pad.region.blocks.append(*[ir.IndexType.get()] * len(low))):
        tensor.yield_(fill)
    return pad.result


def read_window(op: tensor.ExtractSliceOp | tensor.InsertSliceOp) -> dma.Slice:
    offsets, sizes = (
        edit.mixed(op.static_offsets, op.offsets),
        edit.mixed(op.static_sizes, op.sizes),
    )
    return dma.Slice(offsets, sizes, list(op.static_strides))


def build_slice(source: ir.Value, window: dma.Slice) -> tensor.ExtractSliceOp:
    offsets, static_offsets = edit.split(window.offsets)
    sizes, shape = edit.split(window.sizes)
    result = ir.RankedTensorType.get(shape, source.type.element_type)
    strides = list(window.strides)
    return tensor.ExtractSliceOp(result, source, offsets, sizes, [], static_offsets, shape, strides)


def build_crop(source: ir.Value, shape: Sequence[Size]) -> ir.Value:
    """The first `shape` elements of `source`."""
    if shape_of(source) == shape:
        return source
    window = dma.Slice([0] * len(shape), shapes.mixed(shape), [1] * len(shape))
    return build_slice(source, window).result
