"""Stream semantic registers: an FP register that reads or writes L1 along up to four loops."""

from functools import lru_cache

import numpy as np

from padc.runtime.snitch import banks
from padc.runtime.snitch.hardware import BANKS, L1, STREAM_LOOPS, STREAM_WORD, Fault, StreamRegister
from padc.runtime.snitch.memory import Memory

# The hardware keeps only the low bits of these.
BOUND_MASK, REPEAT_MASK = 0xFFFF, 0xF


def signed(word: int) -> int:
    return word - (word >> 31 << 32)


@lru_cache(maxsize=64)
def offsets(bounds: tuple[int, ...], increments: tuple[int, ...]) -> np.ndarray:
    """The innermost loop comes first. A step of a loop adds its increment, and nothing rewinds."""
    found = np.zeros(1, np.int64)
    for bound, increment in zip(bounds, increments):
        stride = found[-1] + signed(increment)
        found = np.add.outer(np.arange((bound & BOUND_MASK) + 1) * stride, found).ravel()
    return found


class Stream:
    def __init__(self, core: int, number: int, memory: Memory) -> None:
        self.core, self.number, self.memory = core, number, memory
        self.words = memory.l1.view(np.uint64)
        self.registers = [0] * 32
        self.ahead = np.zeros(0, np.int64)  # the words of L1 that it has yet to take
        self.writes = False
        self.repeats = 1

    def configure(self, register: int, value: int) -> None:
        """Writing a pointer starts the stream, after what is left of the one before."""
        self.registers[register] = value
        if register < StreamRegister.READ_POINTER:
            return
        self.writes = register >= StreamRegister.WRITE_POINTER
        loops = register % STREAM_LOOPS + 1
        bounds, increments = (
            tuple(self.registers[first : first + loops])
            for first in (StreamRegister.BOUND, StreamRegister.STRIDE)
        )
        addresses = value + offsets(bounds, increments)
        self.memory.stream(self.core, addresses, self.writes)
        times = 1 if self.writes else (self.registers[StreamRegister.REPEAT] & REPEAT_MASK) + 1
        self.repeats = times
        self.ahead = np.concatenate([self.ahead, ((addresses - L1) // STREAM_WORD).repeat(times)])

    def preview(self) -> banks.Reads | None:
        """The start of what it has yet to read, if there is anything."""
        words = self.ahead[: banks.WARM_UP + banks.SAMPLE : self.repeats]
        if self.writes or not words.size:
            return None
        return banks.Reads((words % BANKS).astype(np.uint8).tobytes(), self.repeats)

    def take(self, count: int, writes: bool) -> np.ndarray:
        left = len(self.ahead) if writes == self.writes else 0
        if count > left:
            what = f"{'writes' if writes else 'reads'} {count} word(s) through ft{self.number}"
            raise Fault(self.core, f"{what}, whose stream has {left} left")
        taken, self.ahead = self.ahead[:count], self.ahead[count:]
        return taken

    def read(self, count: int) -> np.ndarray:
        return self.words[self.take(count, writes=False)]

    def write(self, values: np.ndarray) -> None:
        self.words[self.take(len(values), writes=True)] = values
