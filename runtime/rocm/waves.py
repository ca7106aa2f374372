"""The registers and instructions of tinygrad's emulator, as `corrections.py` sees them."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

WAVE = 64
# The emulator keeps inline constants among the scalar registers, as they are numbered, then the PC.
VCC, EXEC, PC, NO_REGISTER, FIRST_VGPR = 106, 126, 256, 127, 256
SGPRS, VGPRS, LDS, AGPRS, BUFFER_COUNT = 0, 1, 3, 5, 6  # the buffers that an instruction is given
LANES = np.arange(WAVE, dtype=np.uint64)


class Wave:
    """The registers of a wave, from the `buffers` that the emulator gives each instruction."""

    def __init__(self, buffers: Sequence[ctypes.c_uint64]) -> None:
        self.buffers, self.sgprs = buffers, words_at(buffers[SGPRS].value, 1, PC + 2)[0]
        self.vgprs = words_at(buffers[VGPRS].value, 256, WAVE)
        self.agprs = words_at(buffers[AGPRS].value, 256, WAVE)

    def active(self) -> np.ndarray:
        return (np.uint64(self.pair(EXEC)) >> LANES & 1).astype(bool)

    def pair(self, register: int) -> int:
        return int(self.sgprs[register]) | int(self.sgprs[register + 1]) << 32

    def registers(self, first: int, count: int, accumulation: int) -> np.ndarray:
        return (self.agprs if accumulation else self.vgprs)[first : first + count]

    def source(self, operand: int, count: int = 1, accumulation: int = 0) -> np.ndarray:
        """A copy of so many registers of an operand, which may be a scalar."""
        if operand < FIRST_VGPR:
            return np.full((count, WAVE), self.sgprs[operand])
        return self.registers(operand - FIRST_VGPR, count, accumulation).copy()

    def jump(self, address: int) -> None:
        self.sgprs[PC + 1], self.sgprs[PC] = divmod(address, 2**32)


@functools.lru_cache(maxsize=256)
def words_at(address: int, rows: int, columns: int) -> np.ndarray:
    words = (ctypes.c_uint32 * (rows * columns)).from_address(address)
    return np.ctypeslib.as_array(words).reshape(rows, columns)


@dataclass
class Instruction:
    """An instruction in memory, as the emulator would run it."""

    address: int
    decode: Callable[[int, str], Any]

    @functools.cached_property
    def bits(self) -> int:
        return int.from_bytes(ctypes.string_at(self.address, 8), "little")

    def field(self, low: int, width: int) -> int:
        return self.bits >> low & (1 << width) - 1

    @functools.cached_property
    def compiled(self) -> Any:
        return self.decode(self.address, "cdna")[0]

    def run(self, buffers: Sequence[ctypes.c_uint64]) -> None:
        program, runtime = self.compiled
        runtime.fxn(*[buffers[number] for number in program.arg.globals])


class Substitute:
    """An instruction that takes another's place. Its operands are in the registers from v0 on."""

    def __init__(self, bits: int, original: Instruction) -> None:
        self.code = ctypes.create_string_buffer(bits.to_bytes(8, "little"), 16)
        self.instruction = Instruction(ctypes.addressof(self.code), original.decode)

    def run(self, wave: Wave, operands: np.ndarray) -> np.ndarray:
        """What it leaves in the last of the `operands`."""
        borrowed = wave.vgprs[: len(operands)]
        saved, borrowed[:] = borrowed.copy(), operands
        wave.jump(self.instruction.address)
        self.instruction.run(wave.buffers)
        last, borrowed[:] = borrowed[-1].copy(), saved
        return last
