"""NsNet2 for `nsnet2.c`, as a function of one frame that keeps the state of its two GRUs.

padc-compile examples/nsnet2.py:build -o nsnet2.so
"""

import torch
from torch import nn

from padc.benchmarks.workloads import NsNet2


class Streaming(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.first, self.second = torch.zeros(1, 1, 400), torch.zeros(1, 1, 400)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        gains, self.first, self.second = self.network(features, self.first, self.second)
        return gains


def build() -> tuple[nn.Module, list[torch.Tensor]]:
    """The weights are random. `denoise_weights.from_checkpoint` reads trained ones."""
    torch.manual_seed(0)
    return Streaming(NsNet2()).eval(), [torch.zeros(1, 1, 161)]
