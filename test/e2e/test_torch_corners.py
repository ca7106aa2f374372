"""Ops whose stock lowering in IREE gives wrong numbers, or none, for some operands."""

from math import inf, nan

import numpy as np
import onnx
import pytest
import torch
from batches import TARGETS, Program, check
from layers import Call
from torch.nn import functional as F

import padc

aten = torch.ops.aten
on_each_target = pytest.mark.parametrize("target", TARGETS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def programs(*inputs, **functions):
    return {name: Program(f, inputs, fixed_layout=False) for name, f in functions.items()}


def compiled_onnx(folder, text):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {text}')
    onnx.save(model, folder / "model.onnx")
    return padc.compile(folder / "model.onnx")


@on_each_target
def test_unsigned_integers(target):
    cases = programs(
        torch.tensor([0, 1, 127, 128, 200, 255], dtype=torch.uint8),
        division=lambda u: (u / 255, u // 3, u % 7),
        reductions=lambda u: (u.sum(), u.max(), u.cumsum(0)),
        wrapping=lambda u: (u + u, u - 128, ~u, u > -1),
        joined=lambda u: torch.cat([u, u.long()]),
    )
    check(cases, target)


@pytest.mark.parametrize("bits", [8, 32])
def test_unsigned_integers_of_onnx(tmp_path, bits):
    kind = f"uint{bits}[N]"
    f = compiled_onnx(tmp_path, f"g ({kind} a, {kind} b) => ({kind} y) {{ y = Div(a, b) }}")
    a, b = np.array([[2**bits - 1, 2**bits - 2, 9], [3, 2**bits - 1, 2]], f"uint{bits}")
    assert f(a, b).tolist() == (a // b).tolist()


@on_each_target
def test_large_negative_and_special_numbers(target):
    cases = programs(
        torch.tensor([0, 0.5, -0.5, 1, -1, 2, -3, 4, -100, -1e6, inf, -inf, nan]),
        powers=lambda x: (x[:, None] ** x[:8], x**4.0, x**0.5),
        inverses=lambda x: (x.asinh(), x.acosh()),
        logarithms=lambda x: (x.log10(), x.log2(), x.isfinite(), x[:11].logsumexp(0)),
        greatest=lambda x: (*x.topk(3), *x.topk(2, largest=False)),
        log_sigmoid=F.logsigmoid,
        bounds=lambda x: (F.threshold(x, 1.0, 7.0), x.clamp(0, nan)),
        places=lambda x: (x.argmax(), *x.min(0), x[:-1].argmin(0, True)),
        divergence=lambda x: F.kl_div(x[:8], x[:8].relu(), reduction="none"),
        logits=lambda x: F.binary_cross_entropy_with_logits(x[:9], x[:9].sigmoid().flip(0)),
        unread=lambda x: torch.addmm(x, x[:2, None], x.new_ones(1, 13), beta=0, alpha=2),
    )
    check(cases, target)


@on_each_target
def test_norms_whose_squares_overflow_f16(target):
    cases = programs(
        (torch.randn(3, 40) * 200).half(),
        rms=lambda x: F.rms_norm(x, [40]),
        norm=lambda x: (x.norm(), F.normalize(x)),
        cosine=lambda x: F.cosine_similarity(x, x.abs()),
    )
    check(cases, target)


@on_each_target
def test_poolings_with_no_batch_axis(target):
    pools = {"most": lambda x: F.max_pool2d(x, 2), "mean": lambda x: F.avg_pool2d(x, 3, 2, 1)}
    check(programs(torch.randn(3, 6, 9), **pools), target)


@pytest.mark.slow
@on_each_target
def test_resizing_and_sampling(target):
    cases = programs(
        torch.randn(1, 2, 5, 7),
        torch.randn(1, 3, 4, 2),
        nearest=lambda x, _: F.interpolate(x, scale_factor=0.6),
        corners=lambda x, _: F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
        zeros=lambda x, grid: F.grid_sample(x, grid, align_corners=False),
    )
    check(cases, target)


def test_one_number_for_all_axes_of_a_convolution():
    options = [1], [1], [1]
    cases = programs(
        torch.randn(1, 3, 5, 5),
        torch.randn(3, 3, 3, 3),
        transposed=lambda x, w: aten.convolution(x, w, None, *options, True, [0], 1),
        gradients=lambda x, w: aten.convolution_backward(
            x, x, w, [3], *options, False, [0], 1, [True] * 3
        ),
    )
    check(cases, "cpu")


def test_scales_of_fp8_stay_before_a_truncation_and_a_shift():
    def forward(x, scale):
        shifted = F.pad(x.float() * scale, (0, 0, 1, -1))
        return torch.mm(x.int().float(), x.float()), torch.mm(shifted, x.float())

    inputs = (torch.randn(4, 4) * 3).to(torch.float8_e4m3fn), torch.randn(4, 1)
    actual = padc.compile(Call(forward), inputs)(*inputs)
    torch.testing.assert_close(actual, forward(*inputs), rtol=2e-4, atol=2e-4)
