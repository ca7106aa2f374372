"""Small whole models, for the ops that lie between their convolutions."""

import torch
import torch.nn.functional as F
from torch import nn


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def vae_decoder(c):
    def normed(outputs):
        return nn.GroupNorm(c // 4, c), nn.SiLU(), nn.Conv2d(c, outputs, 3, padding=1)

    return nn.Sequential(
        Residual(*normed(c), *normed(c)),
        nn.Upsample(scale_factor=2),
        nn.Conv2d(c, c, 3, padding=1),
        *normed(3),
    )


class UNet(nn.Module):
    def __init__(self, c, mode="nearest"):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(c, c, 3, padding=1), nn.ReLU())
        self.middle = nn.Sequential(
            nn.MaxPool2d(2),
            nn.Conv2d(c, 2 * c, 3, padding=1),
            nn.ReLU(),
            nn.Upsample(scale_factor=2, mode=mode),
        )
        self.up = nn.Conv2d(3 * c, c, 3, padding=1)

    def forward(self, x):
        skip = self.down(x)
        return self.up(torch.cat([skip, self.middle(skip)], 1))


class SqueezeExcite(nn.Sequential):
    def __init__(self, c):
        narrow = nn.Conv2d(c, c // 4, 1), nn.ReLU(), nn.Conv2d(c // 4, c, 1)
        super().__init__(nn.AdaptiveAvgPool2d(1), *narrow, nn.Hardsigmoid())

    def forward(self, x):
        return x * super().forward(x)


def mobilenet_block(c):
    depthwise = nn.Conv2d(c, c, 3, padding=1, groups=c), nn.BatchNorm2d(c), nn.Hardswish()
    return Residual(*depthwise, SqueezeExcite(c), nn.Conv2d(c, c, 1))


class ConvNeXtBlock(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.depthwise = nn.Conv2d(c, c, 7, padding=3, groups=c)
        self.mix = nn.Sequential(
            nn.LayerNorm(c), nn.Linear(c, 4 * c), nn.GELU(), nn.Linear(4 * c, c)
        )

    def forward(self, x):
        return x + self.mix(self.depthwise(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Then(nn.Module):
    """A convolution, and then `function`."""

    def __init__(self, c, function):
        super().__init__()
        self.conv, self.function = nn.Conv2d(c, c, 1), function

    def forward(self, x):
        return self.function(self.conv(x))


# Each takes the channels of its input.
NETWORKS = {
    "vae_decoder": vae_decoder,
    "unet": UNet,
    "unet_bilinear": lambda c: UNet(c, "bilinear"),
    "mobilenet": mobilenet_block,
    "convnext": ConvNeXtBlock,
    "instance_norm": lambda c: Then(c, nn.InstanceNorm2d(c, affine=True)),
    "softmax": lambda c: Then(c, lambda y: y.softmax(1)),
    "global_mean": lambda c: Then(c, lambda y: y.mean((2, 3))),
    "pixel_shuffle": lambda c: Then(c, lambda y: F.pixel_shuffle(y, 2)),
}


def build(name, shape, dtype, layout=torch.channels_last):
    torch.manual_seed(0)
    module = NETWORKS[name](shape[1]).eval()
    for layer in module.modules():
        if isinstance(layer, nn.GroupNorm | nn.LayerNorm | nn.InstanceNorm2d):
            nn.init.normal_(layer.weight, 1, 0.2)
            nn.init.normal_(layer.bias, 0, 0.2)
    x = torch.randn(shape).to(dtype, memory_format=layout)
    return module.to(dtype, memory_format=layout), (x,)
