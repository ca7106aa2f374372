"""Instructions on which tinygrad's emulator departs from CDNA, done again in NumPy.

It moves only whole aligned words in buffer accesses and global stores. Its MFMA permutes the
results of 32x32 blocks, reads no factor from an accumulation register, and takes an f16 that is
subnormal, infinite or NaN for another number. All other cases are left to the emulator.
"""

import contextlib
import ctypes
import functools
import mmap
import re
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

WAVE = 64
# The emulator keeps inline constants among the scalar registers, as they are numbered, then the PC.
EXEC, PC, NO_REGISTER, FIRST_VGPR = 126, 256, 127, 256
SGPRS, VGPRS, LDS, AGPRS, BUFFER_COUNT = 0, 1, 3, 5, 6  # the buffers that an instruction is given
LDS_BYTES = 160 * 1024  # the most that a chip has
ACCESS = re.compile(r"(BUFFER|GLOBAL)_(LOAD|STORE)_([US]?)(BYTE|SHORT|DWORD)(?:X(\d))?(_D16_HI)?")
ACCESS_BYTES = {"BYTE": 1, "SHORT": 2, "DWORD": 4}
MFMA = re.compile(r"V_MFMA_F32_(16|32)X\d+X(\d+)_(F16|BF16|F32)")
FACTORS = {"F16": np.float16, "BF16": ml_dtypes.bfloat16, "F32": np.float32}
LANES = np.arange(WAVE, dtype=np.uint64)


@dataclass(frozen=True)
class Wave:
    sgprs: np.ndarray
    vgprs: np.ndarray  # a row for each register
    agprs: np.ndarray

    def active(self) -> np.ndarray:
        return (np.uint64(self.pair(EXEC)) >> LANES & 1).astype(bool)

    def pair(self, register: int) -> int:
        return int(self.sgprs[register]) | int(self.sgprs[register + 1]) << 32

    def registers(self, first: int, count: int, accumulation: int) -> np.ndarray:
        return (self.agprs if accumulation else self.vgprs)[first : first + count]


@functools.lru_cache(maxsize=64)
def wave_at(sgprs: int, vgprs: int, agprs: int) -> Wave:
    def words(address: int, count: int) -> np.ndarray:
        return np.frombuffer((ctypes.c_uint32 * count).from_address(address), np.uint32)

    vector = (words(address, 256 * WAVE).reshape(256, WAVE) for address in (vgprs, agprs))
    return Wave(words(sgprs, PC + 2), *vector)


# Executes an instruction, or gives False if the emulator does this case right.
Correction = Callable[[Wave], bool]


def install(emulator: ModuleType, memory: np.ndarray) -> None:
    """Make `emulator` use the corrections. `memory` has all the bytes of the device."""
    decode = emulator._decode_at
    # It reads LDS for idle threads too, whose registers may hold any address. Nor is LDS cleared.
    lds = np.frombuffer(mmap.mmap(-1, 2**32 + LDS_BYTES, mmap.MAP_PRIVATE), np.uint8)
    lds[:LDS_BYTES] = 0xFF

    def decode_and_correct(address: int, architecture: str) -> Any:
        code = ctypes.string_at(address, 16)
        decoded = emulator.decode_inst(code, architecture)
        name = emulator._op_name(decoded)
        correction = correction_of(name, code, memory)
        if correction is None and not name.startswith(("DS_", "BUFFER_")):
            return decode(address, architecture)
        original = functools.cache(lambda: decode(address, architecture)[0])
        lds_address = lds.ctypes.data

        def execute(*buffers: ctypes.c_uint64) -> None:
            buffers[LDS].value = lds_address
            if correction:
                wave = wave_at(buffers[SGPRS].value, buffers[VGPRS].value, buffers[AGPRS].value)
                if correction(wave):
                    wave.sgprs[PC:].view(np.uint64)[0] += 8
                    return
            program, runtime = original()
            runtime.fxn(*[buffers[number] for number in program.arg.globals])

        program = SimpleNamespace(arg=SimpleNamespace(globals=range(BUFFER_COUNT)))
        return (program, SimpleNamespace(fxn=execute)), decoded

    # It would flush subnormal numbers, which IREE's kernels ask the hardware to keep.
    vars(emulator).update(_decode_at=decode_and_correct, _MXCSRContext=contextlib.nullcontext)


