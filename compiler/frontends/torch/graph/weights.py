"""Makes a graph's weights constants, and does at compile time all that depends on them alone."""

from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from padc.frontends.torch.graph import scales
from padc.frontends.torch.graph.boundary import Functional
from padc.runtime import tensors

aten = torch.ops.aten

VIEWS = (aten.view.default, aten._unsafe_view.default)

# The value of each node that is known at compile time.
Known = dict[fx.Node, Any]


def freeze(program: Functional) -> fx.GraphModule:
    """Edit the graph of `program`, so that it takes only the user's inputs."""
    module = program.graph_module
    graph, state = module.graph, {**program.state_dict, **program.constants}
    known: Known = {
        node: state[spec.target].detach().cpu()
        for node, spec in zip(
            graph.find_nodes(op="placeholder"), program.graph_signature.input_specs
        )
        if spec.kind != InputKind.USER_INPUT
    }
    for check in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(check)
    for node in graph.nodes:
        if "device" in node.kwargs:  # The target decides, and constants are folded on the host.
            node.update_kwarg("device", torch.device("cpu"))
    scales.defer_scales(graph)
    fold_constants(graph, known)
    for norm in graph.find_nodes(
        op="call_function", target=aten._native_batch_norm_legit_no_training.default
    ):
        fold_batch_norm(norm, known)

    for number, (node, value) in enumerate(reversed(known.items())):
        if node.users:
            module.register_buffer(f"padc_constant_{number}", value)
            with graph.inserting_before(first_computation(graph)):
                constant = graph.get_attr(f"padc_constant_{number}")
            constant.meta = node.meta
            node.replace_all_uses_with(constant)
        graph.erase_node(node)
    return module


def release(module: fx.GraphModule) -> None:
    """Drop the constants of a frozen graph, which its reference cycles would keep in memory."""
    for name, _ in list(module.named_buffers(recurse=False, remove_duplicate=False)):
        delattr(module, name)


def first_computation(graph: fx.Graph) -> fx.Node:
    return graph.find_nodes(op="placeholder")[-1].next


def fold_constants(graph: fx.Graph, known: Known) -> None:
    """Evaluate each distinct computation on known values once: an unrolled RNN repeats them."""
    seen: dict[str, fx.Node] = {}
    for node in list(graph.nodes):
        target = node.target
        if isinstance(target, str) or not foldable(node, known):
            continue
        first = seen.setdefault(repr((target, node.args, node.kwargs)), node)
        if first is node:
            args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
            # A decomposed operand may have other strides than the view was traced with.
            known[node] = (aten.reshape.default if target in VIEWS else target)(*args, **kwargs)
        else:
            node.replace_all_uses_with(first)
            graph.erase_node(node)


def foldable(node: fx.Node, known: Known) -> bool:
    """A broadcast or a widening of fp8 is not: it is cheaper to compute than to read."""
    operands = node.all_input_nodes
    return (
        bool(operands)
        and all(operand in known for operand in operands)
        and torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ())
        and not scales.widens_fp8(node)
        and elements(node) <= sum(map(elements, operands))
    )


def elements(node: fx.Node) -> int:
    leaves = pytree.tree_leaves(node.meta.get("val"))
    return sum(leaf.numel() for leaf in leaves if isinstance(leaf, torch.Tensor))


def fold_batch_norm(norm: fx.Node, known: Known) -> None:
    """Fold an eval-mode batch norm into the convolution before it, if there is one."""
    source: Any
    source, *statistics, _, epsilon = norm.args
    gives_statistics = any(item.args[1] != 0 and item.users for item in norm.users)
    if norm in known or gives_statistics:
        return
    if fold_into_convolution(source, statistics, epsilon, known):
        for item in list(norm.users):
            item.replace_all_uses_with(source)
            norm.graph.erase_node(item)
        norm.graph.erase_node(norm)


def fold_into_convolution(conv: Any, statistics: list[Any], epsilon: Any, known: Known) -> bool:
    if conv.target is not aten.convolution.default or conv.args[6] or len(conv.users) > 1:
        return False
    nodes = [*conv.args[1:3], *statistics]
    if not all(node is None or node in known for node in nodes):
        return False
    weight = known[nodes[0]]
    bias, gain, shift, mean, variance = (node and known[node].double() for node in nodes[1:])
    ones = torch.ones(len(weight), *[1] * (weight.ndim - 1), dtype=torch.float64)
    fuse = torch.nn.utils.fuse_conv_bn_weights
    scale, bias = fuse(ones, bias, mean, variance, epsilon, gain, shift)
    folded = scaled(weight, scale.detach()), bias.detach().to(weight.dtype)
    for position, value in enumerate(folded, start=1):
        with conv.graph.inserting_before(conv):
            node = conv.graph.create_node("get_attr", "folded")
        known[node] = value
        conv.update_arg(position, node)
    return True


def scaled(weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """The product in f64, rounded once. NumPy needs no f64 copy of the weight, as torch would."""
    result = torch.empty_like(weight)
    out = tensors.to_numpy(result)
    with np.errstate(all="ignore"):
        np.multiply(tensors.to_numpy(weight), scale.numpy(), out, casting="unsafe")
    return result
