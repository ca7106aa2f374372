"""Runs a host program: its numbers on the host, and its commands through a device's queues."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import add, itemgetter
from typing import Any, Protocol

from padc.errors import Error
from padc.runtime import commands, host_program, integers
from padc.runtime.arena import Arena
from padc.runtime.commands import Command
from padc.runtime.host_program import ALLOCATE, BRANCH, BUFFER, CHECK, GIVEN, LOAD, HostProgram, Ref

Values = list[int]
Getter = Callable[[Values], Sequence[int]]
Buffer = tuple[int, Sequence[int]]  # an address, and a shape in the order of memory


class Queue(Protocol):
    """The commands of a segment."""

    def run_with(self, values: Values) -> None: ...


def unplaced(command: Command) -> Command:
    """`command` as a queue prepares it. `address_getter` gives its places at each run."""
    return replace(command, places=[(0, 0)] * len(command.places))


def address_getter(
    listed: Sequence[Command], getter: Callable[[Sequence[int]], Getter]
) -> Callable[[Values], list[Any]]:
    """What gives the address of each place of the `listed` commands, in order."""
    places = [place for command in listed for place in command.places]
    buffers, offsets = (getter([place[n] for place in places]) for n in (0, 1))
    return lambda values: list(map(add, buffers(values), offsets(values)))


class Interpreter:
    """It serves one call at a time. `fetch` gives so many bytes from an address of the device."""

    def __init__(
        self,
        program: HostProgram,
        arena: Arena,
        queue_of: Callable[[list[Command], Callable[[Sequence[int]], Getter]], Queue],
        fetch: Callable[[int, int], bytes],
    ) -> None:
        self.program, self.arena, self.fetch = program, arena, fetch
        steps = list(enumerate(program.steps))
        self.values = [step[1] if step[0] == integers.CONSTANT else 0 for _, step in steps]
        self.arguments = [(n, step) for n, step in steps if step[0] in (integers.SIZE, BUFFER)]
        self.instructions, self.queues, start = [], [], 0
        for segment in program.segments:
            own = (self.instruction(n, *step) for n, step in steps[start : segment.stop])
            self.instructions.append(list(filter(None, own)))
            listed, start = commands.from_fields(segment.commands), segment.stop
            self.queues.append(queue_of(listed, self.getter) if listed else None)

    def getter(self, numbers: Sequence[int]) -> Getter:
        """What gives `numbers`, each of which is a `Ref` or stands for itself."""
        places = []
        for number in numbers:
            places.append(number if isinstance(number, Ref) else len(self.values))
            self.values += [] if isinstance(number, Ref) else [number]
        if len(places) > 1:
            return itemgetter(*map(int, places))
        return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))

    def instruction(
        self, number: int, name: str, *fields: Any
    ) -> tuple[int, Callable[..., int], Getter] | None:
        """For a step that its segment works out: its number, its function and its operands."""
        if name in (integers.CONSTANT, integers.SIZE, BUFFER, GIVEN):
            return None
        if name == CHECK:
            return number, partial(require, fields[1]), self.getter([Ref(fields[0])])
        if name == ALLOCATE:
            return number, self.arena.allocate, self.getter([*map(Ref, fields[1:])])
        function = host_program.operation(name, *fields[:2])
        return number, function, self.getter([*map(Ref, fields[2:])])

    def run(self, buffers: Sequence[Buffer]) -> list[Buffer]:
        """The results, which last until the next call, from the inputs and the constants."""
        values, current = self.values, 0

        def read(number: int) -> int:
            return values[number] if isinstance(number, Ref) else number

        def shape_of(shape: int | list[int]) -> Sequence[int]:
            return buffers[shape][1] if isinstance(shape, int) else list(map(read, shape))

        for number, (name, buffer, *axis) in self.arguments:
            address, shape = buffers[buffer]
            values[number] = address if name == BUFFER else shape[axis[0]]
        while True:
            for number, function, operands in self.instructions[current]:
                values[number] = function(*operands(values))
            if queue := self.queues[current]:
                queue.run_with(values)
            kind, *fields = self.program.segments[current].end
            if kind == LOAD:
                address, size, given = fields
                loaded = self.fetch(read(address), size)
                values[given], current = int.from_bytes(loaded, "little", signed=True), current + 1
            elif kind == BRANCH:
                current, given, passed = fields[1 if read(fields[0]) else 2]
                for number, value in zip(given, list(map(read, passed))):
                    values[number] = value
            else:
                return [(read(address), shape_of(shape)) for address, shape in fields]


def require(fault: str, condition: int) -> int:
    if not condition:
        raise Error(f"the model failed: {fault}")
    return condition
