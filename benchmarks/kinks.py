"""A reference that takes a runtime's side of each ReLU whose input is zero to within rounding.

Among a model's millions of activations, a few have another sign in f32 than in f64. Either slope is
right there, and the choice changes the gradients of every layer before by far more than rounding.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

RELUS = F.relu, F.leaky_relu, torch.relu
ROUNDING = 1e-5  # of an input, over its tensor's root mean square


class Recorded(TorchFunctionMode):
    """Keeps where each ReLU passes its input."""

    def __init__(self) -> None:
        super().__init__()
        self.sides: list[Tensor] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        y = function(*args, **(kwargs or {}))
        if function in RELUS:
            self.sides.append(y > 0)
        return y


class Sides(nn.Module):
    """Gives where each ReLU of `module` passes its input, after the module's result."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> list[Tensor]:
        with Recorded() as recorded:
            y = self.module(x)
        return [y, *recorded.sides]


class Taking(TorchFunctionMode):
    """Moves each input of a ReLU that is within `ROUNDING` of zero to its place in `sides`."""

    def __init__(self, sides: Sequence[Tensor]) -> None:
        super().__init__()
        self.sides = iter(sides)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        if function in RELUS:
            x, *options = args
            value = x.detach()
            is_near = value.abs() < ROUNDING * value.square().mean().sqrt()
            crosses = is_near & (next(self.sides) != (value > 0))
            args = x - 2 * value * crosses, *options
        return function(*args, **(kwargs or {}))
