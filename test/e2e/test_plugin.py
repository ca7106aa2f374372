"""The stock `iree-compile` with padc's flags, and the stock `iree-run-module` on its result."""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from batches import each
from iree.compiler.tools import binaries
from torch import nn

from padc.benchmarks.plugin import FORMS
from padc.benchmarks.workloads import MODELS, build
from padc.plugin.flags import iree_flags
from padc.tools import compile as padc_compile
from padc.tools import run as padc_run

# Torch's exporters warn of their own workings.
pytestmark = pytest.mark.filterwarnings("ignore")

IREE_COMPILE = binaries.find_tool("iree-compile")
IREE_RUN_MODULE = [sys.executable, "-m", "iree._runtime.scripts.iree_run_module"]
DEVICES = {"cpu": "local-task", "cuda": "cuda"}
TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    for variable, name in (("XDG_CACHE_HOME", "cache"), ("TMPDIR", "temporary")):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(variable, str(tmp_path / name))


def iree_compile(source, target="cpu", *flags):
    command = [IREE_COMPILE, *iree_flags(target), source, "-o", source.with_suffix(".vmfb"), *flags]
    return subprocess.run(command, capture_output=True, text=True)


def compiled(source, target="cpu", *flags):
    """The report's lines, with their counts."""
    done = iree_compile(source, target, *flags)
    assert done.returncode == 0, done.stderr
    lines = re.findall(r"^ *((?:padc|iree)\..*?) *, (\d+)$", done.stderr, re.MULTILINE)
    return Counter({name: int(count) for name, count in lines})


def count(report, prefix):
    return sum(n for name, n in report.items() if name.startswith(prefix))


def run_module(source, function, inputs, results=1, target="cpu"):
    command = [*IREE_RUN_MODULE, f"--module={source.with_suffix('.vmfb')}"]
    command += [f"--device={DEVICES[target]}", f"--function={function}"]
    for number, x in enumerate(inputs):
        np.save(path := source.with_name(f"x{number}.npy"), x.contiguous().numpy())
        command.append(f"--input=@{path}")
    outputs = [source.with_name(f"y{number}.npy") for number in range(results)]
    command += [f"--output=@{path}" for path in outputs]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [torch.from_numpy(np.load(path)) for path in outputs]


def close(actual, expected, tolerance=2e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def check(model, inputs, form, target, folder):
    """The report, once the results match torch and IREE is seen to generate no product."""
    if form == "onnx":
        pytest.importorskip("onnx")
    FORMS[form](model, inputs, source := folder / "model.mlir")
    report = compiled(source, target, f"--iree-hal-dump-executable-sources-to={folder / 'kernels'}")
    kernels = [path.read_text() for path in (folder / "kernels").iterdir()]
    assert len(kernels) == len(report)
    assert not any(re.search(r'"reduction"|linalg\.\w*(conv|mat|dot)', text) for text in kernels)
    with torch.no_grad():
        expected = model(*inputs)
    expected = list(expected) if isinstance(expected, tuple) else [expected]
    function = "main_graph" if form == "onnx" else "main"
    close(run_module(source, function, inputs, len(expected), target), expected)
    return report


def cnn(_device):
    layers = [
        nn.Conv2d(3, 16, 3, stride=2, padding=1),
        nn.Conv2d(16, 32, 3, padding=2, dilation=2, groups=4),
        nn.Conv2d(32, 32, 3, padding=1, groups=32),
        nn.Conv2d(32, 16, 3, padding=1, padding_mode="reflect"),
    ]
    body = [op for layer in layers for op in (layer, nn.ReLU())]
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(16 * 7 * 9, 10)), [
        torch.randn(2, 3, 13, 17)
    ]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("form", each(FORMS, ["fx"]))
def test_nsnet2(form, target, tmp_path):
    report = check(*build(MODELS["nsnet2_frame"], "cpu"), form, target, tmp_path)
    # Four linear layers, and two products in each GRU.
    products = count(report, "padc.padc_matmul") + 2 * count(report, "padc.padc_recurrence")
    assert products == 8


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("form", each(FORMS, ["onnx", "input"]))
def test_cnn_with_padded_grouped_and_dilated_layers(form, target, tmp_path):
    report = check(*build(cnn, "cpu"), form, target, tmp_path)
    assert count(report, "padc.padc_conv") == 4
    assert count(report, "padc.padc_matmul") == 1
    assert count(report, "padc.padc_pad") == 0


