"""FP instructions that FREP repeats or that use streams, run at Unicorn's speed and rounding.

Each loop body is rewritten once into plain rv32 code for a second emulator, which has no hooks.
There the FP registers lie in memory, and so do the words of each stream, in order.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from padc.runtime.snitch.emulator import REGISTERS, new_emulator, unicorn
from padc.runtime.snitch.hardware import STREAM_WORD, STREAMS
from padc.runtime.snitch.isa import F0, Instruction, Kind
from padc.runtime.snitch.memory import PAGE, pages
from padc.runtime.snitch.streams import Stream

# The second emulator's memory is in areas: the code, the registers, what each stream gives, and
# what each stream takes. The integer register `n` points into area `n`.
AREA = 1 << 18
FILE, GIVEN, TAKEN, AREAS = 1, 2, 2 + STREAMS, 2 + 2 * STREAMS
COUNTER, EXIT = AREAS, AREA - PAGE
COUNT_AT = 32  # the word after the registers
CHUNK = 1024  # iterations; an area holds a word for each instruction of so many

FMADD_S = 0x43 | 7 << 12


@dataclass(frozen=True)
class Loop:
    address: int
    sources: Sequence[int]  # the registers that it reads from the core
    targets: Sequence[int]
    words: Sequence[int]  # by area: how many one iteration takes or gives


def load(register: int, base: int, offset: int, size: int) -> int:
    return 0x07 | register << 7 | (size.bit_length() - 1) << 12 | base << 15 | offset << 20


def store(register: int, base: int, offset: int, size: int) -> int:
    place = (offset & 31) << 7 | offset >> 5 << 25
    return 0x27 | (size.bit_length() - 1) << 12 | base << 15 | register << 20 | place


def add(register: int, amount: int) -> int:
    return 0x13 | register << 7 | register << 15 | (amount & 0xFFF) << 20


def upper(register: int, address: int) -> int:
    return 0x37 | register << 7 | address


def branch_back(register: int, instructions: int) -> int:
    """`bnez`."""
    at = -4 * instructions
    place = (at >> 11 & 1) << 7 | (at >> 1 & 15) << 8 | (at >> 5 & 63) << 25 | 1 << 31
    return 0x1063 | register << 15 | place


def rewrite(instruction: Instruction, places: Sequence[tuple[int, int]]) -> list[int]:
    """`instruction` on operands in memory: `places` are its sources, then its target."""
    *sources, (base, offset) = places
    operands = len(sources)
    packed = instruction.kind is Kind.PACKED_FMA
    size, word = (4, FMADD_S) if packed else (STREAM_WORD, instruction.word & ~(31 << 7))
    for number, shift in enumerate((15, 20, 27)[:operands]):
        word = word & ~(31 << shift) | number << shift
    code = []
    for lane in range(0, STREAM_WORD, size):
        code += [load(n, area, at + lane, size) for n, (area, at) in enumerate(sources)]
        code += [word, store(0, base, offset + lane, size)]
    return code


class Sequencer:
    def __init__(self) -> None:
        self.memory = pages(AREAS * AREA)
        self.areas = self.memory.view(np.uint64).reshape(AREAS, -1)
        self.emulator = new_emulator({0: self.memory})
        self.loops: dict[tuple[int, ...], Loop] = {}
        self.end = 0

    def run(
        self,
        core: unicorn.Uc,
        streams: Sequence[Stream],
        body: Sequence[Instruction],
        iterations: int,
    ) -> None:
        """Repeat `body` on the registers of `core`, of which the first stand for `streams`."""
        key = len(streams), *(instruction.word for instruction in body)
        if key not in self.loops:
            self.loops[key] = self.translate(body, len(streams))
        loop, file = self.loops[key], self.areas[FILE]
        for register in loop.sources:
            file[register - F0] = core.reg_read(REGISTERS[register])
        for done in range(0, iterations, CHUNK):
            file[COUNT_AT] = count = min(iterations - done, CHUNK)
            for area, stream in enumerate(streams, GIVEN):
                if words := loop.words[area] * count:
                    self.areas[area, :words] = stream.read(words)
            self.emulator.emu_start(loop.address, EXIT)
            for area, stream in enumerate(streams, TAKEN):
                if words := loop.words[area] * count:
                    stream.write(self.areas[area, :words])
        for register in loop.targets:
            core.reg_write(REGISTERS[register], int(file[register - F0]))

    def translate(self, body: Sequence[Instruction], streams: int) -> Loop:
        words, code = [0] * AREAS, []

        def place(register: int, first_area: int) -> tuple[int, int]:
            if register - F0 >= streams:
                return FILE, (register - F0) * STREAM_WORD
            area = first_area + register - F0
            words[area] += 1
            return area, (words[area] - 1) * STREAM_WORD

        for instruction in body:
            given = {register: place(register, GIVEN) for register in set(instruction.fp_reads)}
            operands = [given[register] for register in instruction.fp_reads]
            code += rewrite(instruction, [*operands, place(instruction.writes, TAKEN)])
        code += [add(area, count * STREAM_WORD) for area, count in enumerate(words) if count]
        code += [add(COUNTER, -1), branch_back(COUNTER, len(code) + 1)]
        load_count = 0x2003 | COUNTER << 7 | FILE << 15 | COUNT_AT * STREAM_WORD << 20
        code = [*(upper(area, area * AREA) for area in range(FILE, AREAS)), load_count, *code]
        code += [upper(COUNTER, EXIT), 0x67 | COUNTER << 15]
        if self.end + 4 * len(code) > EXIT:
            self.loops, self.end = {}, 0
            self.emulator.ctl_flush_tb()
        address, self.end = self.end, self.end + 4 * len(code)
        self.memory[address : self.end].view(np.uint32)[:] = code
        read = {register for instruction in body for register in instruction.fp_reads}
        written = {instruction.writes for instruction in body}
        sources, targets = ([r for r in found if r - F0 >= streams] for found in (read, written))
        return Loop(address, sources, targets, words)
