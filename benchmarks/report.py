"""What a run measured, the figures derived from it, and its JSON form. Times are microseconds."""

import json
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from padc.runtime import Kernel

FORMAT_VERSION = 1
PADC, TORCH, FASTEST, TWIN = "padc", "torch", "fastest", "twin"
COMPILE = "torch.compile"
TRAINING = "training"  # the suite of training steps, whose timings have a first step and a peak
STATIC = "static"  # padc itself, compiled for the sizes of the call
CUDNN = "cudnn"  # A case's convolution alone. It does less work, so it is never `FASTEST`.
FREEZE = "freeze"  # padc itself, through `torch.compile` with frozen weights; never `FASTEST`


def missing(error: ModuleNotFoundError) -> str:
    return f"{error.name} is missing: install padc with its 'bench' extra"


@dataclass(frozen=True)
class Ceilings:
    """The measured rates of a large matrix product and of a large copy (read plus written)."""

    flops_per_s: float
    bytes_per_s: float


@dataclass(frozen=True)
class Timing:
    """Medians for one call: on a GPU the kernels' time, or else the wall time; and the latter."""

    us: float
    wall_us: float
    kernels_us: dict[str, float] = field(default_factory=dict)  # on a GPU, by kernel name
    first_s: float | None = None  # of a training step: the first one, with its compiles
    peak_bytes: int | None = None  # of a training step

    @property
    def beyond_us(self) -> float:
        """The wall time in which none of the call's kernels runs."""
        return self.wall_us - self.us


@dataclass
class Row:
    """One case. Each runtime ends with a timing or an error."""

    name: str
    flops: int = 0
    bytes: int = 0
    kernels: list[Kernel] = field(default_factory=list)
    timings: dict[str, Timing] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def attempt(self, runtime: str) -> Iterator[None]:
        """Record a failure of `runtime`, so that the others and the later cases still run."""
        try:
            yield
        except ModuleNotFoundError as error:
            self.errors[runtime] = missing(error)
        except Exception as error:
            self.errors[runtime] = f"{type(error).__name__}: {error}".strip()

    @property
    def failed(self) -> bool:
        return PADC not in self.timings

    def floor_us(self, ceilings: Ceilings) -> float:
        return 1e6 * max(self.flops / ceilings.flops_per_s, self.bytes / ceilings.bytes_per_s)

    def rate(self, amount: int) -> float | None:
        """padc's FLOPs or bytes a second."""
        return 1e6 * amount / self.timings[PADC].us if amount and not self.failed else None

    def speedup(self, peer: str, wall: bool = False) -> float | None:
        """How many times faster padc is than `peer`, which may be `FASTEST` or `TWIN`."""
        times = {name: t.wall_us if wall else t.us for name, t in self.timings.items()}
        rivals = times.keys() - {PADC, TWIN, CUDNN, FREEZE}
        peers = rivals if peer == FASTEST else times.keys() & {peer}
        return min(times[p] for p in peers) / times[PADC] if peers and not self.failed else None

    @staticmethod
    def from_fields(stored: dict[str, Any]) -> "Row":
        kernels = [Kernel(**kernel) for kernel in stored["kernels"]]
        timings = {runtime: Timing(**timing) for runtime, timing in stored["timings"].items()}
        name, flops, size, errors = (stored[key] for key in ("name", "flops", "bytes", "errors"))
        return Row(name, flops, size, kernels, timings, errors)


@dataclass
class Report:
    suite: str
    target: str
    threads: int | None
    peers: list[str]
    hardware: dict[str, str]
    versions: dict[str, str]
    ceilings: Ceilings
    rows: list[Row] = field(default_factory=list)
    by_wall_time: bool = False  # on a GPU, whether wall times are compared, and not kernel times

    def add(self, row: Row, twin: str | None = None) -> None:
        """Append `row`. Its peer is padc's time for the earlier row `twin`, if it has one."""
        for earlier in self.rows:
            if earlier.name == twin and not earlier.failed:
                row.timings[TWIN] = earlier.timings[PADC]
        self.rows.append(row)

    def speedup(self, row: Row, peer: str) -> float | None:
        return row.speedup(peer, self.by_wall_time)

    def speedups(self, peer: str) -> dict[str, float]:
        return {row.name: speedup for row in self.rows if (speedup := self.speedup(row, peer))}

    def to_json(self) -> str:
        fields = asdict(self)
        peers = [TORCH, FASTEST, CUDNN] if CUDNN in self.peers else [TORCH, FASTEST]
        for row, stored in zip(self.rows, fields["rows"]):
            stored["floor_us"] = row.floor_us(self.ceilings)
            stored["speedup"] = {peer: self.speedup(row, peer) for peer in peers}
        fields["geomean_speedup"] = {
            peer: statistics.geometric_mean(speedups.values())
            for peer in peers
            if (speedups := self.speedups(peer))
        }
        return json.dumps({"format": FORMAT_VERSION, **fields}, indent=1) + "\n"

    @staticmethod
    def from_fields(stored: dict[str, Any]) -> "Report":
        keys = ("suite", "target", "threads", "peers", "hardware", "versions")
        return Report(
            **{key: stored[key] for key in keys},
            ceilings=Ceilings(**stored["ceilings"]),
            rows=[Row.from_fields(row) for row in stored["rows"]],
            by_wall_time=stored.get("by_wall_time", False),
        )
