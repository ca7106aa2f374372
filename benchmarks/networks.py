"""Whole networks in plain torch, with seeded random weights that keep values of order one.

As in `workloads`, a case has its full size and type on "cuda". On "cpu" it has the same weights
in f32, and a smaller input.
"""

import math
from collections.abc import Callable

import torch
from torch import nn

Case = tuple[nn.Module, list[torch.Tensor]]
Factory = Callable[[str], Case]


def drawn(layer: nn.Conv2d | nn.Linear, gain: float = 1.0) -> nn.Module:
    """`layer`, with weights that scale its input's root mean square by `gain`."""
    nn.init.normal_(layer.weight, std=gain / math.sqrt(math.prod(layer.weight.shape[1:])))
    return layer


def conv_norm(c: int, k: int, r: int, stride: int = 1, gain: float = math.sqrt(2)) -> nn.Sequential:
    """The default gain makes up for a ReLU."""
    norm = nn.BatchNorm2d(k)
    for name in ("weight", "running_var"):
        nn.init.uniform_(getattr(norm, name), 0.8, 1.2)
    for name in ("bias", "running_mean"):
        nn.init.normal_(getattr(norm, name), std=0.1)
    return nn.Sequential(drawn(nn.Conv2d(c, k, r, stride, r // 2, bias=False), gain), norm)


class Bottleneck(nn.Module):
    def __init__(self, c: int, width: int, stride: int) -> None:
        super().__init__()
        k = 4 * width
        self.branch = nn.Sequential(
            *(conv_norm(c, width, 1), nn.ReLU(inplace=True)),
            *(conv_norm(width, width, 3, stride), nn.ReLU(inplace=True)),
            conv_norm(width, k, 1, gain=0.35),
        )
        self.shortcut = nn.Identity() if c == k else conv_norm(c, k, 1, stride, gain=1.0)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu_(self.branch(x) + self.shortcut(x))


def resnet50() -> nn.Sequential:
    """Version 1.5, as in torchvision: a stage's stride is on its first 3x3 convolution."""
    layers: list[nn.Module] = [conv_norm(3, 64, 7, 2, gain=1.0), nn.ReLU(inplace=True)]
    layers.append(nn.MaxPool2d(3, 2, 1))
    c = 64
    for width, blocks, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        layers.append(Bottleneck(c, width, stride))
        c = 4 * width
        layers += [Bottleneck(c, width, 1) for _ in range(blocks - 1)]
    classifier = drawn(nn.Linear(c, 1000))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), classifier)


def conv3x3(c: int, k: int, gain: float = 1.0) -> nn.Module:
    return drawn(nn.Conv2d(c, k, 3, padding=1), gain)


def norm_conv(c: int, k: int, gain: float) -> nn.Sequential:
    norm = nn.GroupNorm(32, c, eps=1e-6)
    nn.init.uniform_(norm.weight, 0.8, 1.2)
    nn.init.normal_(norm.bias, std=0.1)
    return nn.Sequential(norm, nn.SiLU(), conv3x3(c, k, gain))


class DecoderBlock(nn.Module):
    def __init__(self, c: int, k: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(norm_conv(c, k, gain=1.6), norm_conv(k, k, gain=0.8))
        self.shortcut = nn.Identity() if c == k else drawn(nn.Conv2d(c, k, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.branch(x) + self.shortcut(x)


def vae_decoder() -> nn.Sequential:
    """From 16 latent channels to an image in about [-1, 1], 8 times as high and wide."""
    layers = [conv3x3(16, 512), DecoderBlock(512, 512)]
    for c, k in ((512, 256), (256, 128), (128, 128)):
        layers += [nn.Upsample(scale_factor=2.0), conv3x3(c, c), DecoderBlock(c, k)]
    return nn.Sequential(*layers, norm_conv(128, 3, gain=0.5))


def channels_last(
    network: Callable[[], nn.Module],
    dtype: torch.dtype,
    shape: tuple[int, ...],
    cpu_shape: tuple[int, ...],
) -> Factory:
    def make(device: str) -> Case:
        kind, size = (dtype, shape) if device == "cuda" else (torch.float32, cpu_shape)
        module = network().to(kind, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return module, [torch.randn(size).to(kind, memory_format=torch.channels_last)]

    return make


NETWORKS = {
    "resnet50": channels_last(resnet50, torch.float16, (128, 3, 224, 224), (1, 3, 224, 224)),
    "vae_decoder": channels_last(vae_decoder, torch.bfloat16, (1, 16, 64, 64), (1, 16, 8, 8)),
}
