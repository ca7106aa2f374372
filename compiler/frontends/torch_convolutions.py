"""Lowers the convolutions that IREE cannot, or would spread out in memory first.

They are the transposed ones, the gradients, and depthwise ones with three spatial axes.
"""

from iree.compiler import ir

from padc.frontends import torch_values as values
from padc.frontends import windows
from padc.passes.support import edit


def capture(module: ir.Module) -> None:
    for op in edit.find_named(module.operation, "torch.aten.convolution"):
        with ir.InsertionPoint(op), op.location:
            if op.name == "torch.aten.convolution":
                lower_forward(op)
            elif op.name == "torch.aten.convolution_backward":
                lower_backward(op)


def window_of(weight: ir.Value, *lists: list[int]) -> windows.Window:
    taps = weight.type.shape[2:]
    return windows.Window(taps, *(windows.per_axis(given, len(taps)) for given in lists))


def lower_forward(op: ir.OpView) -> None:
    source, weight, bias, *options = op.operands
    stride, padding, dilation, transposed, _, groups = known = list(map(values.constant, options))
    if None in known or not all(map(values.is_static_float, (source, weight, op.result))):
        return
    result = values.builtin_type(op.result)
    channels = {values.builtin_type(source).shape[1], result.shape[1]}
    if not transposed and (result.rank, channels) != (5, {groups}):
        return
    filters = values.to_builtin(weight)
    window = window_of(filters, stride, dilation, padding)
    convolve = windows.transposed_convolution if transposed else windows.convolution
    sums = convolve(values.to_builtin(source), filters, window, groups, result.shape[2:])
    values.replace(op, windows.finish(sums, values.optional(bias), result.element_type))


def lower_backward(op: ir.OpView) -> None:
    """A convolution and its transpose are each other's gradient for the data."""
    tensors, known = list(op.operands[:3]), list(map(values.constant, op.operands[4:10]))
    if None in known or not all(map(values.is_static_float, tensors)):
        return
    stride, padding, dilation, transposed, _, groups = known
    gradient, x, weight = map(values.to_builtin, tensors)
    window = window_of(weight, stride, dilation, padding)
    convolve = windows.convolution if transposed else windows.transposed_convolution
    large, small = (gradient, x) if transposed else (x, gradient)
    sums = [
        convolve(gradient, weight, window, groups, x.type.shape[2:]),
        windows.weight_gradient(large, small, window, groups),
        windows.bias_gradient(gradient),
    ]
    values.replace(op, *(windows.finish(y, None, x.type.element_type) for y in sums))
