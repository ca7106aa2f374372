"""Recurrent layers, rewritten during export: one product for all the inputs, and then a loop."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from padc.frontends.fx_checks import show

aten = torch.ops.aten

CELLS = {aten.gru.input: "gru", aten.rnn_tanh.input: "tanh", aten.rnn_relu.input: "relu"}
FUNCTIONS: dict[Any, Any] = dict(zip((torch.gru, torch.rnn_tanh, torch.rnn_relu), CELLS))
UNROLLED = get_decompositions([*CELLS, aten.lstm.input])


@torch.library.custom_op("padc::recurrence", mutates_args=())
def recurrence(
    x: torch.Tensor,
    state: torch.Tensor,
    weights: torch.Tensor,
    bias: torch.Tensor | None,
    cell: str,
    backwards: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The last state and all the states. `x` is the input's share of the gates at each step."""
    last, states = empty_states(x, state, weights, bias, cell)
    for now in range(len(x))[:: -1 if backwards else 1]:
        states[now] = state = step(cell, x[now], F.linear(state, weights, bias), state)
    return last.copy_(state), states


def step(cell: str, x: torch.Tensor, recalled: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
    if cell != "gru":
        return getattr(torch, cell)(x + recalled)
    reset, update, _ = torch.sigmoid(x + recalled).chunk(3, 1)
    new = torch.tanh(x.chunk(3, 1)[2] + reset * recalled.chunk(3, 1)[2])
    return new + update * (state - new)


@recurrence.register_fake
def empty_states(
    x: torch.Tensor, state: torch.Tensor, weights: torch.Tensor, bias: Any, cell: str, *_: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    rows, units = state.shape
    columns = units * (3 if cell == "gru" else 1)
    shapes = (len(x), rows, columns), (columns, units), (columns,)
    for given, shape in zip((x, weights, bias), shapes):
        if given is not None and (given.shape, given.dtype) != (shape, state.dtype):
            raise ValueError(f"a state of {show(state)} does not go with {show(given)}")
    return state.new_empty(state.shape), state.new_empty([len(x), rows, units])


class AsLoops(TorchFunctionMode):
    """Rewrites each layer as it is called. Export would run its frames one by one, and slowly."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        op = FUNCTIONS.get(function, function)
        # A packed sequence has a tensor where the parameters are.
        if op in CELLS and len(args) == 9 and isinstance(args[2], Sequence) and is_loop(*args):
            return layers(op, *args)
        return function(*args, **(kwargs or {}))


def is_loop(x: torch.Tensor, *options: Any) -> bool:
    """A single frame needs none."""
    *_, dropout, train, _, batch_first = options
    return x.shape[batch_first] > 1 and x.numel() > 0 and not (train and dropout)


def layers(op: Any, x: torch.Tensor, initial: torch.Tensor, *options: Any) -> Any:
    if not is_loop(x, *options):
        return UNROLLED[op](x, initial, *options)
    parameters, biased, count, _, _, bidirectional, batch_first = options
    x, size = x.transpose(0, 1) if batch_first else x, 4 if biased else 2
    finals: list[torch.Tensor] = []
    for _ in range(count):
        sequences = []
        for backwards in (False, True)[: 1 + bidirectional]:
            own: Sequence[Any] = [*parameters[len(finals) * size :][:size], None, None]
            gates = input_products(x, own[0], own[2])
            last, states = recurrence(
                gates, initial[len(finals)], own[1], own[3], CELLS[op], backwards
            )
            finals.append(last)
            sequences.append(states)
        x = torch.cat(sequences, 2) if bidirectional else sequences[0]
    stacked = torch.stack(finals) if len(finals) > 1 else finals[0].unsqueeze(0)
    return x.transpose(0, 1) if batch_first else x, stacked


def input_products(x: torch.Tensor, weights: torch.Tensor, bias: Any) -> torch.Tensor:
    """In the order that `x` has in memory."""
    if x.stride(0) < x.stride(1):
        return F.linear(x.transpose(0, 1), weights, bias).transpose(0, 1)
    return F.linear(x, weights, bias)


def lstm(x: torch.Tensor, initial: Sequence[torch.Tensor], *options: Any) -> Any:
    """Torch's own decomposition may leave an axis too many on the last states."""
    states, *finals = UNROLLED[aten.lstm.input](x, initial, *options)
    return states, *(last.reshape(first.shape) for last, first in zip(finals, initial))


def lstm_cell(
    x: torch.Tensor, state: Sequence[torch.Tensor], *parameters: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    own: Sequence[Any] = [*parameters, None, None]
    sums = F.linear(x, own[0], own[2]) + F.linear(state[0], own[1], own[3])
    enter, keep, new, leave = sums.chunk(4, 1)
    memory = keep.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * memory.tanh(), memory


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.lstm.input: lstm,
    aten.lstm_cell.default: lstm_cell,
    **{op: partial(layers, op) for op in CELLS},
    aten.gru_cell.default: torch.export.default_decompositions()[aten.gru_cell.default],
}
