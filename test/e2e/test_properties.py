"""Drawn convolutions, pads, gradients, types, layouts and epilogues, against torch in f64.

A failure prints its cases, and `batches.check({"case": Convolution(...).program()}, target)`
runs one again.
"""

import math
from dataclasses import dataclass

import hypothesis
import pytest
import torch
from batches import TARGETS, Program, check, each
from hypothesis import strategies as st
from layers import channels_last
from torch.nn import functional as F

from padc.ops import circular_pad_backward

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

BATCH = 10  # cases in one compile
DTYPES = st.sampled_from(["float32", "float16", "bfloat16", "float64"])
MODES = ["constant", "reflect", "replicate", "circular"]
CHANNELS = st.integers(1, 9) | st.sampled_from([8, 16, 17, 24, 32, 40, 64, 67])
ACTIVATIONS = {
    "none": lambda y: y,
    "relu": torch.relu,
    "gelu": F.gelu,
    "silu": F.silu,
    "tanh": torch.tanh,
    "clamp": lambda y: y.clamp(-0.5, 1.25),
}


@dataclass(frozen=True)
class Cells:
    """How a case's tensors are made."""

    dtype: str
    last: bool  # channels last
    planted: bool  # a NaN and both infinities in the first input
    seed: int

    def random(self, shape, scale=1.0, batched=True):
        x = (torch.randn(shape, dtype=torch.float64) * scale).to(getattr(torch, self.dtype))
        return channels_last(x) if self.last and batched and len(shape) > 3 else x

    def first(self, shape, scale=1.0, batched=True):
        torch.manual_seed(self.seed)
        x = self.random(shape, scale, batched)
        for value in (math.nan, math.inf, -math.inf) if self.planted else ():
            x[tuple(torch.randint(size, ()) for size in shape)] = value
        return x


@dataclass(frozen=True)
class Pad:
    cells: Cells
    shape: tuple
    amounts: tuple
    mode: str
    value: float | None
    backward: bool = False

    def __call__(self, x):
        return F.pad(x, self.amounts, self.mode, self.value)

    def program(self):
        batched = len(self.shape) == len(self.amounts) // 2 + 2
        if not self.backward:
            return Program(self, [self.cells.first(self.shape, batched=batched)])
        gradient = self.cells.first(self(torch.zeros(self.shape)).shape, batched=batched)
        x = self.cells.random(self.shape, batched=batched)
        name = {"reflect": "reflection", "replicate": "replication"}.get(self.mode)
        op = getattr(aten, f"{name}_pad{len(self.amounts) // 2}d_backward") if name else None
        op = op or circular_pad_backward
        return Program(lambda g, x: op(g, x, list(self.amounts)), [gradient, x])


@dataclass(frozen=True)
class Convolution:
    cells: Cells
    shape: tuple
    weight: tuple
    stride: tuple
    padding: tuple | str
    dilation: tuple
    groups: int
    output_padding: tuple | None = None  # a transposed convolution has one
    front: tuple | None = None  # the amounts, mode and value of a pad
    bias: bool = False
    constant: bool = True  # whether the weights are
    activation: str = "none"
    residual: tuple | None = None  # for each axis of the result, whether it is broadcast
    residual_first: bool = False
    backward: bool = False

    def convolve(self, x, weight, bias=None):
        x = F.pad(x, *self.front) if self.front else x
        rank, options = len(self.stride), {"dilation": self.dilation, "groups": self.groups}
        if self.output_padding is None:
            return getattr(F, f"conv{rank}d")(x, weight, bias, self.stride, self.padding, **options)
        layer = getattr(F, f"conv_transpose{rank}d")
        return layer(x, weight, bias, self.stride, self.padding, self.output_padding, **options)

    def forward(self, x, *rest):
        residual, weights = (rest[0], rest[1:]) if self.residual else (None, rest)
        y, activation = self.convolve(x, *weights), ACTIVATIONS[self.activation]
        if residual is None:
            return activation(y)
        return activation(y + residual) if self.residual_first else activation(y) + residual

    def gradients(self, gradient, x, weight):
        extra = self.output_padding or [0] * len(self.stride)
        options = self.stride, self.padding, self.dilation, bool(self.output_padding), extra
        sizes, wanted = [gradient.shape[1]], [True, True, self.bias]
        results = aten.convolution_backward(
            gradient, x, weight, sizes, *options, self.groups, wanted
        )
        return results[: 2 + self.bias]

    def program(self):
        cells, batched = self.cells, len(self.shape) == len(self.weight)
        with torch.device("meta"):
            result = self.convolve(torch.zeros(self.shape), torch.zeros(self.weight)).shape
        features, fixed = result[batched], len(self.stride) < 3 or not cells.last
        scale = (math.prod(self.weight) / features) ** -0.5
        if self.backward:
            gradient = cells.first(result, (math.prod(result) / features) ** -0.5)
            operands = [gradient, cells.random(self.shape), cells.random(self.weight, scale)]
            return Program(self.gradients, *split(operands, 3 - self.constant), fixed)
        inputs = [cells.first(self.shape, batched=batched)]
        if self.residual:
            shape = [1 if broadcast else n for n, broadcast in zip(result, self.residual)]
            inputs.append(cells.random(shape, batched=batched))
        weights = [cells.random(self.weight, scale, batched)]
        weights += [cells.random([features], 0.5)] * self.bias
        count = len(inputs) + len(weights) * (not self.constant)
        return Program(self.forward, *split(inputs + weights, count), fixed)


