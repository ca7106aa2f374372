"""Recurrent layers, rewritten during export: one product for all the inputs, and then a loop."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from padc.frontends.torch.decompositions.norms import is_empty
from padc.frontends.torch.export.checks import show
from padc.frontends.torch.export.guards import unguarded

aten = torch.ops.aten

CELLS = {
    aten.gru.input: "gru",
    aten.rnn_tanh.input: "tanh",
    aten.rnn_relu.input: "relu",
    aten.lstm.input: "lstm",
}
FUNCTIONS: dict[Any, Any] = dict(
    zip((torch.gru, torch.rnn_tanh, torch.rnn_relu, torch.lstm), CELLS)
)
UNROLLED = get_decompositions(list(CELLS))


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
    shapes = (x.shape[0], rows, columns), (columns, units), (columns,)
    for given, shape in zip((x, weights, bias), shapes):
        if given is not None and (given.shape, given.dtype) != (shape, state.dtype):
            raise ValueError(f"a state of {show(state)} does not go with {show(given)}")
    return state.new_empty(state.shape), state.new_empty([x.shape[0], rows, units])


@torch.library.custom_op("padc::lstm", mutates_args=())
def lstm_layer(
    x: torch.Tensor,
    state: torch.Tensor,
    memory: torch.Tensor,
    weights: torch.Tensor,
    backwards: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The last state and memory, and all the states. `x` is the input's share of the gates."""
    states = state.new_empty([len(x), *state.shape])
    for now in range(len(x))[:: -1 if backwards else 1]:
        state, memory = lstm_step(x[now] + F.linear(state, weights), memory)
        states[now] = state
    return state, memory, states


@lstm_layer.register_fake
def empty_lstm_states(
    x: torch.Tensor, state: torch.Tensor, memory: torch.Tensor, weights: torch.Tensor, _: bool
) -> tuple[torch.Tensor, ...]:
    last = lstm_step(x[0] + F.linear(state, weights), memory)
    return *(y.new_empty(y.shape) for y in last), state.new_empty([x.shape[0], *state.shape])


def lstm_step(gates: torch.Tensor, memory: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    enter, keep, new, leave = gates.chunk(4, 1)
    memory = keep.sigmoid() * memory + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * memory.tanh(), memory


@torch.library.custom_op("padc::ctc_paths", mutates_args=())
def ctc_paths(emissions: torch.Tensor, may_skip: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
    """For each row and place, the log-probability of the paths that are there after `steps`."""
    paths = torch.full_like(emissions[0], -math.inf)
    paths[:, 0] = 0
    for step, emitted in enumerate(emissions):
        one_back, two_back = (F.pad(paths, [n, -n], value=-math.inf) for n in (1, 2))
        ways = torch.stack([paths, one_back, torch.where(may_skip, two_back, -math.inf)])
        paths = torch.where(step < steps, ways.logsumexp(0) + emitted, paths)
    return paths


@ctc_paths.register_fake
def empty_paths(emissions: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    return emissions.new_empty(emissions.shape[1:])


class AsLoops(TorchFunctionMode):
    """Rewrites each layer as it is called. Export would run its frames one by one, and slowly."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        op = FUNCTIONS.get(function, function)
        # A packed sequence has a tensor where the parameters are.
        if not (op in CELLS and len(args) == 9 and isinstance(args[2], Sequence)):
            return function(*args, **(kwargs or {}))
        return layers(op, *args) if is_loop(*args) else shaped_as(args[1], *function(*args))


def shaped_as(initial: Any, states: torch.Tensor, *lasts: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Torch 2.11 traces an LSTM's last states with an axis too many."""
    starts = initial if isinstance(initial, Sequence) else [initial]
    return states, *(last.reshape(start.shape) for last, start in zip(lasts, starts))


def is_loop(x: torch.Tensor, initial: Any, *options: Any) -> bool:
    """A single frame needs none. An LSTM that projects its state is left to torch."""
    if isinstance(initial, Sequence) and initial[0].shape != initial[1].shape:
        return False
    *_, dropout, train, _, batch_first = options
    is_short = statically_known_true(x.shape[batch_first] <= 1) or is_empty(x)
    return not is_short and not (train and dropout)


def layers(op: Any, x: torch.Tensor, initial: Any, *options: Any) -> Any:
    """An LSTM's `initial` is a pair, of its states and its memories."""
    if not is_loop(x, initial, *options):
        return shaped_as(initial, *UNROLLED[op](x, initial, *options))
    starts = initial if isinstance(initial, Sequence) else [initial]
    parameters, biased, count, _, _, bidirectional, batch_first = options
    x, size = x.transpose(0, 1) if batch_first else x, 4 if biased else 2
    finals: list[list[torch.Tensor]] = []
    for _ in range(count):
        sequences = []
        for backwards in (False, True)[: 1 + bidirectional]:
            own: Sequence[Any] = [*parameters[len(finals) * size :][:size], None, None]
            first = [start[len(finals)] for start in starts]
            if CELLS[op] == "lstm":
                gates = input_products(x, own[0], own[2] + own[3] if biased else None)
                *last, states = lstm_layer(gates, first[0], first[1], own[1], backwards)
            else:
                gates = input_products(x, own[0], own[2])
                *last, states = recurrence(gates, first[0], own[1], own[3], CELLS[op], backwards)
            finals.append(last)
            sequences.append(states)
        x = torch.cat(sequences, 2) if bidirectional else sequences[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals))


def input_products(x: torch.Tensor, weights: torch.Tensor, bias: Any) -> torch.Tensor:
    """In the order that `x` has in memory."""
    with unguarded():
        is_transposed = bool(x.stride(0) < x.stride(1))
    if is_transposed:
        return F.linear(x.transpose(0, 1), weights, bias).transpose(0, 1)
    return F.linear(x, weights, bias)


def lstm_cell(
    x: torch.Tensor, state: Sequence[torch.Tensor], *parameters: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    own: Sequence[Any] = [*parameters, None, None]
    return lstm_step(F.linear(x, own[0], own[2]) + F.linear(state[0], own[1], own[3]), state[1])


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.lstm_cell.default: lstm_cell,
    **{op: partial(layers, op) for op in CELLS},
    aten.gru_cell.default: torch.export.default_decompositions()[aten.gru_cell.default],
}
