"""What a model needs of its inputs' sizes. Its code checks the same, but cannot give numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

from padc.runtime import integers

# For each comparison, the relation that holds where it does not.
NEGATED = {"eq": "!=", "ne": "==", "slt": ">=", "sle": ">", "sgt": "<=", "sge": "<"}


@dataclass(frozen=True)
class Condition:
    """It holds if its last step is true. `need` says who needs what."""

    need: str
    steps: tuple[integers.Step, ...]

    def violation(self, shapes: Sequence[Sequence[int]]) -> str | None:
        """What is wrong with inputs of these shapes, if anything."""
        values = integers.evaluate(self.steps, shapes)
        if values[-1]:
            return None
        name, *fields = self.steps[-1]
        if name not in NEGATED:
            return self.need
        left, right = (values[number] for number in fields[-2:])
        return f"{self.need}, but {left} {NEGATED[name]} {right}"
