"""All that a call with open sizes does, with each number as a function of the inputs' sizes.

For given sizes it yields a list of commands, as a model of static sizes has one.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from padc.errors import Error
from padc.runtime import commands, integers
from padc.runtime.commands import Command, Place

PLAN = "padc.plan"  # its key in the `iree.reflection` of `main`
VERSION = 1
STEP = "step"  # In a template, {STEP: n} stands for the value of step n.


@dataclass(frozen=True)
class Call:
    """Its buffers are the inputs, then those that it `allocates`, then the constants."""

    commands: list[Command]
    allocates: list[tuple[int, bool]]  # the bytes of each, and whether it outlives the call
    # With their shapes in the order of memory, or None for an input that is returned as it is.
    results: list[tuple[Place, list[int] | None]]
    checks: list[tuple[int, str]]  # each condition, and what is wrong if it is zero


@dataclass(frozen=True)
class Plan:
    steps: Sequence[integers.Step]
    template: str  # the JSON of a `Call`

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, "steps": self.steps, "template": self.template})

    @staticmethod
    def from_json(text: str) -> "Plan | None":
        """None for a later version. The artifact then runs through IREE."""
        stored = json.loads(text)
        return Plan(stored["steps"], stored["template"]) if stored["version"] == VERSION else None

    @staticmethod
    def of(main: Any) -> "Plan | None":
        """That of an artifact's function `main`, if it has one."""
        return Plan.from_json(main.reflection[PLAN]) if PLAN in main.reflection else None

    def call_for(self, shapes: Sequence[Sequence[int]]) -> Call:
        """The call for inputs of these shapes, in the order of memory, if the model takes them."""
        values = integers.evaluate(self.steps, shapes)

        def filled_in(fields: dict[str, Any]) -> Any:
            return values[fields[STEP]] if STEP in fields else fields

        fields = json.loads(self.template, object_hook=filled_in)
        call = Call(**fields | {"commands": commands.from_fields(fields["commands"])})
        for holds, fault in call.checks:
            if not holds:
                raise Error(f"the model failed: {fault}")
        return call
