"""Puts the weights into a `.vmfb` that IREE has compiled without them.

A `.vmfb` is a zip archive whose first file is a flatbuffer. That has a table of read-only segments,
and gives the offset and length of each one that is a file of its own. IREE gets a short mark for
each weight. A segment that has marks is then written again, with weights, after the last file:

    flatbuffer | segment with marks | kernels | segment with weights | the archive's directory
"""

import ctypes
import hashlib
import io
import re
import struct
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple
from zipfile import ZipFile

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import util

from padc.errors import InternalError
from padc.passes.support import constants, edit
from padc.runtime import arrays
from padc.support import jobs

MAGIC = hashlib.sha256(b"padc weight").digest()
MARK = struct.Struct(f"<{len(MAGIC)}sQQ")  # then the weight's number and its bytes
TYPED_WEIGHT = re.compile(rf"{constants.WEIGHT.pattern} : (tensor<(?:[^<>]|<[^<>]*>)*>)")
COMPOSITE = re.compile(r"#util\.composite<(\d+)xi8")

# The numbers of fields in IREE's `bytecode_module_def.fbs`.
RODATA_SEGMENTS, EXTERNAL_OFFSET, EXTERNAL_LENGTH = 9, 3, 4
FLATBUFFER_ID = b"IREE"  # after its length and the offset of its root
# The signature of each record at the end of a zip64 archive, and where it has an offset.
DIRECTORY_END, DIRECTORY_OFFSET_AT = b"PK\6\6", 48
LOCATOR, DIRECTORY_END_OFFSET_AT = b"PK\6\7", 8

# Where a file's checksum is, in its header and in its entry of the directory.
HEADER_CHECKSUM_AT, ENTRY_CHECKSUM_AT = 14, 16
# The weights are written in batches, so that the module grows as their memory is released.
BATCHES, LEAST_BATCH_BYTES = 16, 32 << 20


class Place(NamedTuple):
    weight: int
    offset: int
    size: int


def mark_weights(module: ir.Module) -> None:
    """Replace the name of each weight by a mark, in the buffers that IREE has laid out."""
    for op in edit.find(module.operation, util.BufferConstantOp):
        if constants.WEIGHT.search(text := str(op.attributes["value"])):
            op.attributes["value"] = ir.Attribute.parse(with_marks(text))
            # Whatever its size, a segment that has a type is a file of its own.
            op.attributes["mime_type"] = ir.StringAttr.get("application/octet-stream")


def with_marks(attribute: str) -> str:
    """The bindings cannot take a `#util.composite` apart, so this edits its text."""
    removed = 0

    def mark(found: re.Match[str]) -> str:
        nonlocal removed
        size = constants.stored_bytes(ir.RankedTensorType(ir.Type.parse(found[2])))
        removed += size - MARK.size
        return f'dense<"0x{MARK.pack(MAGIC, int(found[1]), size).hex()}"> : vector<{MARK.size}xi8>'

    marked = TYPED_WEIGHT.sub(mark, attribute)
    return COMPOSITE.sub(lambda found: f"#util.composite<{int(found[1]) - removed}xi8", marked, 1)


@dataclass
class Layout:
    """What goes where in the whole module."""

    size: int
    literals: dict[int, bytes] = field(default_factory=dict)  # by offset
    places: list[Place] = field(default_factory=list)

    def add_literal(self, literal: bytes) -> None:
        self.literals[self.size] = literal
        self.size += len(literal)

    def add_segment(self, marked: bytes) -> None:
        """Append a segment, with room for a weight in place of each mark."""
        first, *parts = marked.split(MAGIC)
        self.add_literal(first)
        for part in parts:
            _, number, size = MARK.unpack_from(MAGIC + part)
            self.places.append(Place(number, self.size, size))
            self.size += size
            self.add_literal(part[MARK.size - len(MAGIC) :])


