"""Convolutions beside `workloads.CONVS`, to show whether its figures hold on other shapes."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from padc.benchmarks.networks import Case, Factory
from padc.benchmarks.workloads import BF16, F16, conv

FP8 = torch.float8_e4m3fn


def channels_first(factory: Factory) -> Factory:
    def make(device: str) -> Case:
        module, inputs = factory(device)
        for weight in module.parameters():
            weight.data = weight.data.contiguous()
        return module, [x.contiguous() for x in inputs]

    return make


def transposed(
    batch: int, c: int, k: int, size: tuple[int, ...], taps: int, stride: int, **options: Any
) -> Factory:
    """A `ConvBlock` whose convolution is transposed, in f16 on cuda."""

    def make(device: str) -> Case:
        block, inputs = conv(batch, c, k, size, taps, F16)(device)
        kind = (nn.ConvTranspose1d, nn.ConvTranspose2d)[len(size) - 1]
        layout = torch.channels_last if len(size) == 2 else torch.contiguous_format
        layer: Any = kind(c, k, taps, stride, **options)
        block.conv = layer.to(inputs[0].dtype, memory_format=layout)
        return block, inputs

    return make


class Fp8Block(nn.Module):
    """A `ConvBlock` on fp8 operands, with a scale for each output channel."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        assert layer.bias is not None
        scale = layer.weight.abs().amax((1, 2, 3), keepdim=True)
        self.weight = nn.Buffer((layer.weight / scale).to(FP8))
        self.scale = nn.Buffer(scale.view(-1, 1, 1))
        self.bias = nn.Buffer(layer.bias.detach().view(-1, 1, 1))
        self.padding = layer.padding

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        wide = self.bias.dtype
        sums = F.conv2d(x.to(wide), self.weight.to(wide), padding=self.padding)
        return torch.relu(sums * self.scale + self.bias)


def in_fp8(factory: Factory) -> Factory:
    def make(device: str) -> Case:
        block, (x,) = factory(device)
        assert isinstance(block.conv, nn.Conv2d)
        return Fp8Block(block.conv), [x.to(FP8)]

    return make


OTHER_CONVS: dict[str, Factory] = {
    "unet_320": conv(16, 320, 320, (64, 64), 3, BF16, padding=1, residual=True, cpu_size=(32, 32)),
    "unet_1280": conv(16, 1280, 1280, (16, 16), 3, F16, padding=1, cpu_size=(8, 8)),
    "yolo_down": conv(32, 96, 192, (160, 160), 3, F16, stride=2, padding=1, cpu_size=(80, 80)),
    "resnet_last": conv(256, 512, 512, (7, 7), 3, F16, padding=1),
    "resnet_shortcut": conv(64, 512, 1024, (28, 28), 1, F16, stride=2),
    "mobilenet_stem": conv(64, 3, 32, (300, 300), 3, F16, stride=2, padding=1),
    "vit_patches": conv(64, 3, 768, (224, 224), 16, BF16, stride=16),
    "inception_1x7": conv(128, 160, 192, (17, 17), (1, 7), F16, padding=(0, 3)),
    "regnet_g14": conv(64, 336, 336, (28, 28), 3, F16, padding=1, groups=14),
    "depthwise_5x5": conv(96, 240, 240, (38, 38), 5, BF16, stride=2, padding=2, groups=240),
    "deeplab_dilated": conv(
        4, 512, 512, (97, 97), 3, F16, padding=4, dilation=4, cpu_size=(33, 33)
    ),
    "style_reflect": conv(
        4, 64, 3, (512, 512), 7, F16, padding=3, padding_mode="reflect", cpu_size=(128, 128)
    ),
    "panorama_5x5": conv(
        2, 96, 96, (256, 512), 5, BF16, padding=2, padding_mode="circular", cpu_size=(32, 64)
    ),
    "vgg_nchw": channels_first(conv(32, 128, 256, (56, 56), 3, F16, padding=1)),
    "medical_3d": conv(2, 32, 64, (64, 96, 96), 3, F16, padding=1, cpu_size=(16, 24, 24)),
    "whisper_1d": conv(16, 768, 768, (3000,), 3, F16, stride=2, padding=1, cpu_size=(750,)),
    "aspp_33": conv(16, 2048, 256, (33, 33), 3, F16, padding=6, dilation=6),
    "yolo_head": conv(32, 256, 255, (80, 80), 1, F16),
    "conformer_depthwise": conv(32, 512, 512, (1500,), 31, F16, padding=15, groups=512),
    "gan_up_4x4": transposed(32, 256, 128, (64, 64), 4, 2, padding=1),
    "unet_up_2x2": transposed(16, 256, 128, (128, 128), 2, 2),
    "style_up_3x3": transposed(16, 128, 64, (128, 128), 3, 2, padding=1, output_padding=1),
    "vocoder_up": transposed(16, 512, 256, (800,), 16, 8, padding=4),
    "sr_bf16": conv(8, 384, 384, (96, 96), 3, BF16, padding=1, cpu_size=(24, 24)),
}
OTHER_CONVS["sr_fp8"] = in_fp8(OTHER_CONVS["sr_bf16"])

# A case that torch has no kernel for, and the earlier case whose time under padc is its peer.
TWINS = {"sr_fp8": "sr_bf16"}
