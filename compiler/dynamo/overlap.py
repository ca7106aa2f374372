"""Calls in which an input that changes in place shares memory with another. They run in torch.

AOTAutograd misses some overlaps, and does not look for them again in later calls.
"""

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
    changed = [n for n, x in enumerate(traced) if isinstance(x, torch.Tensor) and x._version]

    def any_overlap(inputs: Sequence[Any]) -> bool:
        return any(
            number != other and isinstance(x, torch.Tensor) and overlaps(inputs[number], x)
            for number in changed
            for other, x in enumerate(inputs)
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


def overlaps(x: torch.Tensor, y: torch.Tensor) -> bool:
    """Dynamo marks as changed the tensors that share a storage, as a GRU's weights do on cuda."""
    shares_storage = torch._C._is_alias_of(x, y)  # type: ignore[attr-defined]
    return shares_storage and overlap(array_over(x), array_over(y))
