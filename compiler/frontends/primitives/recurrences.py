"""Recurrent layers as an `scf.for` over time, whose step is a product and an elementwise cell."""

from collections.abc import Callable, Sequence
from typing import Any

from iree.compiler import ir

from padc.frontends.mlir.torch_dialect import torch_values as values
from padc.frontends.primitives import control, products, views
from padc.frontends.primitives.arithmetic import relu
from padc.frontends.primitives.dtypes import wide
from padc.frontends.primitives.functions import sigmoid, tanh
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Size, Tensor, map_elements
from padc.passes.support import edit, maps

# The next state, from the input's share of each gate, the state's share of each, and the state.
Cell = Callable[[Sequence[Scalar], Sequence[Scalar], Scalar], Scalar]


def gru(x: Sequence[Scalar], h: Sequence[Scalar], state: Scalar) -> Scalar:
    reset, update = sigmoid(x[0] + h[0]), sigmoid(x[1] + h[1])
    new = tanh(x[2] + reset * h[2])
    return new + update * (state - new)


# The cells of `padc::recurrence`.
CELLS: dict[str, Cell] = {
    "gru": gru,
    "tanh": lambda x, h, _: tanh(x[0] + h[0]),
    "relu": lambda x, h, _: relu(x[0] + h[0]),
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
                    initial,
                    weights,
                    bias,
                    values.constant(cell),
                    bool(values.constant(backwards)),
                )
                values.replace(op, *(y.value for y in results))


def loop(
    x: Tensor, initial: Tensor, weights: Tensor, bias: Tensor | None, cell: str, backwards: bool
) -> list[Tensor]:
    """The last state and all the states. `x` is the input's share of the gates at each step."""
    (steps, rows, columns), units = x.shape, initial.shape[1]
    count: Any = columns // units
    biases = [] if bias is None else views.split(bias, 0, [units] * count)

    def next_state(*elements: Scalar) -> Scalar:
        state, *rest = (element.astype(wide(x.dtype)) for element in elements)
        from_x, from_state, offsets = (rest[n * count :][:count] for n in range(3))
        recalled = [total + offset for total, offset in zip(from_state, offsets)] or from_state
        return CELLS[cell](from_x, recalled, state).astype(x.dtype)

    def step(now: Size, carried: list[Tensor]) -> control.Results:
        factors = (carried[0], maps.identity([0, 2])), (weights, maps.identity([1, 2]))
        recalled = products.contract(*factors, [rows, columns], [0, 1])
        gates = [
            views.squeeze(views.extract(x, [now, 0, n * units], [1, rows, units]), 0)
            for n in range(count)
        ]
        state = map_elements(
            next_state, carried[0], *gates, *views.split(recalled, 1, [units] * count), *biases
        )
        return [state], [state]

    last, states = control.scan(steps, [initial], step, backwards)
    return [*last, *states]
