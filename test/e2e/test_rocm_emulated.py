"""The machine code of the target rocm, on tinygrad's emulator, against torch.

These tests skip unless PADC_AMD_EMULATOR names a checkout of tinygrad, or there is an AMD GPU.
"""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import test_spread_images
import torch
from batches import Batch, Program, compare, kinds
from layers import BF16, F16, LAYERS, Call, assert_matches, build, channels_last, conv
from test_properties import drawn
from test_rocm import has_device, nsnet2
from test_torch_ops import fp8_programs
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import padc
from padc import api
from padc.benchmarks.workloads import CONVS
from padc.runtime import artifact
from padc.runtime.rocm.emulator import VARIABLE
from padc.targets.rocm import cdna
from padc.targets.rocm.device import BufferResource
from padc.tools import run as padc_run

pytestmark = [
    pytest.mark.skipif(
        not (os.environ.get(VARIABLE) or has_device()),
        reason=f"needs an AMD GPU, or a checkout of tinygrad in {VARIABLE}",
    ),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
# Each of `CONVS`, with fewer images, pixels and channels.
REDUCED = {
    "ck_grouped": conv((2, 192, 15, 15), 128, 3, stride=2, padding=1, groups=2, residual=True),
    "vae_512_256": conv((1, 128, 16, 16), 256, 3, BF16, padding=1),
    "vae_256_512": conv((1, 64, 20, 32), 128, 3, BF16, padding=1, residual=True),
    "vae_128_1024": conv((1, 32, 40, 40), 64, 3, BF16, padding=1),
    "vae_to_rgb": conv((1, 128, 32, 32), 3, 3, BF16, padding=1),
    "resnet_stem": conv((2, 3, 48, 48), 64, 7, stride=2, padding=3),
    "resnet_3x3": conv((3, 64, 14, 14), 64, 3, padding=1),
    "resnet_1x1": conv((3, 256, 14, 14), 320, 1, residual=True),
    "resnext_g32": conv((2, 128, 14, 14), 128, 3, padding=1, groups=16),
    "depthwise_3x3": conv((2, 144, 14, 14), 144, 3, padding=1, groups=144),
    "depthwise_7x7": conv((1, 96, 14, 14), 96, 7, BF16, padding=3, groups=96),
    "aspp_dilated": conv((1, 128, 26, 26), 64, 3, padding=12, dilation=12),
    "reflect": conv((2, 64, 16, 16), 128, 3, padding=1, padding_mode="reflect"),
    "circular": conv((1, 64, 15, 30), 128, 3, BF16, padding=1, padding_mode="circular"),
    "replicate_3d": conv((1, 64, 3, 12, 12), 64, 3, BF16, padding=1, padding_mode="replicate"),
    "audio_1d": conv((2, 64, 300), 128, 7, padding="same", dilation=3, last=False),
}


@pytest.fixture(params=cdna.CHIPS)
def chip(request):
    return request.param


@pytest.fixture
def small_chip(chip, monkeypatch):
    """Two compute units, so that a small layer gets large tiles, and a worker several of them."""
    monkeypatch.setenv("PADC_JOBS", "1")
    monkeypatch.setitem(cdna.CHIPS, chip, replace(cdna.CHIPS[chip], multiprocessors=2))
    return chip


def check(programs, chip):
    """Compile a dictionary of programs as one model, compare each, and give the kernels' kinds."""
    inputs = [x for program in programs.values() for x in program.inputs]
    model = padc.compile(Batch(list(programs.values())), inputs, "rocm", cpu=chip)
    faults = []
    for (name, program), results in zip(programs.items(), model(*inputs)):
        try:
            compare([y for y in tree_leaves(results) if y is not None], program)
        except AssertionError as error:
            faults.append(f"{name}: {error}")
    assert not faults, "\n\n".join(faults)
    return kinds(model)


def check_layer(factory, chip):
    module, inputs = build(factory)
    model = padc.compile(module, inputs, "rocm", cpu=chip)
    assert "iree" not in kinds(model)
    assert_matches(model(*inputs), module, inputs)


@pytest.mark.parametrize("name", CONVS)
def test_each_of_convs(name, small_chip):
    check_layer(REDUCED[name], small_chip)


def test_strided_depthwise_gradients(small_chip):
    check(test_spread_images.programs(), small_chip)


def test_a_small_cnn_from_the_command_line(chip, capsys):
    model = Path(__file__).parents[2] / "examples" / "cnn.py"
    assert padc_run.main([f"{model}:build", "--target", "rocm", "--cpu", chip, "--check"]) == 0
    assert "padc_conv" in capsys.readouterr().out


def test_nsnet2(chip, tmp_path):
    module, inputs = nsnet2()
    padc.compile(module, inputs, "rocm", cpu=chip).save(tmp_path / "model.vmfb")
    actual = padc.load(tmp_path / "model.vmfb")(*inputs)
    torch.testing.assert_close(actual, module(*inputs), rtol=2e-4, atol=2e-4)


def test_a_tensor_too_large_for_buffer_loads_is_gathered(small_chip, monkeypatch):
    monkeypatch.setattr(BufferResource, "is_addressable", False)
    check_layer(REDUCED["resnet_3x3"], small_chip)


def test_a_failure_is_an_error_and_the_next_call_works(tmp_path):
    if not os.environ.get(VARIABLE):
        pytest.skip("needs the emulator")
    module, inputs = build(LAYERS["pad_value"])
    model = padc.compile(module, inputs, "rocm")
    model.save(tmp_path / "model.vmfb")
    code = (tmp_path / "model.vmfb").read_bytes()[: -len(artifact.trailer(b""))]
    end_of_program, no_instruction = bytes.fromhex("000081bf"), b"\xff" * 4
    with pytest.raises(padc.Error, match="the emulator has failed: padc_pad_0: "):
        padc.Model(code.replace(end_of_program, no_instruction))(*inputs)
    assert_matches(model(*inputs), module, inputs)


def test_a_loop_on_the_host(chip):
    module, inputs = nn.GRU(8, 16).eval(), [torch.randn(5, 2, 8)]
    actual = padc.compile(module, inputs, "rocm", cpu=chip)(*inputs)
    torch.testing.assert_close(actual, module(*inputs), rtol=2e-4, atol=2e-4)


def test_fp8_with_scales(chip):
    assert sorted(check(fp8_programs(), chip)) == ["conv", "conv", "matmul", "matmul"]


@pytest.mark.parametrize("dtype", FLOAT8)
def test_the_matrix_cores_take_every_fp8_number(dtype, chip):
    x = torch.zeros(256, 32, dtype=torch.uint8)
    x[range(256), [n % 32 for n in range(256)]] = torch.arange(256, dtype=torch.uint8)
    ones = torch.ones(16, 32).to(dtype)
    program = Program(lambda x, w: F.linear(x.float(), w.float()), [x.view(dtype)], [ones])
    model = padc.compile(Batch([program]), program.inputs, "rocm", cpu=chip)
    assert kinds(model) == ["matmul"]
    torch.testing.assert_close(
        model(*program.inputs), program.eager(), rtol=0, atol=0, equal_nan=True
    )


def test_fills_maps_and_reductions(chip):
    x = torch.randn(2, 32, 32, 33)
    programs = {
        "fill": Program(lambda x: torch.fill(x, 3.5), [torch.empty(4099)]),
        "fill from a tensor": Program(torch.fill, [torch.empty(777).half(), torch.tensor(2.0)]),
        "map": Program(lambda x: F.silu(x) * 2, [x.to(BF16)]),
        "transpose": Program(lambda x: x.contiguous(), [channels_last(x).to(F16)]),
        "softmax": Program(lambda x: x.softmax(1), [x]),
    }
    assert {"fill", "map", "reduce"} <= set(check(programs, chip))


def test_kernels_of_iree():
    """They load and store less than a word of a buffer, which the emulator needs correcting for."""
    x, w = torch.randn(128, 64).half(), torch.randn(64, 128).half() / 8
    functions = {(lambda x, w: x @ w): [x, w], (lambda x: x[:, ::3] * 2): [x[:7, :13].clone()]}
    for function, inputs in functions.items():
        model = api.compile_stock(Call(function), inputs, "rocm")
        assert_matches(model(*inputs), Call(function), inputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, chip):
    check_layer(LAYERS[name], chip)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3000, 3030))
def test_300_drawn_cases(chip, seed):
    cases = drawn(seed, 10)
    print(*cases, sep="\n")
    assert "iree" not in check({case: case.program() for case in cases}, chip)
