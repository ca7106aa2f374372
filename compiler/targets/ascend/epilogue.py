"""An epilogue as vector ops. Each takes whole tiles, and leaves its result in a temporary."""

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field

from iree.compiler import ir

from padc.dialects.diagnostics import IRError
from padc.passes.support import edit
from padc.targets.ascend import arithmetic, hivm

# The operands that each instruction takes as scalars. Any other scalar is broadcast first.
SCALAR_OPERANDS = {"vadd": [1], "vmul": [1], "vmax": [1], "vmin": [1], "vcmp": [1], "vsel": [1, 2]}


@dataclass(frozen=True)
class Step:
    """One instruction. Temporaries go by their numbers."""

    op: ir.OpView
    name: str
    operands: Sequence[ir.Value]
    splats: dict[int, int]  # for each scalar operand that must be broadcast, its temporary
    result: int | None  # None is the tile of the output


@dataclass
class Schedule:
    """The instructions of a body, and the fewest temporaries that serve them."""

    steps: list[Step] = field(default_factory=list)
    temporaries: list[ir.Type] = field(default_factory=list)

    @staticmethod
    def of(body: ir.Block, tiles: Container[ir.Value]) -> "Schedule":
        """`tiles` are the arguments of `body` that are no scalars."""
        schedule, free = Schedule(), list[int]()
        ops = arithmetic.computing_ops(body)
        uses_left = Counter(value for op in ops for value in op.operands)
        held: dict[ir.Value, int | None] = {}

        def take(element: ir.Type) -> int:
            for number in free:
                if schedule.temporaries[number] == element:
                    free.remove(number)
                    return number
            schedule.temporaries.append(element)
            return len(schedule.temporaries) - 1

        for op in ops:
            if (name := arithmetic.instruction(op)) is None:
                raise IRError(op, "is no instruction of ascend: run --legalize-for-ascend first")
            operands = list(op.operands)[: 1 if name == "vnot" else None]
            splats = {
                position: take(value.type)
                for position, value in enumerate(operands)
                if value not in tiles
                and value not in held
                and position not in SCALAR_OPERANDS.get(name, ())
            }
            held[op.result] = None if op.result == edit.yielded(body) else take(op.result.type)
            schedule.steps.append(Step(op, name, operands, splats, held[op.result]))
            free += splats.values()
            for value in operands:
                uses_left[value] -= 1
                if not uses_left[value] and (number := held.get(value)) is not None:
                    free.append(number)
        return schedule


def emit(
    body: ir.Block,
    inputs: Mapping[ir.Value, ir.Value],
    output: ir.Value,
    allocate: Callable[[ir.Type], ir.Value],
    captured: Callable[[ir.Value], ir.Value],
) -> None:
    """Compute the flat tile `output` from `inputs`: a flat tile or a scalar for each argument.

    `allocate` gives a flat tile, and `captured` what a scalar from outside the body has become.
    """
    values = dict(inputs)
    tiles = [
        argument for argument, value in values.items() if isinstance(value.type, ir.MemRefType)
    ]
    schedule = Schedule.of(body, tiles)
    temporaries = list(map(allocate, schedule.temporaries))

    def lowered(value: ir.Value) -> ir.Value:
        if value in values:
            return values[value]
        return value.owner.clone().result if edit.is_constant(value) else captured(value)

    for step in schedule.steps:
        operands = list(map(lowered, step.operands))
        for position, number in step.splats.items():
            hivm.broadcast(operands[position], temporaries[number])
            operands[position] = temporaries[number]
        result = values[step.op.result] = (
            output if step.result is None else temporaries[step.result]
        )
        if step.name == "vcmp":
            hivm.compare(str(arithmetic.comparison(step.op)), operands, result)
        else:
            hivm.elementwise(step.name, operands, result)
    if (yielded := lowered(edit.yielded(body))) != output:
        hivm.broadcast(yielded, output)
