"""GPU time of calls, from torch's profiler, which sees the kernels of every runtime."""

import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from padc.benchmarks.report import Timing
from padc.errors import Error

ROUNDS = 3
CALLS_PER_ROUND = 7
ROUND_US = 30_000  # a slow runtime makes only the calls that fit, and two at least
MARGIN_S = 0.05  # the profiler drops what its two clocks place outside the session
MARKER = "spin_kernel"  # what torch.cuda._sleep launches
DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")

Call = Callable[[], object]
Event = Mapping[str, Any]
Span = list[Event]  # the device's work in one call, in order of starting


def timings(cases: Sequence[Mapping[str, Call]]) -> list[dict[str, Timing]]:
    """Time each case's runtimes in turns: by the host's clock, then all in one profiler session.

    The device is drained after each call, so no runtime gains from queueing ahead. A marker
    kernel parts the calls, so that only the device's own clock says whose a kernel is.
    """
    schedules = [schedule_of(calls) for calls in cases]
    turns = [calls[name] for calls, schedule in zip(cases, schedules) for name in schedule]
    walls = [wall_us(call) for call in turns]
    spans = split_at_markers(profile(turns))
    if len(spans) != len(turns):
        raise Error(f"the profiler recorded {len(spans)} of {len(turns)} calls")
    samples = zip(walls, spans)
    return [summarize([(name, *next(samples)) for name in schedule]) for schedule in schedules]


def schedule_of(calls: Mapping[str, Call]) -> list[str]:
    """Whose each call is."""
    fitting = {name: int(ROUND_US / wall_us(call)) for name, call in calls.items()}
    counts = {name: min(max(count, 2), CALLS_PER_ROUND) for name, count in fitting.items()}
    return [name for name in calls for _ in range(counts[name])] * ROUNDS


def most_calls(runtimes: int) -> int:
    """How many calls `timings` may make for one case."""
    return (1 + 2 * ROUNDS * CALLS_PER_ROUND) * runtimes


def profile(turns: Sequence[Call]) -> list[Event]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        time.sleep(MARGIN_S)
        for call in turns:
            for step in (mark, call):
                step()
                torch.cuda.synchronize()
        wall_us(mark)
        time.sleep(MARGIN_S)
    return events_of(profiler)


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


def split_at_markers(events: Sequence[Event]) -> list[Span]:
    """The device's work between each marker and the next."""
    work = sorted((e for e in events if e.get("cat") in DEVICE_WORK), key=lambda e: e["ts"])
    spans: list[Span] = [[]]
    for event in work:
        if MARKER in event["name"]:
            spans.append([])
        else:
            spans[-1].append(event)
    return spans[1:-1]


def busy_us(span: Span) -> float:
    """The length of the union of the events: time in which kernels overlap counts once."""
    return sum(own_us(span))


def own_us(span: Span) -> Iterator[float]:
    """How long each event runs past all before it. An early launch only waits until then."""
    end = 0.0
    for event in span:
        start = event["ts"] - span[0]["ts"]
        yield max(0.0, event["dur"] - max(0.0, end - start))
        end = max(end, start + event["dur"])


def summarize(samples: Sequence[tuple[str, float, Span]]) -> dict[str, Timing]:
    """Each runtime's medians, given each call's runtime, wall time and work."""
    result = {}
    for runtime in dict.fromkeys(name for name, _, _ in samples):
        walls, spans = zip(*((wall, span) for name, wall, span in samples if name == runtime))
        if not all(spans):
            raise Error(f"the profiler saw no GPU work in a call of {runtime}")
        kernels: dict[str, list[float]] = defaultdict(([0.0] * len(spans)).copy)
        for number, span in enumerate(spans):
            for event, us in zip(span, own_us(span)):
                kernels[event["name"]][number] += us
        result[runtime] = Timing(
            statistics.median(map(busy_us, spans)),
            statistics.median(walls),
            {kernel: statistics.median(times) for kernel, times in kernels.items()},
        )
    return result
