"""A recurrence: gates, which are slices of matrix products, and a cell that joins them.

    for step:
      gate[g][row, unit] = sum of state[0][row, c] * weights[g, unit, c]
      state[0], state[1].. = cell(gate.., state.., operand[step]..)
      sequence[step] = state[0]

The cell is elementwise, so only the first state, which is multiplied, passes from unit to unit.
A single step has no loop. Its products may be several, and may multiply any tensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir

from padc.dialects.kernel import STEP

RECURRENCE = "recurrence"  # the kind of kernel
# The kernel's loops. A product after the first adds its number to GATE and to CHANNEL.
ROW, GATE, UNIT, CHANNEL = "p0", "q", "k", "c"


@dataclass(frozen=True)
class Operand:
    """The row-major `base` in `shape`. Each axis is read at its offset plus its loop, if any."""

    base: ir.Value
    shape: tuple[int, ...]
    loops: tuple[str | None, ...]
    offsets: tuple[int, ...]


@dataclass(frozen=True)
class Product:
    factor: Operand  # in a loop, the initial value of the first state
    weights: Operand
    gates: int
    depth: int


@dataclass(frozen=True)
class Gate:
    product: Product
    number: int


@dataclass(frozen=True)
class State:
    """A carried state, as the step before left it."""

    number: int


@dataclass(frozen=True)
class Recurrence:
    steps: int
    rows: int
    units: int
    backwards: bool  # whether the first step is the last along the axis of time
    # For each state, its next value: a fusion expression whose leaves are `inputs` and constants.
    cell: Sequence[Any]
    inputs: Sequence[Gate | Operand | State]
    initial: Sequence[Operand]  # of each state of a loop
    # What it replaces: the last value of each state, the first state's sequence, and the ops.
    lasts: Sequence[ir.Value]
    sequence: ir.Value | None
    ops: Sequence[ir.OpView]  # the last first

    @property
    def products(self) -> list[Product]:
        return list(dict.fromkeys(gate.product for gate in self.inputs if isinstance(gate, Gate)))

    @property
    def extents(self) -> dict[str, int]:
        """Of the loops that the cell runs in."""
        return {STEP: self.steps, ROW: self.rows, UNIT: self.units}
