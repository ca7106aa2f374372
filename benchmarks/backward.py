"""The gradients of the convolutions of `convs` and `other-convs`, for the data, weight and bias."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from padc.benchmarks.networks import Case, Factory
from padc.benchmarks.open_sizes import drawn_like
from padc.benchmarks.other_convs import OTHER_CONVS, TWINS
from padc.benchmarks.workloads import CONVS
from padc.ops import circular_pad_backward

aten = torch.ops.aten
PAD_NAMES = {"reflect": "reflection", "replicate": "replication"}


class Gradients(nn.Module):
    """What autograd runs for a layer. It has saved the input with any padding but zeros."""

    def __init__(self, layer: nn.modules.conv._ConvNd) -> None:
        super().__init__()
        self.mode, self.amounts = layer.padding_mode, layer._reversed_padding_repeated_twice
        padding = self.amounts[::-2] if self.mode == "zeros" else [0] * len(layer.stride)
        sizes = layer.stride, padding, layer.dilation, layer.transposed, layer.output_padding
        self.options = [layer.out_channels], *sizes, layer.groups, [True] * 3

    def forward(self, gradient: Tensor, saved: Tensor, weight: Tensor, *x: Tensor) -> list[Tensor]:
        data, *parameters = aten.convolution_backward(gradient, saved, weight, *self.options)
        if self.mode == "circular":
            data = circular_pad_backward(data, *x, self.amounts)
        elif self.mode != "zeros":
            unpad = getattr(aten, f"{PAD_NAMES[self.mode]}_pad{data.ndim - 2}d_backward")
            data = unpad(data, *x, self.amounts)
        return [data, *parameters]


def gradient_flops(
    gradient: torch.Size, x: torch.Size, weight: torch.Size, *options: Any, **_: Any
) -> int:
    """Twice the forward's. Torch's own count takes no notice of groups."""
    *_sizes, is_transposed, _output_padding, _groups, _wanted = options
    return 4 * (x if is_transposed else gradient).numel() * weight[1:].numel()


FLOPS = {aten.convolution_backward: gradient_flops}


def gradients_of(factory: Factory) -> Factory:
    """The weight is an input, as in training. The image is scaled for gradients of order one."""

    def make(device: str) -> Case:
        block, (x, *_) = factory(device)
        layer = block.get_submodule("conv")
        assert isinstance(layer, nn.modules.conv._ConvNd)
        gradients, y = Gradients(layer), layer(x)
        x = x * (y.numel() // layer.out_channels) ** -0.5
        operands = [x, layer.weight.detach()]
        if gradients.mode != "zeros":
            padded = F.pad(x, gradients.amounts, gradients.mode)
            operands = [drawn_like(x, padded.shape).copy_(padded), layer.weight.detach(), x]
        return gradients, [drawn_like(x, y.shape), *operands]

    return make


BACKWARD = {
    name: gradients_of(factory)
    for name, factory in (CONVS | OTHER_CONVS).items()
    if name not in TWINS
}
