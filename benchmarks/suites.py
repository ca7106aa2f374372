"""The suites by name, and the least work that a case needs."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from padc.benchmarks import workloads


@dataclass(frozen=True)
class Suite:
    cases: Mapping[str, Callable[[str], Any]]
    cpu_peers: tuple[str, ...] = ("torch", "onnxruntime", "iree")
    unread_input: int | None = None  # gives only a shape, so its bytes are no part of the floor
    most_cpu_bytes: int | None = None  # on cpu, a case with more input runs only when named

    def names(self, target: str) -> list[str]:
        """The cases that run on `target` by default."""
        if target != "cpu" or self.most_cpu_bytes is None:
            return list(self.cases)
        with torch.device("meta"):
            sizes = {
                name: sum(x.nbytes for x in make("cpu")[1]) for name, make in self.cases.items()
            }
        return [name for name, size in sizes.items() if size < self.most_cpu_bytes]

    def work(self, module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> tuple[int, int]:
        """The FLOPs of the products, and the bytes of moving each operand and result once."""
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            outputs = copy.deepcopy(module).to("meta")(*(x.to("meta") for x in inputs))
        read = [x for number, x in enumerate(inputs) if number != self.unread_input]
        moved = [*read, *module.state_dict().values(), *tree_leaves(outputs)]
        return counter.get_total_flops(), sum(x.nbytes for x in moved)


SUITES = {
    "convs": Suite(workloads.CONVS),
    "pad-backward": Suite(
        workloads.PAD_BACKWARD, cpu_peers=("torch",), unread_input=1, most_cpu_bytes=256_000_000
    ),
    "fills": Suite(workloads.FILLS, cpu_peers=("torch",), unread_input=0),
    "models": Suite(workloads.MODELS),
}
