"""From a model to a callable. The compiler is imported on first use: running needs none."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from padc.errors import Error
from padc.runtime.model import Model, require_threads

if TYPE_CHECKING:
    from padc.frontends.program import Program

Folder = str | os.PathLike[str]


def compile(
    model: Any,
    inputs: Sequence[Any] | None = None,
    target: str = "cpu",
    threads: int | None = None,
    *,
    dump_to: Folder | None = None,
) -> Model:
    """Compile `model` for the shapes, types and layouts of the example `inputs`.

    `model` is a torch module or exported program, the path of a `.mlir`, `.mlirbc`, `.pt2` or
    `.onnx` file, or `file.py:function`. The kernels' assembly is written to the folder `dump_to`.
    """
    from padc import backend

    require_threads(threads)
    return Model(backend.compile(lower(model, inputs, target), target, dump_to), threads)


def compile_stock(
    model: Any, inputs: Sequence[Any] | None = None, target: str = "cpu", threads: int | None = None
) -> Model:
    """Compile with IREE's own code generation and none of padc's, for comparison."""
    from iree.compiler import ir

    from padc import backend
    from padc.passes.expand_pads import expand_pads

    require_threads(threads)
    program = lower(model, inputs, target, until="input")
    with program.module.context, ir.Location.unknown():
        expand_pads(program.module.operation)
    return Model(backend.compile(program, target), threads)


def lower(
    model: Any, inputs: Sequence[Any] | None = None, target: str = "cpu", until: str | None = None
) -> "Program":
    """Import `model` and run the target's steps: all, up to `until`, or none for "input"."""
    from padc import frontends, pipeline
    from padc.frontends.program import record_tf32, reporting

    steps = ["input", *pipeline.steps(target)]
    if until not in (None, *steps):
        raise Error(f"unknown step {until!r}: choose from {', '.join(steps)}")
    program = frontends.import_model(model, inputs)
    with reporting(program.module.context):
        if target == "cuda":
            record_tf32(program)
        if until != "input":
            pipeline.run(program.module, target, until)
    return program
