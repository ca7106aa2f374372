"""Quantised layers in integer kernels, against ONNX's reference and torch."""

import platform
import re
import warnings

import numpy as np
import pytest
import torch
from iree.compiler import ir
from libraries import ARM, Driven, arm
from onnx_graphs import with_open_sizes
from quantised_graphs import S8, U8, Graph, as_one, assert_right, conv
from torch import nn
from torch.ao.quantization.fx._decomposed import quantized_decomposed_lib  # noqa: F401

import padc
from padc.driver.build import Build
from padc.options import Options
from padc.passes.support import edit
from padc.passes.support.kernel import Kernel, kernels
from padc.runtime.signature import leaves
from padc.targets.cpu import machine

slow = pytest.mark.slow
SAME = {"pads": [1] * 4}


def residual(shape, dtype):
    def add(g, y):
        return g.Relu(g.Add(g.fake(y, dtype, 0.02), g.activation(dtype, *shape)))

    return add


def silu(g, y):
    y = g.fake(y, S8, 0.015)
    return g.Mul(y, g.fake(g.Sigmoid(y), U8, 0.004))


def extremes(dtype):
    """Pairs of these products overflow 16 bits, and their sum is too long for f32."""
    g, limits = Graph(), np.iinfo(dtype)
    x = g.random.choice([limits.max - 1, limits.max], (5, 1030)).astype(dtype)
    x[0] = limits.min
    w = np.repeat(np.array([[127, -128] * 9], S8), 1030, 0)
    return g.model(g.MatMulInteger(g.input(x), w, dtype(3)))


