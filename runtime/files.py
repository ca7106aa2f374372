"""Writing a file so that it never holds part of what was meant for it."""

import contextlib
import errno
import os
import secrets
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from padc.errors import Error

Name = str | os.PathLike[str]


def write(name: Name, *parts: bytes | memoryview) -> None:
    """Write by renaming. A link is followed, and a pipe or a device is written as it is.

    A file that is replaced keeps its permissions and, as far as this process may, its owner.
    """
    with writing(name):
        if is_stream(name):
            with open(name, "wb") as file:
                return file.writelines(parts)
        path = Path(os.path.realpath(name))
        partial = Path(f"{path}.{secrets.token_hex(4)}.partial")
        try:
            with partial.open("wb") as file:
                inherit_access(partial, path)
                file.writelines(parts)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def inherit_access(new: Path, old: Path) -> None:
    try:
        status = old.stat()
    except FileNotFoundError:
        return
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)) if os.name == "posix" else ():
        with contextlib.suppress(OSError):
            os.chown(new, owner, group)
    with contextlib.suppress(PermissionError):  # Some file systems have no modes.
        new.chmod(stat.S_IMODE(status.st_mode))


def require_writable(name: Name) -> None:
    """Raise now what `write` would raise later, and change nothing."""
    with writing(name):
        path = Path(os.path.realpath(name))
        if path.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if path.exists() and not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        if not is_stream(name):
            tempfile.TemporaryFile(dir=path.parent).close()


def make_folder(name: Name) -> Path:
    with writing(name):
        Path(name).mkdir(parents=True, exist_ok=True)
    return Path(name)


def is_stream(name: Name) -> bool:
    return os.path.exists(name) and not os.path.isfile(name)


@contextlib.contextmanager
def writing(name: Name) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot write {name}: {error.strerror}") from error
