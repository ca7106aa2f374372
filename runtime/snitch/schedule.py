"""A model's launches as a fixed list, which the compiler records in the artifact."""

import json
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from padc.errors import Error

SCHEDULE, VERSION = "padc.snitch.schedule", 1  # its key in the reflection of `main`
# The entry point that returns the library of kernels, and then each constant.
CONSTANTS = "snitch_constants"


class Place(NamedTuple):
    """Bytes of a buffer in main memory."""

    buffer: str
    offset: int
    size: int


class Step(NamedTuple):
    """A launch. Its bindings are `places`, and then so much of L1."""

    kernel: str
    places: list[Place]
    plan_bytes: int


@dataclass
class Schedule:
    """A model as launches. With `host_ops` the cluster cannot run it, and the rest is empty."""

    sizes: dict[str, int] = field(default_factory=dict)  # of each buffer, by name
    steps: list[Step] = field(default_factory=list)
    results: list[Place] = field(default_factory=list)
    host_ops: list[str] = field(default_factory=list)

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)})

    @staticmethod
    def from_json(text: str) -> "Schedule":
        stored = json.loads(text)
        if stored["version"] != VERSION:
            raise Error("the artifact's schedule is from a later padc: compile the model again")
        steps = [
            Step(kernel, [Place(*place) for place in places], plan_bytes)
            for kernel, places, plan_bytes in stored["steps"]
        ]
        results = [Place(*place) for place in stored["results"]]
        return Schedule(stored["sizes"], steps, results, stored["host_ops"])


def input_name(number: int) -> str:
    return f"padc_input_{number}"


def constant_name(number: int) -> str:
    return f"padc_constant_{number}"


def result_name(number: int) -> str:
    return f"padc_result_{number}"