def operator_form(dtype, weights, **attributes):
    g = Graph()
    x = g.input(g.codes(dtype, 1, 12, 7, 6)), g.scale(0.01), g.codes(dtype)
    w = g.codes(weights, 20, 12 // attributes.get("group", 1), 3, 3), g.scale(0.001, 20)
    y, bias = (g.scale(0.05), g.codes(dtype)), g.random.integers(-9999, 9999, 20, np.int32)
    return g.model(g.QLinearConv(*x, *w, g.codes(weights, 20), *y, bias, **attributes))


def dynamic_form(**attributes):
    g = Graph()
    real = g.input(g.random.standard_normal((2, 8, 5, 6), np.float32))
    x, _, zero = g.DynamicQuantizeLinear(real, results=3)
    w = g.codes(U8, 8, 8 // attributes.get("group", 1), 3, 3)
    return g.model(g.ConvInteger(x, w, zero, U8(77), **attributes))


def pools(dtype):
    g = Graph()
    x = g.activation(dtype, 1, 20, 8, 9)
    window = {"kernel_shape": [3, 3], "strides": [2, 2], **SAME}
    pooled = [g.MaxPool(x, **window), g.AveragePool(x, **window)]
    results = g.Concat(*(g.fake(y, dtype, 0.01) for y in pooled), axis=1), g.GlobalAveragePool(x)
    return g.model(*(g.quantise(y, dtype) for y in results))


def linear(shape, features, **options):
    g = Graph()
    w = g.filter(S8, shape[-1], features, axis=1, **options)
    return g.model(g.quantise(g.Add(g.MatMul(g.activation(S8, *shape), w), g.bias(features)), S8))


def ties(zero):
    """Powers of two give exact halves, which go to the even step whatever the zero point."""
    g = Graph()
    x = g.DequantizeLinear(g.input(np.arange(256, dtype=U8)), np.float32(0.5), U8(100))
    y = g.QuantizeLinear(x, np.float32(1), U8(zero))
    return g.model(g.Cast(y, to=6))


def saturating():
    g = Graph()
    real = g.input(np.float32([3e7, -3e7, 2e5, -2e5, 0.3, -4e5]))
    return g.model(g.quantise(g.Add(real, g.activation(U8, 6)), S8))


def padded(mode):
    g = Graph()
    x = g.Pad(g.activation(S8, 1, 8, 6, 7), np.array([0, 0, 2, 1, 0, 0, 1, 2]), mode=mode)
    return g.model(g.quantise(g.Conv(x, g.filter(S8, 16, 8, 3, 3)), S8))


def transposed(zero):
    g = Graph()
    x, w = g.activation(U8, 1, 8, 5, 6, zero=zero), g.filter(S8, 8, 16, 3, 3, axis=1)
    return g.model(g.quantise(g.ConvTranspose(x, w, strides=[2, 2], **SAME), U8))


def scales_by_channel():
    g = Graph()
    x = g.DequantizeLinear(g.input(g.codes(U8, 1, 8, 4, 5)), g.scale(0.01, 8), g.codes(U8, 8))
    y = g.Conv(x, g.filter(S8, 6, 8, 3, 3), **SAME)
    return g.model(g.QuantizeLinear(y, g.scale(0.05, 6), g.codes(S8, 6)), g.quantise(x, U8))


def float_filter():
    g = Graph()
    w = g.random.standard_normal((6, 8, 3, 3), np.float32) / 8
    return g.model(g.quantise(g.Conv(g.activation(U8, 1, 8, 4, 5), w, **SAME), U8))


def long_sum():
    """It would overflow 32 bits, so it stays a sum of floats."""
    g, w = Graph(), np.full((140_000, 2), 127, S8)
    w[0] = 1
    x = g.DequantizeLinear(g.input(np.full((1, 140_000), 128, U8)), np.float32(2**-20), U8(0))
    return g.model(g.MatMul(x, g.DequantizeLinear(w, np.float32(2**-10), S8(0))))


def large_shift():
    """The offset is so many steps that it may not be folded into the multiply-add."""
    g = Graph()
    x = g.DequantizeLinear(g.input(np.full(40, 201, U8)), np.float32(123.456), U8(201))
    return g.model(g.QuantizeLinear(g.Add(x, g.bias(40) / 1000), np.float32(1e-4), U8(128)))


# Each of these has one product, which is an integer kernel.
PRODUCTS = {
    "residual": conv((1, 16, 7, 9), 40, [3, 3], S8, then=residual((1, 40, 7, 9), S8), **SAME),
    "silu": conv((1, 32, 6, 5), 32, [3, 3], group=32, then=silu, **SAME),
    "extremes": extremes(U8),
    "dynamic": dynamic_form(**SAME),
}
MORE_PRODUCTS = {
    "stem": conv((2, 3, 17, 15), 24, [7, 7], strides=[2, 2], pads=[3] * 4),
    "one_channel": conv((1, 1, 9, 9), 16, [3, 3], S8, **SAME),
    "odd_channels": conv((1, 13, 6, 7), 5, [3, 2], dilations=[2, 1], pads=[2, 0, 1, 1]),
    "groups": conv((2, 18, 5, 6), 12, [3, 3], S8, group=3, result=S8, **SAME),
    "patches": conv((1, 3, 16, 12), 20, [4, 4], strides=[4, 4]),
    "one_feature": conv((1, 24, 5, 5), 1, [3, 3], **SAME),
    "volume": conv((1, 8, 4, 5, 6), 17, [2, 3, 3], pads=[1] * 6, by_channel=False),
    "asymmetric": conv((1, 16, 6, 6), 24, [3, 3], S8, U8, symmetric=False, group=2, **SAME),
    "asymmetric_depthwise": conv((1, 9, 20), 9, [5], U8, U8, symmetric=False, group=9),
    "floats_out": conv((1, 8, 5, 5), 16, [1, 1], zero=0, result=None),
    "relu6": conv((1, 8, 5, 5), 16, [1, 1], then=lambda g, y: g.Clip(y, *np.float32([0, 0.6]))),
    "signed_extremes": extremes(S8),
    "operator": operator_form(U8, S8, **SAME),
    "operator_signed": operator_form(S8, U8, group=2, strides=[2, 1], **SAME),
    "dynamic_depthwise": dynamic_form(group=8, **SAME),
    "linear": linear((2, 7, 50), 33),
    "vector": linear((1, 300), 70, symmetric=False),
    "reflect": padded("reflect"),
    "zeros": padded("constant"),
    "transposed": transposed(0),
}
OTHERS = {"pools": pools(S8), "odd_tie": ties(127), "even_tie": ties(128)}
MORE_OTHERS = {
    "unsigned_pools": pools(U8),
    "saturating": saturating(),
    "transposed_with_zero_point": transposed(9),
    "scales_by_channel": scales_by_channel(),
    "float_filter": float_filter(),
    "long_sum": long_sum(),
    "large_shift": large_shift(),
}
ALL = PRODUCTS | MORE_PRODUCTS | OTHERS | MORE_OTHERS
# These fill the tiles of a GPU.
LARGE = {
    "wide": conv((8, 128, 28, 28), 256, [3, 3], zero=0, **SAME),
    "filled": conv((4, 64, 30, 27), 72, [3, 3], S8, then=residual((4, 72, 30, 27), S8), **SAME),
    "pointwise": conv((16, 64, 56, 56), 256, [1, 1], then=residual((16, 256, 56, 56), U8)),
    "odd_features": conv((2, 96, 20, 20), 75, [1, 1], strides=[2, 2]),
    "rows": linear((3, 197, 384), 1000),
}


def check(cases, folder, **options):
    path, inputs = as_one(cases, folder)
    compiled = padc.compile(path, inputs, threads=2, **options)
    assert_right(cases, leaves(compiled(*inputs)))


def formed(model, inputs):
    """The kernels of `model`, each as the types of its image, accumulator and result."""
    module = Build(model, inputs, Options()).lower("pack-channels").module
    with module.context:
        found = map(Kernel.read, kernels(module.operation, bufferized=False))
        return [(str(k.image.element), str(k.accumulator), str(k.output.element)) for k in found]


def test_layers(tmp_path):
    check(PRODUCTS | OTHERS, tmp_path)


@slow
def test_more_layers(tmp_path):
    check(MORE_PRODUCTS | MORE_OTHERS, tmp_path)


@pytest.mark.parametrize("cases", [PRODUCTS, pytest.param(MORE_PRODUCTS, marks=slow)])
def test_products_are_integer_kernels(cases, tmp_path):
    found = formed(*as_one(cases, tmp_path))
    assert len(found) >= len(cases) and {accumulator for _, accumulator, _ in found} == {"i32"}


def test_only_codes_pass_between_layers(tmp_path):
    g = Graph()
    x = g.activation(S8, 1, 16, 8, 8)
    y = g.fake(g.Add(x, g.fake(g.Conv(x, g.filter(S8, 16, 16, 3, 3), **SAME), S8)), S8)
    pooled = (pool(y, kernel_shape=[2, 2], strides=[2, 2]) for pool in (g.MaxPool, g.AveragePool))
    y = g.fake(g.Concat(*(g.fake(each, S8) for each in pooled), axis=1), S8)
    y = g.fake(g.Conv(y, g.filter(S8, 8, 32, 1, 1)), S8)
    case = g.model(g.quantise(g.GlobalAveragePool(y), S8))
    module = Build(*as_one({"block": case}, tmp_path), Options()).lower("form-kernels").module
    ops = edit.find_named(ir.SymbolTable(module.operation)["main"], "flow.", "linalg.", "tensor.")
    assert {str(y.type.element_type) for op in ops for y in op.results} == {"i8"}


@slow
@pytest.mark.parametrize("cpu", ["x86-64-v2", "haswell", "alderlake", "x86-64-v4", "cascadelake"])
def test_other_x86_processors(cpu, tmp_path):
    needs = machine.needs(cpu)
    if platform.machine() != "x86_64" or needs.missing():
        pytest.skip(f"this machine cannot run code for {cpu}")
    check(ALL, tmp_path, cpu=cpu)


@slow
@pytest.mark.parametrize("processor", [ARM, arm("cortex-a53")], ids=lambda each: each.cpu)
def test_arm(processor, tmp_path):
    path, inputs = as_one(ALL, tmp_path)
    (results,) = Driven(processor, path, inputs, tmp_path)([list(map(torch.tensor, inputs))])
    assert_right(ALL, [y.numpy() for y in results])


@slow
def test_open_sizes(tmp_path):
    def layers(batch, side):
        return {
            "stem": conv((batch, 3, side, side), 16, [3, 3], strides=[2, 2], then=silu, **SAME),
            "groups": conv((batch, 16, side, 7), 24, [3, 3], S8, group=2, **SAME),
            "pools": pools(S8),
        }

    cases = {name: with_open_sizes(case, [0, 2]) for name, case in layers(2, 9).items()}
    path, inputs = as_one(cases, tmp_path)
    compiled = padc.compile(path)
    assert sum(kernel.name.startswith("padc_conv") for kernel in compiled.kernels) == 2
    for batch, rows in (2, 9), (1, 4), (3, 14):
        given = [np.resize(x, (batch, x.shape[1], rows, x.shape[3])) for x in inputs]
        resized = {name: (model, [x]) for (name, (model, _)), x in zip(cases.items(), given)}
        assert_right(resized, leaves(compiled(*given)))


def random_convolution(seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    rank, groups = pick(1, 2, 2, 2), pick(1, 1, 1, 2, 5, 24)
    channels, features = (groups * pick(1, 1, 2, 3, 4, 6, 8, 20, 64 // groups) for _ in "ck")
    taps, gaps, strides = (
        [pick(*n) for _ in range(rank)] for n in ([1, 2, 3, 5], *[[1, 1, 2]] * 2)
    )
    sizes = [(n - 1) * gap + pick(1, 2, 7, 14, 29) for n, gap in zip(taps, gaps)]
    return conv(
        (pick(1, 1, 3), channels, *sizes),
        features,
        taps,
        pick(U8, S8),
        pick(S8, S8, U8),
        zero=pick(None, None, 0),
        by_channel=pick(True, False),
        symmetric=pick(True, True, False),
        then=pick(lambda g, y: y, lambda g, y: g.Relu(y), silu),
        result=pick(U8, S8),
        seed=seed,
        group=groups,
        dilations=gaps,
        strides=strides,
        pads=[pick(0, 1, 2) for _ in range(2 * rank)],
    )


@slow
@pytest.mark.parametrize("first", range(0, 60, 20))
def test_random_convolutions(first, tmp_path):
    check({seed: random_convolution(seed) for seed in range(first, first + 20)}, tmp_path)


ops = torch.ops.quantized_decomposed


class Exported(nn.Module):
    """A block as `convert_pt2e` leaves it, and a product with a dynamic quantisation."""

    def __init__(self):
        super().__init__()
        self.register_buffer("filter", torch.randint(-127, 128, (16, 16, 3, 3), dtype=torch.int8))
        self.register_buffer("matrix", torch.randint(-127, 128, (16, 24), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(16) / 1000 + 0.0005)
        self.register_buffer("zeros", torch.zeros(16, dtype=torch.int64))

    def weights(self, codes):
        return ops.dequantize_per_channel(codes, self.scales, self.zeros, 0, -127, 127, torch.int8)

    def forward(self, image, rows):
        given = 0.023, 121, 0, 255, torch.uint8
        x = ops.dequantize_per_tensor(ops.quantize_per_tensor(image, *given), *given)
        y = (nn.functional.conv2d(x, self.weights(self.filter), self.scales, padding=1) + x).relu()
        chosen = ops.choose_qparams.tensor(rows, -128, 127, 1e-7, torch.int8)
        chosen = *chosen, -128, 127, torch.int8
        rows = ops.quantize_per_tensor.tensor(rows, *chosen)
        rows = ops.dequantize_per_tensor.tensor(rows, *chosen)
        product = nn.functional.linear(rows, self.weights(self.matrix))
        return ops.quantize_per_tensor(y, 0.031, -101, -127, 127, torch.int8), product


@slow
def test_torch_products_are_integer_kernels():
    inputs = [torch.randn(1, 16, 6, 7), torch.randn(5, 24)]
    assert sorted(formed(Exported(), inputs)) == [("i32", "i32", "f32"), ("i32", "i32", "i8")]


@slow
def test_torch():
    torch.manual_seed(0)
    module, inputs = Exported(), [torch.randn(1, 16, 6, 7), torch.randn(5, 24)]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(?s).*vouch")
        codes, product = padc.compile(module, inputs)(*inputs)
    torch.testing.assert_close(codes, module(*inputs)[0], rtol=0, atol=1)
    torch.testing.assert_close(product, module(*inputs)[1], rtol=2e-4, atol=2e-4)


class Parameters(nn.Module):
    def forward(self, x, scales, zeros):
        by_channel = scales, zeros, -1, 0, 200, torch.uint8
        codes = ops.quantize_per_channel(x, *by_channel)
        return (
            codes,
            ops.dequantize_per_channel(codes, *by_channel, out_dtype=torch.float64),
            ops.quantize_per_tensor(x.half(), 1e-4, -5, -(2**15), 2**15 - 1, torch.int16),
            ops.quantize_per_tensor(x, 1e-7, 0, -(2**30), 2**30, torch.int32),
            *ops.choose_qparams.tensor(x, 0, 127, 1e-7, torch.uint8),
            *ops.choose_qparams.tensor(x * 0, -128, 127, 1e-3, torch.int8),
            *ops.choose_qparams_symmetric.tensor(x, 0, 255, 1e-7, torch.uint8),
            torch._int_mm(
                codes.to(torch.int8), torch.arange(-64, 64, dtype=torch.int8).view(8, 16)
            ),
        )


@slow
def test_torch_parameters():
    torch.manual_seed(0)
    inputs = [torch.randn(20, 8), torch.rand(8).double() / 50 + 0.01, torch.randint(200, (8,))]
    results = padc.compile(Parameters(), inputs)(*inputs)
    torch.testing.assert_close(results, Parameters()(*inputs), rtol=1e-7, atol=0)


@slow
@pytest.mark.parametrize("target", ["snitch", "ascend"])
def test_targets_without_integer_kernels(target, tmp_path):
    pytest.importorskip({"snitch": "unicorn", "ascend": "ascendnpuir"}[target])
    path, inputs = as_one(PRODUCTS | OTHERS, tmp_path)
    assert_right(PRODUCTS | OTHERS, leaves(padc.compile(path, inputs, target)(*inputs)))


def test_hopper_multiplies_bytes_on_its_tensor_cores(tmp_path):
    padc.compile(*as_one({"wide": LARGE["wide"]}, tmp_path), "cuda", dump_to=tmp_path)
    (ptx,) = (path.read_text() for path in tmp_path.glob("*.ptx"))
    assert ".version 8.4" in ptx and ".s32.u8.s8" in ptx
    assert not re.search(r"st\.global\.b8\s+\S+, %r\d", ptx)  # ptxas would convert a float


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*ALL, *LARGE])
def test_on_the_gpu(name, tmp_path):
    check({name: (ALL | LARGE)[name]}, tmp_path, target="cuda")
