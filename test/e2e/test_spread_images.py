"""Products by FMAs skip the zeros between an image's elements, as in a strided data gradient."""

import random
import re

import pytest
import torch
from batches import TARGETS, Batch, Program, check
from layers import BF16, F16, F32, channels_last
from test_weight_gradients import gradients
from torch.nn import functional as F

import padc


def depthwise(shape, taps, stride, dtype=F32, **options):
    options = {"padding": taps // 2, "groups": shape[1], **options}
    return gradients(shape, shape[1], taps, dtype, stride=stride, **options)


def upsampling(shape, taps, stride, **options):
    """Its filter is a constant."""
    weight = torch.randn(shape[1], 1, taps, taps) / taps

    def function(x, weight):
        return F.conv_transpose2d(x, weight, stride=stride, groups=shape[1], **options)

    return Program(function, [channels_last(torch.randn(shape))], [weight])


def programs():
    torch.manual_seed(0)
    return {
        "even": depthwise((2, 48, 28, 28), 3, 2, F16),
        "odd": depthwise((4, 32, 29, 31), 5, 2),
        "thirds": depthwise((1, 16, 25, 40), 5, 3, BF16),
        "dilated": depthwise((1, 16, 20, 26), 3, 2, dilation=3),
        "channels_first": depthwise((2, 8, 30, 44), 3, 2, last=False),
        "constant": upsampling((1, 24, 13, 17), 4, 2, padding=1),
    }


def drawn(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    rank, taps = draw.choice([1, 2, 2, 2, 3]), draw.randint(1, 4)
    taps += draw.choice([0, 3, 5]) * (rank < 3)
    dilation, channels = draw.choice([1, 1, 1, 2, 3]), draw.choice([2, 8, 19, 48, 160])
    sizes = [dilation * taps + draw.randint(0, (300, 40, 8)[rank - 1]) for _ in range(rank)]
    return depthwise(
        (draw.choice([1, 2, 5]), channels, *sizes),
        *(taps, draw.choice([2, 2, 2, 3, 4]), draw.choice([F32, F16, BF16])),
        **{"last": draw.random() < 0.7, "dilation": dilation, "padding": draw.randint(0, taps)},
    )


@pytest.mark.parametrize("target", TARGETS)
def test_the_results_are_torchs(target):
    check(programs(), target)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("first", range(0, 60, 4))
def test_drawn_gradients(first, target):
    check({seed: drawn(seed) for seed in range(first, first + 4)}, target)


@pytest.mark.parametrize("target", TARGETS)
def test_an_infinite_weight_meets_no_zero(target):
    """The centre tap reads no border, so it makes one result in four infinite, and none a NaN."""
    program = depthwise((1, 32, 28, 28), 3, 2)
    program.inputs[2][:, :, 1, 1] = torch.inf
    model = padc.compile(Batch([program]), program.inputs, target)
    ((data, *_),) = model(*(x.to(target) for x in program.inputs))
    assert (int(data.isinf().sum()), int(data.isnan().sum())) == (data.numel() // 4, 0)


@pytest.mark.parametrize("shape, stride", [((1, 32, 28, 28), 2), ((64, 192, 21, 21), 3)])
def test_every_thread_on_cuda_has_its_zeros_in_the_same_places(shape, stride):
    program = depthwise(shape, 3, stride)
    lowered = padc.api.lower(Batch([program]), program.inputs, "cuda", until="choose-tiles")
    block = re.search(r"@padc_conv_0\(.*? block = {(.*?)}", str(lowered.module))[1]
    assert [int(n) % stride for n in re.findall(r"p\d = (\d+)", block)] == [0, 0]


def test_a_thread_on_cuda_takes_a_quarter_of_the_products(tmp_path, monkeypatch):
    def products(folder):
        x, weight = channels_last(torch.randn(4, 96, 56, 56)), torch.randn(96, 1, 5, 5)
        program = Program(lambda x, w: F.conv_transpose2d(x, w, None, 2, 2, 1, 96), [x], [weight])
        padc.compile(Batch([program]), [x], "cuda", dump_to=folder)
        return sum(path.read_text().count("fma.rn.f32") for path in folder.glob("*.ptx"))

    skipping = products(tmp_path / "skipping")
    monkeypatch.setenv("PADC_CACHE", "off")
    monkeypatch.setenv("PADC_JOBS", "1")
    monkeypatch.setattr("padc.passes.memory.skip_padding.mark_gaps", lambda *_: None)
    assert 0 < 4 * skipping <= products(tmp_path / "all")
