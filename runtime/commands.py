"""All that a call of `main_into` does on a GPU, as a list that can be queued on any stream."""

import json
from dataclasses import asdict, dataclass
from typing import Any

# The key of the list in the `iree.reflection` of `main_into`.
COMMANDS = "padc.commands"
# The entry point that returns the buffers which IREE filled when it loaded the model.
MAIN_CONSTANTS = "main_constants"

# A buffer and a byte offset. The buffers are the arguments of `main_into`, then the constants.
Place = tuple[int, int]


@dataclass(frozen=True)
class Launch:
    """The kernel's parameters are the addresses of its bindings, then its 32-bit `numbers`."""

    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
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
    return json.dumps([[type(command).__name__.lower(), asdict(command)] for command in commands])


def from_json(text: str) -> list[Command]:
    return [KINDS[kind](**fields) for kind, fields in json.loads(text)]
