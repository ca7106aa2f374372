"""What the `costs` suite measured, as text and as JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from padc.benchmarks.report import FORMAT_VERSION

COSTS = "costs"
TITLES = ("cost", "measured", "at most")


@dataclass(frozen=True)
class Cost:
    name: str
    value: float
    unit: str
    limit: float | None = None

    def cells(self) -> tuple[str, str, str]:
        digits = 0 if self.unit == "bytes" else 2
        limit = "-" if self.limit is None else f"{self.limit:.10g} {self.unit}"
        return self.name, f"{self.value:.{digits}f} {self.unit}", limit

    @property
    def over(self) -> bool:
        return self.limit is not None and self.value > self.limit


@dataclass
class CostReport:
    threads: int
    hardware: dict[str, str]
    versions: dict[str, str]
    costs: list[Cost] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)  # by case
    target: str = "cpu"

    def caption(self) -> str:
        gpu = f", for {self.hardware['gpu']}" if "gpu" in self.hardware else ""
        return f"{COSTS} on {self.hardware['cpu']}, {self.threads} thread(s){gpu}"

    def findings(self) -> list[str]:
        over = [f"over its limit: {cost.name}" for cost in self.costs if cost.over]
        failed = [f"{case} failed: {text.splitlines()[0]}" for case, text in self.errors.items()]
        return over + failed or ["every cost is within its limit"]

    def to_json(self) -> str:
        heading = {"format": FORMAT_VERSION, "suite": COSTS}
        return json.dumps(heading | asdict(self), indent=1) + "\n"

    @staticmethod
    def from_fields(stored: dict[str, Any]) -> "CostReport":
        costs = [Cost(**cost) for cost in stored["costs"]]
        threads, hardware, versions = (stored[key] for key in ("threads", "hardware", "versions"))
        return CostReport(threads, hardware, versions, costs, stored["errors"], stored["target"])


def line(cells: Sequence[str]) -> str:
    return "{:44}  {:>14}  {:>14}".format(*cells)
