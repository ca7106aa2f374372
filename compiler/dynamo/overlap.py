"""Calls in which an input that changes in place shares memory with another. They run in torch.

AOTAutograd misses some overlaps, and does not look for them again in later calls.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from padc.dynamo import placement
from padc.runtime.overlap import array_over, overlap

Compiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]


def guarded(module: fx.GraphModule, examples: Sequence[Any], compile: Compiler) -> Callable:
    """What `compile` makes of dynamo's graph, with a check for each call if it changes inputs."""
    traced = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    tensors = [n for n, x in enumerate(traced) if isinstance(x, torch.Tensor)]
    # Dynamo also marks as changed the tensors that share a storage, as a GRU's weights do on cuda.
    changed = [n for n in tensors if traced[n]._version]

    def any_overlap(inputs: Sequence[Any]) -> bool:
        storages = {n: storage_of(inputs[n]) for n in tensors}
        if len(set(storages.values())) == len(storages):  # A model in training changes hundreds.
            return False
        sharing = defaultdict(list)
        for number, storage in storages.items():
            sharing[storage].append(number)
        return any(
            number != other and overlap(array_over(inputs[number]), array_over(inputs[other]))
            for number in changed
            for other in sharing[storages[number]]
        )

    def in_torch(*inputs: Any) -> Any:
        placement.warn("a whole graph", "it changes an input that shares memory with another")
        return module(*inputs)

    if any_overlap(examples):
        return in_torch
    compiled = compile(module, examples)

    def checked(*inputs: Any) -> Any:
        return (in_torch if any_overlap(inputs) else compiled)(*inputs)

    return checked if changed else compiled


def storage_of(x: torch.Tensor) -> int:
    """A number that only the tensors with the same storage have. A sparse tensor has no storage."""
    return torch._C._storage_id(x) if x.layout is torch.strided else id(x)  # type: ignore[attr-defined]
