"""Cuts a functional graph into parts, each of which runs in padc on one device, or in torch.

A view belongs to no part: whoever reads it takes it again from its base. So a kernel sees through
the transpose of a weight, and a result that is a view shares memory as it does in eager torch.
A symbolic size counts as a view, and so do a frozen weight and elementwise ops on the inputs.
"""

import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

COPIES = torch.ops.aten._to_copy.default, torch.ops.aten.clone.default


@dataclass
class Part:
    """Ops that run in one call of padc's on `device`, or else one by one in torch."""

    device: torch.device | None
    ops: list[fx.Node] = field(default_factory=list)


class Copies(dict[fx.Node, fx.Node]):
    """The copy in `graph` of each node of another. A view is copied when it is first read."""

    def __init__(self, views: Collection[fx.Node]) -> None:
        self.views, self.graph = views, fx.Graph()
        self.inputs: list[fx.Node] = []

    def add(self, node: fx.Node) -> fx.Node:
        self[node] = self.graph.node_copy(node, self.__getitem__)
        return self[node]

    def __missing__(self, node: fx.Node) -> fx.Node:
        if node in self.views:
            return self.add(node)
        with self.graph.inserting_before(None):
            self[node] = self.graph.placeholder(f"{node.name}_in")
        self[node].meta["val"] = value(node)
        self.inputs.insert(0, node)
        return self[node]


def is_item(node: fx.Node) -> bool:
    """Whether `node` picks one of the results of an op, and so goes where that op goes."""
    return node.target is operator.getitem


def with_items(ops: Sequence[fx.Node]) -> Iterator[fx.Node]:
    for op in ops:
        yield op
        yield from with_items([user for user in op.users if is_item(user)])


def ops_of(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if node.op == "call_function" and not is_item(node)]


def views_among(ops: Sequence[fx.Node]) -> set[fx.Node]:
    views = [op for op in ops if getattr(op.target, "is_view", False) or is_size(op.meta["val"])]
    return set(with_items(views))


def recomputed_among(ops: Sequence[fx.Node], views: Collection[fx.Node]) -> set[fx.Node]:
    """The elementwise ops on the graph's inputs that only `ops` read, such as a backward's masks.

    Each part that needs one computes it again, so no part stores it for a later one.
    """
    on_inputs: set[fx.Node] = set()
    for op in ops:
        tags = getattr(op.target, "tags", ())
        is_elementwise = op.target in COPIES or torch.Tag.pointwise in tags
        is_cheap = op in views or is_elementwise or not op.all_input_nodes
        if is_cheap and all(x.op == "placeholder" or x in on_inputs for x in op.all_input_nodes):
            on_inputs.add(op)
    taken = set(with_items(ops))

    def is_read_outside(node: fx.Node) -> bool:
        return any(x not in taken or (x in views and is_read_outside(x)) for x in node.users)

    tensors = (op for op in on_inputs if isinstance(value(op), torch.Tensor))
    return {op for op in tensors if op not in views and not is_read_outside(op)}


def is_size(x: Any) -> bool:
    """Whether `x` is a symbolic integer that the inputs' sizes and numbers decide."""
    return isinstance(x, torch.SymInt) and not free_unbacked_symbols(x)


def split(
    ops: Sequence[fx.Node], views: Collection[fx.Node], places: Mapping[fx.Node, torch.device]
) -> list[Part]:
    """Put each op in the first part on its device that has what it reads, or else in torch.

    The ops in torch keep their order, since they may draw random numbers or have effects.
    """
    parts: list[Part] = []
    numbers: dict[fx.Node, int] = {}
    latest_in_torch = 0
    for op in ops:
        number = max((numbers.get(operand, 0) for operand in op.all_input_nodes), default=0)
        if op not in views:
            device = places.get(op)
            number = number if device else max(number, latest_in_torch)
            while number < len(parts) and parts[number].device != device:
                number += 1
            if number == len(parts):
                parts.append(Part(device))
            parts[number].ops.append(op)
            latest_in_torch = latest_in_torch if device else number
        numbers |= dict.fromkeys(with_items([op]), number)
    return parts


@dataclass(frozen=True)
class Extract:
    """Some ops as a module of their own, with the nodes that it takes and gives."""

    module: fx.GraphModule
    inputs: list[fx.Node]
    outputs: list[fx.Node]


def extract(ops: Sequence[fx.Node], views: Collection[fx.Node]) -> Extract:
    nodes = dict.fromkeys(with_items(ops))

    def is_read_outside(node: fx.Node) -> bool:
        return any(
            is_read_outside(user) if user in views else user not in nodes for user in node.users
        )

    copies = Copies(views)
    for node in nodes:
        copies.add(node)
    outputs = [node for node in nodes if is_read_outside(node)]
    copies.graph.output(tuple(copies[node] for node in outputs))
    root: Any = ops[0].graph.owning_module
    return Extract(fx.GraphModule(root, copies.graph), copies.inputs, outputs)


def value(node: fx.Node) -> Any:
    return node.meta["val"]
