"""Measuring on torch's current GPU, whose stream a call with torch tensors runs on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from padc.errors import Error
from padc.runtime import Model, tensors
from padc.runtime.cuda import driver
from padc.targets.cuda.local_gpu import multiprocessors

CALLS = 8  # in a sample
# The cycles that the GPU idles while the host queues the calls, which may take longer than they do.
HEAD_START = 2_000_000


class CudaBench:
    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise Error("cannot tune for cuda: this machine has no GPU that torch can use")
        self.device = torch.cuda.get_device_properties(torch.cuda.current_device())
        gpu = driver.gpu(torch.cuda.current_device())
        if need := driver.HOPPER_ISA.unmet_need(gpu):
            raise Error(f"cannot tune for cuda: padc's kernels need {need}")

    def name(self) -> str:
        return f"{self.device.name}, {multiprocessors()} multiprocessors"

    def place(self, inputs: Sequence[np.ndarray]) -> list[list[Any]]:
        """Enough copies that a call finds none of its own in L2, unless they are small."""
        first = [tensors.from_numpy(x).cuda() for x in inputs]
        more = min(2 * self.device.L2_cache_size // sum(x.nbytes for x in inputs), CALLS - 1)
        return [first, *([x.clone() for x in first] for _ in range(more))]

    def agree(self, actual: Any, expected: Any, tolerance: float) -> bool:
        if not actual.is_floating_point():
            return torch.equal(actual, expected)
        kind = torch.float64 if actual.dtype == torch.float64 else torch.float32
        return torch.allclose(actual.to(kind), expected.to(kind), tolerance, tolerance, True)

    def seconds(self, model: Model, copies: Sequence[Sequence[Any]]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(HEAD_START)
        start.record()
        for number in range(CALLS):
            model(*copies[number % len(copies)])
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / CALLS
