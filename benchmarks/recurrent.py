"""Single recurrent layers over 100 frames, with as many inputs as units and given first states."""

import torch
from torch import nn

from padc.benchmarks.networks import Case, Factory

FRAMES = 100
# Units and batch, from a keyword spotter that follows one signal to a batch of speech recognition.
SIZES = (128, 1), (256, 1), (512, 1), (1024, 1), (256, 16), (512, 16), (512, 64)


class Lstm(nn.LSTM):
    """Takes its two states as arguments of their own."""

    def forward(self, x: torch.Tensor, *states: torch.Tensor) -> tuple:  # type: ignore[override]
        return super().forward(x, states)  # type: ignore[arg-type]


def layer(kind: type[nn.RNNBase], units: int, batch: int, dtype: torch.dtype) -> Factory:
    def make(device: str) -> Case:
        element = dtype if device == "cuda" else torch.float32
        shapes = [(FRAMES, batch, units), *[(1, batch, units)] * (2 if kind is Lstm else 1)]
        module = kind(units, units).to(element)  # type: ignore[call-arg, arg-type]
        return module, [torch.randn(shape).to(element) for shape in shapes]

    return make


RECURRENT = {
    f"{name}_{units}_b{batch}": layer(kind, units, batch, torch.float32)
    for name, kind in (("lstm", Lstm), ("gru", nn.GRU))
    for units, batch in SIZES
} | {f"lstm_512_b{batch}_f16": layer(Lstm, 512, batch, torch.float16) for batch in (1, 64)}
