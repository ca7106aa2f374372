"""RNN, GRU and LSTM: one product for the inputs of all steps, and then a loop over time.

A loop with one product, of a state with the weights, becomes one kernel in `form-recurrences`.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from padc.frontends.onnx.ops import elementwise, operands
from padc.frontends.onnx.ops.operands import require, require_choice
from padc.frontends.onnx.ops.table import lowers
from padc.frontends.primitives import (
    arithmetic,
    control,
    functions,
    products,
    reductions,
    static_pieces,
    views,
)
from padc.frontends.primitives.arithmetic import equal, where
from padc.frontends.primitives.dtypes import FLOAT32, INT64, wide
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import (
    Size,
    Tensor,
    full,
    is_static,
    map_elements,
    show,
    tabulate,
)

UNROLLED_STEPS = 16  # A loop that is no kernel is slower to run than its steps one after another.

Activation = Callable[[Scalar], Scalar]
# The product of some rows with the transpose of some of a layer's weights, in at least f32.
Product = Callable[[Tensor, Tensor], Tensor]

ACTIVATIONS = {
    name.lower(): function
    for name, function in {
        **elementwise.ACTIVATIONS,
        "Affine": lambda x, alpha=1.0, beta=0.0: x * alpha + beta,
        "ScaledTanh": lambda x, alpha=1.0, beta=1.0: functions.tanh(x * beta) * alpha,
    }.items()
}


def read_activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[Activation]:
    """Each function that has an alpha or a beta takes the next one."""
    waiting = {"alpha": list(alphas), "beta": list(betas)}
    for name in names:
        require_choice("function", name.lower(), ACTIVATIONS)
        function = ACTIVATIONS[name.lower()]
        parameters = inspect.signature(function).parameters
        given = {key: rest.pop(0) for key, rest in waiting.items() if key in parameters and rest}
        yield functools.partial(function, **given)


def times_transpose(x: Tensor, weights: Tensor) -> Tensor:
    return products.matmul_accumulators(x, views.swapaxes(weights, 0, 1))


@dataclass(frozen=True)
class Direction:
    """One direction of a layer. Its `step` gives the next states, the first of which is output."""

    number: int
    units: int
    recurrent: Tensor  # the weights for the state
    bias: Tensor | None  # for the state's product, where it cannot join the input's
    activations: Sequence[Activation]
    clip: float | None
    product: Product

    def gates(self, x: Tensor) -> list[Tensor]:
        count = operands.static(x.shape[-1], "its hidden size") // self.units
        return views.split(x, -1, [self.units] * count)

    def activate(self, number: int, x: Scalar) -> Scalar:
        bounded = x if self.clip is None else arithmetic.clip(x, -self.clip, self.clip)
        return self.activations[number](bounded)


def cell(function: Callable[..., Scalar], state: Tensor, *others: Tensor | None) -> Tensor:
    """`function` of the elements in at least f32, with the type and the shape of `state`."""

    def widened(*elements: Scalar | None) -> Scalar:
        given = (None if x is None else x.astype(wide(state.dtype)) for x in elements)
        return function(*given).astype(state.dtype)

    return map_elements(widened, state, *others)


def rnn_step(layer: Direction, x: list[Tensor], states: list[Tensor]) -> list[Tensor]:
    (state,) = states
    return [
        cell(
            lambda _, a, b: layer.activate(0, a + b),
            state,
            x[0],
            layer.product(state, layer.recurrent),
        )
    ]


def gru_step(layer: Direction, x: list[Tensor], states: list[Tensor]) -> list[Tensor]:
    """With `linear_before_reset`: the reset gate scales the state's product."""
    (state,) = states

    def next_state(old: Scalar, bias: Scalar | None, *gates: Scalar) -> Scalar:
        x_update, x_reset, x_new, h_update, h_reset, h_new = gates
        recalled = layer.activate(0, x_reset + h_reset) * (h_new if bias is None else h_new + bias)
        new = layer.activate(1, x_new + recalled)
        return new + layer.activate(0, x_update + h_update) * (old - new)

    return [
        cell(next_state, state, layer.bias, *x, *layer.gates(layer.product(state, layer.recurrent)))
    ]


