"""Runs a host program, with its kernels on the caller's thread and its team."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import add, itemgetter
from typing import Any

import numpy as np

from padc.errors import Error
from padc.runtime import arrays, commands, host_program, integers
from padc.runtime.commands import Command, Copy, Fill, Launch
from padc.runtime.cpu.arena import Arena
from padc.runtime.cpu.queue import PIECE, Code, DispatchState, Step, Steps
from padc.runtime.cpu.spares import Spares
from padc.runtime.host_program import ALLOCATE, BRANCH, BUFFER, CHECK, GIVEN, LOAD, HostProgram, Ref
from padc.runtime.signature import Signature

# A segment with fewer workgroups than this for each command does not wake the team.
PARALLEL_WORKGROUPS = 2

Values = list[int]
Getter = Callable[[Values], Sequence[int]]


class ProgramCalls:
    def __init__(
        self,
        program: HostProgram,
        signature: Signature,
        code: Code,
        constants: Sequence[np.ndarray],
        threads: int | None,
    ) -> None:
        self.signature, self.constants = signature, constants
        self.interpreters = Spares(partial(Interpreter, program, code, threads))

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = self.signature.inputs
        buffers = [arrays.dense(x.transpose(value.order)) for x, value in zip(inputs, values)]
        interpreter, results = self.interpreters.take(), []
        try:
            found = interpreter.run([*buffers, *self.constants])
            for (address, shape), value in zip(found, self.signature.results):
                y = arrays.empty(shape, value.dtype)
                ctypes.memmove(y.ctypes.data, address, y.nbytes)
                results.append(y.transpose(value.inverse_order))
        finally:
            self.interpreters.give_back(interpreter)
        return results


class Interpreter:
    """It serves one call at a time."""

    def __init__(self, program: HostProgram, code: Code, threads: int | None) -> None:
        self.program, self.arena = program, Arena()
        steps = list(enumerate(program.steps))
        self.values = [step[1] if step[0] == integers.CONSTANT else 0 for _, step in steps]
        self.arguments = [(n, step) for n, step in steps if step[0] in (integers.SIZE, BUFFER)]
        self.instructions, self.queues, start = [], [], 0
        for segment in program.segments:
            own = (self.instruction(n, *step) for n, step in steps[start : segment.stop])
            self.instructions.append(list(filter(None, own)))
            listed, start = commands.from_fields(segment.commands), segment.stop
            self.queues.append(SegmentSteps(code, listed, self.getter, threads) if listed else None)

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

    def run(self, buffers: Sequence[np.ndarray]) -> list[tuple[int, Sequence[int]]]:
        """The address and the shape of each result, which lasts until the next call."""
        values, current = self.values, 0

        def read(number: int) -> int:
            return values[number] if isinstance(number, Ref) else number

        def shape_of(shape: int | list[int]) -> Sequence[int]:
            return buffers[shape].shape if isinstance(shape, int) else list(map(read, shape))

        for number, (name, buffer, *axis) in self.arguments:
            x = buffers[buffer]
            values[number] = x.ctypes.data if name == BUFFER else x.shape[axis[0]]
        while True:
            for number, function, operands in self.instructions[current]:
                values[number] = function(*operands(values))
            if queue := self.queues[current]:
                queue.run_with(values)
            kind, *fields = self.program.segments[current].end
            if kind == LOAD:
                address, size, given = fields
                loaded = ctypes.string_at(read(address), size)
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


class SegmentSteps(Steps):
    """Steps whose addresses, sizes and numbers are filled in before each run."""

    def __init__(
        self,
        code: Code,
        listed: list[Command],
        getter: Callable[[Sequence[int]], Getter],
        threads: int | None,
    ) -> None:
        super().__init__(code, list(map(blank, listed)), [], threads)
        places = [place for command in listed for place in command.places]
        self.buffers, self.offsets = (getter([place[n] for place in places]) for n in (0, 1))
        self.updates: list[tuple[Callable[..., int], Getter]] = []
        self.static_workgroups = 0
        for command, step in zip(listed, self.steps):
            update, numbers = updater(command, step)
            if any(isinstance(number, Ref) for number in numbers) or isinstance(command, Fill):
                self.updates.append((update, getter(numbers)))
            else:
                self.static_workgroups += step.workgroups

    def run_with(self, values: Values) -> None:
        self.addresses.array[:] = list(map(add, self.buffers(values), self.offsets(values)))
        workgroups = sum([update(*numbers(values)) for update, numbers in self.updates])
        workgroups += self.static_workgroups
        self.is_parallel = workgroups >= PARALLEL_WORKGROUPS * len(self.steps) or workgroups > 64
        self.run()


def blank(command: Command) -> Command:
    """`command` with no places yet. A fill gets room for the pattern of any count."""
    command = replace(command, places=[(0, 0)] * len(command.places))
    return replace(command, pattern=0, count=PIECE) if isinstance(command, Fill) else command


def updater(command: Command, step: Step) -> tuple[Callable[..., int], list[int]]:
    """What writes the numbers of `command` to its `step` and gives its workgroups, and those."""

    def copy(size: int) -> int:
        step.x, step.workgroups = size, -(-size // PIECE)
        return step.workgroups

    if isinstance(command, Copy):
        return copy, [command.size]
    if isinstance(command, Fill):
        size = command.bits // 8
        memory = (ctypes.c_char * PIECE).from_address(
            ctypes.c_int64.from_address(step.source).value
        )
        piece = np.frombuffer(memoryview(memory), f"u{size}")

        def fill(pattern: int, count: int) -> int:
            piece[:count] = pattern % (1 << 8 * size)
            return copy(count * size)

        return fill, [command.pattern, command.count]
    assert isinstance(command, Launch)
    state = DispatchState.from_address(step.state)
    constants = (ctypes.c_uint32 * state.number_count).from_address(state.numbers)

    def launch(x: int, y: int, z: int, *numbers: int) -> int:
        state.count_x, state.count_y, state.count_z = step.x, step.y, _ = x, y, z
        constants[:], step.workgroups = numbers, x * y * z
        return x * y * z

    return launch, [*command.grid, *command.numbers]
