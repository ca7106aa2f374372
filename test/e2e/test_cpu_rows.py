"""Norms, softmaxes, attentions and resizes as padc's kernels on cpu."""

import math
import random

import pytest
import test_attention
import torch
import torch.ao.quantization.fx._decomposed
from batches import Batch, Program, assert_near, call, check, each, kinds, widen
from layers import BF16, F16, F32, Call, channels_last
from test_attention import by_hand, factors, program, sdpa
from test_rows import FUNCTIONS, programs
from torch.nn import functional as F

import padc

QUICK_ATTENTIONS = ["masked_rows", "odd_head", "nan", "large_scores", "one_projection"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def in_f32(case):
    case.inputs = [x.float() if x.is_floating_point() else x for x in case.inputs]
    return case


def check_open(make, axes, example, calls, **options):
    """Compile `make(*example)` with `axes` open, check it at each of `calls`, and list kernels."""
    first = make(*example)
    sizes = dict(enumerate(axes))
    model = padc.compile(Batch([first]), first.inputs, dynamic_shapes=sizes, **options)
    for case in (make(*sizes) for sizes in calls):
        for ours, theirs in zip(call(model, case.inputs)[0], case.eager(widen), strict=True):
            assert_near(ours, theirs)
    return kinds(model)


def test_rows():
    assert check(programs(), "cpu") == ["rows"] * len(programs())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_drawn_rows(seed):
    generator = random.Random(seed)

    def drawn(function):
        length = generator.choice([8, 9, 31, 33, 96, 2049, 16384, generator.randint(8, 5000)])
        rows = [generator.randint(1, 20) for _ in range(generator.randint(0, 2))]
        return Program(
            function, [torch.randn(*rows, length).to(generator.choice([F16, BF16, F32]))]
        )

    assert "rows" in check({name: drawn(f) for name, f in FUNCTIONS.items()}, "cpu")


@pytest.mark.parametrize("longest", each([100_003, 30_000_000], [100_003]))
def test_rows_of_open_length(longest):
    def make(rows, length):
        x = torch.randn(rows, length) + 3
        x[1:2, -1] = math.nan
        return Program(lambda x: (x.softmax(-1), F.normalize(x - x.amin(-1, True))), [x])

    lengths = [1, 15, 16, 17, 63, 64, 81, 16384, 16385]
    calls = [*((1 + n % 5, n) for n in lengths), (700, 3), (1, longest)]
    assert check_open(make, [{0: "rows", 1: "length"}], (40, 100), calls) == ["rows"] * 2


@pytest.mark.parametrize("names", [QUICK_ATTENTIONS, pytest.param([], marks=pytest.mark.slow)])
def test_attentions(names):
    cases = test_attention.made(test_attention.CASES | test_attention.COPIED, *names)
    found = check({name: in_f32(case) for name, case in cases.items()}, "cpu")
    assert found.count("attention") == len(cases)


@pytest.mark.slow
def test_attentions_in_16_bits():
    cases = test_attention.made(test_attention.CASES, "bf16", "odd_head", "masked_rows", "nan")
    assert check(cases, "cpu") == ["attention"] * len(cases)


@pytest.mark.slow
def test_a_written_out_attention_of_nothing_but_minus_infinity_is_nan():
    bias = torch.where(test_attention.some_rows_masked(90, 200), 0, -math.inf)
    case = program(by_hand, [*factors(90, 200, 64, dtype=F32), bias])
    assert case.eager()[0].isnan().any()
    assert check({"case": case}, "cpu") == ["attention"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_drawn_attentions(seed):
    generator = random.Random(seed)
    cases = {number: in_f32(test_attention.drawn(generator)) for number in range(6)}
    assert "attention" in check(cases, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("cpu", ["host", "x86-64-v3", "x86-64"])
def test_an_attention_of_open_sizes(cpu):
    def make(queries, keys):
        mask = torch.rand(queries, keys) < 0.8
        q, k, _ = factors(queries, keys, 24, dtype=F32)
        return program(lambda q, k, mask: sdpa(q, k, k[..., :10].sin(), mask), [q, k, mask])

    calls = [(1, 1), (17, 5), (50, 96), (64, 97), (65, 7), (200, 500)]
    axes = [{2: "m"}, {2: "n"}, {0: "m", 1: "n"}]
    assert check_open(make, axes, (60, 70), calls, cpu=cpu).count("attention") == 1


@pytest.mark.parametrize("mode", each(["bilinear", "nearest", "bicubic"], ["bilinear"]))
def test_a_resize_by_an_open_factor(mode):
    def make(*sides):
        small, large = (channels_last(torch.randn(2, 40, *each)) for each in (sides[:2], sides[2:]))
        return Program(lambda x, y: F.interpolate(x, y.shape[2:], mode=mode) + y, [small, large])

    calls = [(1, 1, 3, 2), (7, 5, 2, 2), (13, 9, 33, 70)]
    assert "map" in check_open(make, [{2: "h", 3: "w"}, {2: "i", 3: "j"}], (10, 10, 37, 41), calls)


@pytest.mark.slow
@pytest.mark.parametrize("per_group", each([2, 4, 8], [4]))
def test_a_group_norm_of_narrow_groups(per_group):
    x = torch.randn(2, 48, 30, 25).contiguous(memory_format=torch.channels_last)
    case = Program(lambda x, w: F.silu(F.group_norm(x, 48 // per_group, w)), [x], [torch.randn(48)])
    case.fixed_layout = False
    assert "map" in check({"norm": case}, "cpu")


def test_two_layouts():
    """A map transposes its inputs through L1, and a reduction takes the second as its filter."""
    x, y = torch.randn(2, 3, 37, 27, 29) / 4
    tall, wide = torch.randn(2, 600, 600) / 4
    programs = {
        "map": Program(lambda x, y, z: x * y + z, [x, channels_last(y), channels_last(x)]),
        "sum": Program(lambda x, y: (x * y).sum((0, 2, 3)), [x, channels_last(y)]),
        "constant": Program(lambda x, y: (x - y.T).exp().amax(0), [tall], [wide]),
    }
    assert set(check(programs, "cpu")) == {"map", "reduce"}


@pytest.mark.parametrize("cpu", each(["host", "x86-64-v3"], ["x86-64-v3"]))
def test_a_lookup_and_a_softmax_between_quantisations(cpu):
    ops, form = torch.ops.quantized_decomposed, (120, 0, 255, torch.uint8)

    def function(x):
        repeated = ops.dequantize_per_tensor(x[torch.arange(99) // 2], 0.03, *form)
        reals = repeated, ops.dequantize_per_tensor(x, 0.1, *form).softmax(-1)
        return [ops.quantize_per_tensor(y, 0.02, *form) for y in reals]

    x = torch.randint(256, (50, 30, 70), dtype=torch.uint8)
    model = padc.compile(Call(function), [x], cpu=cpu)
    for ours, theirs in zip(model(x), function(x)):
        assert (ours.int() - theirs.int()).abs().max() <= 1
    assert kinds(model)[-2:] == ["map", "rows"]
