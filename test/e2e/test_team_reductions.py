"""Reductions on cuda that a team of threads shares, and pairs of them in one pass."""

import random

import pytest
import torch
from batches import Batch, Program, check, kinds
from layers import BF16, F16, F32, channels_last

import padc


def two_sums(axes, x, y):
    """As in the backward of a norm."""
    scale = (x.numel() / x.sum(axes).numel()) ** -0.5
    wide = [z.to(torch.promote_types(z.dtype, F32)) for z in (x, y)]
    return [(terms.sum(axes) * scale).to(x.dtype) for terms in (wide[0], wide[0] * (wide[1] - 1))]


def statistics(axes, x, y):
    variance, mean = torch.var_mean(x.to(torch.promote_types(x.dtype, F32)), axes)
    return [z.to(x.dtype) for z in (mean, (variance + 1e-5).rsqrt(), 0.1 * variance + mean)]


FUNCTIONS = {
    "mean": lambda axes, x, y: x.mean(axes),
    "amax": lambda axes, x, y: x.amax(axes),
    "count": lambda axes, x, y: (x > 0).sum(axes, dtype=torch.int32),
    "two_sums": two_sums,
    "statistics": statistics,
}


def reducing(name, shape, axes, dtype, last=True):
    inputs = [torch.randn(shape).to(dtype) for _ in range(2)]
    inputs = list(map(channels_last, inputs)) if last else inputs
    return Program(lambda x, y: FUNCTIONS[name](axes, x, y), inputs, fixed_layout=False)


def drawn(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    batch, channels = draw.choice([1, 2, 7, 32]), draw.choice([1, 3, 8, 20, 64, 96, 1000])
    side = int((draw.choice([1e5, 1e6, 4e6]) / batch / channels) ** 0.5) + 2
    shape = batch, channels, side, side + draw.randint(0, 3)
    axes = draw.choice([(0, 2, 3), (0, 2, 3), (2, 3), (1, 2, 3), (0, 1, 2, 3), (3,), (0, 2)])
    name = list(FUNCTIONS)[seed % len(FUNCTIONS)]
    return reducing(name, shape, axes, draw.choice([F16, BF16, F32]), draw.random() < 0.6)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "first", [0, 10, *(pytest.param(n, marks=pytest.mark.slow) for n in range(20, 200, 10))]
)
def test_drawn_reductions(first):
    check({seed: drawn(seed) for seed in range(first, first + 10)}, "cuda")


@pytest.mark.parametrize("function", [two_sums, statistics])
def test_two_sums_and_their_arithmetic_take_two_kernels(function):
    program = reducing(function.__name__, (16, 64, 56, 56), (0, 2, 3), F32)
    found = kinds(padc.compile(Batch([program]), program.inputs, "cuda"))
    assert set(found) == {"reduce"}
    assert len(found) <= (2 if function is two_sums else 3)
