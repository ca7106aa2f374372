"""A graph that AOTAutograd has traced is already what an export of it would be."""

import operator
from collections.abc import Sequence

import torch
from torch import fx
from torch.export import ExportedProgram, ExportGraphSignature, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.utils import _pytree as pytree

from padc.frontends.torch.export import by_call

# In the `meta` of a graph: each node has the value that eager torch gives it, for the examples.
TRACED = "padc.traced"


def is_exported(module: torch.nn.Module) -> bool:
    """Whether it is `TRACED`, with static sizes and no weights, writes or composite ops."""
    if not isinstance(module, fx.GraphModule) or not module.meta.get(TRACED):
        return False
    *nodes, _ = module.graph.nodes
    values = [x for node in nodes for x in by_call.tensors_of(node)]
    return all(map(is_plain, nodes)) and all(map(by_call.is_static, values))


def is_plain(node: fx.Node) -> bool:
    if node.op == "placeholder" or node.target is operator.getitem:
        return True
    op = node.target
    if not isinstance(op, torch._ops.OpOverload) or not by_call.is_aten(node):
        return False
    is_composite = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return not is_composite and not by_call.is_in_place(node)


def program_of(module: fx.GraphModule, examples: Sequence[torch.Tensor]) -> ExportedProgram:
    graph = fx.Graph()
    graph.output(results := graph.graph_copy(module.graph, {}))
    inputs = [TensorArgument(node.name) for node in graph.find_nodes(op="placeholder")]
    outputs = [TensorArgument(node.name) for node in pytree.tree_leaves(results)]
    signature = ExportGraphSignature(
        [InputSpec(InputKind.USER_INPUT, x, None) for x in inputs],
        [OutputSpec(OutputKind.USER_OUTPUT, y, None) for y in outputs],
    )
    given: tuple[tuple[torch.Tensor, ...], dict[str, torch.Tensor]] = tuple(examples), {}
    call = ModuleCallSignature([], [], pytree.tree_structure(given), pytree.tree_structure(results))
    return ExportedProgram({}, graph, signature, {}, {}, [ModuleCallEntry("", call)], given)
