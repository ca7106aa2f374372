"""Costs that must stay small: a compile's time and memory, scratch, and growth with the batch.

Each measurement has a new process, so it finds nothing that another has compiled or allocated.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import TypeVar

import iree.runtime as rt
import torch

import padc
from padc.benchmarks import cpu, machine, wall_time, workers, workloads
from padc.benchmarks.compile_costs import (
    compile_s,
    export_s,
    first_result_s,
    peak_over_weights,
    resident_bytes,
)
from padc.benchmarks.cost_report import Cost, CostReport
from padc.benchmarks.networks import Case
from padc.benchmarks.reference import Reference
from padc.benchmarks.suites import SUITES
from padc.benchmarks.zoo import ZOO
from padc.runtime import artifact, devices
from padc.runtime.signature import MAIN_INTO

CHANNELS = 64
IMAGE_SIZES = (96, 384)
BATCH_IMAGE_SIZE = 384  # past the caches at batch 1 too, so that only the batch differs
REPEATS = 3  # of a compile that is timed on cpu, whose median counts
WEIGHT_BYTES = {"300 MB": 300 * 10**6, "3 GB": 3 * 10**9}
OVER_INDUCTOR = ", over Inductor"

T = TypeVar("T")


def start(threads: int | None, target: str = "cpu") -> CostReport:
    hardware = machine.hardware()
    if target == "cuda":
        if not torch.cuda.is_available():
            raise padc.Error(
                f"the cuda target needs a GPU, and torch {torch.__version__} sees none"
            )
        hardware["gpu"] = torch.cuda.get_device_name()
    return CostReport(cpu.thread_count(threads), hardware, machine.versions(), target=target)


def alone(function: Callable[..., T], *arguments: object, sees_gpu: bool = False) -> T:
    with workers.pool(1, sees_gpu) as pool:
        return pool.submit(workers.run, function, *arguments).result()


def named(suite: str, name: str) -> Case:
    case: Case = workloads.build(SUITES[suite].cases[name], "cpu")
    return case


def nsnet2(frames: int) -> Case:
    case: Case = workloads.build(workloads.nsnet2(1, frames), "cpu")
    return case


def layer(batch: int, size: int) -> Case:
    """A padded 3x3 convolution, whose input is allocated and not yet touched."""
    block, _ = workloads.build(
        workloads.conv(1, CHANNELS, CHANNELS, (1, 1), 3, None, padding=1), "cpu"
    )
    return block, [torch.empty(batch, CHANNELS, size, size, memory_format=torch.channels_last)]


def save(batch: int, size: int, threads: int, folder: str) -> Path:
    path = Path(folder, f"{batch}x{size}.vmfb")
    padc.compile(*layer(batch, size), threads=threads).save(path)
    return path


def scratch_bytes(path: Path) -> int:
    """What a call needs beside its inputs, weights and results."""
    module = rt.VmModule.copy_buffer(devices.instance(), artifact.read(path))
    return int(module.lookup_function(MAIN_INTO).reflection["iree.abi.transients.size.constant"])


def peak_bytes(path: Path, batch: int, size: int, threads: int) -> int:
    """How far the process grows to load the artifact, hold an input, and call it."""
    _, (x,) = layer(batch, size)
    before = resident_bytes("VmRSS")
    padc.load(path, threads)(x.uniform_())
    return resident_bytes("VmHWM") - before


def call_us(paths: dict[int, Path], size: int, threads: int) -> list[float]:
    """The time at each batch, of results that are right in their last sample."""
    torch.set_num_threads(threads)
    calls = {}
    for batch, path in paths.items():
        block, (x,) = layer(batch, size)
        call = calls[str(batch)] = partial(padc.load(path, threads), x.normal_())
        Reference(block, [x[-1:]]).require_match(call()[-1:])
    return list(wall_time.medians_us(calls).values())


def compile_layer(threads: int) -> Iterator[Cost]:
    build = partial(named, "convs", "resnet_3x3")
    seconds = median(alone(compile_s, build, threads) for _ in range(REPEATS))
    yield Cost("compile one layer", seconds, "s", limit=1)


def compile_resnet50(threads: int) -> Iterator[Cost]:
    build = partial(named, "models", "resnet50")

    def measure() -> tuple[float, float, float]:
        with tempfile.TemporaryDirectory() as folder:
            cold = alone(compile_s, build, threads, folder)
            return alone(export_s, build), cold, alone(compile_s, build, threads, folder, 0.99)

    export, cold, again = map(median, zip(*(measure() for _ in range(REPEATS))))
    yield Cost("export and decompose ResNet-50", export, "s")
    yield Cost("compile ResNet-50", cold, "s")
    yield Cost("compile ResNet-50, over its export", cold / export, "x", limit=3.5)
    yield Cost("with new weights", again, "s")
    yield Cost("with new weights, over its export", again / export, "x", limit=2)


def compile_memory(threads: int) -> Iterator[Cost]:
    for name, size in WEIGHT_BYTES.items():
        with tempfile.TemporaryDirectory() as folder:
            ratio = alone(peak_over_weights, size, threads, folder)
        yield Cost(f"peak memory over {name} of weights", ratio, "x", limit=2.5)


def compile_beside_inductor(name: str, threads: int) -> Iterator[Cost]:
    seconds = []
    for by_inductor in (False, True):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            seconds.append(alone(first_result_s, name, by_inductor, folder, sees_gpu=True))
        yield Cost(f"{name}, by {'Inductor' if by_inductor else 'padc'}", seconds[-1], "s")
    yield Cost(f"{name}{OVER_INDUCTOR}", seconds[0] / seconds[1], "x")


def summary(costs: Sequence[Cost]) -> Iterator[Cost]:
    """The rows that follow from all the cases that ran."""
    if ratios := [cost.value for cost in costs if cost.name.endswith(OVER_INDUCTOR)]:
        yield Cost(f"geometric mean of {len(ratios)} model(s)", geometric_mean(ratios), "x", 0.4)


def compile_nsnet2(threads: int) -> Iterator[Cost]:
    seconds = []
    for frames in (100, 1000):
        seconds.append(alone(compile_s, partial(nsnet2, frames), threads))
        yield Cost(f"compile NsNet2, {frames:,} frames", seconds[-1], "s")
    yield Cost("compile NsNet2, 1,000 frames over 100", seconds[1] / seconds[0], "x", limit=2)


def scratch(threads: int) -> Iterator[Cost]:
    with tempfile.TemporaryDirectory() as folder:
        limit = None
        for size in IMAGE_SIZES:
            needed = scratch_bytes(alone(save, 1, size, threads, folder))
            yield Cost(f"scratch of a convolution, {size} x {size}", needed, "bytes", limit)
            limit = needed


def batch(threads: int) -> Iterator[Cost]:
    size = BATCH_IMAGE_SIZE
    with tempfile.TemporaryDirectory() as folder:
        paths = {n: alone(save, n, size, threads, folder) for n in (1, 10)}
        times = [us / 1e3 for us in alone(call_us, paths, size, threads)]
        peaks = [alone(peak_bytes, path, n, size, threads) / 1e6 for n, path in paths.items()]
    for name, (one, ten), unit in (("time", times, "ms"), ("peak memory", peaks, "MB")):
        yield Cost(f"{name}, batch 1", one, unit)
        yield Cost(f"{name}, batch 10", ten, unit)
        yield Cost(f"{name}, batch 10 over 1", ten / one, "x", limit=11)


CASES: dict[str, Callable[[int], Iterator[Cost]]] = {
    case.__name__: case
    for case in (compile_layer, compile_resnet50, compile_nsnet2, compile_memory, scratch, batch)
}
CUDA_CASES: dict[str, Callable[[int], Iterator[Cost]]] = {
    name: partial(compile_beside_inductor, name) for name in ZOO
}
