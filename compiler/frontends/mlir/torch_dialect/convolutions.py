"""Lowers the convolutions that IREE cannot, or would spread out in memory first.

They are the transposed ones, the gradients, and depthwise ones with three spatial axes.
"""

from iree.compiler import ir

from padc.frontends.mlir.torch_dialect import torch_values as values
from padc.frontends.primitives import convolutions
from padc.frontends.primitives.tensor import Tensor
from padc.passes.support import edit


def capture(module: ir.Module) -> None:
    for op in edit.find_named(module.operation, "torch.aten.convolution"):
        with ir.InsertionPoint(op), op.location:
            if op.name == "torch.aten.convolution":
                lower_forward(op)
            elif op.name == "torch.aten.convolution_backward":
                lower_backward(op)


def tensor_of(value: ir.Value) -> Tensor:
    return Tensor.of(values.to_builtin(value))


def lower_forward(op: ir.OpView) -> None:
    source, weight, bias, *options = op.operands
    stride, padding, dilation, transposed, _, groups = known = list(map(values.constant, options))
    if None in known or not all(map(values.is_static_float, (source, weight, op.result))):
        return
    result = values.builtin_type(op.result)
    channels = {values.builtin_type(source).shape[1], result.shape[1]}
    if not transposed and (result.rank, channels) != (5, {groups}):
        return
    x, filters = tensor_of(source), tensor_of(weight)
    window = convolutions.window_of(filters, stride, dilation, padding)
    convolve = convolutions.transposed_convolution if transposed else convolutions.convolution
    offsets = None if values.is_none(bias) else tensor_of(bias)
    y = convolve(x, filters, offsets, window, groups, result.shape[2:])
    values.replace(op, y.astype(x.dtype).value)


def lower_backward(op: ir.OpView) -> None:
    tensors, known = list(op.operands[:3]), list(map(values.constant, op.operands[4:10]))
    if None in known or not all(map(values.is_static_float, tensors)):
        return
    stride, padding, dilation, transposed, _, groups = known
    gradient, x, weight = map(tensor_of, tensors)
    window = convolutions.window_of(weight, stride, dilation, padding)
    results = convolutions.gradients(gradient, x, weight, window, groups, transposed)
    values.replace(op, *(y.astype(x.dtype).value for y in results))
