"""Recurrent layers as an `scf.for` over time, whose step is a product and an elementwise cell."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from iree.compiler import ir

from padc.frontends.mlir.torch_dialect import torch_values as values
from padc.frontends.primitives import control, products, static_pieces, views
from padc.frontends.primitives.arithmetic import relu
from padc.frontends.primitives.dtypes import wide
from padc.frontends.primitives.functions import sigmoid, tanh
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Size, Tensor, map_elements
from padc.passes.support import edit, maps

Elements = Sequence[Scalar]
# The next states, from the input's share of each gate, the state's share of each, and the states.
Cell = Callable[[Elements, Elements, Elements], Elements]


def gru(x: Elements, h: Elements, states: Elements) -> Elements:
    reset, update = sigmoid(x[0] + h[0]), sigmoid(x[1] + h[1])
    new = tanh(x[2] + reset * h[2])
    return [new + update * (states[0] - new)]


def lstm(x: Elements, h: Elements, states: Elements) -> Elements:
    enter, forget, new, output = (a + b for a, b in zip(x, h))
    memory = sigmoid(forget) * states[1] + sigmoid(enter) * tanh(new)
    return [sigmoid(output) * tanh(memory), memory]


CELLS: dict[str, Cell] = {
    "gru": gru,
    "lstm": lstm,
    "tanh": lambda x, h, _: [tanh(x[0] + h[0])],
    "relu": lambda x, h, _: [relu(x[0] + h[0])],
}


def capture(module: ir.Module) -> None:
    """Lower `padc::recurrence` in the torch dialect."""
    for op in edit.find_named(module.operation, "torch.operator"):
        if values.name_of(op) == "torch.padc.recurrence":
            x, initial, weights, bias, cell, backwards = op.operands
            with ir.InsertionPoint(op), op.location:
                x, initial, weights = (
                    Tensor.of(values.to_builtin(y)) for y in (x, initial, weights)
                )
                bias = None if values.is_none(bias) else Tensor.of(values.to_builtin(bias))
                results = loop(
                    x,
                    [initial],
                    weights,
                    bias,
                    values.constant(cell),
                    bool(values.constant(backwards)),
                )
                values.replace(op, *(y.value for y in results))


def loop(
    x: Tensor,
    initial: Sequence[Tensor],
    weights: Tensor,
    bias: Tensor | None,
    cell: str,
    backwards: bool,
) -> list[Tensor]:
    """The last value of each state, and every value of the first, which is the one multiplied.

    `x` is the input's share of the gates at each step. The other states stay in at least f32.
    """
    columns, units = x.shape[2], initial[0].shape[1]
    count: Any = columns // units
    biases = [] if bias is None else views.split(bias, 0, [units] * count)
    initial = [initial[0], *(state.astype(wide(x.dtype)) for state in initial[1:])]

    def next_state(number: int, *elements: Scalar) -> Scalar:
        widened = [element.astype(wide(x.dtype)) for element in elements]
        states, rest = widened[: len(initial)], widened[len(initial) :]
        from_x, from_state, offsets = (rest[n * count :][:count] for n in range(3))
        recalled = [total + offset for total, offset in zip(from_state, offsets)] or from_state
        return CELLS[cell](from_x, recalled, states)[number].astype(initial[number].dtype)

    def step(x: Tensor, now: Size, carried: list[Tensor]) -> control.Results:
        rows = x.shape[1]
        factors = (carried[0], maps.identity([0, 2])), (weights, maps.identity([1, 2]))
        recalled = products.contract(*factors, [rows, columns], [0, 1])
        gates = [
            views.squeeze(views.extract(x, [now, 0, n * units], [1, rows, units]), 0)
            for n in range(count)
        ]
        operands = *carried, *gates, *views.split(recalled, 1, [units] * count), *biases
        states = [map_elements(partial(next_state, n), *operands) for n in range(len(carried))]
        return states, states[:1]

    def layer(inputs: Sequence[Tensor], states: Sequence[Tensor]) -> static_pieces.Results:
        (x,) = inputs
        lasts, (sequence,) = control.scan(x.shape[0], states, partial(step, x), backwards)
        return lasts, sequence

    lasts, sequence = static_pieces.run(layer, [x], initial, backwards)
    return [*(last.astype(x.dtype) for last in lasts), sequence]
