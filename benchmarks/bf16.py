"""The zoo in bf16, on any target."""

from functools import partial

import torch

from padc.benchmarks.networks import Case, Factory
from padc.benchmarks.zoo import ZOO


def in_bf16(factory: Factory, device: str) -> Case:
    module, inputs = factory(device)
    return module.to(torch.bfloat16), [x.to(torch.bfloat16) for x in inputs]


BF16 = {name: partial(in_bf16, case) for name, case in ZOO.items() if "batch_1" not in name}
