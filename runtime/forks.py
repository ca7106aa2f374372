"""What keeps a forked child from waiting for threads that only its parent has."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Iterator

from padc.errors import Error


def register(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, on the systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def new_lock() -> contextlib.AbstractContextManager[bool]:
    """A lock that `fork` waits for. One that is made later must be taken first."""
    lock = threading.RLock()
    register(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def keep_forever(thing: object) -> None:
    """Never destroy `thing`, not even at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


class LongWork:
    """Work that is too long for `fork` to wait for, and that takes the locks of other libraries."""

    def __init__(self, name: str) -> None:
        self.name, self.cut_short = name, False
        self.threads: list[int] = []
        register(after_in_child=self.note_fork)

    def note_fork(self) -> None:
        self.cut_short |= any(thread != threading.get_ident() for thread in self.threads)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if self.cut_short:
            raise Error(
                f"cannot {self.name} in a process that was forked during another thread's "
                f"{self.name}: fork before or after it, or use the start method 'spawn'"
            )
        self.threads.append(threading.get_ident())
        try:
            yield
        finally:
            self.threads.remove(threading.get_ident())
