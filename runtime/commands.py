"""All that a call of `main_into` does, as a list that a queue can run without IREE's host code."""

import json
from collections.abc import Sequence
from ctypes import c_void_p
from dataclasses import asdict, dataclass
from typing import Any

# The key of the list in the `iree.reflection` of `main_into`.
COMMANDS = "padc.commands"
# The entry point that returns the buffers which IREE filled when it loaded the model.
MAIN_CONSTANTS = "main_constants"
# A comment in the PTX of a kernel whose blocks wait for each other, and so must all be resident.
# Such a kernel also works on a grid of fewer blocks than it asks for.
COOPERATIVE = "// padc.cooperative"
# The instruction of a kernel that may start early: it waits there for the kernel before it.
WAITS_FOR_PREDECESSOR = "griddepcontrol.wait"
# A comment in such a kernel, with the size of its last binding, which it writes before it waits.
EARLY_BYTES = "// padc.early_bytes"

# A buffer and a byte offset. The buffers are the arguments of `main_into`, then the constants.
Place = tuple[int, int]


@dataclass(frozen=True)
class Launch:
    """A launch of a kernel, which takes its bindings' addresses and its 32-bit `numbers`."""

    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    l1_bytes: int
    places: list[Place]
    numbers: list[int]


@dataclass(frozen=True)
class Fill:
    places: list[Place]  # the target
    bits: int
    pattern: int
    count: int


@dataclass(frozen=True)
class Copy:
    places: list[Place]  # the target, then the source
    size: int


Command = Launch | Fill | Copy
KINDS: dict[str, Any] = {"launch": Launch, "fill": Fill, "copy": Copy}


def to_json(commands: list[Command]) -> str:
    return json.dumps(to_fields(commands))


def from_json(text: str) -> list[Command]:
    return from_fields(json.loads(text))


def to_fields(commands: list[Command]) -> list[Any]:
    return [[type(command).__name__.lower(), asdict(command)] for command in commands]


def from_fields(listed: list[Any]) -> list[Command]:
    return [KINDS[kind](**fields) for kind, fields in listed]


class Addresses:
    """The address of every place that the commands name, in one array that each call updates."""

    def __init__(self, commands: Sequence[Command], constants: Sequence[int]) -> None:
        places = [place for command in commands for place in command.places]
        self.array, self.constants = (c_void_p * len(places))(), list(constants)
        pointers = (c_void_p.from_buffer(self.array, 8 * number) for number in range(len(places)))
        # The pointers of each command, which lie one after the other.
        self.pointers = [[next(pointers) for _ in command.places] for command in commands]
        self.starts = [0] * (1 + max((buffer for buffer, _ in places), default=0))
        self.uses: list[list[tuple[int, int]]] = [[] for _ in self.starts]
        for number, (buffer, offset) in enumerate(places):
            self.uses[buffer].append((number, offset))

    def update(self, arguments: list[int]) -> None:
        starts = arguments + self.constants
        if starts != self.starts:
            lasts, self.starts = self.starts, [0] * len(starts)  # in case of an interrupt
            for start, last, uses in zip(starts, lasts, self.uses):
                if start != last:
                    for number, offset in uses:
                        self.array[number] = start + offset
            self.starts = starts
