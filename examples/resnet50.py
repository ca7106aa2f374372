"""The pretrained ResNet-50 from the Hugging Face hub. It needs the `transformers` package.

padc-run examples/resnet50.py:build --check
"""

import torch
from torch import nn
from transformers import ResNetForImageClassification


def build() -> tuple[nn.Module, list[torch.Tensor]]:
    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    torch.manual_seed(0)
    image = torch.randn(1, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    return model.eval(), [image]
