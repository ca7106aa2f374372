"""Costs that must stay small on the cpu: compile time, scratch, and growth with the batch.

Each measurement has a new process, so it finds nothing that another has compiled or allocated.
"""

import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

import iree.runtime as rt
import torch

import padc
from padc import cache
from padc.benchmarks import cpu, machine, wall_time, workers, workloads
from padc.benchmarks.cost_report import Cost, CostReport
from padc.benchmarks.networks import Case
from padc.benchmarks.reference import Reference
from padc.benchmarks.suites import SUITES
from padc.runtime import artifact, devices
from padc.runtime.signature import MAIN_INTO

CHANNELS = 64
IMAGE_SIZES = (96, 384)
BATCH_IMAGE_SIZE = 384  # past the caches at batch 1 too, so that only the batch differs

T = TypeVar("T")


def start(threads: int | None) -> CostReport:
    return CostReport(cpu.thread_count(threads), machine.hardware(), machine.versions())


def alone(function: Callable[..., T], *arguments: object) -> T:
    with workers.pool(1) as pool:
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


def compile_s(build: Callable[[], Case], threads: int) -> float:
    os.environ[cache.FOLDER_VARIABLE] = "off"
    module, inputs = build()
    start = time.perf_counter()
    padc.compile(module, inputs, threads=threads)
    return time.perf_counter() - start


def save(batch: int, size: int, threads: int, folder: str) -> Path:
    path = Path(folder, f"{batch}x{size}.vmfb")
    padc.compile(*layer(batch, size), threads=threads).save(path)
    return path


def scratch_bytes(path: Path) -> int:
    """What a call needs beside its inputs, weights and results."""
    module = rt.VmModule.copy_buffer(devices.instance(), artifact.read(path))
    return int(module.lookup_function(MAIN_INTO).reflection["iree.abi.transients.size.constant"])


def resident_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    if not found:
        raise padc.Error(f"this system does not report a process's {field}")
    return 1024 * int(found[1])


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
    seconds = alone(compile_s, partial(named, "convs", "resnet_3x3"), threads)
    yield Cost("compile one layer", seconds, "s", limit=2)


def compile_resnet50(threads: int) -> Iterator[Cost]:
    seconds = alone(compile_s, partial(named, "models", "resnet50"), threads)
    yield Cost("compile ResNet-50", seconds, "s", limit=60)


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
    for case in (compile_layer, compile_resnet50, compile_nsnet2, scratch, batch)
}