def gru_step_resetting_first(
    layer: Direction, x: list[Tensor], states: list[Tensor]
) -> list[Tensor]:
    """The reset gate scales the state, which needs a second product."""
    (state,) = states
    for_gates, for_new = views.split(layer.recurrent, 0, [2 * layer.units, layer.units])
    update, reset = layer.gates(layer.product(state, for_gates))
    recalled = cell(lambda old, a, b: layer.activate(0, a + b) * old, state, x[1], reset)

    def next_state(
        old: Scalar, x_update: Scalar, h_update: Scalar, x_new: Scalar, h_new: Scalar
    ) -> Scalar:
        new = layer.activate(1, x_new + h_new)
        return new + layer.activate(0, x_update + h_update) * (old - new)

    return [cell(next_state, state, x[0], update, x[2], layer.product(recalled, for_new))]


def lstm_step(
    layer: Direction, x: list[Tensor], states: list[Tensor], peepholes: Tensor | None, coupled: bool
) -> list[Tensor]:
    state, memory = states
    from_state = layer.gates(layer.product(state, layer.recurrent))
    entry, output, forget, new = (a.astype(b.dtype) + b for a, b in zip(x, from_state))
    peeps: Sequence[Tensor | None] = [None] * 3
    if peepholes is not None:
        peeps = layer.gates(views.select(peepholes, 0, layer.number))

    def gate(total: Scalar, peep: Scalar | None, seen: Scalar) -> Scalar:
        return layer.activate(0, total if peep is None else total + peep * seen)

    def next_memory(old: Scalar, i: Scalar, f: Scalar, c: Scalar, *peep: Scalar | None) -> Scalar:
        admitted = gate(i, peep[0], old)
        retained = 1 - admitted if coupled else gate(f, peep[1], old)
        return retained * old + admitted * layer.activate(1, c)

    def next_state(_: Scalar, o: Scalar, peep: Scalar | None, c: Scalar) -> Scalar:
        return gate(o, peep, c) * layer.activations[2](c)

    memory = cell(next_memory, memory, entry, forget, new, peeps[0], peeps[2])
    return [cell(next_state, state, output, peeps[1], memory), memory]


@dataclass(frozen=True)
class Kind:
    """What sets one kind of layer apart."""

    step: Callable[[Direction, list[Tensor], list[Tensor]], list[Tensor]]
    gates: int
    activations: Sequence[str]  # the defaults
    is_kernel: bool = False  # whether its loop becomes one kernel
    product: Product = times_transpose


def run_layer(
    kind: Kind,
    x: Tensor,
    weights: Sequence[Tensor | None],
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    *,
    hidden_size: int = 0,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    output_sequence: int = 1,
) -> tuple[Tensor, ...]:
    """`weights` are those for the input, those for the state, and the biases of both."""
    require_choice("direction", direction, ("forward", "reverse", "bidirectional"))
    operands.require_rank(x, 3, "an input")
    if layout:
        x, initial = (
            views.swapaxes(x, 0, 1),
            [h if h is None else views.swapaxes(h, 0, 1) for h in initial],
        )
    directions, each = 1 + (direction == "bidirectional"), len(kind.activations)
    units = hidden_size or operands.static(weights[1].shape[2], "its hidden size")  # type: ignore[union-attr]
    columns, (_, batch, depth) = kind.gates * units, x.shape
    shapes: list[list[Size]] = [
        [columns, depth],
        [columns, units],
        [2 * columns],
        *[[batch, units]] * len(initial),
    ]
    given = [
        fitted(operand, [directions, *shape])
        for operand, shape in zip([*weights, *initial], shapes)
    ]
    names = activations or [*kind.activations] * directions
    require(len(names) >= each * directions, f"{each * directions} activations, not {len(names)}")
    chosen = list(read_activations(names, activation_alpha, activation_beta))

    sequences, finals = [], []
    for number in range(directions):
        own: list[Any] = [None if y is None else views.select(y, 0, number) for y in given]
        w, r, biases, *starts = own
        joined, apart = (None, None) if biases is None else split_biases(biases, kind, units)
        layer = Direction(
            number, units, r, apart, chosen[number * each :][:each], clip, kind.product
        )
        from_input = kind.product(x, w)
        from_input = (from_input if joined is None else from_input + joined).astype(x.dtype)
        states = [full([batch, units], 0, x.dtype) if h is None else h for h in starts]
        states[1:] = map(reductions.widened, states[1:])
        backwards = number == 1 or direction == "reverse"
        last, sequence = over_time(kind, layer, from_input, states, lengths, backwards)
        sequences.append(sequence)
        finals.append([state.astype(x.dtype) for state in last])
    y = views.stack(sequences, 1)
    return views.moveaxis(y, 2, 0) if layout else y, *(views.stack(h, layout) for h in zip(*finals))


