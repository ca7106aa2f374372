"""Tells whether weights have been replaced or written, without reading their elements.

Torch counts the writes to a tensor in its version. It leaves out those of a batch norm to its
statistics and those of a fused optimiser, so these are watched in other ways.
"""

import functools
import gc
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.optimizer import register_optimizer_step_post_hook


class Stamp:
    """The state of the `arguments` with the given `numbers`.

    The caller must keep their memory, so that no other tensor comes to have one of the addresses.
    """

    def __init__(self, arguments: Sequence[Any], numbers: Sequence[int]) -> None:
        weights = [arguments[n] for n in numbers]
        self.numbers = numbers
        self.versioned = [n for n in numbers if not arguments[n].is_inference()]
        self.counters = batch_counters(weights)
        self.original = self.state_of(arguments)
        self.identities, self.is_stepped = set(map(id, weights)), False
        watched_by_optimisers().add(self)

    def state_of(self, arguments: Sequence[Any]) -> tuple[list[int], ...]:
        return (
            [arguments[n].data_ptr() for n in self.numbers],
            [arguments[n]._version for n in self.versioned],
            [counter._version for counter in self.counters],
        )

    def matches(self, arguments: Sequence[Any]) -> bool:
        try:
            return not self.is_stepped and self.state_of(arguments) == self.original
        except RuntimeError:  # An inference tensor has replaced a weight.
            return False


def batch_counters(weights: Sequence[Tensor]) -> list[Tensor]:
    """The `num_batches_tracked` of each batch norm whose statistics are among `weights`.

    Only the garbage collector knows the way from a tensor to its module.
    """
    buffers = {id(x) for x in weights if not isinstance(x, nn.Parameter)}
    if not buffers:
        return []
    norms = [x for x in gc.get_objects() if issubclass(type(x), _BatchNorm)]
    own = [norm for norm in norms if id(getattr(norm, "running_mean", None)) in buffers]
    counters = [norm.num_batches_tracked for norm in own]
    return [x for x in counters if x is not None and not x.is_inference()]


@functools.cache
def watched_by_optimisers() -> weakref.WeakSet[Stamp]:
    """A step of any optimiser marks each of these that has one of its parameters."""
    stamps = weakref.WeakSet[Stamp]()

    @torch.compiler.disable
    def mark(optimiser: torch.optim.Optimizer, *_: Any) -> None:
        groups = optimiser.param_groups
        stepped = {id(x) for group in groups for x in group["params"] if x.grad is not None}
        for stamp in stamps:
            stamp.is_stepped |= not stepped.isdisjoint(stamp.identities)

    register_optimizer_step_post_hook(mark)
    return stamps