def split(items, count):
    return items[:count], items[count:]


cells = st.builds(Cells, DTYPES, st.booleans(), st.booleans(), st.integers(0, 999))


def extents(draw, rank):
    return [draw(st.integers(1, (70, 24, 9)[rank - 1])) for _ in range(rank)]


def padding_of(draw, sizes, modes):
    """The amounts, mode and value of a pad that torch takes, and the sizes after it."""
    mode, amounts, padded = draw(st.sampled_from(modes)), [], []
    for size in reversed(sizes):
        crop_low = draw(st.just(0) | st.just(0) | st.integers(0, min(size - 1, 3)))
        crop_high = draw(st.just(0) | st.just(0) | st.integers(0, min(size - 1 - crop_low, 3)))
        most = {"reflect": size - 1, "circular": size - crop_low - crop_high}.get(mode, 6)
        pair = [-crop or draw(st.integers(0, min(most, 6))) for crop in (crop_low, crop_high)]
        amounts += pair
        padded.insert(0, size + sum(pair))
    value = draw(st.sampled_from([None, -1.5])) if mode == "constant" else None
    return (tuple(amounts), mode, value), padded


@st.composite
def pads(draw):
    rank, backward = draw(st.integers(1, 3)), draw(st.booleans())
    sizes = extents(draw, rank)
    batch = draw(st.lists(st.integers(1, 3), max_size=1))
    pad, _ = padding_of(draw, sizes, MODES[backward:])
    return Pad(draw(cells), (*batch, draw(CHANNELS), *sizes), *pad, backward)


@st.composite
def convolutions(draw):
    rank = draw(st.sampled_from([2, 1, 3, 2]))
    transposed, backward = (draw(st.integers(0, odds)) == odds for odds in (3, 5))
    groups = draw(st.sampled_from([1, 1, 2, 3, 8, 19]))
    some = CHANNELS if groups <= 2 else st.integers(1, 8) | st.just(1)
    channels, features = draw(some), draw(some)
    sizes = padded = extents(draw, rank)
    front = None
    if not transposed and not backward and draw(st.booleans()):
        front, padded = padding_of(draw, sizes, MODES)
    spelling = (
        None if transposed or backward else draw(st.sampled_from([None, "same", None, "valid"]))
    )
    axes = []
    for size in padded:
        stride = 1 if spelling == "same" else draw(st.sampled_from([1, 2, 1, 3]))
        dilation, taps = draw(st.sampled_from([1, 1, 2, 3])), draw(st.integers(1, 7 - rank))
        padding, extra = 0 if spelling else draw(st.integers(0, 3)), 0
        if transposed:
            extra = draw(st.integers(0, max(stride, dilation) - 1))
            padding = min(padding, ((size - 1) * stride + (taps - 1) * dilation + extra) // 2)
        elif spelling != "same":
            taps = min(taps, (size + 2 * padding - 1) // dilation + 1)
        axes.append((taps, stride, padding, dilation, extra))
    taps, stride, padding, dilation, extra = zip(*axes)
    batch = [draw(st.integers(1, 3))] if backward or draw(st.integers(0, 5)) < 5 else []
    pair = (groups * channels, features) if transposed else (groups * features, channels)
    broadcasts = st.tuples(*[st.booleans()] * (len(batch) + 1 + rank))
    return Convolution(
        draw(cells),
        (*batch, groups * channels, *sizes),
        (*pair, *taps),
        stride,
        spelling or padding,
        dilation,
        groups,
        extra if transposed else None,
        front,
        bias=draw(st.booleans()),
        constant=draw(st.booleans()),
        activation="none" if backward else draw(st.sampled_from(list(ACTIVATIONS))),
        residual=None if backward else draw(st.none() | broadcasts),
        residual_first=draw(st.booleans()),
        backward=backward,
    )


def drawn(seed, count):
    """`count` cases, three in four of them convolutions.

    Hypothesis starts simple and then varies what it has drawn, so these are spread over a long run.
    """

    def sample(strategy, wanted):
        found = []

        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=6 * wanted + 10,
            database=None,
            derandomize=False,
            deadline=None,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(strategy)
        def collect(case):
            found.append(case)

        collect()
        return list(dict.fromkeys(found))[::-5][:wanted]

    cases = sample(convolutions(), count - count // 4) + sample(pads(), count // 4)
    assert len(cases) == count
    return cases


def check_drawn(seed, batches, target):
    cases = drawn(seed, batches * BATCH)
    for batch in (cases[first::batches] for first in range(batches)):
        print(*batch, sep="\n")
        assert "iree" not in check({case: case.program() for case in batch}, target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", each(range(4), [0, 1]))
def test_drawn_cases(seed, target):
    check_drawn(seed, 2, target)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1100))
def test_2000_cases_on_cpu(seed):
    check_drawn(seed, 2, "cpu")


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(2000, 2030))
def test_300_cases_on_cuda(seed):
    check_drawn(seed, 1, "cuda")
