"""As much of ELF as it takes to load a position-independent rv32 library."""

import struct
from dataclasses import dataclass

import numpy as np

from padc.errors import Error

MAGIC, RISCV = b"\x7fELF\x01\x01", 243  # 32 bits, little-endian
LOAD, SYMBOLS, RELOCATIONS, FUNCTION, RELATIVE = 1, 2, 4, 2, 3


@dataclass(frozen=True)
class Library:
    image: np.ndarray  # as it lies in memory
    functions: dict[str, int]  # their addresses


def load(file: bytes, base: int) -> Library:
    """The library in `file`, relocated to the address `base`."""
    if not file.startswith(MAGIC) or file[18:20] != RISCV.to_bytes(2, "little"):
        raise Error("the cluster's code is not an rv32 ELF file")

    def table(layout: str, start: int, size: int) -> list[tuple[int, ...]]:
        return list(struct.iter_unpack(layout, file[start : start + size]))

    headers_at, sections_at, header_count, section_count = struct.unpack_from("<28xII8xH2xH", file)
    segments = [h for h in table("<III4xII8x", headers_at, 32 * header_count) if h[0] == LOAD]
    image = np.zeros(max(address + size for _, _, address, _, size in segments), np.uint8)
    for _, start, address, stored, _ in segments:
        image[address : address + stored] = np.frombuffer(file, np.uint8, stored, start)
    sections, functions = table("<4xI8xIII12x", sections_at, 40 * section_count), {}
    for kind, start, size, link in sections:
        for address, info, addend in table("<IIi", start, size) if kind == RELOCATIONS else ():
            if info != RELATIVE:
                raise Error("the cluster's code calls a function that it does not hold")
            image[address : address + 4].view(np.uint32)[0] = base + addend
        for name, address, info in table("<II4xB3x", start, size) if kind == SYMBOLS else ():
            if info & 15 == FUNCTION:
                first = sections[link][1] + name
                functions[file[first : file.index(0, first)].decode()] = base + address
    return Library(image, functions)
