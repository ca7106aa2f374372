"""GPU time of calls, from torch's profiler, which sees the kernels of every runtime."""

import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from padc.benchmarks.report import Timing
from padc.errors import Error

ROUNDS = 3
CALLS_PER_ROUND = 7
MARGIN_S = 0.05  # the profiler drops what its two clocks place outside the session
MARKER = "spin_kernel"  # what torch.cuda._sleep launches
DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")

Call = Callable[[], object]
Event = Mapping[str, Any]
KernelTimes = dict[str, float]


def timings(calls: Mapping[str, Call]) -> dict[str, Timing]:
    """Time the runtimes in turns: by the host's clock, then again in one profiler session.

    The device is drained after each call, so no runtime gains from queueing ahead. A marker
    kernel parts the calls, so that only the device's own clock says whose a kernel is.
    """
    schedule = [name for _ in range(ROUNDS) for name in calls for _ in range(CALLS_PER_ROUND)]
    walls = [wall_us(calls[name]) for name in schedule]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        time.sleep(MARGIN_S)
        for name in schedule:
            wall_us(mark)
            wall_us(calls[name])
        wall_us(mark)
        time.sleep(MARGIN_S)
    return summarize(schedule, walls, split_at_markers(events_of(profiler)))


def calls_made(runtimes: int) -> int:
    """How many calls `timings` makes in all."""
    return 2 * ROUNDS * CALLS_PER_ROUND * runtimes


def mark() -> None:
    torch.cuda._sleep(1)


def wall_us(call: Call) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - start)


def events_of(profiler: torch.profiler.profile) -> list[Event]:
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(trace))
        events: list[Event] = json.loads(trace.read_bytes())["traceEvents"]
    return events


def split_at_markers(events: Sequence[Event]) -> list[KernelTimes]:
    """The device's work between each marker and the next, as microseconds by kernel name."""
    work = sorted((e for e in events if e.get("cat") in DEVICE_WORK), key=lambda e: e["ts"])
    spans: list[KernelTimes] = [defaultdict(float)]
    for event in work:
        if MARKER in event["name"]:
            spans.append(defaultdict(float))
        else:
            spans[-1][event["name"]] += event["dur"]
    return spans[1:-1]


def summarize(
    schedule: Sequence[str], walls: Sequence[float], spans: Sequence[KernelTimes]
) -> dict[str, Timing]:
    """Each runtime's medians, given whose each call was."""
    if len(spans) != len(schedule):
        raise Error(f"the profiler recorded {len(spans)} of {len(schedule)} calls")
    result = {}
    for runtime in dict.fromkeys(schedule):
        own = [number for number, name in enumerate(schedule) if name == runtime]
        if not all(spans[number] for number in own):
            raise Error(f"the profiler saw no GPU work in a call of {runtime}")
        kernels = dict.fromkeys(kernel for number in own for kernel in spans[number])
        result[runtime] = Timing(
            statistics.median(sum(spans[number].values()) for number in own),
            statistics.median(walls[number] for number in own),
            {k: statistics.median(spans[number].get(k, 0.0) for number in own) for k in kernels},
        )
    return result
