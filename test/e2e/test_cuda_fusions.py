"""What cuda's kernels absorb: lookups, slices, concatenations, upsamplings and statistics."""

import math
from functools import partial

import pytest
import torch
from batches import Batch, Program, check, kinds
from layers import BF16, F16, F32, channels_last
from torch.nn import functional as F

import padc


def image(*shape, dtype=F16):
    x = torch.randn(shape).to(dtype)
    return channels_last(x) if len(shape) > 3 else x


def weight(*shape, dtype=F16):
    return (torch.randn(shape) / math.prod(shape[1:]) ** 0.5).to(dtype)


def planted(x):
    x[(0,) * x.ndim], x[tuple(n // 2 for n in x.shape)] = math.nan, math.nan
    return x


def case(function, inputs, *weights):
    return Program(function, inputs, weights, fixed_layout=False)


def resize(size, mode, dtype=F32, **options):
    x = image(2, 24, 33, 35, dtype=dtype)
    return case(lambda x: F.interpolate(x, size, mode=mode, **options), [x])


def dense(x, *filters):
    pieces = [x]
    for w in filters:
        pieces.append(F.conv2d(torch.cat(pieces, 1).relu(), w))
    return torch.cat(pieces, 1)


def split_and_join(x, first, second):
    a, b = F.conv2d(x, first).chunk(2, 1)
    return torch.cat([a, b, b + F.conv2d(b, second, padding=1)], 1)


def upsampled(factor, taps, dtype=F16):
    def layer(x, w, bias):
        larger = F.interpolate(x, scale_factor=factor)
        return F.conv2d(larger, w, bias, padding=taps // 2).relu()

    x, w = (
        planted(image(2, 32, 47, 50, dtype=dtype)),
        weight(64, 32, taps, taps, dtype=dtype),
    )
    return case(layer, [x], w, torch.randn(64).to(dtype))


def transposed(shape, features, taps, stride, padding, dtype=F16, extra=0):
    op = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[len(shape) - 3]
    w = weight(shape[1], features, *[taps] * (len(shape) - 2), dtype=dtype)
    x, bias = planted(image(*shape, dtype=dtype)), torch.randn(features).to(dtype)
    return case(lambda x, w, b: F.silu(op(x, w, b, stride, padding, extra)), [x], w, bias)


def long_depthwise(shape, taps, padding):
    x, w = planted(image(*shape)), weight(shape[1], 1, taps)
    return case(lambda x, w: F.silu(F.conv1d(x, w, padding=padding, groups=shape[1])), [x], w)


def padded(shape, features, padding, dilation=1):
    op = (F.conv1d, F.conv2d, F.conv3d)[len(shape) - 3]
    x, w = image(*shape), weight(features, shape[1], *[3] * (len(shape) - 2))
    residual = channels_last(
        torch.randn(op(x.float(), w.float(), None, 1, padding, dilation).shape)
    )
    return case(lambda x, z, w: op(x, w, None, 1, padding, dilation) + z, [x, residual.half()], w)


def with_infinite_weight(program):
    program.weights[0][3, 0, 0, 0] = math.inf
    return program


def group_norm(x):
    return case(lambda x: F.silu(F.group_norm(x, 8)), [x])


def moments_of(x):
    mean = x.mean(-1, keepdim=True)
    return mean, ((x - mean) * (x - mean)).mean(-1)


def with_outliers():
    x = torch.randn(5, 40_000)
    x[0, 0], x[1, 0], x[2, 77], x[3] = 1e4, math.inf, math.nan, x[3] / 10 + 300
    return x


# Each case, with the kinds of its kernels.
CASES = {
    "bilinear": (lambda: resize((100, 90), "bilinear", align_corners=True), {"map"}),
    "bicubic": (lambda: resize((50, 71), "bicubic"), {"map"}),
    "nearest": (lambda: resize((100, 90), "nearest", F16), {"map"}),
    "resize_channels_first": (
        lambda: case(
            lambda x: F.interpolate(x, (70, 91), mode="bilinear"), [torch.randn(2, 9, 40, 33)]
        ),
        {"map"},
    ),
    "roll": (lambda: case(lambda x: x.roll((-3, 2), (1, 2)) + x, [image(2, 30, 28, 64)]), {"map"}),
    "every_other": (
        lambda: case(
            lambda x: torch.cat([x[:, ::2, ::2], x[:, 1::2, 1::2]], -1),
            [torch.randn(4, 56, 56, 40)],
        ),
        {"map"},
    ),
    "dense": (
        lambda: case(
            dense, [image(4, 16, 40, 40)], *(weight(16, 16 * n, 1, 1) / 2 for n in range(1, 15))
        ),
        {"conv", "map"},
    ),
    "split_and_join": (
        lambda: case(
            split_and_join, [image(4, 16, 40, 40)], weight(128, 16, 1, 1), weight(64, 64, 3, 3)
        ),
        {"conv", "map"},
    ),
    "odd_slice": (
        lambda: case(
            lambda x, w: F.conv2d(x[:, 5:63], w, padding=1),
            [image(4, 116, 20, 21)],
            weight(32, 58, 3, 3),
        ),
        {"conv"},
    ),
    "upsampled": (lambda: upsampled(2, 3), {"conv"}),
    "upsampled_5x5": (lambda: upsampled(2, 5, BF16), {"conv"}),
    "upsampled_f32": (lambda: upsampled(2, 3, F32), {"conv"}),
    "upsampled_unevenly": (lambda: upsampled(3, 3), {"conv", "map"}),
    "transposed_4x4": (lambda: transposed((8, 64, 31, 33), 96, 4, 2, 1), {"conv"}),
    "transposed_2x2": (lambda: transposed((3, 16, 9, 11), 24, 2, 2, 0, F32), {"conv"}),
    "transposed_audio": (lambda: transposed((4, 128, 201), 64, 16, 8, 4), {"conv", "map"}),
    "transposed_3x3": (lambda: transposed((8, 64, 31, 33), 64, 3, 2, 1, extra=1), {"conv"}),
    "transposed_5x5": (lambda: transposed((5, 40, 30, 21), 48, 5, 3, 1, BF16), {"conv"}),
    **{
        f"rows_of_{features}": (partial(padded, (9, 64, 50, 41), features, 1), {"conv"})
        for features in (27, 150, 255, 301)
    },
    "transposed_video": (lambda: transposed((1, 8, 5, 9, 9), 16, 4, 2, 1, BF16), {"conv"}),
    "long_depthwise": (lambda: long_depthwise((8, 96, 1504), 31, 15), {"conv"}),
    "long_depthwise_odd": (lambda: long_depthwise((5, 50, 1021), 15, 14), {"conv"}),
    "small_images": (lambda: padded((256, 256, 7, 7), 512, 1), {"conv"}),
    "dilated": (lambda: padded((8, 256, 33, 33), 128, 18, 18), {"conv"}),
    "few_frames": (lambda: padded((1, 64, 2, 120, 104), 64, (2, 1, 1)), {"conv"}),
    "infinite_weight": (lambda: with_infinite_weight(padded((256, 256, 7, 7), 512, 1)), {"conv"}),
    "group_norm": (lambda: group_norm(image(2, 64, 96, 80, dtype=BF16)), {"reduce", "map"}),
    "group_norm_of_large_mean": (
        lambda: group_norm(torch.randn(2, 32, 96, 80) + 50),
        {"reduce", "map"},
    ),
    "group_norm_of_prime_length": (
        lambda: group_norm(torch.randn(2, 16, 20011)),
        {"reduce", "map"},
    ),
    "outliers": (lambda: case(moments_of, [with_outliers()]), {"reduce"}),
    "mean_of_tokens": (
        lambda: case(lambda x: x.amax(1) + x.mean(1), [image(8, 197, 96)]),
        {"reduce"},
    ),
}


def made(name):
    torch.manual_seed(0)
    return CASES[name][0]()


def compiled_kinds(name):
    program = made(name)
    return kinds(padc.compile(Batch([program]), program.inputs, "cuda"))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bilinear", ["map"]),
        ("upsampled", ["conv"]),
        ("split_and_join", ["conv", "conv", "map"]),
        ("group_norm", ["reduce", "reduce", "map"]),
    ],
)
def test_kernels(name, expected):
    assert compiled_kinds(name) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_kinds_of_kernels(name):
    assert set(compiled_kinds(name)) == CASES[name][1]


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_values(name):
    assert set(check({name: made(name)}, "cuda")) == CASES[name][1]
