"""padc-compile and padc-run."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

from padc import pipeline
from padc.iree.workarounds import ownership
from padc.support import check
from padc.tools import compile as padc_compile
from padc.tools import run as padc_run

CNN = f"{Path(__file__).parents[2] / 'examples' / 'cnn.py'}:build"

SUM_AND_DIFFERENCE = """
func.func @main(%a: tensor<?xbf16>, %b: tensor<?xbf16>) -> (tensor<?xbf16>, tensor<?xbf16>) {
  %sum = arith.addf %a, %b : tensor<?xbf16>
  %difference = arith.subf %a, %b : tensor<?xbf16>
  return %sum, %difference : tensor<?xbf16>, tensor<?xbf16>
}
"""

SCRIPT = """
import torch

class Differs(torch.nn.Module):
    def forward(self, x):
        return x + (1 if torch.compiler.is_exporting() else 2)

class Cancels(torch.nn.Module):
    '''Eager f32 loses x to rounding, as the exported graph and eager f64 do not.'''
    def forward(self, x):
        return x * 1 if torch.compiler.is_exporting() else x + 1e5 - 1e5

class Transposed(torch.nn.Module):
    def forward(self, x):
        return x * 2 if torch.compiler.is_exporting() else (x * 2).t().contiguous().t()

class Delay(torch.nn.Module):
    def __init__(self, slips):
        super().__init__()
        self.frames, self.slips = [torch.zeros(3)] * 3, slips

    def forward(self, x):
        self.frames.append(-x if self.slips and torch.compiler.is_exporting() else x)
        return self.frames.pop(0)

def transposed():
    return Transposed(), [torch.randn(2, 3)]

def delay():
    return Delay(slips=False), {"x": torch.randn(3)}

def slipping_delay():
    return Delay(slips=True), [torch.ones(3)]

def differs():
    return Differs(), [torch.zeros(3)]

def cancels():
    return Cancels(), [torch.linspace(0.001, 0.003, 3)]

def conv():
    return torch.nn.Conv2d(3, 4, 3, padding=1), [torch.randn(1, 3, 8, 8)]

def raises():
    raise ValueError("no weights")

def exits():
    raise SystemExit(0)

def returns_nothing():
    pass
