"""What is known of a frozen graph before it is called."""

import torch
from torch import fx

from padc.dynamo.partition import value
from padc.frontends.torch.export.state import ancestors


def held_by(module: fx.GraphModule) -> set[fx.Node]:
    """The nodes that read a tensor from `module`."""
    nodes = module.graph.find_nodes(op="get_attr")
    return {node for node in nodes if isinstance(node.meta.get("val"), torch.Tensor)}


def accepts_constant_indices(op: fx.Node, indices: list[fx.Node]) -> bool:
    """Whether `indices` are the same in every call, and torch finds them in range for `op`."""
    sources = ancestors(indices)
    if any(node.op == "placeholder" or node.is_impure() for node in sources):
        return False
    others = {node: value(node) for node in op.all_input_nodes if node not in sources}
    if not all(map(is_static, others.values())):
        return False
    module = op.graph.owning_module
    assert module is not None
    interpreter = fx.Interpreter(module)
    for node, x in others.items():
        interpreter.env[node] = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    try:
        for node in (*sorted(sources), op):
            interpreter.env[node] = interpreter.run_node(node)
    except (IndexError, RuntimeError):
        return False
    return True


def is_static(x: object) -> bool:
    return isinstance(x, torch.Tensor) and all(isinstance(size, int) for size in x.shape)
