"""Models compiled to rv32 machine code, and run from the IREE runtime on the simulated cluster."""

import json
import platform
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from layers import F16, F32, F64, Call, assert_matches, build, call, conv, linear
from torch.nn import functional as F

import padc
from padc.benchmarks.workloads import NsNet2
from padc.runtime.cpu import features
from padc.runtime.snitch import abi, elf, linker
from padc.runtime.snitch.launch import launch
from padc.support.check import TOLERANCES
from padc.targets.snitch import bitcasts, instructions, literals, tiling
from padc.targets.snitch.lower import SnitchLowering
from padc.tools import run as padc_run

ALL_THREE = {"padding": 2, "dilation": 2, "groups": 2}
LAYERS = {
    "padded_grouped_dilated": conv((1, 8, 13, 11), 12, 3, F64, last=False, **ALL_THREE),
    "padded_grouped_dilated_f32": conv((2, 6, 9, 10), 10, 3, F32, residual=True, **ALL_THREE),
    "several_tiles": conv((1, 24, 23, 19), 21, 3, F64, padding=1, residual=True),
    "strided": conv((2, 3, 15, 14), 8, (3, 5), F32, stride=(2, 3), padding=(1, 2), last=False),
    "reflect": conv((1, 4, 9, 7), 5, 3, F64, padding=2, padding_mode="reflect", then=F.gelu),
    "circular_1d": conv((1, 5, 40), 7, 5, F32, padding=2, padding_mode="circular", then=F.silu),
    "three_dimensions": conv((1, 4, 4, 5, 6), 6, 3, F64, padding=1),
    "depthwise": conv((1, 6, 9, 8), 6, 3, F64, padding=1, groups=6),
    "depthwise_f32": conv((1, 6, 9, 8), 6, 3, F32, padding=1, groups=6, last=False),
    "one_element": conv((1, 8, 3, 3), 1, 3, F32),
    "linear": linear((3,), 161, 203, F32),
    "batched_product": call(lambda a, b: a @ b, (3, 7, 33), (3, 33, 10), dtype=F64),
    "product_of_tiles": call(lambda a, b: a @ b, (32, 64), (64, 32), dtype=F64),
    "max_pool": call(lambda x: F.max_pool2d(x, 3, 2, 1), (1, 5, 9, 11), last=True),
    "pad_value": call(lambda x: F.pad(x, (3, -1, 0, 2), value=-1.5), (2, 3, 9, 7)),
    "pad_f16": call(lambda x: F.pad(x, (1, 2, 2, 0), "replicate"), (1, 3, 5, 7), dtype=F16),
    "elementwise": call(lambda x, y: torch.tanh(x * y) - y, (7, 3, 5), (3, 1), dtype=F64),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    module, inputs = build(LAYERS[name])
    model = padc.compile(module, inputs, "snitch")
    assert [kernel.by for kernel in model.kernels] == ["padc"]
    assert_matches(model(*inputs), module, inputs)
    # NaN and infinity spread as in torch: not through a tile's padding, nor to another group.
    inputs[0][(0,) * inputs[0].dim()] = float("inf")
    inputs[0][(-1,) * inputs[0].dim()] = float("nan")
    assert_matches(model(*inputs), module, inputs)


@pytest.mark.parametrize("name", ["padded_grouped_dilated", "strided", "circular_1d"])
def test_a_small_l1_puts_the_borders_in_some_tiles_only(name, monkeypatch):
    monkeypatch.setattr(tiling, "PLAN_BYTES", 1500 + literals.MAX_BYTES)
    module, inputs = build(LAYERS[name])
    model = padc.compile(module, inputs, "snitch")
    assert_matches(model(*inputs), module, inputs)
    (only,) = model.estimate.launches
    assert sum(span.name == "copy out" for span in only.spans) > 4


def nsnet2(dtype):
    shapes = (1, 1, 161), (1, 1, 400), (1, 1, 400)
    return build(lambda: (NsNet2().to(dtype), [torch.randn(s, dtype=dtype) for s in shapes]))


@pytest.mark.parametrize("dtype, most", [(F64, 420_000), (F32, 245_000)])
def test_all_of_nsnet2_runs_on_the_cluster(dtype, most):
    module, inputs = nsnet2(dtype)
    model = padc.compile(module, inputs, "snitch")
    assert {kernel.by for kernel in model.kernels} == {"padc"}
    tolerance = TOLERANCES[str(dtype).removeprefix("torch.")]
    torch.testing.assert_close(model(*inputs), module(*inputs), rtol=tolerance, atol=tolerance)
    print(f"\n{dtype} {model.estimate}")
    weights = sum(w.nbytes for w in module.parameters() if w.dim() == 2)
    assert weights / 64 < model.estimate.cycles <= most


def functions(x, y):
    unary = torch.exp, torch.tanh, torch.sigmoid, torch.log, torch.erf, torch.expm1
    return x / y, *(function(x) for function in unary)


def extremes(dtype):
    limits = torch.finfo(dtype)
    sizes = [0, 1e-9, 0.3, 1, 3, 6, 20, 80, 700, 800, limits.tiny, limits.max, float("inf")]
    values = [float("nan"), *sizes, *(-float(size) for size in sizes)]
    return torch.tensor(list(product(values, values)), dtype=dtype).T.contiguous()


@pytest.mark.parametrize("dtype", [F64, F32])
def test_arithmetic_that_the_fpu_lacks(dtype):
    limits, (x, y) = torch.finfo(dtype), extremes(dtype)
    model = padc.compile(Call(functions), [x, y], "snitch")
    assert {kernel.by for kernel in model.kernels} == {"padc"}
    actual, expected = model(x, y), functions(x, y)
    torch.testing.assert_close(
        actual, expected, rtol=8 * limits.eps, atol=limits.tiny, equal_nan=True
    )
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=limits.tiny, equal_nan=True)


