"""Whole models, and programs that other compilers have got wrong, against eager torch."""

import runpy
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import nn

import padc
from padc.benchmarks.cases import CASES
from padc.benchmarks.workloads import MODELS, build

EXAMPLES = Path(__file__).parents[2] / "examples"


def close(actual: Any, expected: Any) -> None:
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4, equal_nan=True)


def count(model: padc.Model, prefix: str) -> int:
    return sum(kernel.by == "padc" and kernel.name.startswith(prefix) for kernel in model.kernels)


def test_pretrained_resnet50() -> None:
    model, inputs = runpy.run_path(str(EXAMPLES / "resnet50.py"))["build"]()
    f = padc.compile(model, inputs)
    with torch.no_grad():
        close(f(*inputs)["logits"], model(*inputs).logits)
    convolutions = sum(isinstance(layer, nn.Conv2d) for layer in model.modules())
    assert count(f, "padc_conv") == convolutions == 53


def test_nsnet2_carries_its_state_from_frame_to_frame() -> None:
    model, (frame, *state) = build(MODELS["nsnet2_frame"], "cpu")
    f = padc.compile(model, [frame, *state])
    frames = torch.randn(1, 12, 161)
    with torch.no_grad():
        expected = model(frames, *state)
    gains = []
    for frame in frames.split(1, dim=1):
        gain, *state = f(frame, *state)
        gains.append(gain)
    close((torch.cat(gains, dim=1), *state), expected)
    assert count(f, "padc_matmul") == 8  # four linear layers, and two products in each GRU


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
def test_case(name: str) -> None:
    model, inputs = CASES[name]()
    ours, theirs = [x.clone() for x in inputs], [x.clone() for x in inputs]
    with torch.no_grad():
        close(padc.compile(model, inputs)(*ours), model(*theirs))
    close(ours, theirs)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_block_of_a_vae(layout) -> None:
    torch.manual_seed(0)
    norm = nn.GroupNorm(8, 32)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    layers = nn.Conv2d(4, 32, 3, padding=1), norm, nn.SiLU(), nn.Conv2d(32, 3, 3, padding=1)
    model, x = nn.Sequential(*layers).eval(), torch.randn(2, 4, 96, 80).to(memory_format=layout)
    with torch.no_grad():
        close(padc.compile(model, [x])(x), model(x))
    assert count(padc.compile(model.half(), [x.half()], "cuda"), "padc_conv") == 2
