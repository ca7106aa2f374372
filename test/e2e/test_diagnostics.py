"""What the compiler says of its own work: --explain, --dump-to, reproducers and progress."""

import io
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import small_conv
from iree.compiler import ir
from iree.compiler.dialects import func
from iree.compiler.tools.binaries import find_tool

import padc
from padc import api, pipeline
from padc.errors import InternalError
from padc.passes.support import edit
from padc.support import progress
from padc.tools import compile as padc_compile
from padc.tools import opt as padc_opt

LEFT_TO_IREE = """
func.func @main(%x: tensor<?xf32>, %w: tensor<?xf32>, %c: tensor<8xf32>) -> tensor<8xf32> {
  %y = linalg.conv_1d ins(%x, %w : tensor<?xf32>, tensor<?xf32>)
      outs(%c : tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    small_conv.write(tmp_path)


@pytest.mark.parametrize("target", ["cpu", "cuda", "snitch"])
def test_explain_describes_a_kernel(target, capsys):
    assert padc_compile.main(["conv.mlir", "--explain", "--target", target]) == 0
    text = capsys.readouterr().out
    assert text.startswith("padc_conv_0, by padc\n  source    conv.mlir:9\n")
    assert "  GEMM      M=144 N=16 K=72\n" in text
    assert "  padding   constant, low [2, 1, 0], high [0, 1, 0]\n" in text
    assert re.search(r"  tile      \w+=\d+.* \(not tuned\)\n", text)
    assert re.search(r"  L1        [1-9][\d,]+ of [\d,]+ bytes\n", text)
    assert text.endswith("1 kernel(s): 1 by padc, 0 by iree\n")


def test_explain_points_into_a_torch_model(capsys):
    script = "import torch\n\nclass Model(torch.nn.Linear):\n    def forward(self, x):\n"
    script += "        return super().forward(x)\n\nbuild = lambda: (Model(8, 8), torch.ones(4, 8))"
    Path("model.py").write_text(script)
    assert padc_compile.main(["model.py:build", "--explain"]) == 0
    assert re.search(r"  source    linear.py:\d+ in model.py:5\n", capsys.readouterr().out)


def test_explain_says_why_iree_got_an_op(capsys):
    Path("open.mlir").write_text(LEFT_TO_IREE)
    assert padc_compile.main(["open.mlir", "--explain", "-o", "open.vmfb"]) == 0
    kernels = padc.load("open.vmfb").kernels
    paragraphs = capsys.readouterr().out.split("\n\n")[:-1]
    assert [text.partition(",")[0] for text in paragraphs] == [kernel.name for kernel in kernels]
    (product,) = [text for text in paragraphs if "arith.mulf" in text]
    assert "source    open.mlir:3\n" in product and "why       a kernel needs a static" in product


def test_dump_to_writes_each_step_and_the_assembly(own_cache):
    padc.compile("conv.mlir")  # A hit would have nothing to write.
    padc.compile("conv.mlir", dump_to="new/dump")
    steps = ["input", *pipeline.steps("cpu")]
    dumps = sorted(Path("new/dump").glob("*.mlir"))
    assert [path.stem[3:] for path in dumps] == steps
    assert "dma.start_tensor_copy" in dumps[steps.index("promote-pads-to-l1")].read_text()
    assert "padc_conv_0" in next(Path("new/dump").glob("*.s")).read_text()
    with pytest.raises(padc.Error, match="cannot write conv.mlir/dump: Not a directory"):
        padc.compile("conv.mlir", dump_to="conv.mlir/dump")


def replay(error, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # padc-opt would change pytest's
    name, *arguments = shlex.split(str(error).partition("to replay it: ")[2])
    assert name == "padc-opt"
    return padc_opt.main(arguments)


def test_a_pass_that_raises_leaves_a_reproducer(monkeypatch):
    def plan(module, *, l1_bytes: int = 0, alignment: int = 0):
        if "dma.ring" in str(module) and l1_bytes:
            raise KeyError("slot")

    monkeypatch.setitem(pipeline.PASSES, "plan-l1", plan)
    with pytest.raises(InternalError, match="internal error in plan-l1: KeyError: 'slot'") as found:
        padc.compile("conv.mlir")
    with pytest.raises(KeyError, match="slot"):
        replay(found.value, monkeypatch)


def test_the_pass_that_made_bad_ir_is_blamed(monkeypatch, capsys):
    def spoil(module):
        main = next(op for op in edit.find(module, func.FuncOp) if op.name.value == "main")
        main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get([], []))

    monkeypatch.setitem(pipeline.PASSES, "expand-pads", spoil)
    with pytest.raises(InternalError, match="internal error in expand-pads: ") as found:
        padc.compile("conv.mlir", dump_to="my dump")
    assert Path("my dump/reproducer.mlirbc").exists()
    assert replay(found.value, monkeypatch) == 1
    assert "entry block must have 0 arguments" in capsys.readouterr().err


def test_a_failure_of_iree_leaves_a_reproducer(monkeypatch):
    monkeypatch.setitem(pipeline.PASSES, "lower-to-cpu", lambda module: None)
    with pytest.raises(InternalError, match="IREE cannot compile the model: ") as found:
        padc.compile("conv.mlir")
    cause, _, command = str(found.value).partition("; to replay it: ")
    name, *arguments = shlex.split(command)
    done = subprocess.run([find_tool(name), *arguments], capture_output=True, text=True)
    assert done.returncode and cause.rpartition("error: ")[2] in done.stderr


def test_ctrl_c_during_a_walk_is_no_internal_error(monkeypatch):
    def interrupt(op):
        raise KeyboardInterrupt

    monkeypatch.setitem(pipeline.PASSES, "form-kernels", lambda module, **_: module.walk(interrupt))
    with pytest.raises(KeyboardInterrupt):
        api.lower("conv.mlir")


@pytest.mark.parametrize("on_terminal", [True, False])
def test_a_long_step_shows_progress_only_on_a_terminal(on_terminal, monkeypatch):
    class Screen(io.StringIO):
        def isatty(self):
            return on_terminal

    monkeypatch.setattr(sys, "stderr", screen := Screen())
    monkeypatch.setattr(progress, "DELAY", 0.01)
    monkeypatch.setattr(progress, "TICK", 0.01)
    monkeypatch.setitem(pipeline.PASSES, "form-kernels", lambda module, **_: time.sleep(0.5))
    api.lower("conv.mlir", until="form-kernels")
    shown = screen.getvalue()
    assert re.search("compiling.*form-kernels", shown) if on_terminal else not shown
