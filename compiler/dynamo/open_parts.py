"""Compiles a part of a graph with symbolic sizes once, for all of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensorMode

from padc import api
from padc.dynamo.partition import Extract, value
from padc.errors import Error
from padc.options import OpenAxis

aten = torch.ops.aten


class OpenPart:
    """Called as `extract.module` is. Sizes that its model refuses go to `otherwise`.

    An integer that is no size of a tensor comes in as the length of a tensor with no elements.
    """

    def __init__(
        self, extract: Extract, device: torch.device, otherwise: Callable[[list[Any]], Any]
    ) -> None:
        self.device, self.otherwise = device, otherwise
        module, self.taken = taking_tensors(extract.module)
        values = [value(extract.inputs[number]) for number in self.taken]
        axes = dict(enumerate(map(open_axes, values)))
        with FakeTensorMode():
            examples = [example(x, device) for x in values]
        self.model = api.compile(module, examples, device.type, dynamic_shapes=axes)
        self.orders = [memory_order(value(node)) for node in extract.outputs]

    def __call__(self, *arguments: Any) -> Any:
        try:
            results = self.model(*[as_tensor(arguments[n], self.device) for n in self.taken])
        except Error:
            return self.otherwise(list(arguments))
        return list(map(in_order, results, self.orders))


def taking_tensors(module: fx.GraphModule) -> tuple[fx.GraphModule, list[int]]:
    """A copy that reads each size from a tensor, and the numbers of the inputs that it takes."""
    graph, inputs = fx.Graph(), module.graph.find_nodes(op="placeholder")
    copies = {node: graph.placeholder(node.name) for node in inputs}
    own = list(copies.values())
    sizes: dict[Any, fx.Node] = {}
    for node in sorted(inputs, key=lambda node: isinstance(value(node), torch.SymInt)):
        for axis, size in symbolic_axes(value(node)).items():
            if size not in sizes:
                sizes[size] = graph.call_function(aten.sym_size.int, (copies[node], axis))
    for node in module.graph.nodes:
        if isinstance(size := node.meta.get("val"), torch.SymInt) and size.node.expr in sizes:
            copies[node] = sizes[size.node.expr]
        elif node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {"stack_trace": node.stack_trace}
    graph.eliminate_dead_code()
    taken = [number for number, node in enumerate(own) if node.users]
    for node in own:
        if not node.users:
            graph.erase_node(node)
    return fx.GraphModule(module, graph), taken


def shape_of(x: Any) -> Sequence[Any]:
    return x.shape if isinstance(x, torch.Tensor) else (x, 0)


def symbolic_axes(x: Any) -> dict[int, Any]:
    sizes = {axis: n.node.expr for axis, n in enumerate(shape_of(x)) if isinstance(n, torch.SymInt)}
    return {axis: size for axis, size in sizes.items() if size.free_symbols}


def open_axes(x: Any) -> dict[int, OpenAxis]:
    return {axis: OpenAxis(name=str(n), optional=True) for axis, n in symbolic_axes(x).items()}


def traced(sizes: Sequence[Any]) -> list[int]:
    """The numbers of the call that was traced. `int` would add a guard."""
    return [size if isinstance(size, int) else size.node.hint for size in sizes]


def example(x: Any, device: torch.device) -> torch.Tensor:
    shape = traced(shape_of(x))
    if isinstance(x, torch.Tensor):
        return torch.empty_strided(shape, traced(x.stride()), dtype=x.dtype, device=x.device)
    return as_tensor(shape[0], device)


def as_tensor(x: Any, device: torch.device) -> torch.Tensor:
    if isinstance(x, torch.Tensor):
        return x
    if x < 0:
        raise Error(f"{x} cannot be a size")
    return torch.empty(x, 0, device=device)


def memory_order(x: torch.Tensor) -> list[int]:
    """The axes from the outermost. Views of a result are taken on the basis of its strides."""
    shape, strides = traced(x.shape), traced(x.stride())
    order = sorted(range(x.ndim), key=lambda axis: -strides[axis])
    if not torch.empty_strided(shape, strides, device="meta").permute(order).is_contiguous():
        raise Error("a result has gaps between its elements")
    return order


def in_order(y: torch.Tensor, order: list[int]) -> torch.Tensor:
    if y.permute(order).is_contiguous():
        return y
    return torch.empty_permuted(y.shape, order, dtype=y.dtype, device=y.device).copy_(y)