def lay_out(weightless: bytes) -> Layout:
    directory_end, locator = weightless.rindex(DIRECTORY_END), weightless.rindex(LOCATOR)
    directory = read("<Q", weightless, directory_end + DIRECTORY_OFFSET_AT)
    edited, base, layout = bytearray(weightless), segments_base(weightless), Layout(directory)
    for offset_at, length_at in external_segments(weightless):
        start = base + read("<Q", weightless, offset_at)
        if MAGIC in (segment := weightless[start : start + read("<Q", weightless, length_at)]):
            layout.add_literal(bytes(-layout.size % arrays.ALIGNMENT))
            start = layout.size
            layout.add_segment(segment)
            struct.pack_into("<Q", edited, offset_at, start - base)
            struct.pack_into("<Q", edited, length_at, layout.size - start)
    if len(layout.places) != weightless.count(MAGIC):
        raise InternalError("internal error: IREE has put a weight where padc cannot find it")
    for at in (directory_end + DIRECTORY_OFFSET_AT, locator + DIRECTORY_END_OFFSET_AT):
        struct.pack_into("<Q", edited, at, read("<Q", weightless, at) + layout.size - directory)
    start = flatbuffer_start(weightless) - 4  # The first file begins with the flatbuffer's length.
    length = ZipFile(io.BytesIO(weightless)).infolist()[0].file_size
    checksum = zlib.crc32(edited[start : start + length])
    for at in (HEADER_CHECKSUM_AT, directory + ENTRY_CHECKSUM_AT):
        struct.pack_into("<I", edited, at, checksum)
    layout.literals[0] = bytes(edited[:directory])
    layout.add_literal(bytes(edited[directory:]))
    return layout


def insert_weights(weightless: bytes, weights: list[constants.Weight]) -> memoryview:
    """The whole module. `weights` is emptied, so that each is freed once it is written."""
    if MAGIC not in weightless:
        return memoryview(weightless)
    layout = lay_out(weightless)
    module = arrays.empty([layout.size], "uint8")
    for offset, literal in layout.literals.items():
        module[offset : offset + len(literal)] = np.frombuffer(literal, np.uint8)
    batch_bytes = max(LEAST_BATCH_BYTES, layout.size // BATCHES)
    batches: dict[int, list[tuple[constants.Weight, np.ndarray]]] = {}
    for number, offset, size in layout.places:
        batch = batches.setdefault(offset // batch_bytes, [])
        batch.append((weights[number], module[offset : offset + size]))
    weights.clear()
    for batch in batches.values():
        if len(batches) > 1:
            release_freed_memory()
        jobs.in_threads(lambda pair: write(*pair), batch)
        batch.clear()
    return module.data


def release_freed_memory() -> None:
    """glibc would keep the pages of the weights that are written and freed."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def write(weight: constants.Weight, target: np.ndarray) -> None:
    for piece in weight():
        target[: piece.nbytes].view(piece.dtype).reshape(piece.shape)[...] = piece
        target = target[piece.nbytes :]
    if target.size:
        raise InternalError("internal error: a weight is smaller than its type")


def read(kind: str, module: bytes, at: int) -> int:
    return int(struct.unpack_from(kind, module, at)[0])


def flatbuffer_start(module: bytes) -> int:
    return module.index(FLATBUFFER_ID) - 4


def segments_base(module: bytes) -> int:
    """What the offsets of segments count from: the end of the flatbuffer, aligned."""
    start = flatbuffer_start(module)
    end = start + read("<I", module, start - 4)
    return end + -end % arrays.ALIGNMENT


def external_segments(module: bytes) -> Iterator[tuple[int, int]]:
    """Where the flatbuffer holds the offset and the length of each segment that is outside it."""

    def follow(at: int) -> int:
        return at + read("<I", module, at)

    def field_at(table: int, number: int) -> int:
        """Zero for a field that is left out."""
        vtable, slot = table - read("<i", module, table), 4 + 2 * number
        offset = read("<H", module, vtable + slot) if slot < read("<H", module, vtable) else 0
        return offset and table + offset

    segments = follow(field_at(follow(flatbuffer_start(module)), RODATA_SEGMENTS))
    for number in range(read("<I", module, segments)):
        table = follow(segments + 4 + 4 * number)
        if offset_at := field_at(table, EXTERNAL_OFFSET):
            yield offset_at, field_at(table, EXTERNAL_LENGTH)
