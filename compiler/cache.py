"""What padc keeps on disk between runs. Nothing here may fail a compile: a fault is a miss.

An entry is a file named by its key. It appears by renaming, and starts with a line that holds the
format's version and a checksum of the rest.
"""

import contextlib
import os
import re
import zlib
from pathlib import Path

import platformdirs

from padc.errors import Error
from padc.runtime import artifact, files

FORMAT_VERSION = 1
MODELS, MODULES, KERNELS, TUNINGS = "models", "modules", "kernels", "tunings"
COMPILED = (MODELS, MODULES, KERNELS)  # the shelves whose entries a compile can make again

FOLDER_VARIABLE, SIZE_VARIABLE = "PADC_CACHE", "PADC_CACHE_MB"
DEFAULT_MEGABYTES = 4096

# An entry, or what a killed writer left of one. The folder may hold files that are not padc's.
ENTRY = re.compile(r"[0-9a-f]{64}\.padc(\..*\.partial)?")


def folder() -> Path | None:
    """Where the cache is, or None if it is turned off."""
    name = os.environ.get(FOLDER_VARIABLE)
    if name == "off":
        return None
    return Path(name).expanduser() if name else platformdirs.user_cache_path("padc")


def size_limit() -> float:
    text = os.environ.get(SIZE_VARIABLE) or str(DEFAULT_MEGABYTES)
    if not re.fullmatch(r"[0-9]+(\.[0-9]*)?", text):
        raise Error(f"{SIZE_VARIABLE} must be a number of megabytes, but is {text!r}")
    return float(text) * 2**20


def heading(*parts: bytes | memoryview) -> bytes:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return f"padc cache {FORMAT_VERSION} {checksum:08x}\n".encode()


def has(shelf: str) -> bool:
    root = folder()
    return root is not None and os.path.isdir(root / shelf)


def load(shelf: str, key: str | None) -> bytes | None:
    contents = load_aligned(shelf, key)
    return None if contents is None else bytes(contents)


def load_aligned(shelf: str, key: str | None) -> memoryview | None:
    """An entry, in memory that a model can run from."""
    root = folder()
    return read(root / shelf / f"{key}.padc") if root and key else None


def read(path: Path) -> memoryview | None:
    try:
        with path.open("rb") as file:
            found = file.read(len(heading()))
            contents = artifact.read_aligned(file)
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # for `trim`
    return contents if found == heading(contents) else None


def store(shelf: str, key: str | None, *parts: bytes | memoryview) -> None:
    if key and (root := folder()):
        with contextlib.suppress(Error):
            files.write(files.make_folder(root / shelf) / f"{key}.padc", heading(*parts), *parts)


def entries(*shelves: str) -> list[Path]:
    root = folder()
    walk = [step for shelf in shelves for step in os.walk(root / shelf)] if root else []
    return [Path(top, name) for top, _, names in walk for name in names if ENTRY.fullmatch(name)]


def trim(limit: float) -> None:
    """Remove the code that was used longest ago, until the rest takes at most `limit` bytes."""
    found = {}
    for path in entries(*COMPILED):
        with contextlib.suppress(OSError):  # Another process may be at the same work.
            found[path] = path.stat()
    excess = sum(status.st_size for status in found.values()) - limit
    for path in sorted(found, key=lambda path: found[path].st_mtime):
        if excess > 0:
            with contextlib.suppress(OSError):
                path.unlink()
            excess -= found[path].st_size


def clear() -> int:
    """Remove all compiled code and every tuning result from the cache, and count them."""
    found = entries(*COMPILED, TUNINGS)
    for path in found:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise Error(f"cannot remove {path}: {error.strerror}") from error
    return len(found)
