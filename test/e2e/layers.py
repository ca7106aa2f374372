"""Small layers that between them take every path of both targets, and how to check one."""

import copy
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn import functional as F

from padc.support.check import TOLERANCES

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


class Block(nn.Module):
    def __init__(self, layer, activation=torch.relu):
        super().__init__()
        self.layer, self.activation = layer, activation

    def forward(self, x, *residual):
        y = self.activation(self.layer(x))
        return y + residual[0] if residual else y


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@dataclass
class Conv:
    shape: tuple  # of the input
    features: int
    size: int | tuple
    dtype: torch.dtype = F16
    options: dict = field(default_factory=dict)
    last: bool = True
    residual: bool = False
    activation: object = torch.relu

    def __call__(self):
        kind = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(self.shape) - 3]
        layer = kind(self.shape[1], self.features, self.size, **self.options)
        inputs = [torch.randn(self.shape)]
        if self.residual:
            inputs.append(torch.randn(layer(inputs[0]).shape))
        inputs = [(channels_last(x) if self.last else x).to(self.dtype) for x in inputs]
        return Block(layer, self.activation).to(self.dtype), inputs


def conv(
    shape, features, size, dtype=F16, *, last=True, residual=False, then=torch.relu, **options
):
    return Conv(shape, features, size, dtype, options, last, residual, then)


def linear(rows, inner, outer, dtype):
    return lambda: (Block(nn.Linear(inner, outer)).to(dtype), [torch.randn(*rows, inner).to(dtype)])


def call(function, *shapes, dtype=F32, last=False):
    def make():
        inputs = [torch.randn(shape).to(dtype) for shape in shapes]
        return Call(function), [channels_last(x) if last else x for x in inputs]

    return make


LAYERS = {
    "plain_3x3": conv((2, 64, 32, 32), 64, 3, padding=1),
    "wide_bf16": conv((1, 192, 40, 24), 256, 3, BF16, padding=1, residual=True),
    "many_tiles": conv((40, 32, 48, 48), 32, 3, padding=1, residual=True),
    "tails": conv((3, 72, 19, 23), 88, 3, padding=2, residual=True),
    "grouped_strided": conv((3, 144, 19, 23), 80, 3, stride=2, padding=1, groups=2, residual=True),
    "dilated": conv((1, 128, 20, 64), 64, 3, padding=6, dilation=6),
    "pointwise": conv((5, 96, 7, 7), 200, 1, residual=True),
    "pointwise_strided": conv((2, 64, 14, 14), 64, 1, stride=2, bias=False),
    "few_features": conv((1, 64, 33, 70), 3, 3, BF16, padding=1),
    "one_feature": conv((2, 72, 21, 35), 1, 3, padding=1, residual=True),
    "one_feature_first": conv((3, 32, 700), 1, 7, BF16, padding=3, last=False),
    "one_feature_each": conv((2, 96, 18, 20), 3, 3, padding=1, groups=3),
    "three_channels": conv((2, 3, 45, 37), 64, 7, stride=2, padding=3),
    "three_channels_first": conv((2, 3, 32, 32), 24, 3, padding=1, last=False),
    "patches": conv((3, 3, 32, 48), 72, 16, BF16, stride=16, then=F.silu),
    "patches_first": conv((2, 3, 29, 40), 24, (4, 8), stride=(4, 8), last=False, then=F.silu),
    "odd_channels": conv((2, 21, 12, 11), 13, (2, 3), padding=(0, 1)),
    "even_channels": conv((2, 20, 12, 11), 14, 3, BF16, padding=1),
    "small_groups": conv((3, 64, 14, 14), 64, 3, padding=1, groups=8),
    "smaller_groups": conv((3, 32, 14, 15), 64, 3, BF16, padding=1, stride=2, groups=8),
    "depthwise": conv((3, 48, 15, 17), 48, 3, padding=1, groups=48, residual=True),
    "depthwise_7x7": conv((2, 40, 14, 14), 40, 7, BF16, padding=3, groups=40),
    "depthwise_13x13": conv((2, 24, 17, 15), 24, 13, padding=6, groups=24),
    "depthwise_long": conv((3, 10, 333), 10, 31, padding=15, groups=10, last=False, residual=True),
    "depthwise_first": conv((2, 6, 19, 21), 12, 3, F32, padding=1, stride=2, groups=6, last=False),
    "reflect": conv((2, 64, 17, 24), 32, 3, padding=1, padding_mode="reflect"),
    "circular": conv((1, 32, 9, 40), 64, 5, BF16, padding=2, padding_mode="circular"),
    "replicate_3d": conv((1, 32, 3, 16, 9), 32, 3, padding=1, padding_mode="replicate"),
    "grouped_3d": conv((2, 64, 4, 6, 7), 32, 3, padding=1, groups=2),
    "channels_first": conv((2, 32, 13, 18), 48, 3, padding=1, last=False, residual=True),
    "reflect_first": conv((1, 16, 9, 35), 8, 3, F32, padding=2, padding_mode="reflect", last=False),
    "audio": conv((2, 80, 600), 64, 7, padding="same", dilation=3, last=False),
    "f32": conv((2, 24, 13, 11), 40, 3, F32, padding=1, residual=True, then=F.silu),
    "f32_deep": conv((1, 700, 5, 5), 20, 3, F32, padding=1, then=F.gelu),
    "f64": conv((2, 10, 9, 12), 6, 3, F64, padding=1, stride=2, groups=2),
    "one_cell": conv((1, 8, 3, 3), 1, 3, F32),
    "linear": linear((3, 50), 161, 400, F16),
    "linear_one_row": linear((1,), 400, 161, F32),
    "batched_product": call(lambda a, b: a @ b / 8, (3, 70, 64), (3, 64, 40), dtype=F16),
    "weights_as_input": call(
        lambda x, w: F.conv2d(x, w, padding=1) / 16,
        (2, 64, 16, 16),
        (64, 64, 3, 3),
        dtype=F16,
        last=True,
    ),
    "max_pool": call(lambda x: F.max_pool2d(x, 3, 2, 1), (2, 24, 17, 15), dtype=F16, last=True),
    "pad_value": call(lambda x: F.pad(x, (3, 1, 0, 2), value=-1.5), (2, 3, 9, 37)),
    "pad_odd_16_bits": call(lambda x: F.pad(x, (-3, 2, 1, 0)), (2, 3, 9, 41), dtype=F16),
    "pad_reflect": call(
        lambda x: F.pad(x, (3, 1, 2, 2), "reflect"), (2, 8, 9, 7), dtype=BF16, last=True
    ),
}


def build(factory):
    torch.manual_seed(0)
    with torch.no_grad():
        module, inputs = factory()
    return module.eval(), inputs


def assert_matches(actual, module, inputs):
    """Compare with torch in f64, at the tolerance of the inputs' type."""
    with torch.no_grad():
        expected = copy.deepcopy(module).double()(*(x.double() for x in inputs))
    tolerance = TOLERANCES[str(inputs[0].dtype).removeprefix("torch.")]
    assert actual.dtype == inputs[0].dtype
    torch.testing.assert_close(
        actual.cpu().double(), expected, rtol=tolerance, atol=tolerance, equal_nan=True
    )
