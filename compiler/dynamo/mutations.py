"""A graph's writes to its inputs, such as those to every batch norm's statistics, as one copy."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from padc.dynamo.partition import value

Boxed = Callable[[list[Any]], Any]  # AOTAutograd passes the arguments as one list


def batched(module: fx.GraphModule, compile: Callable[[fx.GraphModule], Boxed]) -> Boxed:
    """What `compile` makes of `module` with its last `copy_` ops as results, and then those."""
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    if not writes:
        return compile(module)
    numbers = [inputs.index(write.args[0]) for write in writes]
    places = defaultdict(list)  # Tensors of one device and type take one launch.
    for place, write in enumerate(writes):
        places[value(write).device, value(write).dtype].append(place)
    results: Any = graph.output_node().args[0]
    graph.output_node().args = ((*(write.args[1] for write in writes), *results),)
    for write in writes:
        write.replace_all_uses_with(write.all_input_nodes[-1])
        graph.erase_node(write)
    module.recompile()
    compiled = compile(module)

    def call(arguments: list[Any]) -> Any:
        targets = [arguments[number] for number in numbers]
        results = compiled(arguments)
        for alike in places.values():
            torch._foreach_copy_([targets[n] for n in alike], [results[n] for n in alike])
        return results[len(targets) :]

    call._boxed_call = True  # type: ignore[attr-defined]
    return call
