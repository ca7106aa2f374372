"""Runs a host program, with its kernels on the caller's thread and its team."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from padc.runtime import arrays
from padc.runtime.arena import Arena
from padc.runtime.commands import Command, Copy, Fill, Launch
from padc.runtime.cpu.open_calls import allocated
from padc.runtime.cpu.queue import PIECE, Code, DispatchState, Step, Steps
from padc.runtime.cpu.spares import Spares
from padc.runtime.host_program import HostProgram, Ref
from padc.runtime.interpreter import Getter, Interpreter, Values, address_getter, unplaced
from padc.runtime.signature import Signature

# A segment wakes the team if it has so many workgroups for each command, or in all.
WORKGROUPS_EACH, WORKGROUPS_IN_ALL = 2, 65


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
        steps = partial(SegmentSteps, code, threads=threads)
        self.interpreters = Spares(
            lambda: Interpreter(program, Arena(new_chunk), steps, ctypes.string_at)
        )

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = self.signature.inputs
        buffers = [arrays.dense(x.transpose(value.order)) for x, value in zip(inputs, values)]
        interpreter, results = self.interpreters.take(), []
        try:
            found = interpreter.run([(x.ctypes.data, x.shape) for x in [*buffers, *self.constants]])
            for (address, shape), value in zip(found, self.signature.results):
                y = arrays.empty(shape, value.dtype)
                ctypes.memmove(y.ctypes.data, address, y.nbytes)
                results.append(y.transpose(value.inverse_order))
        finally:
            self.interpreters.give_back(interpreter)
        return results


def new_chunk(size: int) -> tuple[np.ndarray, int]:
    """It lasts from call to call, since a fault on each new page costs more than many kernels."""
    chunk = allocated(size)
    return chunk, chunk.ctypes.data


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
        self.addresses_in = address_getter(listed, getter)
        self.updates: list[tuple[Callable[..., int], Getter]] = []
        self.static_workgroups = 0
        for command, step in zip(listed, self.steps):
            update, numbers = updater(command, step)
            if any(isinstance(number, Ref) for number in numbers) or isinstance(command, Fill):
                self.updates.append((update, getter(numbers)))
            else:
                self.static_workgroups += step.workgroups

    def run_with(self, values: Values) -> None:
        self.addresses.array[:] = self.addresses_in(values)
        workgroups = sum([update(*numbers(values)) for update, numbers in self.updates])
        workgroups += self.static_workgroups
        self.is_parallel = workgroups >= min(WORKGROUPS_EACH * len(self.steps), WORKGROUPS_IN_ALL)
        self.run()


def blank(command: Command) -> Command:
    """`command` with no places yet. A fill gets room for the pattern of any count."""
    command = unplaced(command)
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
