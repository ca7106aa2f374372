"""From a model to a callable. The compiler is imported on first use: running needs none."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from padc.options import Options
from padc.runtime.model import Model, require_threads

if TYPE_CHECKING:
    from padc.frontends.program import Program


def compile(
    model: Any,
    inputs: Sequence[Any] | None = None,
    target: str = "cpu",
    threads: int | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    cpu: str = "host",
    tune: bool = False,
    dump_to: str | os.PathLike[str] | None = None,
) -> Model:
    """Compile `model` for the shapes, types and layouts of the example `inputs`.

    `model` is a torch module or exported program, the path of a `.mlir`, `.mlirbc`, `.pt2` or
    `.onnx` file, or `file.py:function`. `kwargs` has the examples that go by name. The axes in
    `dynamic_shapes`, which is as `torch.export` takes it, stay open. `cpu` is LLVM's name for the
    processor to build for. `tune` times tilings on the device, and keeps the winners for later
    compiles. The IR after each step and the kernels' assembly are written to the folder `dump_to`.
    """
    from padc.driver.build import Build

    require_threads(threads)
    options = Options(target, cpu, threads, tune, dump_to, dynamic_shapes)
    build = Build(model, inputs, options, kwargs)
    compiled = Model(build.compile(), threads)
    if not compiled.signature.inputs and getattr(build.source, "FRAMEWORK", None) == "torch":
        import torch

        compiled.default_device = torch.device("cpu")
    return compiled


def compile_stock(
    model: Any,
    inputs: Sequence[Any] | None = None,
    target: str = "cpu",
    threads: int | None = None,
    *,
    dynamic_shapes: Any = None,
) -> Model:
    """Compile with IREE's own code generation and none of padc's, for comparison."""
    from iree.compiler import ir

    from padc.iree import backend
    from padc.passes.graph.expand_pads import expand_pads

    require_threads(threads)
    program = lower(model, inputs, target, until="input", dynamic_shapes=dynamic_shapes)
    with program.module.context, ir.Location.unknown():
        expand_pads(program.module.operation)
    return Model(backend.compile(program, target), threads)


def lower(
    model: Any,
    inputs: Sequence[Any] | None = None,
    target: str = "cpu",
    until: str | None = None,
    *,
    dynamic_shapes: Any = None,
) -> "Program":
    """Import `model` and run the target's steps: all, up to `until`, or none for "input"."""
    from padc.driver.build import Build

    return Build(model, inputs, Options(target, dynamic_shapes=dynamic_shapes)).lower(until)
