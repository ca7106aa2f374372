"""The suites by name, and the least work that a case needs."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from padc.benchmarks import workloads
from padc.benchmarks.backward import BACKWARD, FLOPS
from padc.benchmarks.bf16 import BF16
from padc.benchmarks.int8 import INT8
from padc.benchmarks.networks import NETWORKS
from padc.benchmarks.open_sizes import OPEN_CONVS, OPEN_ZOO
from padc.benchmarks.other_convs import OTHER_CONVS, TWINS
from padc.benchmarks.recurrent import RECURRENT
from padc.benchmarks.reference import ModelReference, Reference
from padc.benchmarks.report import COMPILE, CUDNN, FREEZE, STATIC, TORCH, TRAINING
from padc.benchmarks.trained import TRAINED
from padc.benchmarks.zoo import ZOO


@dataclass(frozen=True)
class Suite:
    cases: Mapping[str, Callable[[str], Any]]
    peers: tuple[str, ...] | None = None  # by default, of the target's; None is all of them
    unread_input: int | None = None  # gives only a shape, so its bytes are no part of the floor
    most_cpu_bytes: int | None = None  # on cpu, a case with more input runs only when named
    twins: Mapping[str, str] = field(default_factory=dict)  # likewise; padc's own case is the peer
    conv_blocks: bool = False  # each case without a twin is a `workloads.ConvBlock`
    whole_models: bool = False  # checked and, on cuda, compiled and compared as whole models are
    open_sizes: bool = False  # each case is an `open_sizes.Resized`
    quantised: bool = False  # each case is quantised and run as an ONNX file; only on cpu

    def default_peers(self, offered: Iterable[str]) -> list[str]:
        """Those of a target's peers that run unless others are named."""
        fitting = [peer for peer in offered if peer != CUDNN or self.conv_blocks]
        fitting = [peer for peer in fitting if peer != STATIC or self.open_sizes]
        fitting = [peer for peer in fitting if peer != FREEZE]
        return [peer for peer in fitting if self.peers is None or peer in self.peers]

    def reference(self, module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> Reference:
        return (ModelReference if self.whole_models else Reference)(module, inputs)

    def names(self, target: str) -> list[str]:
        """The cases that run on `target` by default."""
        if target != "cpu":
            return list(self.cases)
        if self.most_cpu_bytes is None:
            return [name for name in self.cases if name not in self.twins]
        with torch.device("meta"):
            sizes = {
                name: sum(x.nbytes for x in make("cpu")[1]) for name, make in self.cases.items()
            }
        return [name for name, size in sizes.items() if size < self.most_cpu_bytes]

    def with_twins(self, names: Sequence[str]) -> list[str]:
        """`names`, with each case that has a twin placed after it."""
        pairs = ((self.twins.get(name, name), name) for name in names)
        return list(dict.fromkeys(name for pair in pairs for name in pair))

    def work(self, module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> tuple[int, int]:
        """The FLOPs of the products, and the bytes of moving each operand and result once."""
        # A model may work out its sizes from the values of its scalar buffers.
        scalars = {name: x.cpu() for name, x in module.named_buffers() if x.dim() == 0}
        on_meta = copy.deepcopy(module).to("meta")
        arguments = tuple(x.to("meta") for x in inputs)
        with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=FLOPS) as counter:
            outputs = torch.func.functional_call(on_meta, scalars, arguments)
        read = [x for number, x in enumerate(inputs) if number != self.unread_input]
        moved = [*read, *module.state_dict().values(), *tree_leaves(outputs)]
        return counter.get_total_flops(), sum(x.nbytes for x in moved)


SUITES = {
    "convs": Suite(workloads.CONVS, conv_blocks=True),
    "other-convs": Suite(OTHER_CONVS, twins=TWINS, conv_blocks=True),
    "backward": Suite(BACKWARD, peers=(TORCH,)),
    "pad-backward": Suite(
        workloads.PAD_BACKWARD, peers=("torch",), unread_input=1, most_cpu_bytes=256_000_000
    ),
    "fills": Suite(workloads.FILLS, peers=("torch",), unread_input=0),
    "models": Suite(NETWORKS | workloads.MODELS),
    "recurrent": Suite(RECURRENT),
    "zoo": Suite(ZOO, peers=(TORCH, "onnxruntime", "openvino", COMPILE), whole_models=True),
    TRAINING: Suite(TRAINED, peers=(TORCH, COMPILE), whole_models=True),
    "bf16": Suite(BF16, peers=(TORCH,), whole_models=True),
    "int8": Suite(INT8, peers=("onnxruntime", "openvino"), quantised=True),
    "open-convs": Suite(OPEN_CONVS, peers=(TORCH, STATIC), open_sizes=True),
    "open-zoo": Suite(OPEN_ZOO, peers=(TORCH, STATIC), whole_models=True, open_sizes=True),
}
