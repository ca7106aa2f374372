"""The loops over time that the decompositions put in the place of recurrent layers and of CTC."""

from math import inf
from typing import Any

import torch

import padc.frontends.torch.decompositions.recurrences  # noqa: F401 (defines the ops)
from padc.frontends.primitives import (
    control,
    products,
    recurrences,
    reductions,
    views,
)
from padc.frontends.primitives.arithmetic import where
from padc.frontends.primitives.functions import logaddexp, sigmoid, tanh
from padc.frontends.primitives.indexing import read_or
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Size, Tensor, map_elements, tabulate
from padc.frontends.torch.aten.table import Expected, lowers

# A longer LSTM is a loop on the host, which compiles at once but has no list of commands.
UNROLLED_FRAMES = 512


@lowers(torch.ops.padc.recurrence)
def recurrence(_: Expected, *operands: Any) -> list[Tensor]:
    return recurrences.loop(*operands)


@lowers(torch.ops.padc.lstm)
def lstm(
    _: Expected, x: Tensor, state: Tensor, memory: Tensor, weights: Tensor, backwards: bool
) -> list[Tensor]:
    """The gates and the memory stay in at least f32."""
    transposed = views.swapaxes(weights, 0, 1)

    def next_memory(old: Scalar, enter: Scalar, keep: Scalar, new: Scalar) -> Scalar:
        return sigmoid(keep) * old + sigmoid(enter) * tanh(new)

    def step(now: Size, carried: list[Tensor]) -> control.Results:
        recalled = products.matmul_accumulators(carried[0], transposed)
        totals = recalled + reductions.widened(views.squeeze(views.narrow(x, 0, now, 1), 0))
        *gates, leave = views.split(totals, 1, [state.shape[1]] * 4)
        kept = map_elements(next_memory, carried[1], *gates)
        output = map_elements(
            lambda gate, c: (sigmoid(gate) * tanh(c)).astype(x.dtype), leave, kept
        )
        return [output, kept], [output]

    initial = [state, reductions.widened(memory)]
    last, states = control.scan(x.shape[0], initial, step, backwards, UNROLLED_FRAMES)
    return [*last, *states]


@lowers(torch.ops.padc.ctc_paths)
def ctc_paths(expected: Expected, emissions: Tensor, may_skip: Tensor, steps: Tensor) -> Tensor:
    def step(now: Size, carried: list[Tensor]) -> control.Results:
        def extended(at: list[Scalar], stay: Scalar, skips: Scalar, count: Scalar) -> Scalar:
            one_back, two_back = (read_or(carried[0], [at[0], at[1] - n], -inf) for n in (1, 2))
            total = logaddexp(logaddexp(stay, one_back), where(skips, two_back, -inf))
            return where(count > now, total + emissions.read(now, *at), stay)

        return [tabulate(expected.shape, extended, carried[0], may_skip, steps)], []

    start = tabulate(
        expected.shape, lambda at: where(at[1] < 1, Scalar.of(0, expected.dtype), -inf)
    )
    return control.scan(emissions.shape[0], [start], step)[0][0]
