"""The gradient of a reflect or replicate pad, in the epilogue of a data gradient."""

import random
import re
from math import prod

import pytest
import torch
from batches import TARGETS, Batch, Program, check
from layers import BF16, F16, F32, channels_last
from torch.nn import functional as F

import padc
from padc import pipeline
from padc.passes.graph.split_edges import split_edges

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def of_any_size(monkeypatch):
    monkeypatch.setitem(pipeline.PASSES, "split-edges", lambda module, **_: split_edges(module))


def gradient(
    shape, features, taps, amounts, mode, dtype=F32, *, last=True, dilation=1, groups=1, padding=0
):
    """That of the input of a ReLU, which a pad and a convolution follow."""
    rank = len(shape) - 2
    settings = [1] * rank, [padding] * rank, [dilation] * rank, False, [0] * rank, groups
    weight = torch.randn(features, shape[1] // groups, *[taps] * rank)
    weight /= (weight.numel() / shape[1]) ** 0.5 * 2**rank
    padded = F.pad(torch.empty(shape), amounts).shape
    size = aten.convolution(torch.empty(padded), weight, None, *settings).shape

    def backward(incoming, x, weight):
        blank = x.new_empty(padded)
        data = aten.convolution_backward(incoming, blank, weight, None, *settings, [1, 0, 0])[0]
        return torch.where(x > 0, getattr(aten, f"{mode}_pad{rank}d_backward")(data, x, amounts), 0)

    images = [(channels_last if last else torch.clone)(torch.randn(n)) for n in (size, shape)]
    return Program(backward, [x.to(dtype) for x in (*images, weight)], fixed_layout=False)


def drawn(seed, dtypes):
    draw = random.Random(seed)
    rank, taps, dilation = draw.choice([1, 2, 2, 3]), draw.choice([2, 3, 3, 5]), draw.choice([1, 2])
    most = 1 if rank == 3 else min(4, (taps - 1) * dilation + 1)
    amounts = [draw.randint(0, most) for _ in range(2 * rank)]
    sides = [draw.randint(4 * most + 5, 4 * most + 5 + 40 // rank**2) for _ in range(rank)]
    groups = draw.choice([1, 1, 2, 24])
    channels, features = (draw.choice([1] if groups > 2 else [1, 3, 16, 72]) for _ in range(2))
    return gradient(
        (draw.randint(1, 3), groups * channels, *sides),
        groups * features,
        taps,
        amounts,
        draw.choice(["reflection", "replication"]),
        draw.choice(dtypes),
        last=draw.random() < 0.7,
        dilation=dilation,
        groups=groups,
        padding=draw.choice([0, 0, 0, 1]),
    )


@pytest.mark.parametrize("target", TARGETS)
def test_both_modes(target):
    dtype = F32 if target == "cpu" else F16
    programs = {
        "reflect": gradient((2, 16, 14, 19), 24, 3, [1, 0, 1, 1], "reflection", dtype),
        "replicate": gradient((2, 16, 40), 8, 5, [2, 3], "replication", dtype),
    }
    assert check(programs, target).count("conv") == 4 + 3


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("first", range(0, 48, 4))
def test_drawn_layers(first, target):
    dtypes = [F32] if target == "cpu" else [F16, F16, BF16, F32]
    check({seed: drawn(seed, dtypes) for seed in range(first, first + 4)}, target)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "shape, groups", [((2, 32, 48, 40), 1), ((2, 32, 48, 40), 32), ((1, 32, 12, 16, 16), 2)]
)
def test_only_the_result_is_stored_whole(shape, groups, target):
    amounts = [1] * 2 * (len(shape) - 2)
    program = gradient(shape, 32, 3, amounts, "reflection", F16, groups=groups)
    lowered = padc.api.lower(Batch([program]), program.inputs, target, until="form-kernels")
    calls = re.findall(r"flow\.dispatch @padc_([a-z]+).* -> tensor<([\dx]+)x", str(lowered.module))
    sizes = [(kind, prod(map(int, sizes.split("x")))) for kind, sizes in calls]
    assert [call for call in sizes if 4 * call[1] > prod(shape)] == [("conv", prod(shape))]


@pytest.mark.parametrize("target", TARGETS)
def test_an_epilogue_reads_a_thin_pad_along_any_axis(target):
    def added(x, channels, corner, weight):
        y = F.conv2d(x, weight) + F.pad(channels, (0, 0, 0, 0, 5, 24))
        return y - F.pad(corner, (9, 1, 0, 7))

    shapes = (2, 16, 10, 13), (2, 3, 10, 13), (2, 32, 3, 3)
    inputs = [channels_last(torch.randn(shape)).half() for shape in shapes]
    program = Program(added, inputs, [torch.randn(32, 16, 1, 1).half() / 4])
    assert check({"added": program}, target) == ["conv"]
