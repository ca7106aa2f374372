"""Corrections to tinygrad's emulator, for the cases in which it departs from CDNA.

- Its buffer accesses and global stores move only whole, aligned words.
- Its MFMA permutes the results of 32x32 blocks, reads no factor from an accumulation register, and
  takes an f16 that is subnormal, infinite or NaN for another number.
- In a short instruction on 16 bits, it takes a register from v128 on for the upper half of another,
  as RDNA does.
- It flushes subnormal results, and reads LDS for idle threads too.

Every other case is left to the emulator, or refused if it is known to go wrong.
"""

import contextlib
import ctypes
import functools
import mmap
import re
from collections.abc import Callable, Sequence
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
# The first bit of each register's number in the short encodings: the sources, then any result.
REGISTER_FIELDS = {"VOP1": (0, 17), "VOP2": (0, 9, 17), "VOPC": (0, 9)}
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

    def jump(self, address: int) -> None:
        self.sgprs[PC + 1], self.sgprs[PC] = divmod(address, 2**32)


@functools.lru_cache(maxsize=256)
def words_at(address: int, rows: int, columns: int) -> np.ndarray:
    words = (ctypes.c_uint32 * (rows * columns)).from_address(address)
    return np.frombuffer(words, np.uint32).reshape(rows, columns)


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


# Executes an instruction, or gives False if the emulator does this case right.
Correction = Callable[[Wave], bool]


def install(emulator: ModuleType, memory: np.ndarray) -> None:
    """Make `emulator` use the corrections. `memory` has all the bytes of the device."""
    decode = emulator._decode_at
    # An idle thread's register may hold any address. As on the hardware, LDS is never cleared.
    lds = np.frombuffer(mmap.mmap(-1, 2**32 + LDS_BYTES, mmap.MAP_PRIVATE), np.uint8)
    lds[:LDS_BYTES] = 0xFF

    def decode_and_correct(address: int, architecture: str) -> Any:
        decoded = emulator.decode_inst(ctypes.string_at(address, 16), architecture)
        name, instruction = emulator._op_name(decoded), Instruction(address, decode)
        correction = correction_of(name, decoded, instruction, memory)
        if correction is None and not name.startswith(("DS_", "BUFFER_")):
            return instruction.compiled, decoded
        lds_address, following = lds.ctypes.data, address + decoded.size()

        def execute(*buffers: ctypes.c_uint64) -> None:
            buffers[LDS].value = lds_address
            if correction and correction(wave := Wave(buffers)):
                wave.jump(following)
            else:
                instruction.run(buffers)

        program = SimpleNamespace(arg=SimpleNamespace(globals=range(BUFFER_COUNT)))
        return (program, SimpleNamespace(fxn=execute)), decoded

    vars(emulator).update(_decode_at=decode_and_correct, _MXCSRContext=contextlib.nullcontext)


def correction_of(
    name: str, decoded: Any, instruction: Instruction, memory: np.ndarray
) -> Correction | None:
    encoding, field = type(decoded).__name__.removesuffix("_LIT"), instruction.field
    if (access := ACCESS.fullmatch(name)) and not name.startswith("GLOBAL_LOAD"):
        is_direct = access[1] == "BUFFER" and field(16, 1)
        return None if is_direct else functools.partial(move, access, field, memory)
    if shape := MFMA.fullmatch(name):
        return functools.partial(multiply, shape, field)
    if encoding in REGISTER_FIELDS and re.search("[FIU]16", name):
        return with_low_registers(instruction, REGISTER_FIELDS[encoding])
    is_plain_mfma = re.match(r"V_MFMA_[FI]32_16X16X\d+_[A-Z]", name) and not field(59, 2)
    is_unknown = name.startswith(("BUFFER_", "V_MFMA", "V_SMFMAC")) and not is_plain_mfma
    negates_part = "SDWA" in encoding and (field(52, 2) or field(60, 2))
    clamps_pair = name.startswith("V_PK_") and field(15, 1)
    if is_unknown or negates_part or clamps_pair:
        raise NotImplementedError(f"it would get this form of {name.lower()} wrong")
    return None


def with_low_registers(instruction: Instruction, fields: Sequence[int]) -> Correction | None:
    """Run a short instruction on copies in v0 to v2 of the registers that its `fields` name."""
    fields = [low for low in fields if low or instruction.field(8, 1)]  # Or the first is a scalar.
    named, bits = [instruction.field(low, 8) for low in fields], instruction.bits
    if max(named) < 128:
        return None
    for number, low in enumerate(fields):
        bits += number - named[number] << low
    code = ctypes.create_string_buffer(bits.to_bytes(8, "little"), 16)
    renamed = Instruction(ctypes.addressof(code), instruction.decode)

    def correction(wave: Wave) -> bool:
        low = wave.vgprs[: len(named)]
        saved, low[:] = low.copy(), wave.vgprs[named]
        wave.jump(ctypes.addressof(code))
        renamed.run(wave.buffers)
        last, low[:] = low[-1].copy(), saved
        wave.vgprs[named[-1]] = last  # the result, or a comparison's unchanged operand
        return True

    return correction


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
        raise NotImplementedError(f"it would get {access[0].lower()} wrong")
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
