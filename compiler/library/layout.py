"""Where everything lies: in the library's data, and in the memory of a context.

    data:     initial state | weights | the steps, to be copied | relocations | messages
    context:  control words | bases | scratch | state, twice | staging | steps | counters | L1

The steps are those of `runtime/cpu/queue.py`. Each address in them is written by a relocation, as
an offset from a base: once when a context is made, or in each call if the base is an argument.
"""

import ctypes
import enum
import struct
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from padc.library.plan import Plan
from padc.runtime.commands import Command, Copy, Fill, Launch, Place
from padc.runtime.cpu.queue import LINE, PIECE, DispatchState, Job, Step
from padc.runtime.signature import Signature

WORD, PAGE = 8, 4096
MAX_THREADS = 64


class Control(enum.IntEnum):
    """The offset of each word that a context starts with. Those that threads poll lie apart."""

    JOB = 0  # a `Job`
    SIZE = ctypes.sizeof(Job)  # of the context, in bytes
    PROCESS = SIZE + WORD  # the one that has the workers
    WORKERS = PROCESS + WORD  # how many were started
    NUMBERED = WORKERS + WORD  # how many of them have taken a thread number
    STOP = NUMBERED + WORD
    EPOCH = 4 * LINE  # counts the jobs; a worker sleeps until it changes
    SLEEPERS = 6 * LINE
    GATE = 8 * LINE  # 1 while workers may join the job, plus 2 for each that is in it
    HANDLES = 10 * LINE  # a `pthread_t` for each worker
    BASES = HANDLES + MAX_THREADS * WORD


class Base(enum.IntEnum):
    """The caller's inputs and outputs follow these bases, and then the kernels."""

    CONTEXT = 0
    DATA = 1
    STATE = 2
    NEXT_STATE = 3
    TENSORS = 4


class Address(NamedTuple):
    base: int
    offset: int = 0


class Table(NamedTuple):
    offset: int
    rows: int


class Arena:
    """Offsets in a range of memory that grows, each at the start of a cache line."""

    def __init__(self, size: int = 0) -> None:
        self.size = size

    def reserve(self, size: int) -> int:
        start = self.size + -self.size % LINE
        self.size = start + size
        return start


class Data:
    """The library's constant bytes, in pieces, so that the weights are not copied."""

    def __init__(self) -> None:
        self.arena = Arena()
        self.parts: list[bytes | memoryview] = []

    def add(self, contents: bytes | memoryview) -> int:
        end = self.arena.size
        start = self.arena.reserve(len(contents))
        self.parts += [bytes(start - end), contents]
        return start

    def table(self, rows: Sequence[Sequence[int]]) -> Table:
        return Table(self.add(np.array(rows, "<i8").tobytes()), len(rows))

    def string(self, text: str) -> int:
        return self.add(text.encode() + b"\0")


