"""The file: an IREE module, then a trailer with its checksum, which IREE ignores."""

import os
import zlib
from io import BufferedReader

from padc.errors import Error
from padc.runtime import arrays, files

MAGIC = b"padc-crc"


def trailer(module: bytes | memoryview) -> bytes:
    return MAGIC + zlib.crc32(module).to_bytes(4, "little")


def read(path: str | os.PathLike[str]) -> memoryview:
    """The module in the file at `path`, once its checksum is found right."""
    try:
        with open(path, "rb") as file:
            contents = read_aligned(file)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from error
    if not contents:
        raise Error(f"{path} is empty")
    size = len(trailer(b""))
    module, found = contents[:-size], bytes(contents[-size:])
    if not found.startswith(MAGIC):
        raise Error(f"{path} is truncated, or is not an artifact that padc wrote")
    if found != trailer(module):
        raise Error(f"{path} is damaged: its checksum does not match")
    return module


def read_aligned(file: BufferedReader) -> memoryview:
    """The rest of `file`, in memory that a model can run from without a copy."""
    if not file.seekable():
        return memoryview(file.read())
    contents = arrays.empty([os.fstat(file.fileno()).st_size - file.tell()], "uint8").data
    return contents[: file.readinto(contents)]


def write(path: str | os.PathLike[str], module: bytes | memoryview) -> None:
    files.write(path, module, trailer(module))
