"""The loops over time that the decompositions put in the place of recurrent layers and of CTC."""

from math import inf
from typing import Any

import torch

import padc.frontends.torch.decompositions.recurrences  # noqa: F401 (defines the ops)
from padc.frontends.primitives import control, recurrences
from padc.frontends.primitives.arithmetic import where
from padc.frontends.primitives.functions import logaddexp
from padc.frontends.primitives.indexing import read_or
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Size, Tensor, tabulate
from padc.frontends.torch.aten.table import Expected, lowers


@lowers(torch.ops.padc.recurrence)
def recurrence(_: Expected, x: Tensor, state: Tensor, *operands: Any) -> list[Tensor]:
    return recurrences.loop(x, [state], *operands)


@lowers(torch.ops.padc.lstm)
def lstm(
    _: Expected, x: Tensor, state: Tensor, memory: Tensor, weights: Tensor, backwards: bool
) -> list[Tensor]:
    return recurrences.loop(x, [state, memory], weights, None, "lstm", backwards)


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
