"""Which inputs of a graph are weights, and the graph with some of them as constants."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._guards import TracingContext
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from padc.dynamo import placement


def identities(module: fx.GraphModule, examples: Sequence[Any]) -> set[int]:
    """The `id` of each parameter and buffer that dynamo's graph takes or holds."""
    given = zip(module.graph.find_nodes(op="placeholder"), examples)
    taken = [x for node, x in given if isinstance(x, nn.Parameter) or is_buffer(node)]
    return set(map(id, [*taken, *module.parameters(), *module.buffers()]))


def is_buffer(node: fx.Node) -> bool:
    """Whether dynamo reads the input `node` from the buffers of a module."""
    holder = getattr(node.meta["grapharg"].source, "base", None)
    return getattr(holder, "member", None) == "_buffers"


def read_only(module: fx.GraphModule) -> list[int]:
    """The numbers of the dense, static inputs that the graph leaves alone.

    AOTAutograd must be compiling `module`: only it knows which results are new values of inputs.
    """
    metadata: Any = TracingContext.get().fw_metadata
    written = {len(metadata.tokens) + number for number in metadata.mutated_inp_runtime_indices}
    values = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    return [
        number
        for number, x in enumerate(values)
        if number not in written
        and isinstance(x, Tensor)
        and x.layout is torch.strided
        and not has_free_symbols(x)
    ]


def can_freeze(weight: Tensor) -> bool:
    """A buffer may be state that other code writes, which an inference tensor would not show."""
    if weight.is_inference() and not isinstance(weight, nn.Parameter):
        placement.warn_once(
            "padc does not freeze buffers that were made in inference mode, since torch does not "
            "count the writes to them: build and move the model outside `torch.inference_mode()`"
        )
        return False
    return True


def bind(module: fx.GraphModule, constants: Mapping[int, Tensor]) -> fx.GraphModule:
    """A copy of `module` that holds `constants` in place of the inputs with their numbers."""
    inputs = module.graph.find_nodes(op="placeholder")
    graph, root = fx.Graph(), nn.Module()
    copies = {node: graph.node_copy(node) for n, node in enumerate(inputs) if n not in constants}
    for node in module.graph.find_nodes(op="get_attr"):
        setattr(root, node.target, getattr(module, node.target))
    for number, constant in constants.items():
        root.register_buffer(f"weight_{number}", constant)
        copies[inputs[number]] = graph.get_attr(f"weight_{number}")
        copies[inputs[number]].meta["val"] = inputs[number].meta["val"]
    graph.output(graph.graph_copy(module.graph, copies))
    return fx.GraphModule(root, graph)
