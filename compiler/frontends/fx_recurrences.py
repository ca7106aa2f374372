"""Recurrent layers, rewritten during export."""

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions

aten = torch.ops.aten

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **get_decompositions([aten.gru.input, aten.lstm.input]),
    aten.gru_cell.default: torch.export.default_decompositions()[aten.gru_cell.default],
}
