"""IREE's lowering, for one op that padc has none for."""

import operator
from collections.abc import Sequence

import torch
from iree.compiler import ir
from iree.compiler.extras.fx_importer import FxImporter
from torch import fx

from padc.frontends.mlir import entry, torch_dialect
from padc.frontends.primitives import function
from padc.frontends.primitives.dtypes import Unsupported
from padc.frontends.primitives.tensor import Tensor


def lower(node: fx.Node, operands: Sequence[object]) -> list[Tensor]:
    """`operands` are the values of the nodes that `node` reads."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if len(tensors) < len(operands):
        raise Unsupported("padc has no lowering of it")
    graph = fx.Graph()
    inputs = {operand: graph.placeholder(operand.name) for operand in node.all_input_nodes}
    for operand, placeholder in inputs.items():
        placeholder.meta["val"] = operand.meta["val"]
    call, value = graph.node_copy(node, inputs.__getitem__), node.meta["val"]
    results = [call] if isinstance(value, torch.Tensor) else items_of(call, value)
    graph.output(tuple(results))
    importer = FxImporter(context=ir.Context.current)
    try:
        importer.import_stateless_graph(graph, func_name="main")
        torch_dialect.lower(importer.module)
    except Exception as error:
        raise Unsupported("neither padc nor IREE has a lowering of it") from error
    return list(map(Tensor.of, function.inline(entry.choose(importer.module), tensors)))


def items_of(call: fx.Node, values: Sequence[torch.Tensor]) -> list[fx.Node]:
    items = [call.graph.call_function(operator.getitem, (call, n)) for n in range(len(values))]
    for item, value in zip(items, values):
        item.meta["val"] = value
    return items