"""

Capture = pytest.CaptureFixture[str]


@pytest.fixture(autouse=True)
def folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    Path("sum.mlir").write_text(SUM_AND_DIFFERENCE)
    Path("models.py").write_text(SCRIPT)
    for name in ("junk.onnx", "junk.pt2", "junk.vmfb", "junk.npy", "junk.mlirbc"):
        Path(name).write_bytes(b"\xffjunk")
    for name in ("empty.mlir", "empty.onnx", "empty.vmfb"):
        Path(name).touch()
    torch.save({}, "weights.pt2")
    np.save("pickle.npy", np.array([{}]))
    np.save("words.npy", np.array(["a"]))
    np.save("a.npy", np.array([5, 7], ml_dtypes.bfloat16))
    np.save("b.npy", np.array([1, 2], ml_dtypes.bfloat16))
    Path("header.npy").write_bytes(Path("a.npy").read_bytes().replace(b"(2,)", b"(2,("))


def test_the_example_matches_torch(capsys: Capture) -> None:
    assert padc_run.main([CNN, "--check"]) == 0
    output = capsys.readouterr().out
    assert "result 0: float32[1, 10]" in output
    assert output.count("  padc  padc_conv") == 4
    assert "matches torch: max error" in output


def test_compile_then_run_the_artifact(capsys: Capture) -> None:
    assert padc_compile.main(["sum.mlir", "-o", "sum.vmfb"]) == 0
    inputs, outputs = ["--input", "a.npy", "--input", "b.npy"], ["--output", "s.npy", "d.npy"]
    assert padc_run.main(["sum.vmfb", *inputs, *outputs, "--threads", "1"]) == 0
    results = [np.load(name).view(ml_dtypes.bfloat16).tolist() for name in outputs[1:]]
    assert results == [[6, 9], [4, 5]]
    for flags, message in [
        (["--check"], "holds nothing to check against"),
        (["--tune"], "a .vmfb is compiled already"),
        (["--target", "cuda"], "is compiled for cpu, not cuda"),
        (["--output", "s.npy"], "has 2 result(s), but --output names 1"),
    ]:
        assert padc_run.main(["sum.vmfb", *flags]) == 1
        assert message in capsys.readouterr().err


def test_files_as_other_machines_write_them() -> None:
    """A byte order mark, CRLF, big-endian numbers, and names with spaces, accents and capitals."""
    Path("où ça").mkdir()
    model, artifact, x, y = (f"où ça/l'été.{kind}" for kind in ("MLIR", "vmfb", "npy", "y.npy"))
    text = SUM_AND_DIFFERENCE.replace("bf16", "f32")
    Path(model).write_text(f"// déjà vu{text}", encoding="utf-8-sig", newline="\r\n")
    np.save(x, np.array([1.5, 4], ">f4"))
    assert padc_compile.main([model, "-o", artifact]) == 0
    assert padc_run.main([artifact, "--input", x, x, "--output", y, os.devnull]) == 0
    assert np.load(y).tolist() == [3, 8]


def test_mlir_on_stdin_is_checked_against_stock_iree() -> None:
    command = [Path(sys.executable).with_name("padc-run"), "-", "--check"]
    done = subprocess.run(command, input=SUM_AND_DIFFERENCE, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "result 1: bfloat16[8]" in done.stdout
    assert "matches stock IREE: max error 0, tolerance 0.03" in done.stdout


def test_a_mismatch_fails(capsys: Capture) -> None:
    assert padc_run.main(["models.py:differs", "--check"]) == 1
    assert "MISMATCH with torch in 3 element(s): max error 1," in capsys.readouterr().out


def test_torch_in_f64_decides_where_torch_rounds_badly(capsys: Capture) -> None:
    assert padc_run.main(["models.py:cancels", "--check"]) == 0
    assert "matches torch in f64" in capsys.readouterr().out


def test_nan_matches_only_nan() -> None:
    special = np.array([np.nan, np.inf, 1], np.float32)
    same = check.compare([special], [special], "itself", 2e-4)
    assert (same.wrong, same.error) == (0, 0)
    assert check.compare([special], [special[::-1]], "its reverse", 2e-4).wrong == 2


def test_compile_to_prints_a_program(capsys: Capture) -> None:
    assert padc_compile.main(["models.py:conv", "--compile-to", "input", "-o", "conv.mlir"]) == 0
    assert "linalg.conv_2d_nchw_fchw" in Path("conv.mlir").read_text()
    assert padc_compile.main(["conv.mlir", "--compile-to", pipeline.steps("cpu")[-1]]) == 0
    assert "@padc_conv" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.mlir", "cannot read missing.mlir: No such file"),
        ("missing.vmfb", "cannot read missing.vmfb: No such file"),
        ("models.py", "a model is a .mlir, .mlirbc, .pt2 or .onnx file, or file.py:function"),
        ("models.py:absent", "models.py has no function named 'absent'"),
        ("models.py:raises", "models.py failed: ValueError: no weights"),
        ("models.py:returns_nothing", "must return (module, inputs)"),
        ("models.py:exits", "models.py exited with 0 before it gave a model"),
        ("weights.pt2", "weights.pt2 is not an archive that torch.export.save wrote"),
        ("junk.onnx", "cannot read junk.onnx"),
        ("junk.pt2", "junk.pt2 is not an archive that torch.export.save wrote"),
        ("junk.vmfb", "is not an artifact that padc wrote"),
        ("junk.mlirbc", "junk.mlirbc is neither MLIR bytecode nor UTF-8 text"),
        ("empty.mlir", "empty.mlir is empty"),
        ("empty.onnx", "empty.onnx is empty"),
        ("empty.vmfb", "empty.vmfb is empty"),
        ("sum.mlir --input pickle.npy", "Object arrays cannot be loaded"),
        ("sum.mlir --input words.npy", "words.npy holds <U1, not numbers"),
        ("sum.mlir --input header.npy", "cannot read header.npy as a .npy file"),
        ("sum.mlir --input junk.npy", "cannot read junk.npy as a .npy file"),
        ("sum.mlir --input a.npy", "expected 2 input(s) (bfloat16[?], bfloat16[?]), but got 1"),
        ("models.py:raises --output missing/y.npy", "cannot write missing/y.npy: No such file"),
        ("sum.mlir --threads 0", "threads must be a number from 1 to 64"),
        ("sum.mlir --target tpu", "unknown target 'tpu'"),
    ],
)
def test_run_says_what_is_wrong_in_one_line(capfd: Capture, arguments: str, message: str) -> None:
    assert padc_run.main(arguments.split()) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("padc-run: error: ")
    assert message in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sum.mlir", "give the file to write with -o"),
        ("sum.mlir --compile-to end", "unknown step 'end': choose from input"),
        ("sum.mlir --explain --compile-to input", "--explain prints its own text"),
        # The output is tried before the model is even read.
        ("models.py:raises -o missing/sum.vmfb", "cannot write missing/sum.vmfb: No such file"),
        ("models.py:raises -o .", "cannot write .: Is a directory"),
    ],
)
def test_compile_says_what_is_wrong(capfd: Capture, arguments: str, message: str) -> None:
    assert padc_compile.main(arguments.split()) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith(f"padc-compile: error: {message}")


def test_a_failed_compile_leaves_the_output_as_it_was() -> None:
    Path("out").write_text("old")
    before = set(Path().iterdir())
    for flags in ([], ["--compile-to", "input"]):
        assert padc_compile.main(["junk.mlirbc", "-o", "out", *flags]) == 1
    assert Path("out").read_text() == "old" and set(Path().iterdir()) == before


def test_a_link_or_a_pipe_is_written_through() -> None:
    Path("link").symlink_to("real")
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    for output in ("link", "pipe"):
        assert padc_compile.main(["sum.mlir", "--compile-to", "input", "-o", output]) == 0
    assert Path("link").is_symlink() and Path("pipe").is_fifo()
    assert os.read(reader, 2**16) == Path("real").read_bytes() != b""
    os.close(reader)


@pytest.mark.parametrize("name", ["padc-compile", "padc-run", "padc-opt", "padc-bench"])
def test_ctrl_c_during_the_imports_is_silent(name: str) -> None:
    Path("numpy.py").write_text("raise KeyboardInterrupt")
    command, variables = Path(sys.executable).with_name(name), {"PYTHONPATH": os.getcwd()}
    done = subprocess.run([command, "--help"], env=os.environ | variables, capture_output=True)
    assert (done.stderr, done.returncode) == (b"", -signal.SIGINT)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_ctrl_c_stops_the_compile_and_its_child() -> None:
    """An `iree-compile` that never ends stands for a long one."""
    Path("iree-compile").write_text(
        "#!/bin/sh\necho $$ > pid.new; mv pid.new pid; exec sleep 120\n"
    )
    Path("iree-compile").chmod(0o755)
    Path("out").write_text("old")
    command = [Path(sys.executable).with_name("padc-compile"), "sum.mlir", "--target", "cuda"]
    with subprocess.Popen(
        [*command, "--input", "a.npy", "b.npy", "-o", "out"],
        env=os.environ | {"IREE_TOOL_PATH": os.getcwd()},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not Path("pid").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=20)[1], process.returncode) == (b"", -signal.SIGINT)
    status = Path("/proc", Path("pid").read_text().strip(), "status")
    assert not status.exists() or "zombie" in status.read_text()
    assert Path("out").read_text() == "old"


@pytest.mark.parametrize(
    ("model", "status", "verdict"),
    [
        ("delay", 0, "matches torch: max error 0,"),
        ("slipping_delay", 1, "in 3 element(s): max error 2 in call 4"),
        ("transposed", 1, "result 0 has the strides [3, 1], not [1, 2]"),
    ],
)
def test_check_sees_state_and_strides(model, status, verdict, capsys: Capture) -> None:
    assert padc_run.main([f"models.py:{model}", "--check"]) == status
    assert verdict in capsys.readouterr().out


def test_check_sees_an_overwritten_input(monkeypatch, capsys: Capture) -> None:
    Path("patch.mlir").write_text("""
func.func @main(%x: tensor<8xf32>, %u: tensor<2xf32>) -> tensor<8xf32> {
  %y = tensor.insert_slice %u into %x[1][2][3] : tensor<2xf32> into tensor<8xf32>
  return %y : tensor<8xf32>
}""")
    monkeypatch.setattr(ownership, "protect_borrowed", lambda module: None)
    assert padc_run.main(["patch.mlir", "--check"]) == 1
    assert "in 2 element(s): input 0 is overwritten" in capsys.readouterr().out


@pytest.mark.slow
def test_files_that_cannot_grow_are_named_as_the_cause() -> None:
    """A limit on the size of files stands in for a full disk."""
    tool = Path(sys.executable).with_name("padc-compile")
    command = ["sh", "-c", 'ulimit -f 1; exec "$0" sum.mlir -o -', tool]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "iree-compile cannot write its files: the disk is full" in done.stderr
