"""All that a call does where that depends on the data: a plan with loads and branches.

It is a graph of *segments*. Each works out some numbers, runs a list of commands, and then says
which segment comes next. Every number is a step, as in a plan, and so is every address.
"""

import json
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from padc.runtime import integers
from padc.runtime.plan import STEP

PROGRAM = "padc.program"  # its key in the `iree.reflection` of `main`
VERSION = 1

# The steps that it has beyond those of `integers`:
# (BUFFER, n): the address of an input, or of a constant, which come after those.
# (GIVEN, name): a value that the end of an earlier segment sets.
# (CHECK, condition, fault): the call fails unless the condition holds.
# (ALLOCATE, name, size, start, end, start, end..): an address clear of these live allocations.
BUFFER, GIVEN, CHECK, ALLOCATE = "buffer", "given", "check", "allocate"

# How a segment ends. An edge is a segment, the steps that it is given, and their values.
# (LOAD, address, bytes, step): reads an integer for that step, and goes on to the next segment.
# (BRANCH, condition, edge, edge): takes the first edge if the condition holds.
# (RETURN, result..): each is an address, and a shape in the order of memory or an input's number.
LOAD, BRANCH, RETURN = "load", "branch", "return"

# The operators on floats, each of which is held as its bits.
FLOAT: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["sitofp", "fptosi", "extf", "truncf"], np.asarray),
    "addf": np.add,
    "subf": np.subtract,
    "mulf": np.multiply,
    "divf": np.divide,
    "ceil": np.ceil,
    "floor": np.floor,
    "negf": np.negative,
    "absf": np.abs,
    "maximumf": np.maximum,
    "minimumf": np.minimum,
}
# The predicates of `arith.cmpf`, after this prefix. An unordered one holds where there is a NaN.
COMPARE = "cmpf."
PREDICATES = [order + name for order in "ou" for name in ("eq", "ne", "lt", "le", "gt", "ge")]


class Ref(int):
    """Stands for the value of the step of this number."""


@dataclass(frozen=True)
class Segment:
    stop: int  # Its steps are those from the `stop` of the one before.
    commands: list[Any]  # as `commands.to_fields` lists them. A buffer is given by its address.
    end: Sequence[Any]


@dataclass(frozen=True)
class HostProgram:
    steps: Sequence[integers.Step]
    segments: Sequence[Segment]

    def to_json(self, step_of: Callable[[Any], int]) -> str:
        """`step_of` gives the step for each number in the segments that is not known yet."""
        fields = {"version": VERSION, "steps": self.steps, "segments": [*map(vars, self.segments)]}
        return json.dumps(fields, default=lambda number: {STEP: step_of(number)})

    @staticmethod
    def of(main: Any) -> "HostProgram | None":
        """That of an artifact's function `main`, unless it has none or one of a later version."""
        if PROGRAM not in main.reflection:
            return None
        text = main.reflection[PROGRAM]
        stored = json.loads(text, object_hook=lambda x: Ref(x[STEP]) if STEP in x else x)
        if stored["version"] != VERSION:
            return None
        return HostProgram(stored["steps"], [Segment(**fields) for fields in stored["segments"]])


@cache
def operation(name: str, operand_bits: int, result_bits: int) -> Callable[..., int]:
    if name.startswith(COMPARE):
        return partial(compare, name.removeprefix(COMPARE), operand_bits // 8)
    if name not in FLOAT:
        return integers.operation(name, operand_bits, result_bits)
    given, wanted = operand_bits // 8, result_bits // 8
    source, target = "i" if name == "sitofp" else "f", "i" if name == "fptosi" else "f"

    def on_bits(*operands: int) -> int:
        with np.errstate(all="ignore"):
            result = FLOAT[name](*np.array(operands, f"i{given}").view(f"{source}{given}"))
            return int(result.astype(f"{target}{wanted}").view(f"i{wanted}"))

    return on_bits


def compare(predicate: str, size: int, *operands: int) -> int:
    """True is -1."""
    pair = np.array(operands, f"i{size}").view(f"f{size}")
    is_unordered = np.isnan(pair).any()
    return -int(predicate[0] == "u" if is_unordered else getattr(operator, predicate[1:])(*pair))
