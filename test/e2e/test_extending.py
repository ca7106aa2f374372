"""The pass and the target of docs/extending.md, run from the text of that page.

The page of the last release is run too, since what it taught must keep working.
"""

import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from torch import nn

import padc
from padc import pipeline, targets
from padc.tools import opt, opt_flags

HERE = Path(__file__).parent
PAGES = {"current": HERE.parents[1] / "docs", "released": HERE / "released"}


@pytest.fixture(params=PAGES)
def files(request):
    """The code blocks of the page, by the path in their first line."""
    page = (PAGES[request.param] / "extending.md").read_text()
    return dict(re.findall(r"```\w+\n(?:#|//) (\S+)\n(.*?)```", page, re.DOTALL))


@pytest.fixture(autouse=True)
def extended(files, monkeypatch):
    """What the page says to add to the pipeline and to the list of targets."""

    def module_of(end):
        (path,) = (path for path in files if path.endswith(end))
        module = ModuleType(path)
        exec(files[path], vars(module))
        return module

    merge = module_of("merge_replicate_pads.py").merge_replicate_pads
    lower = module_of("compiler/targets/scalar/lower.py").lower_to_scalar
    package, recipe = module_of("compiler/targets/scalar/__init__.py"), pipeline.recipe
    monkeypatch.setitem(pipeline.PASSES, "merge-replicate-pads", merge)
    monkeypatch.setitem(pipeline.PASSES, "lower-to-scalar", lower)
    monkeypatch.setattr(
        pipeline, "recipe", lambda name: {"merge-replicate-pads": {}} | recipe(name)
    )
    monkeypatch.setitem(sys.modules, "padc.targets.scalar", package)
    monkeypatch.setattr(targets, "NAMES", (*targets.NAMES, "scalar"))


def test_the_lit_test_of_the_pass(files, tmp_path):
    source, output = tmp_path / "test.mlir", tmp_path / "output.mlir"
    source.write_text(text := files["test/lit/merge-replicate-pads.mlir"])
    flags = re.findall(r"RUN: padc-opt (.*?) %s", text)[0].split()
    assert opt.run(opt_flags.parse([*flags, str(source), "-o", str(output)], pipeline.PASSES))
    filecheck = Path(sys.executable).with_name("filecheck")
    subprocess.run([filecheck, source], input=output.read_bytes(), check=True)


def test_the_target_takes_two_merged_pads_into_its_convolution():
    convolution = nn.Conv2d(10, 11, 3, stride=2, padding=1, padding_mode="replicate")
    model = nn.Sequential(nn.ReplicationPad2d(2), convolution, nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    x = torch.randn(2, 10, 13, 19)
    f = padc.compile(model, [x], "scalar")
    torch.testing.assert_close(f(x), model(x), rtol=2e-4, atol=2e-4)
    assert [kernel.name.split("_")[:2] for kernel in f.kernels] == [
        ["padc", "conv"],
        ["padc", "pool"],
    ]