def correction_of(name: str, code: bytes, memory: np.ndarray) -> Correction | None:
    bits = int.from_bytes(code[:8], "little")

    def field(low: int, width: int) -> int:
        return bits >> low & (1 << width) - 1

    if (access := ACCESS.fullmatch(name)) and not name.startswith("GLOBAL_LOAD"):
        is_direct = access[1] == "BUFFER" and field(16, 1)
        return None if is_direct else functools.partial(move, access, field, memory)
    if shape := MFMA.fullmatch(name):
        return functools.partial(multiply, shape, field)
    is_plain_mfma = re.match(r"V_MFMA_[FI]32_16X16X\d+_[A-Z]", name) and not field(59, 2)
    if name.startswith(("BUFFER_", "V_MFMA", "V_SMFMAC")) and not is_plain_mfma:
        raise NotImplementedError(f"the emulator would get {name.lower()} wrong")
    return None


def move(
    access: re.Match[str], field: Callable[[int, int], int], memory: np.ndarray, wave: Wave
) -> bool:
    """A buffer load or store, or a global store."""
    space, direction, sign, unit, count, high_half = access.groups()
    size, active, first = ACCESS_BYTES[unit] * int(count or 1), wave.active(), field(32, 8)
    offsets = wave.vgprs[first].astype(np.int64)
    if space == "BUFFER":
        resource, offsets = 4 * field(48, 5), offsets * field(12, 1) + field(0, 12)
        addresses = wave.pair(resource) % 2**48 + int(wave.sgprs[field(56, 8)]) + offsets
        inside = active & (offsets < wave.sgprs[resource + 2])
    else:
        if field(48, 7) == NO_REGISTER:
            offsets += wave.vgprs[first + 1].astype(np.int64) << 32
        else:
            offsets += wave.pair(field(48, 7))
        addresses, inside = offsets + (field(0, 12) - (field(12, 1) << 12)), active
    places = addresses[inside] - memory.ctypes.data
    if places.size and not 0 <= places.min() <= places.max() <= memory.size - size:
        raise IndexError("it uses an address outside the device's memory")
    if size in (4, 8, 16) and not (places % 4).any():
        return False
    data = wave.registers(field(40, 8), -(-size // 4), field(55, 1))
    places = places[:, None] + np.arange(size)
    if direction == "STORE":
        held = np.ascontiguousarray(data.T[inside]).view(np.uint8)
        memory[places] = held[:, 2 * bool(high_half) :][:, :size]
        return True
    if high_half:
        raise NotImplementedError(f"the emulator would get {access[0].lower()} wrong")
    loaded = np.zeros((WAVE, size), np.uint8)
    loaded[inside] = memory[places]
    words = loaded.view(f"<{'i' if sign == 'S' else 'u'}{min(size, 4)}").astype(np.uint32)
    data[:, active] = words[active].T
    return True


def multiply(shape: re.Match[str], field: Callable[[int, int], int], wave: Wave) -> bool:
    """An MFMA on one block of floats."""
    edge, depth, element = int(shape[1]), int(shape[2]), np.dtype(FACTORS[shape[3]])
    groups = WAVE // edge

    def source(number: int, count: int, accumulation: int) -> np.ndarray:
        operand = field(32 + 9 * number, 9)
        if operand < FIRST_VGPR:
            return np.full((count, WAVE), wave.sgprs[operand])
        return wave.registers(operand - FIRST_VGPR, count, accumulation)

    words = depth // groups * element.itemsize // 4
    factors = np.stack([source(n, words, field(59 + n, 1)).T for n in (0, 1)])
    factors = np.ascontiguousarray(factors).view(element)
    is_misread = False
    if element == np.float16:
        sizes = factors.view(np.uint16) & 0x7FFF
        is_misread = sizes.max() >= 0x7C00 or (sizes - np.uint16(1)).min() < 0x3FF
    if edge == 16 and not field(59, 2) and not is_misread:
        return False
    left, right = factors.astype(np.float64).reshape(2, groups, edge, -1)
    count = edge * edge // WAVE
    with np.errstate(all="ignore"):
        # A thread holds four adjacent rows of a column, in each band of four times `groups` rows.
        block = np.einsum("gmk,gnk->mn", left, right).reshape(-1, groups, 4, edge)
        totals = block.transpose(0, 2, 1, 3).reshape(count, WAVE)
        totals += source(2, count, field(15, 1)).view(np.float32)
        wave.registers(field(0, 8), count, field(15, 1)).view(np.float32)[:] = totals
    return True
