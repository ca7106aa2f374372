"""The front end for torch modules, exported programs and the scripts that build them."""

import contextlib
import copy
import io
import logging
import runpy
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from iree.compiler.extras.fx_importer import FxImporter
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.pt2_archive import is_pt2_package
from torch.export.pt2_archive._package import load_pt2
from torch.utils import _pytree as pytree

from padc.dialects import dma
from padc.errors import Error
from padc.frontends import fx_boundary, fx_checks, fx_weights, torch_dialect
from padc.frontends.decompositions import DECOMPOSITIONS
from padc.frontends.fx_recurrences import AsLoops
from padc.frontends.program import Program, blaming, reporting
from padc.runtime import tensors
from padc.runtime.signature import MAIN, Signature


class TorchSource:
    FRAMEWORK = "torch"

    def __init__(self, model: Any, inputs: Sequence[Any] | None = None) -> None:
        if isinstance(model, ExportedProgram):
            inputs, keywords = model.example_inputs or (None, None)
            if keywords:
                raise Error(f"padc takes positional inputs only, but got {', '.join(keywords)}")
            with blaming("cannot read the exported program"):
                model = model.module()
        if not isinstance(model, torch.nn.Module):
            raise Error(f"expected a torch module or a path, but got a {type(model).__name__}")
        self.module, self.inputs = model, inputs

    def examples(self) -> list[np.ndarray] | None:
        if self.inputs is None:
            return None
        return [tensors.to_numpy(x) for x in as_tensors(self.inputs, self.module)]

    def to_program(self, inputs: Sequence[Any] | None) -> Program:
        inputs = self.inputs if inputs is None else inputs
        if inputs is None:
            raise Error("a torch module needs example inputs")
        examples = as_tensors(inputs, self.module)
        with blaming("torch cannot export the model"), quietly(), torch.no_grad():
            exported = export(self.module, examples)
            functional = exported.run_decompositions(DECOMPOSITIONS)
            for program in (exported, functional):
                fx_checks.require_valid(program.graph)
            signature = fx_boundary.signature_of(exported, functional, examples)
            if any(map(is_number, inputs)):
                require_same_types(self.module, inputs, signature)
            graph_module = fx_weights.freeze(functional)
        fx_boundary.use_physical_order(graph_module.graph, functional, signature)
        with reporting(dma.new_context()) as context:
            importer = FxImporter(context=context)
            with blaming("cannot import the model"):
                importer.import_graph_module(graph_module, func_name=MAIN)
            torch_dialect.lower(importer.module)
        return Program(importer.module, signature, tf32_kinds())

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        return run_eagerly(self.module, inputs)

    def run_in_f64(self, *inputs: np.ndarray) -> list[np.ndarray]:
        with blaming("torch cannot copy the model"), quietly():
            module = copy.deepcopy(self.module).double()
        return run_eagerly(module, inputs)


def export(module: torch.nn.Module, examples: Sequence[torch.Tensor]) -> ExportedProgram:
    # Export would take two inputs that share memory to do so in every call.
    distinct = tuple(x.new_empty_strided(x.shape, x.stride()) for x in examples)
    # A failure prints the graph so far.
    with contextlib.redirect_stderr(io.StringIO()), fx_checks.NamingFailedCalls(), AsLoops():
        return torch.export.export(module, distinct)


def from_archive(path: Path) -> TorchSource:
    with blaming(f"cannot read {path}"), quietly():
        if not is_pt2_package(str(path)):
            raise Error(f"{path} is not an archive that torch.export.save wrote")
        # `torch.export.load` would only log the cause of a failure.
        programs = load_pt2(path).exported_programs
        if "model" not in programs:
            raise Error(f"{path} holds no exported program named 'model'")
        return TorchSource(programs["model"])


def from_script(path: Path, name: str) -> TorchSource:
    """Run the function `name` of a script, which may import the files beside it."""
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    try:
        with blaming(f"{path} failed"):
            function = runpy.run_path(str(path)).get(name)
            if not callable(function):
                raise Error(f"{path} has no function named {name!r}")
            built = function()
    except SystemExit as error:
        raise Error(f"{path} exited with {error.code!r} before it gave a model") from error
    finally:
        sys.path.remove(folder)
    match built:
        case (torch.nn.Module() as module, [*inputs]):
            return TorchSource(module, inputs)
        case (torch.nn.Module() as module, torch.Tensor() as single):
            return TorchSource(module, [single])
    raise Error(f"{path}:{name} must return (module, inputs), but gave a {type(built).__name__}")


def as_tensors(inputs: Sequence[Any], module: torch.nn.Module) -> list[torch.Tensor]:
    """Arrays go to the device that has the weights of `module`. A number becomes a 0-d tensor."""
    inputs = [torch.tensor(np.asarray(x)) if is_number(x) else x for x in inputs]
    for number, given in enumerate(inputs):
        if not isinstance(given, torch.Tensor | np.ndarray):
            kind = type(given).__name__
            raise Error(
                f"input {number}: expected a tensor, an array or a number, but got a {kind}"
            )
    device = next((weight.device for weight in module.parameters()), "cpu")
    return [tensors.from_numpy(x).to(device) if isinstance(x, np.ndarray) else x for x in inputs]


def is_number(given: Any) -> bool:
    return isinstance(given, int | float | np.number | np.bool_)


def require_same_types(
    module: torch.nn.Module, inputs: Sequence[Any], signature: Signature
) -> None:
    """A 0-d tensor may promote a result where a Python number would not."""
    given = as_tensors(inputs, module)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fakes = [x if is_number(x) else mode.from_tensor(y) for x, y in zip(inputs, given)]
        results = [y for y in pytree.tree_leaves(module(*fakes)) if y is not None]
    for number, (y, value) in enumerate(zip(results, signature.results)):
        if y.dtype != getattr(torch, value.dtype):
            raise Error(
                f"a number among the inputs would make result {number} {value}, not {y.dtype}: "
                "pass it as a 0-d tensor of the type that you mean"
            )


def tf32_kinds() -> tuple[str, ...]:
    """These also reflect torch's older switches, `allow_tf32`."""
    backends: Any = torch.backends
    switches = {"conv": backends.cudnn.conv, "matmul": backends.cuda.matmul}
    return tuple(kind for kind, switch in switches.items() if switch.fp32_precision == "tf32")


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Drop torch's warnings about its own doings, and the traceback it logs before it raises."""
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        warnings.simplefilter("ignore", FutureWarning)
        warnings.filterwarnings("ignore", "The tensor attribute.*_flat_weights")
        warnings.filterwarnings("ignore", "Using padding='same'")
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        yield


def run_eagerly(module: torch.nn.Module, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    with blaming("torch cannot run the model"), quietly(), torch.no_grad():
        results = pytree.tree_leaves(module(*as_tensors(inputs, module)))
    return [tensors.to_numpy(y) for y in results if y is not None]
