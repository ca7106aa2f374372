"""Gradients of layers whose sums are long: in parts, and on Hopper on the tensor cores."""

import random
import re

import pytest
import torch
from batches import Batch, Program, check, run, same_bits
from layers import BF16, F16, F32, channels_last
from torch.utils._pytree import tree_leaves

import padc
from padc.targets.cpu import tiling

aten = torch.ops.aten


def gradients(shape, features, taps, dtype=F16, *, last=True, transposed=False, **options):
    """Those of the data, the weight and the bias, which are all of order one or less."""
    rank, groups = len(shape) - 2, options.get("groups", 1)
    steps = [
        [options.get(key, n)] * rank for key, n in (("stride", 1), ("padding", 0), ("dilation", 1))
    ]
    settings = *steps, transposed, [0] * rank, groups
    sides = (shape[1], features) if transposed else (features, shape[1])
    weight = torch.randn(sides[0], sides[1] // groups, *[taps] * rank)
    size = aten.convolution(
        torch.empty(shape, device="meta"), weight.to("meta"), None, *settings
    ).shape
    scale = (size.numel() / features) ** -0.25
    weight *= (taps**rank * features / groups) ** -0.5 / scale
    inputs = [torch.randn(size) * scale, torch.randn(shape) * scale, weight]

    def backward(gradient, x, weight):
        return aten.convolution_backward(gradient, x, weight, [features], *settings, [True] * 3)

    inputs = [(channels_last(x) if last and rank > 1 else x).to(dtype) for x in inputs]
    return Program(backward, inputs, fixed_layout=rank < 3)


def linear(rows, inner, outer, dtype):
    gradient, x = (torch.randn(rows, n).mul(rows**-0.25).to(dtype) for n in (outer, inner))
    weight = torch.randn(outer, inner).mul(rows**0.25 * outer**-0.5).to(dtype)

    def backward(gradient, x, weight):
        return gradient @ weight, gradient.T @ x, gradient.sum(0)

    return Program(backward, [gradient, x, weight])


def programs():
    torch.manual_seed(0)
    return {
        "rows_of_pixels": gradients((1, 64, 48, 64), 64, 3, padding=1),
        "rows_of_images": gradients((32, 192, 7, 7), 136, 3, BF16, padding=1),
        "strided": gradients((16, 96, 23, 21), 256, 3, stride=2, padding=1),
        "tails": gradients((3, 40, 37, 43), 72, 3, padding=2, dilation=2),
        "three_channels": gradients((8, 3, 38, 40), 32, 7, stride=2, padding=3),
        "three_features": gradients((2, 32, 40, 48), 3, 3, BF16, padding=1),
        "sixteen": gradients((4, 16, 6, 20, 24), 16, 3, padding=1),
        "odd": gradients((8, 21, 19, 18), 75, 1),
        "depthwise": gradients((8, 144, 14, 14), 144, 5, padding=2, groups=144),
        "narrow_groups": gradients((8, 96, 14, 14), 48, 3, padding=1, groups=12),
        "wide_groups": gradients((8, 128, 14, 14), 256, 3, padding=1, groups=2),
        "channels_first": gradients((4, 80, 1000), 128, 7, padding=9, dilation=3),
        "transposed": gradients((8, 64, 16, 16), 32, 4, stride=2, padding=1, transposed=True),
        "f32": gradients((4, 24, 70, 72), 40, 3, F32, padding=1),
        "linear": linear(3000, 200, 328, BF16),
        "short_linear": linear(300, 96, 520, F16),
        "wide_padding": gradients((16, 160, 9, 9), 128, 3, padding=4, dilation=4),
        "wide_volume": gradients((2, 64, 5, 9, 12), 72, 2, BF16, padding=1),
        "waveform": gradients((3, 1, 5001), 96, 10, stride=5),
        "mask": gradients((4, 32, 48, 50), 1, 3, BF16, padding=1),
        "grey_to_grey": gradients((2, 1, 400, 400), 1, 3, padding=1),
        "long_depthwise": gradients((4, 128, 700), 128, 31, padding=15, groups=128),
        "one_strided_image": gradients((1, 3, 90, 70), 24, 3, stride=2, padding=1),
    }


def drawn(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    rank, groups = draw.choice([1, 2, 2, 2, 3]), draw.choice([1, 1, 1, 2, 8, 24])
    widths = [1, 2, 3, 8, 16, 24, 32, 50, 64, 96, 130, 256] if groups < 8 else [1, 1, 2, 4, 8]
    channels, features = (groups * draw.choice(widths) for _ in range(2))
    taps, longest = draw.choice([1, 2, 3, 3, 5][: 5 if rank < 3 else 3]), (900, 40, 14)[rank - 1]
    options = {"stride": draw.choice([1, 1, 2, 3]), "dilation": draw.choice([1, 1, 2])}
    sizes = [draw.randint(9, longest) for _ in range(rank)]
    return gradients(
        (draw.choice([1, 2, 5, 8, 16, 19]), channels, *sizes),
        *(features, taps, draw.choice([F16, F16, BF16, F32])),
        **{"last": draw.random() < 0.8, "transposed": draw.random() < 0.2, "groups": groups},
        **{"padding": draw.randint(0, taps // 2), **options},
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", programs())
def test_gradients_on_the_gpu(name):
    check({name: programs()[name]}, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "first", [0, 4, 8, *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 120, 4))]
)
def test_drawn_gradients_on_the_gpu(first):
    check({seed: drawn(seed) for seed in range(first, first + 4)}, "cuda")


@pytest.mark.gpu
def test_every_run_gives_the_same_bits():
    program = programs()["rows_of_pixels"]
    model, _ = run([program], "cuda")
    first, *later = (tree_leaves(model(*(x.cuda() for x in program.inputs))) for _ in range(20))
    assert all(same_bits(x, y) for results in later for x, y in zip(first, results))


def test_the_tensor_cores_take_them_transposed(tmp_path):
    program = programs()["rows_of_pixels"]
    padc.compile(Batch([program]), program.inputs, "cuda", dump_to=tmp_path)
    ptx = "".join(path.read_text() for path in tmp_path.glob("*.ptx"))
    instructions = [line for line in ptx.splitlines() if "wgmma.mma_async" in line]
    assert any(line.replace(" ", "").endswith("1,1,1,1;") for line in instructions)
    assert "atom" not in ptx


@pytest.mark.parametrize("name", ["rows_of_images", "linear"])
def test_a_wide_layer_needs_no_pass_for_its_filter_or_its_bias(name):
    """Besides the two products, there are only the kernels that join partial sums."""
    program = programs()[name]
    lowered = padc.api.lower(Batch([program]), program.inputs, "cuda", until="form-kernels")
    calls = re.findall(
        r"flow\.dispatch @padc_([a-z]+)_\d+::\S+ .*: \((.*)\) ->", str(lowered.module)
    )
    assert sum(kind in ("conv", "matmul") for kind, _ in calls) == 2
    assert all("f16" not in operands for kind, operands in calls if kind not in ("conv", "matmul"))


def test_merged_groups_give_their_bias_gradient_too():
    """This sum is too short for parts, so the product's epilogue reads the mask of the groups."""
    program = gradients((4, 128, 100), 128, 31, padding=15, groups=128)
    lowered = padc.api.lower(Batch([program]), program.inputs, "cuda", until="form-kernels")
    assert re.search(
        r"flow\.dispatch @padc_conv.* -> \(.*, tensor<2x64xf32>\)", str(lowered.module)
    )


def test_a_long_sum_in_f32_is_split_on_the_cpu():
    """In one accumulator, so many equal terms would lose 1%."""
    program = gradients((3, 2, 700, 600), 3, 3, F32, padding=1)
    for x in program.inputs[:2]:
        x.fill_(0.001)
    assert check({"equal": program, "f32": programs()["f32"]}, "cpu").count("conv") == 4


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 120, 4))
def test_drawn_gradients_on_the_cpu(first):
    check({seed: drawn(seed) for seed in range(first, first + 4)}, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_gradients_that_skip_wide_padding_on_the_cpu(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    rank, groups, taps = draw.choice([1, 2, 2, 3]), draw.choice([1, 1, 2, 20]), draw.choice([2, 3])
    channels, features = (
        groups * draw.choice([1, 3, 17, 40][: 2 + 2 * (groups < 3)]) for _ in "ck"
    )
    sizes, dilation = [draw.randint(3, 36 // rank) for _ in range(rank)], draw.randint(2, 9)
    program = gradients(
        (draw.choice([1, 2, 5]), channels, *sizes),
        *(features, taps, draw.choice([F32, F32, F16, BF16])),
        **{"last": draw.random() < 0.7, "groups": groups, "stride": draw.choice([1, 1, 2])},
        **{"padding": dilation + draw.randint(0, 2), "dilation": dilation},
    )
    check({seed: program}, "cpu")


@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((1, 64, 6397), 1),
        pytest.param((1, 64, 6400), 1, marks=pytest.mark.slow),
        pytest.param((4, 64, 4001), 64, marks=pytest.mark.slow),
        pytest.param((8, 96, 128, 128), 96, marks=pytest.mark.slow),
    ],
)
def test_a_row_is_summed_in_long_pieces_on_the_cpu(shape, groups, monkeypatch):
    """Whole rows would not fit the cache, and a single term at a time is many times slower."""
    pieces, choose = [], tiling.choose

    def record(kernel, machine):
        chosen = choose(kernel, machine)
        pieces.extend([chosen.size(f"r{len(shape) - 3}")] * kernel.is_weight_gradient)
        return chosen

    monkeypatch.setattr(tiling, "choose", record)
    program = gradients(shape, shape[1], 3, F32, last=False, padding=1, groups=groups)
    check({"layer": program}, "cpu")
    assert max(pieces) >= 16
