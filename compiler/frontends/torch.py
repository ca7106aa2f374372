"""The front end for torch modules, exported programs and the scripts that build them."""

import contextlib
import copy
import runpy
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from iree.compiler.extras.fx_importer import FxImporter
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from padc.dialects import dma
from padc.errors import Error
from padc.frontends import fx_boundary, fx_weights, torch_dialect
from padc.frontends.decompositions import DECOMPOSITIONS
from padc.frontends.program import Program, reporting
from padc.runtime import tensors
from padc.runtime.signature import MAIN


class TorchSource:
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

    def examples(self) -> Sequence[Any] | None:
        return self.inputs

    def to_program(self, inputs: Sequence[Any] | None) -> Program:
        inputs = self.inputs if inputs is None else inputs
        if inputs is None:
            raise Error("a torch module needs example inputs")
        examples = as_tensors(inputs)
        with blaming("torch cannot export the model"), torch.no_grad():
            # Export would take two inputs that are one tensor to be the same in every call.
            exported = torch.export.export(self.module, tuple(x.detach() for x in examples))
            functional = exported.run_decompositions(DECOMPOSITIONS)
        signature = fx_boundary.signature_of(exported, functional, examples)
        graph_module = fx_weights.freeze(functional)
        fx_boundary.use_physical_order(graph_module.graph, functional, signature)
        with reporting(dma.new_context()) as context:
            importer = FxImporter(context=context)
            with blaming("cannot import the model"):
                importer.import_graph_module(graph_module, func_name=MAIN)
            torch_dialect.lower(importer.module)
        return Program(importer.module, signature)

    def reference(self, inputs: Sequence[Any], precise: bool) -> list[np.ndarray]:
        module, arguments = self.module, [x.clone() for x in as_tensors(inputs)]
        if precise:
            module = copy.deepcopy(module).double()
            arguments = [x.double() if x.is_floating_point() else x for x in arguments]
        with blaming("torch cannot run the model"), torch.no_grad():
            results = pytree.tree_leaves(module(*arguments))
        return [tensors.to_numpy(y) for y in results if y is not None]


def from_archive(path: Path) -> TorchSource:
    with blaming(f"cannot read {path}"):
        return TorchSource(torch.export.load(path))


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
    finally:
        sys.path.remove(folder)
    match built:
        case (torch.nn.Module() as module, [*inputs]):
            return TorchSource(module, inputs)
        case (torch.nn.Module() as module, torch.Tensor() as single):
            return TorchSource(module, [single])
    raise Error(f"{path}:{name} must return (module, inputs), but gave a {type(built).__name__}")


def as_tensors(inputs: Sequence[Any]) -> list[torch.Tensor]:
    for number, given in enumerate(inputs):
        if not isinstance(given, torch.Tensor | np.ndarray):
            kind = type(given).__name__
            raise Error(f"input {number}: expected a tensor or an array, but got a {kind}")
    return [tensors.from_numpy(x) if isinstance(x, np.ndarray) else x for x in inputs]


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """Run the user's code or torch's, which may raise anything, and raise a one-line `Error`."""
    try:
        with warnings.catch_warnings():
            # Both are about what torch itself does while it exports.
            warnings.simplefilter("ignore", FutureWarning)
            warnings.filterwarnings("ignore", "The tensor attribute.*_flat_weights")
            yield
    except Error:
        raise
    except Exception as error:
        first = str(error).strip().partition("\n")[0]
        raise Error(f"{what}: {type(error).__name__}: {first}") from error
