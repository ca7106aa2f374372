"""What a call did on the cluster, in estimated cycles, and the same as a Chrome trace."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from padc.errors import Error
from padc.runtime.snitch.hardware import COMPUTE_CORES, CORES

# A track is a core, a compute core's FPU, or one of these.
DMA_ENGINE, KERNELS, FIRST_FPU = CORES, CORES + 1, CORES + 2
TRACKS = [
    *(f"core {core}" for core in range(COMPUTE_CORES)),
    *("DMA core", "DMA engine", "kernels"),
    *(f"FPU {core}" for core in range(COMPUTE_CORES)),
]


@dataclass(frozen=True, slots=True)
class Span:
    track: int
    name: str
    start: int
    end: int


@dataclass(frozen=True)
class Launch:
    """One run of a kernel. Its spans count from its own start."""

    kernel: str
    cycles: int
    spans: Sequence[Span]


@dataclass(frozen=True)
class Estimate:
    """The launches of one call, back to back: the host's time is not counted."""

    HEADING: ClassVar[str] = "estimate: {:,} cycles on the simulated cluster"

    launches: Sequence[Launch]

    @property
    def cycles(self) -> int:
        return sum(launch.cycles for launch in self.launches)

    def __str__(self) -> str:
        lines = [f"  {launch.cycles:>11,}  {launch.kernel}" for launch in self.launches]
        return "\n".join([self.HEADING.format(self.cycles), *lines])

    def events(self) -> Iterator[dict[str, object]]:
        for track, name in enumerate(TRACKS):
            yield {"ph": "M", "name": "thread_name", "pid": 0, "tid": track, "args": {"name": name}}
        now = 0
        for launch in self.launches:
            for span in [Span(KERNELS, launch.kernel, 0, launch.cycles), *launch.spans]:
                times = {"ts": now + span.start, "dur": span.end - span.start}
                yield {"ph": "X", "name": span.name, "pid": 0, "tid": span.track, **times}
            now += launch.cycles

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a file for Perfetto or chrome://tracing, where a cycle shows as a microsecond."""
        trace = {"traceEvents": list(self.events()), "otherData": {"unit": "estimated cycles"}}
        try:
            Path(path).write_text(json.dumps(trace), encoding="utf-8")
        except OSError as error:
            raise Error(f"cannot write {path}: {error.strerror}") from error


class Measurement(Estimate):
    """The launches of one run on RTL, by the cluster's own clock. They have no spans."""

    HEADING = "measured: {:,} cycles on RTL"