class Layout:
    def __init__(self, plan: Plan, signature: Signature) -> None:
        self.data, self.patterns = Data(), dict[bytes, int]()
        self.creations = self.data.add(bytes(WORD))  # the one word of the data that is written
        outer = signature.without_state()
        self.input_count, tensors = len(outer.inputs), outer.inputs + outer.results
        self.first_kernel = Base.TENSORS + len(tensors)
        launches = [command for command in plan.setup + plan.call if isinstance(command, Launch)]
        self.kernels = list(dict.fromkeys(launch.kernel for launch in launches))
        l1_bytes = max((launch.l1_bytes for launch in launches), default=0)
        self.l1_bytes = l1_bytes + -l1_bytes % PAGE

        context = Arena(Control.BASES + WORD * (self.first_kernel + len(self.kernels)))
        self.buffers = self.place_arguments(signature)
        for buffer, size in plan.allocated.items():
            self.buffers[buffer] = Address(Base.CONTEXT, context.reserve(size))
        for buffer, contents in plan.stored.items():
            self.buffers[buffer] = Address(Base.DATA, self.data.add(contents))
        self.states = [context.reserve(self.state_bytes) for _ in range(2)]
        # For each tensor: its bytes, and where it is staged if the kernels cannot use it in place.
        self.tensors = self.data.table([(x.nbytes, context.reserve(x.nbytes)) for x in tensors])

        self.image_at, self.image = context.reserve(0), bytearray()
        self.relocations: list[tuple[int, int, int]] = []
        self.is_parallel = False
        self.setup, self.call = self.add_steps(plan.setup), self.add_steps(plan.call)
        self.image_source = self.data.add(bytes(self.image))
        context.reserve(len(self.image))
        self.fixed_bytes = context.reserve(0)

        moving = range(Base.STATE, self.first_kernel)
        self.once = self.data.table([row for row in self.relocations if row[1] not in moving])
        self.each_call = self.data.table([row for row in self.relocations if row[1] in moving])
        self.kernel_names = self.data.table([[self.data.string(name)] for name in self.kernels])

    def place_arguments(self, signature: Signature) -> dict[int, Address]:
        """The place of each input and result of `main_into`. This also stores the initial state."""
        state, initial = Arena(), bytearray()
        offsets = []
        for kept, value in zip(signature.state, signature.inputs[self.input_count :]):
            offsets.append(state.reserve(value.nbytes))
            initial += bytes(offsets[-1] - len(initial))
            initial += kept.array(value).transpose(value.order).tobytes()
        self.initial_state, self.state_bytes = self.data.add(bytes(initial)), state.size
        tensors = [Address(base) for base in range(Base.TENSORS, self.first_kernel)]
        first_mutated = len(tensors) - len(signature.mutated)
        places = [
            *tensors[: self.input_count],
            *(Address(Base.STATE, offset) for offset in offsets),
            *tensors[self.input_count : first_mutated],
            *(Address(Base.NEXT_STATE, offset) for offset in offsets),
            *tensors[first_mutated:],
        ]
        return dict(enumerate(places))

    def add_steps(self, commands: list[Command]) -> Table:
        start = self.append(bytes(ctypes.sizeof(Step) * len(commands)))
        for number, command in enumerate(commands):
            at = start + number * ctypes.sizeof(Step)
            step = (
                self.launch(at, command) if isinstance(command, Launch) else self.copy(at, command)
            )
            self.image[at - self.image_at : at - self.image_at + ctypes.sizeof(Step)] = bytes(step)
            self.is_parallel |= step.workgroups > 1
        return Table(start, len(commands))

    def launch(self, at: int, launch: Launch) -> Step:
        numbers = self.append(struct.pack(f"<{len(launch.numbers)}I", *launch.numbers))
        counts = len(launch.numbers), *launch.grid, 1, len(launch.places)
        state = self.append(bytes(DispatchState(*launch.block, *counts)))
        bindings = self.pointers(list(map(self.address, launch.places)))
        self.point(state + DispatchState.numbers.offset, numbers)
        self.point(state + DispatchState.bindings.offset, bindings)
        self.point(at + Step.state.offset, state)
        kernel = self.first_kernel + self.kernels.index(launch.kernel)
        self.relocations.append((at + Step.kernel.offset, kernel, 0))
        return Step(workgroups=prod(launch.grid), x=launch.grid[0], y=launch.grid[1])

    def copy(self, at: int, command: Copy | Fill) -> Step:
        if isinstance(command, Copy):
            source, size, advance = self.address(command.places[1]), command.size, PIECE
        else:
            source, size, advance = self.pattern(command), command.count * command.bits // 8, 0
        ends = self.pointers([self.address(command.places[0]), source])
        self.point(at + Step.state.offset, ends)
        self.point(at + Step.source.offset, ends + WORD)
        return Step(workgroups=-(-size // PIECE), x=size, y=advance)

    def pattern(self, fill: Fill) -> Address:
        count = min(fill.count, PIECE * 8 // fill.bits)
        piece = np.full(count, fill.pattern, f"uint{fill.bits}").tobytes()
        if piece not in self.patterns:
            self.patterns[piece] = self.data.add(piece)
        return Address(Base.DATA, self.patterns[piece])

    def address(self, place: Place) -> Address:
        base, start = self.buffers[place[0]]
        return Address(base, start + place[1])

    def append(self, contents: bytes) -> int:
        """Add to what a new context starts with, and give the offset in the context."""
        start = self.image_at + len(self.image)
        self.image += contents + bytes(-len(contents) % WORD)
        return start

    def pointers(self, addresses: list[Address]) -> int:
        start = self.append(bytes(WORD * len(addresses)))
        self.relocations += [(start + WORD * n, *address) for n, address in enumerate(addresses)]
        return start

    def point(self, at: int, target: int) -> None:
        self.relocations.append((at, Base.CONTEXT, target))
