"""The front end for torch modules, exported programs and the scripts that build them."""

import contextlib
import copy
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.pt2_archive import is_pt2_package
from torch.export.pt2_archive._package import load_pt2

from padc.dialects import dma
from padc.errors import Error
from padc.frontends import open_sizes
from padc.frontends.mlir import entry
from padc.frontends.program import Program, blaming, reporting
from padc.frontends.safety import input_checks, sizes
from padc.frontends.torch import export as torch_export
from padc.frontends.torch.aten.importer import import_graph
from padc.frontends.torch.export import attributes, by_call, checks, open_axes
from padc.frontends.torch.export.layouts import as_in_eager
from padc.frontends.torch.export.nesting import (
    Arguments,
    as_tensors,
    flatten_results,
    is_array,
    is_number,
    parts_of,
)
from padc.frontends.torch.export.quiet import quietly
from padc.frontends.torch.graph import boundary, weights
from padc.runtime import tensors

NODES_PER_LAYER = 3  # in a traced graph, which has no submodules to count


class TorchSource:
    FRAMEWORK = "torch"
    dynamic_shapes: Any = None

    def __init__(
        self,
        model: Any,
        inputs: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.fixed = ""  # the kinds of number among the examples that are constants
        self.own_axes: list[Any] = []  # for each tensor of an exported program, its open axes
        if isinstance(model, ExportedProgram):
            inputs, kwargs = model.example_inputs or (None, None)
            if any(map(is_number, parts_of((inputs, kwargs)))):  # They are built into its graph.
                self.fixed = torch_export.FIXED_KINDS[-1]
            with blaming("cannot read the exported program"), quietly():
                program, model = model, model.module()
                self.own_axes = open_axes.of_program(program, model)
        if not isinstance(model, torch.nn.Module):
            raise Error(f"expected a torch module or a path, but got a {type(model).__name__}")
        if isinstance(model, torch.jit.ScriptModule):
            raise Error("torch cannot export a TorchScript module: give the module it came from")
        self.module, self.inputs, self.kwargs = model, inputs, kwargs or {}
        # The export that gave the cache its key, and the inputs that it was for.
        self.keyed: tuple[torch_export.Exported, object] | None = None

    def called_with(self, inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> "TorchSource":
        source = copy.copy(self)
        source.inputs, source.kwargs = inputs, kwargs
        return source

    def arguments(self, inputs: Sequence[Any] | None) -> Arguments:
        """As many flat `inputs` as the model's own examples have take the places of those."""
        own = None
        if self.inputs is not None:
            own = Arguments(self.module, self.inputs, self.kwargs, self.fixed)
        if inputs is None:
            if own is None:
                raise Error("a torch module needs example inputs")
            return own
        if own and len(inputs) == len(own.inputs) and all(map(is_array, inputs)):
            return Arguments(self.module, *own.holding(inputs), self.fixed)
        return Arguments(self.module, inputs, {}, self.fixed)

    def layer_count(self) -> int:
        nodes = self.module.graph.nodes if isinstance(self.module, torch.fx.GraphModule) else ()
        return max(sum(1 for _ in self.module.modules()), len(nodes) // NODES_PER_LAYER)

    def examples(self) -> list[np.ndarray] | None:
        if self.inputs is None:
            return None
        if any(map(is_number, self.arguments(None).inputs)):
            self.fixed = self.export(None).arguments.fixed
        return list(map(tensors.to_numpy, self.arguments(None).tensors()))

    def export(self, inputs: Sequence[Any] | None) -> torch_export.Exported:
        keyed, self.keyed = self.keyed, None
        if keyed and keyed[1] is inputs:
            return keyed[0]
        with blaming("torch cannot export the model"), quietly(), as_in_eager():
            arguments, given = self.arguments(inputs), self.dynamic_shapes
            if given is None and any(self.own_axes):
                given = open_axes.numbered(self.own_axes, arguments)
            axes = open_axes.read(given, arguments)
            with open_axes.with_any_size(axes):
                return torch_export.export(arguments, axes)

    def to_program(self, inputs: Sequence[Any] | None) -> Program:
        exported = self.export(inputs)
        with open_axes.with_any_size(exported.axes):
            with (
                blaming("torch cannot export the model"),
                quietly(),
                as_in_eager(),
                torch.no_grad(),
            ):
                functional = by_call.decompose(exported.program)
                for program in (exported.program, functional):
                    checks.require_valid(program.graph)
                signature = exported.signature(functional)
                torch_export.require_same_types(exported, signature)
                graph_module = weights.freeze(functional)
            boundary.use_physical_order(graph_module.graph, functional, signature)
            graphs = exported.program.graph, graph_module.graph
            guards = list(dict.fromkeys(g for graph in graphs for g in open_axes.guards_of(graph)))
            with reporting(dma.new_context()):
                module = import_graph(graph_module, signature, exported.axes, guards)
                if exported.axes:
                    main, shapes = entry.choose(module), [x.shape for x in exported.inputs]
                    open_sizes.record_likely_shapes(main, signature.inputs, shapes)
                    signature = input_checks.recorded(main, signature)
                    sizes.add_checks(module)
        weights.release(graph_module)
        return Program(module, signature, tf32_kinds())

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        with self.running() as function:
            return function(*inputs)

    @contextlib.contextmanager
    def running(self, f64: bool = False) -> Iterator[Callable[..., list[np.ndarray]]]:
        """Eager torch on flat arrays. On exit, the module is as it was before the calls."""

        def function(*inputs: np.ndarray) -> list[np.ndarray]:
            arguments = self.arguments(inputs)
            args, kwargs = arguments.holding(as_tensors(inputs, module))
            with blaming("torch cannot run the model"), torch.no_grad():
                results, _ = flatten_results(module(*args, **kwargs))
            # A later call may write to a result, if that is part of the state.
            return [tensors.to_numpy(y if 0 in y.stride() else y.clone()) for y in results]

        with quietly(), attributes.preserving(self.module):
            with blaming("torch cannot copy the model"):
                module = copy.deepcopy(self.module).double() if f64 else self.module
            yield function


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
        case (torch.nn.Module() as module, {**kwargs}):
            return TorchSource(module, [], kwargs)  # type: ignore[arg-type]
        case (torch.nn.Module() as module, [*inputs], {**kwargs}):
            return TorchSource(module, inputs, kwargs)  # type: ignore[arg-type]
    raise Error(f"{path}:{name} must return (module, inputs), but gave a {type(built).__name__}")


def tf32_kinds() -> tuple[str, ...]:
    """These also reflect torch's older switches, `allow_tf32`."""
    backends: Any = torch.backends
    switches = {"conv": backends.cudnn.conv, "matmul": backends.cuda.matmul}
    return tuple(kind for kind, switch in switches.items() if switch.fp32_precision == "tf32")
