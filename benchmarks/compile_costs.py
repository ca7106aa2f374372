"""What a compile costs in time and in memory. Each function here runs in a new process."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch

import padc
from padc import cache
from padc.benchmarks import workloads
from padc.benchmarks.networks import Case
from padc.benchmarks.reference import ModelReference, Reference
from padc.benchmarks.zoo import ZOO

WIDTH = 2048  # of each layer of the model whose peak memory is measured
SAMPLE_SECONDS = 0.02
# The folders in which Inductor, Triton and NVIDIA's driver keep what they have compiled.
PEER_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


def compile_s(
    build: Callable[[], Case], threads: int, folder: str = "off", scale: float = 1.0
) -> float:
    """With the cache in `folder`, and each parameter multiplied by `scale`."""
    os.environ[cache.FOLDER_VARIABLE] = folder
    module, inputs = build()
    for parameter in module.parameters():
        parameter.data *= scale
    start = time.perf_counter()
    model = padc.compile(module, inputs, threads=threads)
    seconds = time.perf_counter() - start
    Reference(module, inputs).require_match(model(*inputs))
    return seconds


def export_s(build: Callable[[], Case]) -> float:
    """The time of `torch.export` and `run_decompositions` alone."""
    module, inputs = build()
    start = time.perf_counter()
    with torch.no_grad():
        torch.export.export(module, tuple(inputs)).run_decompositions()
    return time.perf_counter() - start


def caches_in(folder: str) -> dict[str, str]:
    """The environment that puts padc's cache and those of its peers in `folder`."""
    return {name: os.path.join(folder, name) for name in (cache.FOLDER_VARIABLE, *PEER_CACHES)}


def first_result_s(name: str, by_inductor: bool, folder: str) -> float:
    """From a zoo model on the GPU to its first result, with every cache in the empty `folder`.

    Inductor compiles during the first call, and the driver assembles padc's PTX during it.
    """
    os.environ.update(caches_in(folder))
    module, inputs = workloads.build(ZOO[name], "cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    with torch.no_grad():
        if by_inductor:
            result = torch.compile(module, dynamic=False)(*inputs)
        else:
            result = padc.compile(module, inputs, target="cuda")(*inputs)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    torch.backends.cudnn.allow_tf32 = False
    ModelReference(module, inputs).require_match(result)
    return seconds


def peak_over_weights(weight_bytes: int, threads: int, folder: str) -> float:
    """How far memory grows to build a model, compile it and call it, over the size of its weights.

    The processes that the compile starts count too.
    """
    os.environ[cache.FOLDER_VARIABLE] = folder
    before, peak, done = resident_bytes("VmRSS"), 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(SAMPLE_SECONDS):
            peak = max(peak, resident_bytes("VmRSS") + descendants_bytes(os.getpid()))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        count = round(weight_bytes / (4 * WIDTH**2))
        layers = [torch.nn.Linear(WIDTH, WIDTH) for _ in range(count)]
        module = torch.nn.Sequential(*(part for x in layers for part in (x, torch.nn.Tanh())))
        x = torch.randn(8, WIDTH)
        result = padc.compile(module.eval(), [x], threads=threads)(x)
    finally:
        done.set()
        watcher.join()
    growth = max(peak, resident_bytes("VmHWM")) - before
    Reference(module, [x]).require_match(result)
    return growth / sum(parameter.nbytes for parameter in module.parameters())


def resident_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    if not found:
        raise padc.Error(f"this system does not report a process's {field}")
    return 1024 * int(found[1])


def descendants_bytes(process: int) -> int:
    """The memory of the processes below `process`, less what they map from files."""
    total = 0
    with contextlib.suppress(OSError):  # A process has just ended.
        for listing in Path(f"/proc/{process}/task").glob("*/children"):
            for child in listing.read_text().split():
                # Until it runs its own program, a child reports its parent's memory.
                if read_proc(child, "cmdline") != read_proc("self", "cmdline"):
                    shares = re.findall(r"Pss_Anon:\s*(\d+)", read_proc(child, "smaps_rollup"))
                    total += 1024 * sum(map(int, shares)) + descendants_bytes(int(child))
    return total


def read_proc(process: str, name: str) -> str:
    return Path("/proc", process, name).read_text()
