"""Lowers the one convolution that IREE cannot: a depthwise one with three spatial axes."""

from collections.abc import Callable

from iree.compiler import ir
from iree.compiler.dialects import arith, tensor

from padc.dialects import dma
from padc.frontends import torch_values as values
from padc.frontends.program import find
from padc.passes.support import edit, maps, pads

RANK = 5  # batch, channels, and the spatial axes


def capture(module: ir.Module) -> None:
    for op in find(module.operation, "torch.aten.convolution"):
        if op.name == "torch.aten.convolution" and is_depthwise_3d(op):
            with ir.InsertionPoint(op), op.location:
                values.replace(op, depthwise(op))


def is_depthwise_3d(op: ir.OpView) -> bool:
    source, weight, _, *options = op.operands
    kinds = [values.builtin_type(value) for value in (source, weight, op.result)]
    if not all(kind is not None and kind.rank == RANK and kind.has_static_shape for kind in kinds):
        return False
    *steps, transposed, _, groups = map(values.constant, options)
    channels = {kinds[0].shape[1], kinds[2].shape[1]}
    floats = isinstance(kinds[0].element_type, ir.FloatType)
    return floats and None not in steps and transposed is False and channels == {groups}


def depthwise(op: ir.OpView) -> ir.Value:
    """y[n, c, p..] = bias[c] + sum of pad(x)[n, c, p * stride + r * dilation..] * w[c, r..]"""
    source, weight, bias, *options = op.operands
    stride, padding, dilation = map(values.constant, options[:3])
    kind = values.builtin_type(op.result)
    element = kind.element_type
    wide = element if element.width >= 32 else ir.F32Type.get()

    def widen(x: ir.Value) -> ir.Value:
        return x if wide == element else arith.extf(wide, x)

    def elementwise(inputs: list[maps.Access], to: ir.Type, body: Callable) -> ir.Value:
        output = tensor.empty(kind.shape, to), everywhere
        return maps.generic(range(RANK), inputs, output, body).result

    everywhere = maps.identity(range(RANK))
    if values.builtin_type(bias) is None:
        start = elementwise([], wide, lambda _: edit.zero(wide))
    else:
        start = elementwise([(values.to_builtin(bias), [{1: 1}])], wide, lambda b, _: widen(b))

    amounts = [0, 0, *padding]
    zeros = dma.Padding(amounts, amounts, dma.Mode.CONSTANT, edit.zero(element))
    padded = pads.build_pad(values.to_builtin(source), zeros)
    filters = values.to_builtin(weight)
    channels, _, *extents = filters.type.shape
    flat = ir.RankedTensorType.get([channels, *extents], element)
    filters = tensor.collapse_shape(flat, filters, [[0, 1], [2], [3], [4]])
    positions, taps = range(2, RANK), range(RANK, 2 * RANK - 2)
    window = [{p: s, r: d} for p, s, r, d in zip(positions, stride, taps, dilation)]
    total = maps.generic(
        range(taps.stop),
        [(padded, [*maps.identity([0, 1]), *window]), (filters, maps.identity([1, *taps]))],
        (start, everywhere),
        lambda x, w, y: arith.addf(y, arith.mulf(widen(x), widen(w))),
    ).result
    if wide == element:
        return total
    return elementwise([(total, everywhere)], element, lambda y, _: arith.truncf(element, y))
