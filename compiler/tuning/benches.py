"""The devices that the tuner measures on."""

import os
import time
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from padc.errors import Error
from padc.options import Options
from padc.runtime import Model, arrays
from padc.support import check
from padc.targets.cpu import machine


class Bench(Protocol):
    def name(self) -> str:
        """All about the device that may change which tiling wins."""

    def place(self, inputs: Sequence[np.ndarray]) -> list[list[Any]]:
        """One or more copies of `inputs` on the device, for calls to take in turn."""

    def agree(self, actual: Any, expected: Any, tolerance: float) -> bool:
        """Whether two results do. NaN equals NaN."""

    def seconds(self, model: Model, copies: Sequence[Sequence[Any]]) -> float:
        """The time of a call, from a few milliseconds of them."""


def open_bench(options: Options) -> Bench:
    """Raises an `Error` if this machine cannot run what `options` compile for."""
    if options.target == "cpu":
        return CpuBench(options)
    if options.target != "cuda":
        raise Error(f"cannot tune for {options.target}: the tuner times on cpu and cuda")
    try:
        from padc.tuning.cuda_bench import CudaBench
    except ModuleNotFoundError as error:
        raise Error(f"tuning for cuda needs {error.name}: install padc[torch]") from error
    return CudaBench()


class CpuBench:
    SAMPLE_SECONDS = 0.005

    def __init__(self, options: Options) -> None:
        machine.needs(options.cpu).require(f"cannot tune here: code for {options.cpu}")
        self.options = options

    def name(self) -> str:
        host, wanted = machine.processor(), machine.processor(self.options.cpu)
        threads = self.options.threads or f"all {os.cpu_count()}"
        return f"{wanted.name} code on {host.name}, {threads} thread(s)"

    def place(self, inputs: Sequence[np.ndarray]) -> list[list[Any]]:
        return [[arrays.dense(x) for x in inputs]]

    def agree(self, actual: Any, expected: Any, tolerance: float) -> bool:
        return not check.compare([actual], [expected], "the default", tolerance).wrong

    def seconds(self, model: Model, copies: Sequence[Sequence[Any]]) -> float:
        """Of the quickest call: whatever else the machine does can only slow one down."""
        moments = [time.perf_counter()]
        while len(moments) == 1 or moments[-1] - moments[0] < self.SAMPLE_SECONDS:
            model(*copies[0])
            moments.append(time.perf_counter())
        return float(np.diff(moments).min())
