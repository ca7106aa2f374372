"""A straight-line program on integers, which works out numbers from the sizes of a call's inputs.

Its operators are those of MLIR's dialect `arith`, with their names and their wrapping.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias

# (CONSTANT, value), (SIZE, input, axis), or else an operator, the bits of its operands and of its
# result, and the numbers of the earlier steps that are those operands.
Step: TypeAlias = Sequence[Any]
CONSTANT, SIZE = "constant", "size"


def floor_divide(a: int, b: int) -> int:
    """Zero divides nothing. A check of the sizes then fails, so any result will do."""
    return a // b if b else 0


def truncating_divide(a: int, b: int) -> int:
    return floor_divide(abs(a), abs(b)) * (1 if (a < 0) == (b < 0) else -1)


def ceil_divide(a: int, b: int) -> int:
    return -floor_divide(-a, b)


def remainder(a: int, b: int) -> int:
    return a - truncating_divide(a, b) * b


SIGNED: dict[str, Callable[..., int]] = {
    **dict.fromkeys(["index_cast", "extsi", "trunci"], int),
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "divsi": truncating_divide,
    "floordivsi": floor_divide,
    "ceildivsi": ceil_divide,
    "remsi": remainder,
    "maxsi": max,
    "minsi": min,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shli": lambda a, b: a << b % 64,
    "shrsi": lambda a, b: a >> b % 64,
    "select": lambda test, then, otherwise: then if test else otherwise,
    "eq": operator.eq,
    "ne": operator.ne,
    **{f"s{name}": getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
}
UNSIGNED: dict[str, Callable[..., int]] = {
    **dict.fromkeys(["index_castui", "extui"], int),
    "divui": floor_divide,
    "ceildivui": ceil_divide,
    "remui": remainder,
    "maxui": max,
    "minui": min,
    "shrui": SIGNED["shrsi"],
    **{f"u{name}": getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
}


@cache
def operation(name: str, operand_bits: int, result_bits: int) -> Callable[..., int]:
    """The operator `name`, on signed numbers."""
    function, half, modulus = (SIGNED | UNSIGNED)[name], 1 << result_bits - 1, 1 << operand_bits

    def signed(*operands: int) -> int:
        return (function(*operands) + half) % (2 * half) - half

    def unsigned(*operands: int) -> int:
        if min(operands) < 0:
            return signed(*[operand % modulus for operand in operands])
        return (function(*operands) + half) % (2 * half) - half

    return signed if name in SIGNED else unsigned


def evaluate(steps: Sequence[Step], shapes: Sequence[Sequence[int]]) -> list[int]:
    """The value of each step, as a signed number, for inputs of these shapes."""
    values: list[int] = []
    for name, *fields in steps:
        if name == SIZE:
            values.append(shapes[fields[0]][fields[1]])
        elif name == CONSTANT:
            values.append(fields[0])
        else:
            operand_bits, result_bits, *numbers = fields
            values.append(operation(name, operand_bits, result_bits)(*[values[n] for n in numbers]))
    return values
