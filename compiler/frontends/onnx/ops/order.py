"""The order in which a graph's nodes are lowered. A file may list them in any."""

from collections.abc import Iterator, Sequence

import onnx

from padc.frontends.primitives.dtypes import Unsupported


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """The names of the node's operands, and of the outer values that its subgraphs capture."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {value.name for value in [*graph.input, *graph.initializer]}
        own |= {name for inner in graph.node for name in inner.output}
        used = [name for inner in graph.node for name in reads(inner)]
        yield from (name for name in [*used, *(y.name for y in graph.output)] if name not in own)


def schedule(nodes: Sequence[onnx.NodeProto], results: Sequence[str]) -> list[onnx.NodeProto]:
    """The nodes that `results` need, each after those that it reads, and else in order."""
    producers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, number) != number:
                raise Unsupported(f"two nodes of the graph compute {name!r}")
    sources = [[producers[name] for name in reads(node) if name in producers] for node in nodes]

    needed, waiting = set(), [producers[name] for name in results if name in producers]
    while waiting:
        if (number := waiting.pop()) not in needed:
            needed.add(number)
            waiting += sources[number]

    order: dict[int, None] = {}
    for root in sorted(needed):
        path = [root]
        while path:
            missing = next((source for source in sources[path[-1]] if source not in order), None)
            if missing is None:
                order[path.pop()] = None
            elif missing in path:
                raise Unsupported(f"the graph has a cycle through {nodes[missing].output[0]!r}")
            else:
                path.append(missing)
    return [nodes[number] for number in order]