def test_division_by_a_constant_is_exact():
    def quotients(x):
        return tuple(x / divisor for divisor in (4.0, -3.0, 0.1, 1e-305))

    x = torch.cat([extremes(F64)[1, :27], torch.randn(53, dtype=F64)])
    actual, tiny = padc.compile(Call(quotients), [x], "snitch")(x), torch.finfo(F64).tiny
    expected = tuple(torch.from_numpy(y) for y in np.errstate(all="ignore")(quotients)(x.numpy()))
    torch.testing.assert_close(actual, expected, rtol=0, atol=tiny, equal_nan=True)


def long_expression(x, y):
    return F.gelu(x) * torch.log1p(y * y) / torch.erf(x) + torch.expm1(x)


def test_a_long_expression_fits_the_stack_or_is_refused(monkeypatch):
    module, inputs = build(call(long_expression, (80,), (80,), dtype=F64))
    assert_matches(padc.compile(module, inputs, "snitch")(*inputs), module, inputs)
    monkeypatch.setattr(abi, "FRAME_BYTES", 8)
    with pytest.raises(padc.Error, match=r"needs \d+ bytes of stack, but a core has 8"):
        padc.compile(*build(call(lambda x: x * 3, (5,))), "snitch")


def test_what_the_cluster_lacks_runs_on_the_host():
    def function(x, w):
        return torch.softmax(torch.sin(x @ w) @ w, -1)

    module, inputs = build(call(function, (3, 9), (9, 9)))
    model = padc.compile(module, inputs, "snitch")
    assert {kernel.by for kernel in model.kernels} == {"padc", "iree"}
    assert_matches(model(*inputs), module, inputs)
    assert sum("matmul" in each.kernel for each in model.estimate.launches) == 2


