"""The file: an IREE module, then a trailer with its checksum, which IREE ignores."""

import os
import zlib
from pathlib import Path

from padc.errors import Error
from padc.runtime import files

MAGIC = b"padc-crc"


def trailer(module: bytes) -> bytes:
    return MAGIC + zlib.crc32(module).to_bytes(4, "little")


def read(path: str | os.PathLike[str]) -> bytes:
    """The module in the file at `path`, once its checksum is found right."""
    try:
        contents = Path(path).read_bytes()
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from error
    if not contents:
        raise Error(f"{path} is empty")
    size = len(trailer(b""))
    module, found = contents[:-size], contents[-size:]
    if not found.startswith(MAGIC):
        raise Error(f"{path} is truncated, or is not an artifact that padc wrote")
    if found != trailer(module):
        raise Error(f"{path} is damaged: its checksum does not match")
    return module


def write(path: str | os.PathLike[str], module: bytes) -> None:
    files.write(path, module, trailer(module))
