"""Strided transposed convolutions, split into their phases, against torch."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from batches import TARGETS, kinds
from layers import F16, F32, Call, assert_matches, build, channels_last
from torch import nn
from torch.nn import functional as F

import padc
from padc import targets
from padc.targets.target import PhaseOptions


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """It splits however little that saves, and interleaves small results too."""
    usual = targets.get(request.param)
    eager = replace(usual, phases=PhaseOptions(0, 0), fusion=replace(usual.fusion, min_elements=64))
    monkeypatch.setattr(targets, "get", lambda *_: eager)
    return request.param


def check(module, inputs, target):
    """A NaN and an infinity must reach just the cells that they reach in torch."""
    model = padc.compile(module, inputs, target)
    inputs[0][(0,) * inputs[0].ndim] = torch.nan
    inputs[0][tuple(size // 2 for size in inputs[0].shape)] = torch.inf
    assert_matches(model(*(x.to(target) for x in inputs)), module, inputs)
    return kinds(model)


def transposed(shape, features, taps, dtype=F32, **options):
    kind = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)[len(shape) - 3]
    x = torch.randn(shape, dtype=dtype)
    layer = nn.Sequential(kind(shape[1], features, taps, dtype=dtype, **options), nn.ReLU())
    return build(lambda: (layer, [channels_last(x) if x.ndim > 3 else x]))


@pytest.mark.parametrize(
    ("taps", "options", "convolutions"),
    [
        (2, {}, 1),
        (4, {"padding": 1}, 4),
        (3, {"padding": 1, "output_padding": 1, "groups": 2, "dtype": F16}, 4),
    ],
)
def test_one_kernel_interleaves_the_phases(taps, options, convolutions, target):
    layer = transposed((2, 32, 9, 7), 16, taps, stride=2, **options)
    kernels = check(*layer, target)
    has_phase_loops = target == "cuda" and taps % 2 == 0  # Every phase then has as many taps.
    assert kernels == (["conv"] if has_phase_loops else ["conv"] * convolutions + ["map"])


def test_weights_that_are_an_input(target):
    def forward(x, w):
        return F.conv_transpose1d(x, w, stride=4, padding=5) / 8

    inputs = [torch.randn(2, 6, 23), torch.randn(6, 5, 10)]
    assert check(Call(forward), inputs, target) == ["map", "conv"] * 3 + ["map"]


def test_a_dilated_filter_has_a_kernel_for_each_phase_that_it_meets(target):
    """Those are both phases of the rows, and every other one of the columns."""
    layer = transposed((1, 8, 5, 6), 4, 3, stride=(2, 4), dilation=(3, 6))
    assert check(*layer, target).count("conv") == 4


@pytest.mark.parametrize(("taps", "stride"), [(1, 2), (2, (5, 3))])
def test_a_phase_with_no_tap_multiplies_nothing(taps, stride, target):
    """An infinite weight would make a NaN of each zero between the image's elements."""
    module, inputs = transposed((1, 8, 5, 6), 4, taps, stride=stride)
    with torch.no_grad():
        module[0].weight[1, 2, 0, 0] = torch.inf
    check(module, inputs, target)


def test_only_a_large_layer_is_split():
    small, large = (transposed((1, 32, n, n), 16, 2, stride=2) for n in (8, 32))
    assert check(*small, "cpu") == ["conv"]
    assert check(*large, "cpu") == ["conv", "map"]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 80))]
)
def test_random_layers(seed, target):
    pick = random.Random(seed).randint
    rank, groups = pick(1, 3), pick(1, 3)
    strides = [pick(1, 5 - rank) for _ in range(rank)]
    taps = [pick(1, 2 * stride + 2) for stride in strides]
    sizes = [pick(1, 2) + 2 * n // s + 2 for n, s in zip(taps, strides)]
    options = {
        "stride": strides,
        "padding": [pick(0, n + 1) for n in taps],
        "output_padding": [pick(0, stride - 1) for stride in strides],
        "groups": groups,
        "dilation": [pick(1, 4) if seed % 2 else 1 for _ in taps],
    }
    shape, features = (pick(1, 2), groups * pick(1, 5), *sizes), groups * pick(1, 4)
    module, inputs = transposed(shape, features, taps, **options)
    if seed % 3:  # The weights are an input.
        inputs = [*inputs, module[0].weight.detach()]
        module = Call(partial(getattr(F, f"conv_transpose{rank}d"), **options))
    assert {"conv", "matmul"} & set(check(module, inputs, target))
