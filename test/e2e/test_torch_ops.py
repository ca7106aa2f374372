"""Convolutions, pads and their gradients as torch spells them: right, and padc's own kernels."""

import math
import re

import pytest
import torch
from batches import TARGETS, Batch, Program, check, compare, kinds, run
from layers import Call, channels_last
from torch import nn
from torch.nn import functional as F

import padc
from padc import api
from padc.driver.crosscheck import crosscheck
from padc.frontends.program import recorded_tf32
from padc.ops import circular_pad_backward
from padc.passes.support import edit

aten = torch.ops.aten
FP8 = torch.float8_e4m3fn

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
on_each_target = pytest.mark.parametrize("target", TARGETS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def image(*shape, dtype=torch.float32):
    return channels_last(torch.randn(shape).to(dtype))


def weight(*shape, dtype=torch.float32):
    return (torch.randn(shape) / math.prod(shape[1:]) ** 0.5).to(dtype)


def layer(function, x, *shape, **options):
    return Program(lambda x, w: function(x, w, **options), [x], [weight(*shape, dtype=x.dtype)])


@on_each_target
def test_each_spelling_of_a_convolution_is_one_kernel(target):
    def padded(*pad):
        return lambda x, w: F.conv2d(F.pad(x, *pad), w)

    x, line = image(2, 4, 7, 6), torch.randn(4, 19)
    programs = {
        "unbatched": layer(F.conv1d, line, 6, 2, 3, groups=2, stride=2),
        "same": layer(F.conv2d, x, 5, 4, 4, 2, padding="same", dilation=(1, 3)),
        "valid": layer(F.conv2d, x, 5, 4, 3, 3, padding="valid"),
        "multiplier": layer(F.conv3d, torch.randn(1, 3, 4, 5, 6), 6, 1, 2, 3, 2, groups=3),
        "each side": layer(padded((2, 0, 1, 3)), x, 5, 4, 3, 3),
        "value": layer(padded((1, 2), "constant", 0.5), x, 5, 4, 3, 3),
        "cropped": layer(padded((-1, 2, 1, -2)), x, 5, 4, 3, 3),
        "wrapped": layer(padded((1, 2, 3, 0), "circular"), x, 5, 4, 3, 3),
        "transposed": layer(F.conv_transpose2d, x, 4, 3, 3, 2, stride=(2, 3), groups=2),
        "transposed, cropped": layer(
            F.conv_transpose1d, line, 4, 3, 2, stride=3, padding=4, output_padding=2, dilation=2
        ),
    }
    assert check(programs, target) == ["conv"] * len(programs)


@on_each_target
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_epilogues_are_fused(dtype, target):
    def fused(epilogue, *shape):
        inputs = [image(2, 8, 5, 6, dtype=dtype), torch.randn(shape).to(dtype)]
        inputs[0][0, 0, 0, 0] = math.nan
        filters = [weight(16, 8, 3, 3, dtype=dtype)]
        return Program(lambda x, r, w: epilogue(F.conv2d(x, w, padding=1), r), inputs, filters)

    programs = {
        "gelu": fused(lambda y, r: F.gelu(y + r), 16, 1, 1),
        "tanh gelu": fused(lambda y, r: F.gelu(y, approximate="tanh") + r, 2, 1, 5, 6),
        "silu": fused(lambda y, r: F.silu(y) * r, 2, 16, 1, 1),
        "clamp": fused(lambda y, r: F.relu6(y).clamp(max=1) + F.hardtanh(y + r), 6),
        "maximum": fused(lambda y, r: torch.minimum(r, torch.maximum(-y, y.sigmoid())), 5, 1),
    }
    assert check(programs, target) == ["conv"] * len(programs)


@on_each_target
def test_f64_functions_have_full_accuracy(target):
    def functions(x):
        return x.exp(), x.expm1(), x.tanh(), x.erf(), x.log(), x.log1p()

    sizes = torch.logspace(-300, 300, 601, dtype=torch.float64)
    special = torch.tensor([0, 1, 6, 700, 800, math.inf, math.nan], dtype=torch.float64)
    x = torch.cat([sizes, special, torch.rand(3000, dtype=torch.float64) * 8])
    x = torch.cat([x, -x])
    _, (actual,) = run([Program(functions, [x])], target)
    torch.testing.assert_close(tuple(actual), functions(x), rtol=1e-14, atol=0, equal_nan=True)


@on_each_target
def test_batch_norm_is_fused_into_a_transposed_convolution(target):
    model = nn.Sequential(nn.ConvTranspose2d(4, 6, 3, 2, groups=2), nn.BatchNorm2d(6)).eval()
    for tensor in model[1].state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    x = image(2, 4, 5, 3)
    compiled = padc.compile(model, [x], target)
    torch.testing.assert_close(compiled(x.to(target)).cpu(), model(x), rtol=2e-4, atol=2e-4)
    assert kinds(compiled) == ["conv"]


def gradients(x, w, wanted, transposed=False, **options):
    """The program that gives the `wanted` gradients of a 2-D or 3-D layer."""
    ones = [1] * (x.ndim - 2)
    names = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
    stride, padding, dilation, extra = ([options.get(k, v)] * len(ones) for k, v in names.items())
    options = stride, padding, dilation, transposed, extra, options.get("groups", 1)
    y = aten.convolution(x, w, None, *options)

    def backward(gradient, x, w):
        results = aten.convolution_backward(gradient, x, w, [y.shape[1]], *options, wanted)
        return [result for result, is_wanted in zip(results, wanted) if is_wanted]

    return Program(backward, [torch.randn_like(y) / 8, x, w])


@on_each_target
def test_gradients_of_convolutions(target):
    x, w, everything = image(3, 4, 10, 9), weight(6, 2, 3, 2), [True] * 3
    programs = {
        "strided": gradients(x, w, everything, stride=2, padding=1, groups=2),
        "weight alone": gradients(x.half(), w.half(), [False, True, False], dilation=2, groups=2),
        "transposed": gradients(
            x, weight(4, 3, 2, 3), everything, True, dilation=2, output_padding=1, groups=2
        ),
        "3-D": gradients(torch.randn(2, 3, 4, 5, 6), weight(4, 3, 2, 2, 3), [True, True, False]),
    }
    kernels = check(programs, target)
    assert kernels.count("conv") == 7
    assert "iree" not in kernels


@on_each_target
def test_an_empty_batch(target):
    x = torch.zeros(0, 4, 6, 5)
    programs = {
        "convolution": layer(F.conv2d, x, 3, 4, 3, 3, padding=1),
        "transposed": layer(F.conv_transpose2d, x, 4, 3, 3, 3, stride=2),
        "pad": Program(lambda x: F.pad(x, (1, 2, -1, 1), "reflect"), [x]),
        "pad backward": pad_gradient(aten.replication_pad2d_backward, x, [1, 2, 0, 1]),
        "gradients": gradients(x, weight(3, 4, 3, 3), [True] * 3),
    }
    assert set(check(programs, target)) <= {"fill"}


@on_each_target
def test_pads_in_every_mode(target):
    amounts = [(2, 1), (3, -1, 0, 2), (-1, 2, 1, 1, 2, 0)]
    programs = {
        (mode, pad): Program(
            lambda x, pad=pad, mode=mode: F.pad(x, pad, mode),
            [torch.randn(2, 3, *[5] * (len(pad) // 2))],
        )
        for mode in ("constant", "reflect", "replicate", "circular")
        for pad in amounts
    }
    assert set(check(programs, target)) == {"pad"}


def pad_gradient(op, x, amounts):
    gradient = torch.randn(F.pad(x, amounts).shape).to(x.dtype)
    return Program(lambda gradient, x: op(gradient, x, amounts), [gradient, x])


@on_each_target
def test_gradients_of_pads(target):
    ops = {
        1: [aten.replication_pad1d_backward, aten.reflection_pad1d_backward],
        2: [aten.replication_pad2d_backward, aten.reflection_pad2d_backward],
        3: [aten.replication_pad3d_backward, aten.reflection_pad3d_backward],
    }
    dtypes = [torch.float16, torch.bfloat16, torch.float32]
    programs = {}
    for rank, amounts in zip(ops, ([3, 1], [1, 2, 3, 4], [2, -1, 0, 3, 1, 1])):
        for number, op in enumerate([*ops[rank], circular_pad_backward]):
            shape = [2] * ((rank + number) % 2) + [3, *range(5, 5 + rank)]
            x = torch.zeros(shape, dtype=dtypes[(rank + number) % 3])
            programs[op, rank] = pad_gradient(op, x, amounts)
    assert check(programs, target) == ["unpad"] * len(programs)


def test_the_circular_gradient_is_that_of_autograd():
    x, amounts = torch.randn(2, 5, 4, requires_grad=True), [3, -1, 2, 5]
    y = F.pad(x, amounts, "circular")
    gradient = torch.randn_like(y)
    (expected,) = torch.autograd.grad(y, x, gradient)
    torch.testing.assert_close(circular_pad_backward(gradient, x.detach(), amounts), expected)


def fp8_programs():
    """Their cells fill the range of fp8, so that the sums before scaling would overflow f16."""

    def cells(*shape):
        return (torch.randn(shape) * 100).clamp(-448, 448).to(FP8)

    def scale(*shape, dtype=torch.float32):
        return ((torch.rand(shape) + 0.5) / 400).to(dtype)

    def before(x, sx, w, sw, bias):
        x, w = x.to(sx.dtype) * sx, w.to(sw.dtype) * sw
        return F.conv2d(F.pad(x, (1, 1, 1, 1), "reflect"), w, bias).relu()

    def after(x, scale, w):
        return F.conv2d(x.to(scale.dtype), w.to(scale.dtype), padding=1) * scale

    def linear(x, w, sw):
        return F.linear(x.to(sw.dtype) * 0.01, sw * w.to(sw.dtype))

    def product(x, sx, w, sw):
        if x.dtype != FP8:  # The reference, in f64.
            return x @ w.t() * sx * sw
        return torch._scaled_mm(x, w.t(), sx, sw, out_dtype=torch.float32)

    x, w, half = channels_last(cells(2, 32, 6, 7)), cells(16, 32, 3, 3), {"dtype": torch.float16}
    weights = [w, scale(16, 1, 1, 1, **half) / 4, torch.randn(16).half()]
    return {
        "scales before": Program(before, [x, scale(**half)], weights),
        "scale after": Program(after, [x, scale() / 400], [w]),
        "linear": Program(linear, [cells(2, 5, 32)], [cells(24, 32), scale(24, 1)]),
        "scaled_mm": Program(product, [cells(16, 32), scale()], [cells(48, 32), scale()]),
    }


@on_each_target
def test_fp8_with_scales(target):
    assert sorted(check(fp8_programs(), target)) == ["conv", "conv", "matmul", "matmul"]


def test_a_cast_to_fp8_overflows_as_in_torch():
    x = torch.tensor([1e3, -1e3, 3.0, float("inf"), float("nan"), 460.0, 470.0])
    actual = padc.compile(Call(lambda x: x.to(FP8)), [x])(x)
    torch.testing.assert_close(actual.float(), x.to(FP8).float(), rtol=0, atol=0, equal_nan=True)


def test_fp8_weights_stay_fp8():
    program = fp8_programs()["scales before"]
    module = api.lower(Batch([program]), program.inputs, "cuda", until="form-kernels").module
    (dispatch,) = edit.find_named(module.operation, "flow.dispatch")
    assert [str(x.type.element_type) for x in dispatch.operands][:2] == ["f8E4M3FN"] * 2


@pytest.mark.parametrize(
    ("conv", "matmul", "target", "recorded"),
    [
        (True, False, "cuda", ["conv"]),
        (False, True, "cuda", ["matmul"]),
        (False, False, "cuda", []),
        (True, True, "cpu", []),
    ],
)
def test_tf32_follows_the_switches_of_torch(conv, matmul, target, recorded, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", conv)
    torch.backends.cuda.matmul.allow_tf32 = matmul
    try:
        program = api.lower(nn.Conv2d(8, 8, 3), [image(1, 8, 5, 5)], target, until="input")
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    assert recorded_tf32(program.module) == recorded


@pytest.mark.gpu
@pytest.mark.parametrize(("allowed", "tolerance"), [(True, 4e-3), (False, 2e-4)])
def test_a_check_takes_the_tolerance_of_tf32(allowed, tolerance, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
    model, x = nn.Conv2d(64, 64, 3, padding=1), image(2, 64, 16, 16)
    verdict = crosscheck(padc.compile(model, [x], "cuda"), model, [x.numpy()])
    assert (verdict.tolerance, verdict.wrong) == (tolerance, 0)


@on_each_target
def test_slices_and_concatenations_at_odd_offsets(target):
    def product(x, w):
        rows = x @ w
        return torch.cat([rows[1:4] @ w, rows[3:6].relu() @ w, x[1:4] @ w]) @ w

    program = Program(product, [torch.randn(7, 5)], [weight(5, 5)])
    compare(run([program], target)[1][0], program)


@on_each_target
def test_attention_is_two_products(target):
    def attention(function, *others, heads=4):
        shapes = (2, 4, 5, 8), (2, heads, 7, 8), (2, heads, 7, 6)
        return Program(function, [*map(torch.randn, shapes), *others], fixed_layout=False)

    attend, mask = F.scaled_dot_product_attention, torch.rand(5, 7) > 0.3
    mask[2] = False
    programs = {
        "a row that is all masked": attention(attend, mask),
        "causal, with shared heads": attention(
            lambda *qkv: attend(*qkv, is_causal=True, scale=0.2, enable_gqa=True), heads=2
        ),
    }
    assert check(programs, target).count("matmul") == 4


@on_each_target
def test_ops_that_iree_lacks_or_gets_wrong(target):
    def cell(x, h, c, *weights):
        return torch.lstm_cell(x, (h, c), *weights)

    def leaky_gradient(gradient, x):
        return aten.leaky_relu_backward(gradient, x, 0.1, False)

    def batch_norm(x):
        return F.batch_norm(x, None, None, training=True)

    x, h, c = torch.randn(3, 2, 5)
    programs = {
        "LSTMCell": Program(cell, [x, h, c], [*weight(2, 20, 5), *weight(2, 20)]),
        "leaky_relu_backward": Program(leaky_gradient, [x, h]),
        "smooth_l1_loss": Program(F.smooth_l1_loss, [x, h]),
        "batch statistics": Program(batch_norm, [torch.randn(2, 3, 4, 5)]),
    }
    assert check(programs, target).count("matmul") == 2


def zeros(*shapes):
    return [torch.zeros(shape) for shape in shapes]


X, W = (1, 4, 6, 5), (4, 4, 3, 3)
PLAIN = [1, 1], [0, 0], [1, 1], False, [0, 0], 1
REJECTED = [
    (lambda x: F.pad(x, (5, 1, 0, 0), "reflect"), zeros(X), "[1, 4, 6, 5], [5, 1, 0, 0]"),
    (lambda x: F.pad(x, (6, 1, 0, 0), "circular"), zeros(X), "[1, 4, 6, 5], [6, 1, 0, 0]"),
    (lambda x: F.pad(x, (-4, -3)), zeros(X), "[1, 4, 6, 5], [-4, -3]"),
    (lambda x: F.pad(x, (1, 2, 3)), zeros(X), "[1, 2, 3]"),
    (lambda x, w: F.conv2d(x, w, groups=3), zeros(X, (3, 1, 3, 3)), "groups=3"),
    (lambda x, w: F.conv2d(x, w), zeros(X, (4, 4, 7, 3)), "[1, 4, 6, 5], float32[4, 4, 7, 3]"),
    (lambda x, w, b: F.conv2d(x, w, b), zeros(X, W, 3), "[4, 4, 3, 3], float32[3]"),
    (lambda x, w: F.conv2d(x, w, stride=0), zeros(X, W), "stride=0"),
    (lambda x, w: F.conv2d(x, w, dilation=0), zeros(X, W), "[0, 0]"),
    (lambda x, w: F.conv2d(x, w, padding=-1), zeros(X, W), "padding=-1"),
    (lambda x, w: F.conv2d(x, w, stride=2, padding="same"), zeros(X, W), "stride=2"),
    (lambda x, w: F.conv2d(x, w.double()), zeros(X, W), "[1, 4, 6, 5], float64[4, 4, 3, 3]"),
    (lambda x, w: F.conv_transpose2d(x, w, None, 2, 0, 2), zeros(X, W), "output_padding [2, 2]"),
    (
        lambda g, x: aten.replication_pad2d_backward(g, x, [1, 1, 1, 1]),
        zeros((1, 4, 8, 8), X),
        "[1, 4, 8, 8], float32[1, 4, 6, 5], [1, 1, 1, 1]",
    ),
    (
        lambda g, x, w: aten.convolution_backward(g, x, w, [4], *PLAIN, [True] * 3),
        zeros((1, 3, 4, 3), X, W),
        "[1, 3, 4, 3]",
    ),
]


@pytest.mark.parametrize(("function", "inputs", "numbers"), REJECTED)
def test_what_torch_rejects(function, inputs, numbers):
    with pytest.raises(RuntimeError):
        function(*inputs)
    with pytest.raises(padc.Error, match=re.escape(numbers)):
        padc.compile(Call(function), inputs)
