"""A small CNN with each kind of padding that padc folds into a convolution.

padc-run examples/cnn.py:build --check
"""

import torch
from torch import nn


def build() -> tuple[nn.Module, list[torch.Tensor]]:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3, stride=2, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, padding=1, groups=2),
        nn.ReLU(),
        nn.Conv2d(64, 64, 3, padding=2, dilation=2),
        nn.ReLU(),
        nn.Conv2d(64, 64, 3, padding=1, padding_mode="reflect"),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )
    image = torch.randn(1, 3, 64, 64).contiguous(memory_format=torch.channels_last)
    return model.eval(), [image]