class HalfConv(nn.Module):
    """Channels last and in f16, as TMA and wgmma want it."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(64, 64, 3, padding=1).half()

    def forward(self, x):
        return self.conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


@pytest.fixture
def half_conv(tmp_path):
    model, inputs = build(lambda _: (HalfConv(), [torch.randn(4, 32, 32, 64).half()]), "cpu")
    FORMS["fx"](model, inputs, source := tmp_path / "model.mlir")
    return source, model, inputs


def test_cuda_kernels_are_for_hopper(half_conv, tmp_path):
    source, *_ = half_conv
    report = compiled(source, "cuda", f"--iree-hal-dump-executable-binaries-to={tmp_path}")
    assert report == {"padc.padc_conv_0": 1}
    (ptx,) = tmp_path.glob("*.ptx")
    for text in (".target sm_90a", "cp.async.bulk.tensor", "wgmma.mma_async"):
        assert text in ptx.read_text()
    if not shutil.which("ptxas"):
        pytest.skip("needs ptxas for its last step")
    subprocess.run(["ptxas", "-arch=sm_90a", ptx, "-o", tmp_path / "cubin"], check=True)


@pytest.mark.gpu
def test_tma_and_wgmma_run(half_conv):
    source, model, (x,) = half_conv
    compiled(source, "cuda")
    (y,) = run_module(source, "main", [x], target="cuda")
    close(y.float(), model.float()(x.float()).detach(), 4e-3)


PROGRAM = """
module @mine {
  util.global private mutable @bias : tensor<3x3xf64>
  util.initializer {
    %bias = arith.constant dense<0.1> : tensor<3x3xf64>
    util.global.store %bias, @bias : tensor<3x3xf64>
    util.return
  }
  func.func @second_of(%x: tensor<2x3x3xf64>) -> tensor<3x3xf64> {
    %m = tensor.extract_slice %x[1, 0, 0] [1, 3, 3] [1, 1, 1] : tensor<2x3x3xf64> to tensor<3x3xf64>
    %bias = util.global.load @bias : tensor<3x3xf64>
    %y = linalg.matmul ins(%m, %m : tensor<3x3xf64>, tensor<3x3xf64>)
      outs(%bias : tensor<3x3xf64>) -> tensor<3x3xf64>
    return %y : tensor<3x3xf64>
  }
  func.func @any_size(%x: tensor<?x?xf32>) -> tensor<?x?xf32> {
    %y = linalg.matmul ins(%x, %x : tensor<?x?xf32>, tensor<?x?xf32>)
      outs(%x : tensor<?x?xf32>) -> tensor<?x?xf32>
    return %y : tensor<?x?xf32>
  }
  func.func @any_taps(%x: tensor<?xf32>, %w: tensor<?xf32>, %c: tensor<3xf32>) -> tensor<3xf32> {
    %y = linalg.conv_1d ins(%x, %w : tensor<?xf32>, tensor<?xf32>)
      outs(%c : tensor<3xf32>) -> tensor<3xf32>
    return %y : tensor<3xf32>
  }
}
"""


@pytest.mark.slow
def test_the_documented_command_keeps_every_function_and_says_what_it_left(tmp_path):
    (source := tmp_path / "model.mlir").write_text(PROGRAM)
    line = '"$0" $("$1" -m padc.tools.compile --iree-flags --target cpu) "$2" -o - > "$3"'
    arguments = [IREE_COMPILE, sys.executable, source, source.with_suffix(".vmfb")]
    done = subprocess.run(["sh", "-c", line, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "padc.padc_matmul_0" in done.stderr
    assert "iree.any_size_dispatch_" not in done.stderr
    assert "iree.any_taps_dispatch_" in done.stderr
    assert f"{source}:22:10: left to IREE: a kernel needs a static number of taps" in done.stderr
    assert not os.listdir(os.environ["TMPDIR"])
    x = torch.randn(2, 3, 3, dtype=torch.float64)
    close(run_module(source, "second_of", [x]), [x[1] @ x[1] + 0.1], 1e-10)
    x = torch.randn(5, 5)
    close(run_module(source, "any_size", [x]), [x @ x + x])
    x, w, c = torch.randn(6), torch.randn(4), torch.randn(3)
    close(run_module(source, "any_taps", [x, w, c]), [x.unfold(0, 4, 1) @ w + c])


PRODUCTS = {
    "stablehlo": """
      %y = stablehlo.dot_general %a, %b, batching_dims = [0] x [0], contracting_dims = [2] x [1]
        : (!a, !b) -> !y""",
    "tosa": """
      %zero = "tosa.const"() <{values = dense<0.0> : tensor<1xf32>}> : () -> tensor<1xf32>
      %y = tosa.matmul %a, %b, %zero, %zero : (!a, !b, tensor<1xf32>, tensor<1xf32>) -> !y""",
}


@pytest.mark.parametrize("dialect", PRODUCTS)
@pytest.mark.slow
def test_dialects_that_iree_imports(dialect, tmp_path):
    (source := tmp_path / "model.mlir").write_text(f"""
      !a = tensor<2x5x7xf32>
      !b = tensor<2x7x3xf32>
      !y = tensor<2x5x3xf32>
      func.func @main(%a: !a, %b: !b) -> !y {{ {PRODUCTS[dialect]}
        return %y : !y
      }}""")
    assert compiled(source) == {"padc.padc_matmul_0": 1}
    a, b = torch.randn(2, 5, 7), torch.randn(2, 7, 3)
    close(run_module(source, "main", [a, b]), [a @ b])


def test_nested_modules_are_refused(tmp_path):
    (source := tmp_path / "model.mlir").write_text("module { module {} }")
    done = iree_compile(source)
    assert done.returncode == 1
    assert done.stderr.startswith("padc: error: the plugin cannot take a module that holds another")


def test_a_failure_is_a_diagnostic_at_the_op(tmp_path):
    (source := tmp_path / "model.mlir").write_text("""
      func.func @main(%x: !torch.vtensor<[4],f32>) -> !torch.vtensor<[4],f32> {
        %y = torch.operator "mine.op"(%x) : (!torch.vtensor<[4],f32>) -> !torch.vtensor<[4],f32>
        return %y : !torch.vtensor<[4],f32>
      }""")
    done = iree_compile(source)
    assert done.returncode == 1
    assert done.stderr.splitlines()[0] == (
        f"padc: error: {source}:3:14: 'torch.operator' op \"mine.op\" has no lowering to linalg"
    )
    assert not source.with_suffix(".vmfb").exists()
    assert not os.listdir(os.environ["TMPDIR"])


@pytest.mark.parametrize("form", ["fx", "onnx"])
@pytest.mark.slow
def test_nsnet2_for_snitch_runs_under_padc_run_and_as_a_program(form, tmp_path, capsys):
    model, inputs = build(MODELS["nsnet2_frame"], "cpu")
    FORMS[form](model, inputs, source := tmp_path / "nsnet2.mlir")
    report = compiled(source, "snitch")
    assert count(report, "padc.padc_matmul") >= 8 and not count(report, "iree.")
    module, program = (str(source.with_suffix(suffix)) for suffix in (".vmfb", ".elf"))
    given, found = ([str(tmp_path / f"{x}{n}.npy") for n in range(3)] for x in "xy")
    for path, x in zip(given, inputs):
        np.save(path, x.numpy())
    assert padc_compile.main([module, "-o", program, "--input", *given]) == 0
    for arguments in [module, "--input", *given], [program]:
        assert padc_run.main([*arguments, "--output", *found]) == 0
        close([torch.from_numpy(np.load(path)) for path in found], list(model(*inputs)))
        assert "estimate: " in capsys.readouterr().out
    Path(module).write_bytes(Path(module).read_bytes()[:-5000])
    assert padc_run.main([module]) == 1
    assert "is truncated" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--iree-flags", "--target", "tpu"], "unknown target 'tpu'"),
        (["--iree-flags", "model.mlir"], "takes only --target"),
        (["-o", "model.vmfb"], "give the MODEL"),
    ],
)
def test_flags_that_cannot_be_given(arguments, message, capsys):
    assert padc_compile.main(arguments) == 1
    printed = capsys.readouterr()
    assert not printed.out
    assert message in printed.err


@pytest.mark.parametrize(
    ("name", "message"), [("my cache", "a shell would split"), ("file", "cannot write to")]
)
def test_a_cache_that_cannot_hold_the_script(name, message, tmp_path, monkeypatch, capsys):
    Path(tmp_path, "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))
    assert padc_compile.main(["--iree-flags"]) == 1
    assert message in capsys.readouterr().err
