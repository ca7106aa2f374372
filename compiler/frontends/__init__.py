"""Importers from torch, ONNX and MLIR files to linalg on tensors."""

import copy
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol, runtime_checkable

import numpy as np
from iree.compiler import ir

from padc.errors import Error
from padc.frontends import limits
from padc.frontends.mlir import MlirSource
from padc.frontends.program import Program, reporting
from padc.frontends.safety import safe_indices, safe_math

KINDS = "a .mlir, .mlirbc, .pt2 or .onnx file, or file.py:function"


@runtime_checkable
class Source(Protocol):
    """A model that has been read, in the form of its own framework."""

    def examples(self) -> list[np.ndarray] | None:
        """The inputs that came with the model, if any."""

    def to_program(self, inputs: Sequence[Any] | None) -> Program:
        """Import the model, for the shapes of `inputs` where it leaves them open."""


def read(model: Any) -> Source:
    """Read a MODEL path ("-" is MLIR on stdin), or wrap a torch module or exported program."""
    if isinstance(model, Source):
        return model
    if not isinstance(model, str | os.PathLike):
        return front_end("torch").TorchSource(model)
    name = os.fspath(model)
    if name == "-":
        return MlirSource(sys.stdin.buffer.read(), "<stdin>")
    script, colon, function = name.rpartition(":")
    if colon and script.endswith(".py"):
        return front_end("torch").from_script(existing(script), function)
    match Path(name).suffix.lower():
        case ".mlir" | ".mlirbc":
            return MlirSource(existing(name).read_bytes(), name)
        case ".pt2":
            return front_end("torch").from_archive(existing(name))
        case ".onnx":
            return front_end("onnx.source").OnnxSource(existing(name))
    raise Error(f"cannot tell what {name} is: a model is {KINDS}")


def with_dynamic_shapes(source: Any, dynamic_shapes: Any) -> Source:
    """A source whose examples leave open the axes in `dynamic_shapes`, and fix all others."""
    source = copy.copy(source)
    source.dynamic_shapes = dynamic_shapes
    return source


def import_model(model: Any, inputs: Sequence[Any] | None = None) -> Program:
    if inputs is not None and not isinstance(inputs, list | tuple):
        inputs = [inputs]
    program = read(model).to_program(inputs)
    with reporting(program.module.context):
        limits.require_small(program.module.operation)
        make_safe(program.module)
    return program


def make_safe(module: ir.Module) -> None:
    """What every route does to linalg on tensors, before padc's passes see it."""
    safe_indices.bound(module.operation)
    safe_math.rewrite(module.operation)


def existing(name: str) -> Path:
    try:
        Path(name).open("rb").close()
    except OSError as error:
        raise Error(f"cannot read {name}: {error.strerror}") from error
    if os.path.isfile(name) and not os.path.getsize(name):
        raise Error(f"{name} is empty")
    return Path(name)


def front_end(module: str) -> ModuleType:
    """Import a front end. Its folder has the name of the optional dependency that it needs."""
    extra = module.partition(".")[0]
    try:
        return importlib.import_module(f"padc.frontends.{module}")
    except ModuleNotFoundError as error:
        raise Error(f"this model needs {error.name}: install padc[{extra}]") from error
