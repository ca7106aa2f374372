"""Cuts a backward graph into stages, so that what the forward saved is freed along the way.

A call holds all its inputs and its scratch memory until it ends. A classifier's backward starts
with its smallest images, so a first stage needs little scratch. By the time of the largest images,
the later layers' activations are gone.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from itertools import accumulate, pairwise

import torch
from torch import fx
from torch.utils import _pytree as pytree

from padc.dynamo.partition import Part, is_item, value

aten = torch.ops.aten

# Their operands are in memory anyway, so a cut before one of them undoes no fusion.
PRODUCTS = aten.convolution_backward.default, aten.mm.default, aten.bmm.default
LIVE_OPERANDS = 5  # A stage's scratch holds about so many of its largest.
LEAST_SAVING = 16 << 20  # the bytes that are worth a further call
SLACK = 1 / 50  # as a share of the saved bytes: how far a stage may exceed the lowest peak
MOST_STAGES = 4


def in_stages(part: Part, views: Collection[fx.Node]) -> list[Part]:
    if part.device is None:
        return [part]
    memory = Memory(part.ops, views)
    slack = max(int(SLACK * memory.saved[0]), LEAST_SAVING)
    while len(starts := memory.starts(slack)) > MOST_STAGES:
        slack += slack // 4
    return [Part(part.device, part.ops[a:b]) for a, b in pairwise([*starts, len(part.ops)])]


class Memory:
    """Estimates in bytes. Each list has an entry for the place before each op, and for the end."""

    def __init__(self, ops: Sequence[fx.Node], views: Collection[fx.Node]) -> None:
        self.cuts = [0, *(n for n, op in enumerate(ops) if n and op.target in PRODUCTS), len(ops)]
        self.operands = [largest_operand(op) * (op.target in PRODUCTS) for op in ops]
        places = {op: number for number, op in enumerate(ops)}

        @cache
        def last_use(node: fx.Node) -> int:
            uses = (last_use(x) if x in views else places.get(x, len(ops)) for x in node.users)
            return max(uses, default=0)

        def alive(firsts: Mapping[fx.Node, int]) -> list[int]:
            changes = [0] * (len(ops) + 2)
            for node, first in firsts.items():
                changes[first] += size_of(node)
                changes[max(last_use(node) + 1, first)] -= size_of(node)
            return list(accumulate(changes[:-1]))

        inputs = ops[0].graph.find_nodes(op="placeholder")
        self.saved = alive(dict.fromkeys(filter(is_saved, inputs), 0))
        self.computed = alive({x: places[op] + 1 for op in ops for x in results_of(op)})

    def peak(self, start: int, stop: int) -> int:
        scratch = LIVE_OPERANDS * max(self.operands[start:stop])
        return self.saved[start] + scratch + self.computed[stop]

    def starts(self, slack: int) -> list[int]:
        """Where the stages start, if each may need `slack` more than the hungriest product does."""
        allowed = max(self.peak(*pair) for pair in pairwise(self.cuts)) + slack
        starts = [0]
        while self.peak(starts[-1], self.cuts[-1]) > allowed:
            later = (n for n in self.cuts if n > starts[-1])
            fitting = [n for n in later if self.peak(starts[-1], n) <= allowed]
            # Where few bytes cross the cut, nothing is stored that would else have been fused.
            starts.append(min(reversed(fitting[-3:]), key=self.computed.__getitem__))
        return starts


def is_saved(placeholder: fx.Node) -> bool:
    """The module holds the primals, and autograd the tangents."""
    return not placeholder.name.startswith(("primals", "tangents"))


def results_of(op: fx.Node) -> list[fx.Node]:
    return list(filter(is_item, op.users)) or [op]


def largest_operand(op: fx.Node) -> int:
    return max(map(size_of, op.all_input_nodes), default=0)


def size_of(node: fx.Node) -> int:
    tensors = (x for x in pytree.tree_leaves(value(node)) if isinstance(x, torch.Tensor))
    return sum(x.numel() * x.itemsize for x in tensors)
