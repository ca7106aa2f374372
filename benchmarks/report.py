"""What a run measured, the figures derived from it, and its JSON form. Times are microseconds."""

import json
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field

from padc.runtime import Kernel

FORMAT_VERSION = 1
PADC, TORCH, FASTEST = "padc", "torch", "fastest"


@dataclass(frozen=True)
class Ceilings:
    """The measured rates of a large matrix product and of a large copy (read plus written)."""

    flops_per_s: float
    bytes_per_s: float


@dataclass(frozen=True)
class Timing:
    """Medians for one call: the time that is compared, and the wall time."""

    us: float
    wall_us: float
    kernels_us: dict[str, float] = field(default_factory=dict)  # on a GPU, by kernel name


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
        except Exception as error:
            self.errors[runtime] = f"{type(error).__name__}: {error}".strip()

    @property
    def failed(self) -> bool:
        return PADC not in self.timings

    def floor_us(self, ceilings: Ceilings) -> float:
        return 1e6 * max(self.flops / ceilings.flops_per_s, self.bytes / ceilings.bytes_per_s)

    def speedup(self, peer: str) -> float | None:
        """How many times faster padc is than `peer`, which may be `FASTEST`."""
        times = [
            timing.us
            for runtime, timing in self.timings.items()
            if runtime != PADC and peer in (runtime, FASTEST)
        ]
        return min(times) / self.timings[PADC].us if times and not self.failed else None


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

    def speedups(self, peer: str) -> list[float]:
        return [speedup for row in self.rows if (speedup := row.speedup(peer))]

    def to_json(self) -> str:
        fields = asdict(self)
        for row, stored in zip(self.rows, fields["rows"]):
            stored["floor_us"] = row.floor_us(self.ceilings)
            stored["speedup"] = {peer: row.speedup(peer) for peer in (TORCH, FASTEST)}
        fields["geomean_speedup"] = {
            peer: statistics.geometric_mean(speedups)
            for peer in (TORCH, FASTEST)
            if (speedups := self.speedups(peer))
        }
        return json.dumps({"format": FORMAT_VERSION, **fields}, indent=1) + "\n"
