"""Reads a code object, which is the ELF file of an executable's kernels, as a GPU's loader does."""

import ctypes
import io
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from padc.errors import Error

HEADER = struct.Struct("<40xQ10xHH2x")  # where the section headers are, their size and their count
SECTION = struct.Struct("<4xIQQQQI20x")  # type, flags, address, offset, size and linked section
SYMBOL = struct.Struct("<I4xQ8x")  # name and address
RELOCATIONS, NOTE, NO_BITS, DYNAMIC_SYMBOLS = 4, 7, 8, 11  # types of section
ALLOCATED = 2  # a section's flag
METADATA = 32  # the type of the note that describes the kernels
# LDS, scratch, the entry's offset, COMPUTE_PGM_RSRC2, the enabled SGPRs and the preloaded ones.
DESCRIPTOR = struct.Struct("<II8xq28xIHH4x")
ARGUMENTS_POINTER = 8  # among the enabled SGPRs
LDS_GRANULE, LDS_SHIFT = 512, 15  # how a launch puts the size of LDS into COMPUTE_PGM_RSRC2

# Gives the value of a launch's next argument, from its size and whether it is an address.
NextArgument = Callable[[int, bool], int]


@dataclass(frozen=True)
class Launch:
    """What the command processor hands to the waves of a kernel."""

    entry: int
    resources: int  # COMPUTE_PGM_RSRC2
    scratch_bytes: int
    arguments: ctypes.Array[ctypes.c_char]
    sgprs: list[int]


class CodeObject:
    def __init__(self, address: int) -> None:
        """Load the ELF file at `address`."""
        table, size, count = HEADER.unpack(ctypes.string_at(address, HEADER.size))
        file = ctypes.string_at(address, table + size * count)
        sections = list(SECTION.iter_unpack(file[table:]))
        end = max(start + size for _, _, start, _, size, _ in sections)
        self.image = ctypes.create_string_buffer(end + 64)  # The decoder reads ahead.
        self.symbols: dict[str, int] = {}
        for kind, flags, start, offset, size, link in sections:
            contents = file[offset : offset + size]
            if flags & ALLOCATED and kind != NO_BITS:
                struct.pack_into(f"{size}s", self.image, start, contents)
            if kind == RELOCATIONS and size:
                raise Error("the emulator cannot load a code object that has relocations")
            if kind == DYNAMIC_SYMBOLS:
                names = sections[link][3]
                for name, value in SYMBOL.iter_unpack(contents):
                    self.symbols[file[names + name : file.index(0, names + name)].decode()] = value
            if kind == NOTE:
                metadata = unpack(io.BytesIO(dict(notes(contents))[METADATA]))
        self.kernels = {kernel[".name"]: kernel for kernel in metadata["amdhsa.kernels"]}

    def prepare(
        self, name: str, grid: Sequence[int], block: Sequence[int], next_argument: NextArgument
    ) -> Launch:
        """A launch of the kernel `name`."""
        kernel = self.kernels[name]
        start = self.symbols[kernel[".symbol"]]
        lds, scratch, entry, resources, enabled, preload = DESCRIPTOR.unpack_from(self.image, start)
        if enabled & 0x7F not in (0, ARGUMENTS_POINTER):
            raise Error(f"the emulator has no dispatch packet or queue, which {name} reads")
        hidden = {f"hidden_block_count_{axis}": count for axis, count in zip("xyz", grid)}
        hidden |= {f"hidden_group_size_{axis}": size for axis, size in zip("xyz", block)}
        arguments = ctypes.create_string_buffer(kernel[".kernarg_segment_size"] + 64)
        for argument in kernel.get(".args", []):
            kind, size = argument[".value_kind"], argument[".size"]
            if kind.startswith("hidden_"):
                value = hidden.get(kind, 0)
            else:
                value = next_argument(size, kind == "global_buffer")
            raw = value.to_bytes(size, "little")
            struct.pack_into(f"{size}s", arguments, argument[".offset"], raw)
        high, low = divmod(ctypes.addressof(arguments), 2**32)
        preloaded = struct.unpack_from(f"<{preload & 0x7F}I", arguments, 4 * (preload >> 7))
        resources |= -(-lds // LDS_GRANULE) << LDS_SHIFT
        address = ctypes.addressof(self.image) + start + entry
        return Launch(address, resources, scratch, arguments, [low, high, *preloaded])


def notes(section: bytes) -> Iterator[tuple[int, bytes]]:
    """The type and the contents of each note."""
    while section:
        name_size, size, kind = struct.unpack_from("<III", section)
        start = 12 + name_size + -name_size % 4
        yield kind, section[start : start + size]
        section = section[start + size + -size % 4 :]


def unpack(stream: io.BytesIO) -> Any:
    """One value of the part of MessagePack that LLVM writes a kernel's metadata in."""

    def number(size: int) -> int:
        return int.from_bytes(stream.read(size), "big")

    tag = number(1)
    if tag < 0x80:
        return tag
    if tag < 0x90 or tag == 0xDE:
        count = number(2) if tag == 0xDE else tag - 0x80
        return {unpack(stream): unpack(stream) for _ in range(count)}
    if tag < 0xA0 or tag == 0xDC:
        return [unpack(stream) for _ in range(number(2) if tag == 0xDC else tag - 0x90)]
    if tag < 0xC0 or tag in (0xD9, 0xDA):
        return stream.read(tag - 0xA0 if tag < 0xC0 else number(tag - 0xD8)).decode()
    if tag in (0xC2, 0xC3):
        return tag == 0xC3
    if 0xCC <= tag <= 0xCF:
        return number(1 << tag - 0xCC)
    raise Error(f"the emulator cannot read a kernel's metadata: it has the tag {tag:#x}")
