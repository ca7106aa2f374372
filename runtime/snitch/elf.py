"""As much of ELF as it takes to load an rv32 library, and to write and read an executable."""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from padc.errors import Error

MAGIC, RISCV = b"\x7fELF\x01\x01", 243  # 32 bits, little-endian
EXECUTABLE_FILE, DOUBLE_FLOAT_ABI = 2, 4
LOAD, READ_WRITE_EXECUTE = 1, 7  # the type and the flags of a segment
BYTES, SYMBOLS, STRINGS, RELOCATIONS, ZEROS = 1, 2, 3, 4, 8  # the types of sections
WRITTEN_AND_LOADED, HOLDS_CODE = 3, 4  # their flags
OBJECT, FUNCTION, GLOBAL = 1, 2, 0x10  # of a symbol
RELATIVE = 3  # the one type of relocation
ALIGNMENT = 64  # of a segment, in the file and in memory

FILE_HEADER = struct.Struct("<16sHHIIIIIHHHHHH")
SEGMENT, SECTION, SYMBOL = struct.Struct("<8I"), struct.Struct("<10I"), struct.Struct("<IIIBxH")


class Symbol(NamedTuple):
    address: int
    size: int = 0
    is_function: bool = False


class Section(NamedTuple):
    """A section's header."""

    name: int = 0
    kind: int = 0
    flags: int = 0
    address: int = 0
    offset: int = 0
    size: int = 0
    link: int = 0
    info: int = 0
    alignment: int = 0
    entry_size: int = 0


@dataclass(frozen=True)
class Segment:
    """`size` bytes of memory. Those that `contents` does not cover are zero."""

    address: int
    size: int
    contents: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint8))

    def holds(self, symbol: Symbol) -> bool:
        return self.address <= symbol.address <= self.address + self.size - symbol.size


@dataclass(frozen=True)
class Executable:
    entry: int
    segments: list[Segment]
    symbols: dict[str, Symbol]

    def view(self, name: str) -> np.ndarray:
        """The stored bytes that the symbol `name` stands for."""
        symbol = self.symbols[name]
        segment = next(each for each in self.segments if each.holds(symbol))
        return segment.contents[symbol.address - segment.address :][: symbol.size]


@dataclass(frozen=True)
class Library:
    image: np.ndarray  # as it lies in memory
    functions: dict[str, int]  # their addresses
    base: int


class Reader:
    def __init__(self, file: bytes) -> None:
        if not file.startswith(MAGIC) or file[18:20] != RISCV.to_bytes(2, "little"):
            raise Error("the cluster's code is not an rv32 ELF file")
        self.file = file
        _, _, _, _, self.entry, segments_at, sections_at, *_, segments, _, sections, _ = (
            FILE_HEADER.unpack_from(file)
        )
        self.segments = [
            Segment(address, size, np.frombuffer(file, np.uint8, stored, start).copy())
            for kind, start, address, _, stored, size, *_ in self.table(
                SEGMENT, segments_at, segments * SEGMENT.size
            )
            if kind == LOAD
        ]
        headers = self.table(SECTION, sections_at, sections * SECTION.size)
        self.sections = [Section(*header) for header in headers]

    def table(self, row: struct.Struct, start: int, size: int) -> list[tuple[int, ...]]:
        return list(row.iter_unpack(self.file[start : start + size]))

    def symbols(self) -> Iterator[tuple[str, Symbol]]:
        for section in self.sections:
            if section.kind == SYMBOLS:
                rows = self.table(SYMBOL, section.offset, section.size)
                for name, address, size, info, _ in rows[1:]:
                    first = self.sections[section.link].offset + name
                    text = self.file[first : self.file.index(0, first)].decode()
                    yield text, Symbol(address, size, info & 15 == FUNCTION)

    def relocations(self) -> Iterator[tuple[int, ...]]:
        for section in self.sections:
            if section.kind == RELOCATIONS:
                yield from self.table(struct.Struct("<IIi"), section.offset, section.size)


def has_suffix(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(".elf")


def load(file: bytes, base: int) -> Library:
    """The position-independent library in `file`, relocated to the address `base`."""
    reader = Reader(file)
    image = np.zeros(max(each.address + each.size for each in reader.segments), np.uint8)
    for segment in reader.segments:
        image[segment.address :][: segment.contents.size] = segment.contents
    for address, kind, addend in reader.relocations():
        if kind != RELATIVE:
            raise Error("the cluster's code calls a function that it does not hold")
        image[address : address + 4].view(np.uint32)[0] = base + addend
    functions = {name: base + each.address for name, each in reader.symbols() if each.is_function}
    return Library(image, functions, base)


def read(file: bytes) -> Executable:
    try:
        reader = Reader(file)
        return Executable(reader.entry, reader.segments, dict(reader.symbols()))
    except (struct.error, ValueError, IndexError) as error:
        raise Error("the ELF file is truncated or damaged") from error


def write(executable: Executable) -> bytes:
    """The file, with a section for each segment that is named after its symbol."""
    segments = executable.segments
    file = bytearray(FILE_HEADER.size + len(segments) * SEGMENT.size)
    names, sections = bytearray(1), [Section()]
    suffixes = {symbol: f".{text}" for text, symbol in reversed(executable.symbols.items())}

    def append(data: bytes | bytearray) -> int:
        file.extend(bytes(-len(file) % ALIGNMENT) + data)
        return len(file) - len(data)

    def name(text: str) -> int:
        names.extend(text.encode() + b"\0")
        return len(names) - len(text) - 1

    for number, segment in enumerate(segments):
        address, stored = segment.address, segment.contents.size
        offset = append(segment.contents.tobytes())
        header = LOAD, offset, address, address, stored, segment.size, READ_WRITE_EXECUTE, ALIGNMENT
        SEGMENT.pack_into(file, FILE_HEADER.size + number * SEGMENT.size, *header)
        is_code = segment.holds(Symbol(executable.entry))
        suffix = suffixes.get(Symbol(address, segment.size), "")
        title = name(".text" if is_code else (".data" if stored else ".bss") + suffix)
        flags = WRITTEN_AND_LOADED | HOLDS_CODE * is_code
        kind = BYTES if stored else ZEROS
        sections.append(Section(title, kind, flags, address, offset, stored or segment.size))

    table = bytearray(SYMBOL.size)
    for text, symbol in executable.symbols.items():
        home = next(number for number, each in enumerate(segments, 1) if each.holds(symbol))
        info = GLOBAL | (FUNCTION if symbol.is_function else OBJECT)
        table += SYMBOL.pack(name(text), symbol.address, symbol.size, info, home)
    strings = len(sections) + 1
    symbols = Section(name(".symtab"), SYMBOLS, offset=append(table), size=len(table))
    sections.append(symbols._replace(link=strings, info=1, entry_size=SYMBOL.size))
    sections.append(Section(name(".strtab"), STRINGS, offset=append(names), size=len(names)))
    sections_at = append(b"".join(SECTION.pack(*section) for section in sections))

    identity = MAGIC + b"\x01", EXECUTABLE_FILE, RISCV, 1
    places = executable.entry, FILE_HEADER.size, sections_at
    sizes = FILE_HEADER.size, SEGMENT.size, len(segments), SECTION.size, len(sections)
    FILE_HEADER.pack_into(file, 0, *identity, *places, DOUBLE_FLOAT_ABI, *sizes, strings)
    return bytes(file)
