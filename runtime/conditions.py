"""What a model needs of its inputs' sizes. Its code checks the same, but cannot give numbers."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

# (CONSTANT, value), (SIZE, input, axis), or an operator and the numbers of earlier steps.
Step: TypeAlias = tuple[Any, ...]
CONSTANT, SIZE = "constant", "size"

# By their names in MLIR's dialect `arith`. Each has the relation that holds where it does not.
COMPARISONS: dict[str, tuple[Callable[..., bool], str]] = {
    "eq": (operator.eq, "!="),
    "ne": (operator.ne, "=="),
    "slt": (operator.lt, ">="),
    "sle": (operator.le, ">"),
    "sgt": (operator.gt, "<="),
    "sge": (operator.ge, "<"),
}


def floor_divide(a: int, b: int) -> int:
    return a // b if b else 0


def truncating_divide(a: int, b: int) -> int:
    return floor_divide(abs(a), abs(b)) * (1 if (a < 0) == (b < 0) else -1)


OPERATORS: dict[str, Callable[..., Any]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "floordivsi": floor_divide,
    "divsi": truncating_divide,
    "maxsi": max,
    "minsi": min,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "select": lambda test, then, otherwise: then if test else otherwise,
    **{name: holds for name, (holds, _) in COMPARISONS.items()},
}


@dataclass(frozen=True)
class Condition:
    """It holds if its last step is true. `need` says who needs what."""

    need: str
    steps: tuple[Step, ...]

    def violation(self, shapes: Sequence[Sequence[int]]) -> str | None:
        """What is wrong with inputs of these shapes, if anything."""
        values: list[int] = []
        for name, *operands in self.steps:
            if name == SIZE:
                values.append(shapes[operands[0]][operands[1]])
            elif name == CONSTANT:
                values.append(operands[0])
            else:
                values.append(OPERATORS[name](*(values[number] for number in operands)))
        if values[-1]:
            return None
        if name not in COMPARISONS:
            return self.need
        left, right = (values[number] for number in operands)
        return f"{self.need}, but {left} {COMPARISONS[name][1]} {right}"
