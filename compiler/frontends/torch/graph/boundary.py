"""The boundary of an exported graph: its layouts and its mutated inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from padc.errors import Error
from padc.frontends import dynamic_shapes
from padc.frontends.dynamic_shapes import OpenAxes
from padc.runtime.signature import Signature, Value, flat_tree

aten = torch.ops.aten

ROOT = "model"  # the name of the user's module in what is exported
LARGE = 1024  # a size at which no axis of a usual model has shrunk to one element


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
    exported: ExportedProgram,
    functional: Functional,
    inputs: Sequence[torch.Tensor],
    axes: OpenAxes,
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
    shapes = dynamic_shapes.opened([x.shape for x in inputs], axes)
    arguments = [replace(value_of(x), shape=shape) for x, shape in zip(inputs, shapes)]
    results = [value_of(y) for y in leaves] + [arguments[i] for i in mutated]
    return Signature(tuple(arguments), tuple(results), flat_tree(len(leaves)), tuple(mutated))


def training_error(statistic: str) -> Error:
    return Error(f"the model changes its own {statistic!r} as it runs: call .eval() first")


def outputs(program: Functional, kind: OutputKind) -> list[Any]:
    nodes: Any = program.graph.output_node().args[0]
    return [n for n, spec in zip(nodes, program.graph_signature.output_specs) if spec.kind == kind]


def user_inputs(program: Functional) -> list[torch.Tensor]:
    placeholders = zip(program.graph.nodes, program.graph_signature.input_specs)
    return [node.meta["val"] for node, spec in placeholders if spec.kind == InputKind.USER_INPUT]


def is_open(size: Any) -> bool:
    """A guard may have fixed a size that began as a symbol."""
    return isinstance(size, torch.SymInt) and not size.node.expr.is_Integer


def shape_of(tensor: torch.Tensor) -> tuple[int | None, ...]:
    return tuple(None if is_open(size) else int(size) for size in tensor.shape)


def stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that is laid out as `tensor` is for large inputs. Looking at it adds no guard."""

    def number(size: Any) -> int:
        if not isinstance(size, torch.SymInt):
            return size
        return max(int(size.node.expr.subs(dict.fromkeys(size.node.expr.free_symbols, LARGE))), 0)

    shape, strides = (list(map(number, sizes)) for sizes in (tensor.shape, tensor.stride()))
    return torch.empty_strided(shape, strides, device="meta")


def value_of(tensor: torch.Tensor) -> Value:
    """A size that depends on the data or on an open size is left open."""
    shape, dtype = shape_of(tensor), str(tensor.dtype).removeprefix("torch.")
    order: Sequence[int] = range(tensor.ndim)
    if None in shape and not free_unbacked_symbols((*tensor.shape, *tensor.stride())):
        order = value_of(stand_in(tensor)).order
    elif None in shape:
        is_unit = [isinstance(stride, int) and stride == 1 for stride in tensor.stride()]
        order = (1, 0) if is_unit == [True, False] else order  # as `nonzero` gives it
    elif not tensor.is_contiguous() and 0 not in tensor.stride():
        order = tensor.dim_order()
    return Value(dtype, shape, tuple(order))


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
