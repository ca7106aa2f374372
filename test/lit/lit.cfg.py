# ruff: noqa: F821 (lit defines `config`)
"""Runs the `RUN:` lines of each .mlir file with the tools of the Python that runs lit."""

import importlib.util
import os
import sysconfig
from pathlib import Path

import lit.formats

here = Path(__file__).resolve().parent

config.name = "padc"
config.test_format = lit.formats.ShTest()  # lit's own shell, which has `not`
config.suffixes = [".mlir"]
config.excludes = ["Inputs"]
config.test_source_root = str(here)
config.test_exec_root = str(here.parents[1] / "build" / "lit")
config.environment["PATH"] = sysconfig.get_path("scripts") + os.pathsep + config.environment["PATH"]
config.substitutions.append((r"\bFileCheck\b", "filecheck"))
config.substitutions.append(("%test-opt", f'python "{here}/Inputs/opt_with_test_passes.py"'))
if importlib.util.find_spec("ascendnpuir"):
    config.available_features.add("ascend")
