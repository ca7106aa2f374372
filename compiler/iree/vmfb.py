"""Puts the weights into a `.vmfb` that IREE has compiled without them.

A `.vmfb` is a zip archive whose first file is a flatbuffer. That has a table of read-only segments,
and gives the offset and length of each one that is a file of its own. IREE gets a short mark for
each weight. A segment that has marks is then written again, with weights, after the last file:

    flatbuffer | segment with marks | kernels | segment with weights | the archive's directory
"""

import hashlib
import re
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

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


def insert_weights(weightless: bytes, weights: list[constants.Weight]) -> memoryview:
    """The whole module. `weights` is emptied, so that each is freed once it is written."""
    if MAGIC not in weightless:
        return memoryview(weightless)
    directory_end, locator = weightless.rindex(DIRECTORY_END), weightless.rindex(LOCATOR)
    directory = read("<Q", weightless, directory_end + DIRECTORY_OFFSET_AT)
    head, base, end = bytearray(weightless[:directory]), segments_base(weightless), directory
    literals: dict[int, bytes] = {}  # by offset
    places: list[tuple[constants.Weight, int, int]] = []  # with offset and size
    for offset_at, length_at in external_segments(weightless):
        start = base + read("<Q", weightless, offset_at)
        first, *marked = weightless[start : start + read("<Q", weightless, length_at)].split(MAGIC)
        if not marked:
            continue
        start = end + -end % arrays.ALIGNMENT
        literals[end] = bytes(start - end) + first
        end = start + len(first)
        for part in marked:
            _, number, size = MARK.unpack_from(MAGIC + part)
            places.append((weights[number], end, size))
            literals[end + size] = literal = part[MARK.size - len(MAGIC) :]
            end += size + len(literal)
        struct.pack_into("<Q", head, offset_at, start - base)
        struct.pack_into("<Q", head, length_at, end - start)
    if len(places) != weightless.count(MAGIC):
        raise InternalError("internal error: IREE has put a weight where padc cannot find it")
    tail = bytearray(weightless[directory:])
    for at in (directory_end + DIRECTORY_OFFSET_AT, locator + DIRECTORY_END_OFFSET_AT):
        struct.pack_into("<Q", tail, at - directory, read("<Q", weightless, at) + end - directory)

    module = arrays.empty([end + len(tail)], "uint8")
    for offset, literal in [(0, bytes(head)), *literals.items(), (end, bytes(tail))]:
        module[offset : offset + len(literal)] = np.frombuffer(literal, np.uint8)
    weights.clear()
    with ThreadPoolExecutor(jobs.limit()) as pool:
        writes = [pool.submit(write, weight, module[at : at + n]) for weight, at, n in places]
        places.clear()
    for done in writes:
        done.result()
    return module.data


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

    def field(table: int, number: int) -> int:
        """Zero for a field that is left out."""
        vtable, slot = table - read("<i", module, table), 4 + 2 * number
        offset = read("<H", module, vtable + slot) if slot < read("<H", module, vtable) else 0
        return offset and table + offset

    segments = follow(field(follow(flatbuffer_start(module)), RODATA_SEGMENTS))
    for number in range(read("<I", module, segments)):
        table = follow(segments + 4 + 4 * number)
        if offset_at := field(table, EXTERNAL_OFFSET):
            yield offset_at, field(table, EXTERNAL_LENGTH)