@pytest.mark.parametrize(
    "owner, name, replacement, message",
    [
        (
            instructions,
            "wait_for_transfers",
            lambda: None,
            r"core \d (reads|writes) 0x1000\w{4}, .* whose transfer has not been waited for",
        ),
        (instructions, "barrier", lambda: None, r"core \d reads 0x100\w{5}, .* no barrier"),
        (instructions, "fence", lambda: None, r"core \d reaches the barrier at .* with no fence"),
        (bitcasts, "lower", lambda _: None, r"core \d makes an FP load .* can overtake"),
        (
            SnitchLowering,
            "scratch_bytes",
            property(lambda self: 256),
            r"core \d (reads|writes) 0x1000\w{4}, outside L1's plan of 256 bytes",
        ),
    ],
    ids=["dropped_wait", "dropped_barrier", "dropped_fence", "llvm_bitcast", "short_plan"],
)
def test_a_miscompiled_kernel_is_caught(monkeypatch, owner, name, replacement, message):
    monkeypatch.setattr(owner, name, replacement)
    module, inputs = build(call(lambda x, w: torch.sigmoid(x @ w), (1, 40), (40, 24), dtype=F64))
    model = padc.compile(module, inputs, "snitch")
    with pytest.raises(padc.Error, match=f"^in padc_matmul_0, {message}"):
        model(*inputs)


def test_the_elf_can_be_taken_out_and_run_alone(tmp_path):
    module, inputs = build(call(lambda a, b: a @ b, (4, 9), (9, 8), dtype=F64))
    padc.compile(module, inputs, "snitch", dump_to=tmp_path / "code")
    file = (tmp_path / "code" / "snitch.elf").read_bytes()
    assert list(linker.kernels(elf.load(file, 0x8000_0000))) == ["padc_matmul_0"]
    a, b = (x.numpy() for x in inputs)
    result, record = launch(file, "padc_matmul_0", [a, b], 4 * 8 * 8, 4096)
    np.testing.assert_allclose(result.view(np.float64).reshape(4, 8), a @ b, rtol=1e-10, atol=1e-10)
    assert len({span.track for span in record.spans if span.name == "frep"}) == 8


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it is compiled for x86-64")
def test_an_artifact_of_format_1_still_runs(monkeypatch):
    """It is of `sigmoid(a @ b)`, in several tiles. Its kernels have no fences."""
    # It names all features of the machine that made it, but has no machine code for the host.
    monkeypatch.setattr(features, "host_flags", frozenset)
    model = padc.load(Path(__file__).parent / "format_1" / "snitch.vmfb")
    a, b = torch.randn(32, 64, dtype=F64), torch.randn(64, 32, dtype=F64)
    torch.testing.assert_close(model(a, b), torch.sigmoid(a @ b), rtol=1e-10, atol=1e-10)


def test_an_artifact_runs_without_the_compiler(tmp_path):
    module, inputs = build(call(lambda x: x * 2, (5,)))
    padc.compile(module, inputs, "snitch").save(tmp_path / "model.vmfb")
    script = f"""
import sys, numpy, padc
model = padc.load({str(tmp_path / "model.vmfb")!r})
sys.modules["unicorn"] = None
try:
    model(numpy.ones(5, "float32"))
except padc.Error as error:
    print(error)
del sys.modules["unicorn"]
print(model(numpy.ones(5, "float32")).sum(), "iree.compiler" in sys.modules)
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert lines == ["the Snitch simulator needs Unicorn: pip install 'padc[snitch]'", "10.0 False"]


def test_check_and_a_trace_in_which_copies_overlap_products(tmp_path, capsys):
    script, trace = tmp_path / "model.py", tmp_path / "trace.json"
    script.write_text(
        "import torch\ndef build(): return torch.nn.Linear(400, 600), [torch.randn(1, 400)]\n"
    )
    flags = [f"{script}:build", "--check", "--trace", str(trace)]
    assert padc_run.main([*flags, "--target", "snitch"]) == 0
    assert "estimate: " in capsys.readouterr().out
    events = [e for e in json.loads(trace.read_text())["traceEvents"] if e["ph"] == "X"]

    def cycles(name):
        return {t for e in events if e["name"] == name for t in range(e["ts"], e["ts"] + e["dur"])}

    assert len(cycles("copy in") & cycles("frep")) > 0.7 * len(cycles("copy in")) > 0
    assert padc_run.main(flags) == 1
    assert "--trace needs the target snitch" in capsys.readouterr().err
