"""`padc-compile -o model.so`: C programs that use the library, and what cannot be one."""

import errno
import platform
import re
import runpy
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import small_conv
import torch
from libraries import ARM, HOST, MACHINES, SOURCES, Driven, arm
from torch import nn

import padc
from padc.library import link, processor
from padc.runtime.cpu.features import FEATURES
from padc.tools import compile as padc_compile

EXAMPLES = Path(__file__).parents[2] / "examples"
HOST_THEN_SLOW_ARM = [
    pytest.param(HOST, id="host"),
    pytest.param(ARM, id="arm", marks=pytest.mark.slow),
]


def mlir(folder, signature, body):
    (folder / "source.mlir").write_text(f"func.func @main{signature} {{\n{body}\n}}")
    return folder / "source.mlir"


@pytest.mark.parametrize("machine", HOST_THEN_SLOW_ARM)
def test_the_example_streams_nsnet2_and_allocates_only_at_the_start(machine, tmp_path):
    machine.require_tools()
    model, library = f"{EXAMPLES}/nsnet2.py:build", tmp_path / "nsnet2.so"
    assert padc_compile.main([model, "--cpu", machine.cpu, "-o", str(library)]) == 0
    machine.build(tmp_path, EXAMPLES / "nsnet2.c", SOURCES / "allocations.c", "nsnet2.so")
    network = runpy.run_path(str(EXAMPLES / "nsnet2.py"))["build"]()[0].network
    frames = torch.randn(1, 6, 161) * 4
    with torch.no_grad():
        expected = network(frames, None, None)[0].flatten()
    for threads in 1, 2:
        first, whole = (
            machine.run(tmp_path, threads, given=frames[:, :count].numpy().tobytes())
            for count in (1, 6)
        )
        np.testing.assert_allclose(np.frombuffer(whole.stdout, "f"), expected, atol=1e-5)
        counts = [re.findall(rb"(\d+) allocations", done.stderr)[0] for done in (first, whole)]
        assert counts[0] == counts[1] != b"0"
    dynamic = subprocess.check_output(["readelf", "-dW", library], text=True)
    assert re.findall(r"NEEDED.*\[(.*)\]", dynamic) == ["libc.so.6", "libpthread.so.0"]
    symbols = subprocess.check_output(["readelf", "--dyn-syms", "-W", library], text=True)
    exported = set(re.findall(r"DEFAULT +\d+ (\S+)", symbols))
    assert exported == {
        f"padc_nsnet2_{x}" for x in ("create", "run", "reset", "destroy", "message")
    }
    assert "UND mempcpy" in symbols  # A copy that IREE links in would be slower.


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.full((256, 256), 5.0)

    def forward(self, x):
        self.total = self.total + x
        return self.total.clone()


@pytest.mark.parametrize("machine", HOST_THEN_SLOW_ARM)
def test_two_libraries_in_one_program_keep_the_promises_of_their_headers(machine, tmp_path):
    machine.compile(Total(), [torch.zeros(256, 256)], tmp_path / "total.so")
    kind = "tensor<4xi32>"
    body = f"%s = arith.addi %a, %b : {kind}\n%d = arith.subi %a, %b : {kind}"
    body += f"\nreturn %s, %d : {kind}, {kind}"
    other = mlir(tmp_path, f"(%a: {kind}, %b: {kind}) -> ({kind}, {kind})", body)
    machine.compile(other, None, tmp_path / "other.so")
    arguments = SOURCES / "contract.c", "-x", "none", "total.so", "other.so"
    machine.build(tmp_path, *arguments)
    machine.run(tmp_path)
    if machine == HOST and shutil.which("c++"):
        replace(HOST, compiler="c++").build(tmp_path, "-x", "c++", *arguments)
        machine.run(tmp_path)


class Mixed(nn.Module):
    """State and an input that are channels last, an input written in place, and a 0-d result."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect")
        self.last = torch.randn(1, 8, 9, 11).to(memory_format=torch.channels_last)

    def forward(self, x, calls):
        calls += 1
        self.last = self.conv(x + self.last).tanh()
        return self.last * 2, (self.last > 0).any()


@pytest.mark.parametrize("machine", MACHINES)
def test_the_header_gives_the_layouts_and_any_alignment_will_do(machine, tmp_path):
    module, calls = Mixed(), torch.arange(3)
    images = list(torch.randn(3, 8, 9, 11).to(memory_format=torch.channels_last).split(1))
    library = Driven(machine, module, [images[0], calls], tmp_path)
    assert library.empty("input")[0].is_contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        expected = [[*module(x, calls.clone()), calls + 1] for x in images]
    for skew in 0, 8:
        actual = library([[x, calls] for x in images], skew=skew)
        torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4)


HOISTED = """
  %c = arith.constant dense<[1.0, 2.0, 3.0, 4.0]> : tensor<4xf32>
  %halves = arith.constant dense<0.5> : tensor<4x4xf32>
  %w = tensor.insert_slice %c into %halves[0, 0] [1, 4] [1, 1] : tensor<4xf32> into tensor<4x4xf32>
  %zeros = arith.constant dense<0.0> : tensor<4x4xf32>
  %square = linalg.matmul ins(%w, %w : tensor<4x4xf32>, tensor<4x4xf32>)
      outs(%zeros : tensor<4x4xf32>) -> tensor<4x4xf32>
  %y = linalg.matmul ins(%square, %x : tensor<4x4xf32>, tensor<4x4xf32>)
      outs(%zeros : tensor<4x4xf32>) -> tensor<4x4xf32>
  return %y : tensor<4x4xf32>
