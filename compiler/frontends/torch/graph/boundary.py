"""The boundary of an exported graph: its layouts and its mutated inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import OutputKind

from padc.errors import Error
from padc.runtime.signature import Signature, Value, flat_tree

aten = torch.ops.aten

ROOT = "model"  # the name of the user's module in what is exported


@dataclass(frozen=True)
class Decomposed:
    """What padc reads of the program that `run_decompositions` would give."""

    graph_module: fx.GraphModule
    graph_signature: ExportGraphSignature
    state_dict: Mapping[str, Any]
    constants: Mapping[str, Any]

    @property
    def graph(self) -> fx.Graph:
        return self.graph_module.graph


Functional = ExportedProgram | Decomposed


def signature_of(
    exported: ExportedProgram, functional: Functional, inputs: Sequence[torch.Tensor]
) -> Signature:
    """Results take the layouts that they have before any op is decomposed, as in eager torch."""
    leaves = [node.meta["val"] for node in outputs(exported, OutputKind.USER_OUTPUT)]
    names = list(functional.graph_signature.user_inputs)
    mutated = []
    for spec in functional.graph_signature.output_specs:
        if spec.kind == OutputKind.USER_INPUT_MUTATION:
            mutated.append(names.index(spec.target))
        elif spec.kind != OutputKind.USER_OUTPUT:
            raise training_error(str(spec.target).removeprefix(f"{ROOT}."))
    arguments = [value_of(x) for x in inputs]
    results = [value_of(y) for y in leaves] + [arguments[i] for i in mutated]
    return Signature(tuple(arguments), tuple(results), flat_tree(len(leaves)), tuple(mutated))


def training_error(statistic: str) -> Error:
    return Error(f"the model changes its own {statistic!r} as it runs: call .eval() first")


def outputs(program: Functional, kind: OutputKind) -> list[Any]:
    nodes: Any = program.graph.output_node().args[0]
    return [n for n, spec in zip(nodes, program.graph_signature.output_specs) if spec.kind == kind]


def value_of(tensor: torch.Tensor) -> Value:
    """A size that depends on the data is left open."""
    shape = tuple(size if isinstance(size, int) else None for size in tensor.shape)
    order: Sequence[int] = range(tensor.ndim)
    if None in shape:
        is_unit = [isinstance(stride, int) and stride == 1 for stride in tensor.stride()]
        order = (1, 0) if is_unit == [True, False] else order  # as `nonzero` gives it
    elif not tensor.is_contiguous() and 0 not in tensor.stride():
        order = tensor.dim_order()
    return Value(str(tensor.dtype).removeprefix("torch."), shape, tuple(order))


def use_physical_order(graph: fx.Graph, program: Functional, signature: Signature) -> None:
    """Take and return tensors with their axes in memory order, and return mutated inputs last.

    f(x: NCHW) = g(x)    becomes    f(x: NHWC) = to_nhwc(g(to_nchw(x)))
    """
    placeholders = graph.find_nodes(op="placeholder")
    for node, value in zip(placeholders, signature.inputs):
        if not value.row_major:
            node.meta = {"val": node.meta["val"].permute(value.order)}
            users = set(node.users)
            with graph.inserting_after(placeholders[-1]):
                logical = permute(node, value.inverse_order)
            node.replace_all_uses_with(logical, users.__contains__)

    nodes = outputs(program, OutputKind.USER_OUTPUT)
    nodes += outputs(program, OutputKind.USER_INPUT_MUTATION)
    end = graph.output_node()
    with graph.inserting_before(end):
        results = [
            node if value.row_major else permute(node, value.order)
            for node, value in zip(nodes, signature.results)
        ]
    end.args = (tuple(results),)


def permute(source: fx.Node, order: Sequence[int]) -> fx.Node:
    node = source.graph.call_function(aten.permute.default, (source, list(order)))
    node.meta["val"] = source.meta["val"].permute(order)
    return node
