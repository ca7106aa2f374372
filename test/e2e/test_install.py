"""padc as a user gets it: in a fresh virtual environment, and away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
import small_conv

from padc.tools.dev import TORCH

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """It is built from a copy, since setuptools would also pack what an earlier build left."""
    folder = tmp_path_factory.mktemp("wheel")
    left_out = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, folder / "source", ignore=left_out)
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", source]
    subprocess.run(command, cwd=folder, check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture
def run(tmp_path):
    """Runs a program of a new environment, and gives its output if its status is `status`."""
    venv.create(tmp_path / "venv", symlinks=True, with_pip=True)
    programs = tmp_path / "venv" / "bin"
    environment = os.environ | {"PYTHONPATH": "", "PATH": f"{programs}:{os.environ['PATH']}"}

    def run(program, *arguments, status=0):
        command = [programs / program, *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    yield run
    shutil.rmtree(tmp_path / "venv")


def test_the_wheel_holds_every_module(wheel):
    modules = {
        Path("padc", "" if folder == "compiler" else folder, path.relative_to(home))
        for folder in ("benchmarks", "compiler", "dialects", "passes", "runtime", "tools")
        for home in [wheel.parent / "source" / folder]
        for path in home.rglob("*.py")
    }
    with zipfile.ZipFile(wheel) as archive:
        packed = {Path(name) for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == modules | {Path("padc/py.typed"), Path("padc/runtime/rocm/hip_stand_in.c")}


def test_the_wheel_alone_takes_mlir_and_names_the_missing_extras(wheel, run, tmp_path):
    run("pip", "install", wheel)
    small_conv.write(tmp_path)
    assert '"dma.start_tensor_copy"' in run("padc-opt", "--promote-pads-to-l1", "conv.mlir")
    assert "matches stock IREE" in run("padc-run", "conv.mlir", "--check")
    for target in ("cpu", "cuda", "snitch"):
        run("padc-compile", "conv.mlir", "--target", target, "-o", f"{target}.vmfb")
    assert "result 0: float32[1, 12, 12, 16]" in run("padc-run", "cpu.vmfb")
    run("iree-compile", *run("padc-compile", "--iree-flags").split(), "conv.mlir", "-o", "a.vmfb")
    assert b"padc_conv" in (tmp_path / "a.vmfb").read_bytes()
    for name in ("a.pt2", "a.py", "a.onnx"):
        (tmp_path / name).write_text("unread")
    for extra, command in [
        ("torch", "padc-run a.pt2"),
        ("torch", "padc-run a.py:build"),
        ("onnx", "padc-run a.onnx"),
        ("snitch", "padc-run snitch.vmfb"),
        ("bench", "padc-bench convs"),
    ]:
        (line,) = run(*command.split(), status=1).splitlines()
        assert extra in line.partition("install")[2]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_example_of_the_readme(wheel, run, origin):
    """What comes from git is the latest commit."""
    run("pip", "install", TORCH, f"{wheel}[torch]" if origin == "wheel" else f"git+{ROOT.as_uri()}")
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]
    checks = """
torch.testing.assert_close(y, model(x), rtol=2e-4, atol=2e-4)
torch.testing.assert_close(padc.load("model.vmfb")(x), y)
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model, backend="padc")(x), y, rtol=2e-4, atol=2e-4)
"""
    assert run("python", "-c", example + checks) == ""