"""


def test_constants_that_iree_computes_as_it_loads_a_model(tmp_path):
    source = mlir(tmp_path, "(%x: tensor<4x4xf32>) -> tensor<4x4xf32>", HOISTED)
    w, x = torch.full((4, 4), 0.5), torch.randn(4, 4)
    w[0] = torch.arange(1, 5)
    torch.testing.assert_close(Driven(HOST, source, None, tmp_path)([[x]] * 2), [[w @ w @ x]] * 2)


def test_a_model_without_kernels_and_its_cache_entry(tmp_path, own_cache, monkeypatch):
    source = mlir(
        tmp_path, "(%x: tensor<70000xi8>) -> tensor<70000xi8>", "return %x : tensor<70000xi8>"
    )
    x = torch.randint(-128, 128, (70000,), dtype=torch.int8)
    HOST.compile(source, None, tmp_path / "model.so")
    monkeypatch.setattr(link, "link", None)
    assert torch.equal(Driven(HOST, source, None, tmp_path)([[x]])[0][0], x)
    np.testing.assert_array_equal(padc.compile(source)(x), x)  # An artifact is another entry.


@pytest.mark.parametrize(
    ("machine", "feature"),
    [
        (arm("neoverse-n1", "cortex-a53"), "fullfp16"),
        pytest.param(
            replace(HOST, cpu="x86-64-v4", emulator=("qemu-x86_64", "-cpu", "Nehalem")),
            "avx512f",
            marks=pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 cc"),
        ),
    ],
)
def test_a_processor_that_lacks_a_feature_is_told_which(machine, feature, tmp_path):
    body = "%y = arith.mulf %x, %x : tensor<64xf32>\nreturn %y : tensor<64xf32>"
    Driven(machine, mlir(tmp_path, "(%x: tensor<64xf32>) -> tensor<64xf32>", body), None, tmp_path)
    message = machine.run(tmp_path, 1, 0, 1, status=1).stderr.decode()
    assert f"padc_model: this processor lacks {feature}: compile" in message


def test_every_feature_that_code_may_need_can_be_probed():
    for architecture, table in ("x86_64", processor.CPUID), ("aarch64", processor.HWCAP):
        assert set(FEATURES[architecture]) <= {name for bits in table.values() for name in bits}


BRANCH = """
  %c = tensor.extract %flag[] : tensor<i1>
  %y = scf.if %c -> tensor<4xf32> {
    %square = arith.mulf %x, %x : tensor<4xf32>
    scf.yield %square : tensor<4xf32>
  } else {
    scf.yield %x : tensor<4xf32>
  }
  return %y : tensor<4xf32>
"""


@pytest.mark.parametrize(
    ("signature", "body", "cause"),
    [
        (
            "(%x: tensor<?xf32>) -> tensor<?xf32>",
            "return %x : tensor<?xf32>",
            "input 0, float32[?], has a dynamic size",
        ),
        (
            "(%x: tensor<0xf32>) -> tensor<0xf32>",
            "return %x : tensor<0xf32>",
            "input 0, float32[0], is empty",
        ),
        ("(%x: i32) -> i32", "return %x : i32", "input 0 is a scalar int32"),
        ("(%flag: tensor<i1>, %x: tensor<4xf32>) -> tensor<4xf32>", BRANCH, "it has control flow"),
    ],
)
def test_a_model_that_cannot_be_a_library(signature, body, cause, tmp_path, capsys):
    source = mlir(tmp_path, signature, body)
    assert padc_compile.main([str(source), "-o", str(tmp_path / "model.so")]) == 1
    assert f"error: the model cannot be a library: {cause}" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


def test_a_global_variable_is_refused_and_not_left_unwritten(tmp_path):
    body = """
      %old = util.global.load @total : tensor<4xf32>
      %new = arith.addf %old, %x : tensor<4xf32>
      util.global.store %new, @total : tensor<4xf32>
      %y = arith.mulf %new, %new : tensor<4xf32>
      return %y : tensor<4xf32>"""
    source = mlir(tmp_path, "(%x: tensor<4xf32>) -> tensor<4xf32>", body)
    declaration = "util.global private mutable @total = dense<1.0> : tensor<4xf32>"
    source.write_text(f"{declaration}\n{source.read_text()}")
    with pytest.raises(padc.Error, match="it writes to a global variable"):
        padc.compile_library(source, path=tmp_path / "model.so")


def test_arguments_that_are_refused_before_the_compile(tmp_path, capsys):
    source, output = str(small_conv.write(tmp_path)), str(tmp_path / "model.so")
    with pytest.raises(padc.Error, match="must end in .so"):
        padc.compile_library(source, path=tmp_path / "model.dll")
    (tmp_path / "model.h").write_text("int mine;")
    for arguments, cause in [
        ([source, "--target", "snitch"], "a library needs the target cpu, not snitch"),
        (["model.vmfb"], "from the model itself"),
        ([source], "model.h is not a header that padc wrote"),
    ]:
        assert padc_compile.main([*arguments, "-o", output]) == 1
        assert cause in capsys.readouterr().err
    assert (tmp_path / "model.h").read_text() == "int mine;"


def test_a_failed_write_leaves_both_files(tmp_path, monkeypatch):
    source = mlir(tmp_path, "(%x: tensor<7xi8>) -> tensor<7xi8>", "return %x : tensor<7xi8>")
    (tmp_path / "model.so").write_text("old")
    (tmp_path / "model.h").touch()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    opener = Path.open

    def fill_up(path, *arguments, **options):
        if path.name.startswith("model.so."):
            raise OSError(errno.ENOSPC, "No space left on device")
        return opener(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", fill_up)
    with pytest.raises(padc.Error, match="cannot write .*model.so: No space left"):
        padc.compile_library(source, path=tmp_path / "model.so")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
