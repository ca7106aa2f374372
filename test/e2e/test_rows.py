"""Norms and softmaxes as one kernel on cuda, which holds each row in registers."""

import math
import random

import pytest
import torch
from batches import Batch, Program, check, kinds
from layers import BF16, F16, F32, Call, channels_last
from test_cuda import ptx_of
from torch.nn import functional as F

import padc


def layer_norm(x, *weights):
    return F.layer_norm(x, x.shape[-1:], *weights)


def over_channels(x):
    return F.silu(F.normalize(x, dim=1) * x.shape[1] ** 0.5)


FUNCTIONS = {
    "layer_norm": layer_norm,
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6),
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "two_norms": lambda x: F.gelu(layer_norm(layer_norm(x).relu())),
    "range": lambda x: x - (x.float().amin(-1, True) + x.float().amax(-1, True)).to(x.dtype) / 2,
}


def with_weights(rows, length, dtype):
    weights = [torch.randn(length).to(dtype) for _ in range(2)]
    return Program(layer_norm, [torch.randn(*rows, length).to(dtype)], weights)


def programs():
    torch.manual_seed(0)
    planted = torch.randn(9, 100)
    planted[1, 99], planted[2, 0], planted[3, 50], planted[4] = math.nan, math.inf, *[-math.inf] * 2
    return {
        "short": with_weights([4, 3001], 32, F16),
        "several_vectors": with_weights([700], 768, BF16),
        "several_warps": with_weights([5], 9001, F32),
        "one_row": with_weights([], 1000, F32),
        "large_mean": Program(layer_norm, [torch.randn(50, 384) + 100]),
        "residual": Program(lambda x, y: layer_norm(x + y), list(torch.randn(2, 300, 160))),
        "channels": Program(over_channels, [channels_last(torch.randn(2, 96, 9, 11))]),
        "not_finite": Program(FUNCTIONS["softmax"], [planted]),
    }


def test_each_is_one_kernel():
    cases = programs().values()
    model = padc.compile(Batch(cases), [x for case in cases for x in case.inputs], "cuda")
    assert kinds(model) == ["rows"] * len(cases)


def test_a_row_is_read_once(tmp_path):
    ptx = ptx_of(Call(layer_norm), [torch.randn(100_000, 256).half()], tmp_path)
    assert ptx.count("ld.global") == ptx.count("st.global")
    assert "shfl.sync" in ptx


@pytest.mark.gpu
def test_values():
    assert set(check(programs(), "cuda")) == {"rows"}


@pytest.mark.gpu
def test_a_statistic_that_is_a_result_too():
    def centred(x):
        mean = x.mean(-1, keepdim=True)
        return x - mean, mean

    assert "rows" not in check({"case": Program(centred, [torch.randn(300, 400)])}, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_drawn_cases(seed):
    torch.manual_seed(seed)
    generator = random.Random(seed)

    def drawn(function):
        length = generator.choice([7, 31, 33, 96, 2049, 16384, generator.randint(8, 5000)])
        rows = [generator.randint(1, 20) for _ in range(generator.randint(0, 2))]
        dtype = generator.choice([F16, BF16, F32])
        return Program(function, [torch.randn(*rows, length).to(dtype)])

    assert "rows" in check({name: drawn(f) for name, f in FUNCTIONS.items()}, "cuda")
