"""Corrections to tinygrad's emulator, for the cases in which it departs from CDNA.

- Its buffer accesses and global stores move only whole, aligned words.
- Its MFMA takes an f16 that is subnormal, infinite or NaN for another number.
- In a short instruction on 16 bits, it takes a register from v128 on for the upper half of another,
  as RDNA does.
- It ignores the clamp and the signs of an instruction on parts of words (SDWA).
- Its `v_maximum3` and `v_minimum3` drop a NaN.
- It flushes subnormal results, and reads LDS for idle threads too.

Every other case is left to the emulator, or refused if it is known to go wrong.
"""

import contextlib
import ctypes
import functools
import mmap
import re
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from padc.runtime.rocm.waves import (
    BUFFER_COUNT,
    FIRST_VGPR,
    LDS,
    NO_REGISTER,
    VCC,
    WAVE,
    Instruction,
    Substitute,
    Wave,
)

LDS_BYTES = 160 * 1024  # the most that a chip has
ACCESS = re.compile(r"(BUFFER|GLOBAL)_(LOAD|STORE)_([US]?)(BYTE|SHORT|DWORD)(?:X(\d))?(_D16_HI)?")
ACCESS_BYTES = {"BYTE": 1, "SHORT": 2, "DWORD": 4}
F16_MFMA = re.compile(r"V_MFMA_F32_16X16X(\d+)_F16")
ONE_BLOCK_MFMA = re.compile(r"V_MFMA_[FI]32_16X16X\d+_[A-Z]")  # It permutes 32x32 results.
# The first bit of each register's number in the short encodings: the sources, then any result.
REGISTER_FIELDS = {"VOP1": (0, 17), "VOP2": (0, 9, 17), "VOPC": (0, 9)}
EXTREME = re.compile(r"V_(PK_)?M(AX|IN)IMUM3_F(16|32)")
# For each selector of SDWA: the first bit and the width of the part of a word.
PARTS = [(0, 8), (8, 8), (16, 8), (24, 8), (0, 16), (16, 16), (0, 32)]
PRESERVE = 2  # what becomes of the rest of an SDWA result's word, if it is not zero
INLINE_FLOATS = range(240, 249)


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
    if name.startswith("V_SUBREV_U") and getattr(decoded, "clmp", False):
        raise NotImplementedError(f"it would not clamp {name.lower()}")
    if (access := ACCESS.fullmatch(name)) and not name.startswith("GLOBAL_LOAD"):
        is_direct = access[1] == "BUFFER" and field(16, 1)
        return None if is_direct else functools.partial(move, access, field, memory)
    is_plain_mfma = ONE_BLOCK_MFMA.match(name) and not field(59, 2)  # Its factors are in VGPRs.
    if is_plain_mfma and (shape := F16_MFMA.fullmatch(name)):
        return functools.partial(multiply, int(shape[1]), field)
    if encoding in REGISTER_FIELDS and re.search("[FIU]16", name):
        return with_low_registers(instruction, REGISTER_FIELDS[encoding])
    if EXTREME.fullmatch(name):
        return functools.partial(keep_nans, instruction, name.startswith("V_PK_"))
    has_signs = "SDWA" in encoding and (field(52, 2) or field(60, 2))
    if encoding in ("VOP1_SDWA", "VOP2_SDWA") and (has_signs or field(45, 1)):
        return with_whole_words(instruction, encoding == "VOP2_SDWA")
    is_unknown = name.startswith(("BUFFER_", "V_MFMA", "V_SMFMAC")) and not is_plain_mfma
    clamps_pair = name.startswith("V_PK_") and field(15, 1)
    if is_unknown or has_signs or clamps_pair:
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
    renamed = Substitute(bits, instruction)

    def correction(wave: Wave) -> bool:
        wave.vgprs[named[-1]] = renamed.run(wave, wave.vgprs[named])  # A comparison leaves it.
        return True

    return correction


def with_whole_words(instruction: Instruction, is_binary: bool) -> Correction:
    """Run an SDWA instruction in its long encoding, VOP3, on the parts that it selects."""
    field = instruction.field
    opcode = 0x100 + field(25, 6) if is_binary else 0x140 + field(9, 8)
    absolute, negate = (field(low, 1) | field(low + 8, 1) << 1 for low in (53, 52))
    first_word = 0b110100 << 26 | opcode << 16 | field(45, 1) << 15 | absolute << 8 | 2
    second_word = negate << 29 | VCC << 18 | FIRST_VGPR + 1 << 9 | FIRST_VGPR
    long = Substitute(second_word << 32 | first_word, instruction)

    def part(wave: Wave, register: int, options: int) -> np.ndarray:
        (low, width), is_scalar = PARTS[field(options, 3)], field(options + 7, 1)
        at_top = (
            wave.source(register if is_scalar else FIRST_VGPR + register)[0] << 32 - low - width
        )
        extended = at_top.view(np.int32 if field(options + 3, 1) else np.uint32) >> 32 - width
        return extended.view(np.uint32)

    def correction(wave: Wave) -> bool:
        target, (low, width) = wave.vgprs[field(17, 8)], PARTS[field(40, 3)]
        sources = part(wave, field(32, 8), 48), part(wave, field(9, 8) * is_binary, 56)
        result, mask = long.run(wave, np.array([*sources, target])), np.uint32(2**width - 1 << low)
        kept = target & ~mask if field(43, 2) == PRESERVE else 0
        np.copyto(target, result << low & mask | kept, where=wave.active())
        return True

    return correction


def keep_nans(instruction: Instruction, is_packed: bool, wave: Wave) -> bool:
    """A maximum or minimum of three f32, or of three pairs of f16."""
    field, kind = instruction.field, np.float16 if is_packed else np.float32
    is_nan = np.zeros((WAVE, 1 + is_packed), bool)
    for number, selects_high in enumerate((59, 60, 14)):
        operand = field(32 + 9 * number, 9)
        halves = [field(11 + number, 1), field(selects_high, 1)] if is_packed else [0]
        if operand not in INLINE_FLOATS:
            is_nan |= np.isnan(wave.source(operand).T.view(kind))[:, halves]
    instruction.run(wave.buffers)
    wave.vgprs[field(0, 8)].view(kind).reshape(WAVE, -1)[is_nan & wave.active()[:, None]] = np.nan
    return True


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


def multiply(depth: int, field: Callable[[int, int], int], wave: Wave) -> bool:
    """An MFMA of f16 on a block of 16x16, for which each quarter of the wave has some terms."""

    factors = [wave.source(field(low, 9), depth // 8).T for low in (32, 41)]
    words = np.ascontiguousarray(factors)
    sizes = words.view(np.uint16) & 0x7FFF
    all_are_normal_or_zero = sizes.max() < 0x7C00 and (sizes - np.uint16(1)).min() >= 0x3FF
    if all_are_normal_or_zero:
        return False
    with np.errstate(all="ignore"):
        left, right = words.view(np.float16).astype(np.float64).reshape(2, 4, 16, -1)
        # Each quarter gets four adjacent rows, one in each register.
        block = np.einsum("qmk,qnk->mn", left, right).reshape(4, 4, 16)
        totals = block.swapaxes(0, 1).reshape(4, WAVE)
        totals += wave.source(field(50, 9), 4, field(15, 1)).view(np.float32)
        wave.registers(field(0, 8), 4, field(15, 1)).view(np.float32)[:] = totals
    return True