def fitted(x: Tensor | None, shape: Sequence[Size]) -> Tensor | None:
    """`x`, which must have `shape`, with those very sizes."""
    if x is None:
        return None
    need = f"an operand of {show(shape)}, not {x}"
    require(x.ndim == len(shape), need)
    for own, wanted in zip(x.shape, shape):
        require(own is wanted or equal(own, wanted), need)
    return x if is_static(x.shape) else views.reshape(x, shape)


def split_biases(biases: Tensor, kind: Kind, units: int) -> tuple[Tensor, Tensor | None]:
    """The bias to add to the input's product, and any that a reset gate scales."""
    for_input, for_state = views.split(reductions.widened(biases), 0, [kind.gates * units] * 2)
    if kind.step is not gru_step:
        return for_input + for_state, None
    joined, apart = views.split(for_state, 0, [2 * units, units])
    return for_input + views.concat([joined, full([units], 0, joined.dtype)], 0), apart.astype(
        biases.dtype
    )


def over_time(
    kind: Kind,
    layer: Direction,
    from_input: Tensor,
    initial: list[Tensor],
    lengths: Tensor | None,
    backwards: bool,
) -> tuple[list[Tensor], Tensor]:
    """The last states, and every step's output. Past a row's length, its output is zero."""
    steps, batch, _ = from_input.shape
    live = None  # [step, row, 1]: one within a row's length, and zero past it
    if lengths is not None:
        ends = views.along(lengths.astype(INT64), 1, 3)
        live = tabulate([steps, batch, 1], lambda at, end: (at[0] < end).astype(FLOAT32), ends)

    def if_live(mask: Tensor, new: Tensor, old: Tensor | int) -> Tensor:
        return map_elements(lambda flag, a, b: where(flag > 0, a, b), mask, new, old)

    def step(inputs: Sequence[Tensor], time: Size, states: list[Tensor]) -> control.Results:
        x, *masks = inputs
        rows, units = x.shape[1], layer.units
        gates = [
            views.squeeze(views.extract(x, [time, 0, n * units], [1, rows, units]), 0)
            for n in range(kind.gates)
        ]
        new = kind.step(layer, gates, states)
        for mask in masks:
            now = views.squeeze(views.extract(mask, [time, 0, 0], [1, rows, 1]), 0)
            new = [if_live(now, a, b) for a, b in zip(new, states)]
        return new, new[:1]

    def scan(inputs: Sequence[Tensor], states: Sequence[Tensor]) -> static_pieces.Results:
        count, unroll = inputs[0].shape[0], 1 if kind.is_kernel else UNROLLED_STEPS
        last, (sequence,) = control.scan(
            count, states, functools.partial(step, inputs), backwards, unroll
        )
        return last, sequence

    inputs = [from_input] if live is None else [from_input, live]
    if kind.is_kernel:
        last, sequence = static_pieces.run(scan, inputs, initial, backwards)
    else:
        last, sequence = scan(inputs, initial)
    if lengths is None or live is None:
        return last, sequence
    has_steps = views.along(lengths, 0, 2) > 0  # As in ONNX Runtime, other rows end in zeros.
    return [where(has_steps, state, 0) for state in last], if_live(live, sequence, 0)


@lowers("RNN")
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    kind = Kind(rnn_step, 1, ["Tanh"], is_kernel=True)
    return run_layer(kind, x, [w, r, biases], lengths, [initial], **attributes)


@lowers("GRU")
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    step = gru_step if linear_before_reset else gru_step_resetting_first
    kind = Kind(step, 3, ["Sigmoid", "Tanh"], is_kernel=bool(linear_before_reset))
    return run_layer(kind, x, [w, r, biases], lengths, [initial], **attributes)


def lstm_kind(
    peepholes: Tensor | None, input_forget: int, product: Product = times_transpose
) -> Kind:
    step = functools.partial(lstm_step, peepholes=peepholes, coupled=bool(input_forget))
    return Kind(step, 4, ["Sigmoid", "Tanh", "Tanh"], product is times_transpose, product)


@lowers("LSTM")
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    state: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    kind = lstm_kind(peepholes, input_forget)
    return run_layer(kind, x, [w, r, biases], lengths, [state, memory], **attributes)
