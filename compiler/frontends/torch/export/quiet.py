"""Runs torch's tracers for one thread at a time, and keeps what they print from the user."""

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

from torch._dynamo.convert_frame import compile_lock


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Drop torch's warnings about its own doings, and the logs and the graph that a failure prints.

    Tracing patches the module and much of torch, so it takes the lock of torch's own compiles.
    What other threads print or log meanwhile gets through.
    """
    owner = threading.get_ident()

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return threading.get_ident() != owner or record.levelno > logging.ERROR

    with compile_lock, warnings.catch_warnings(), contextlib.ExitStack() as stack:
        for handler in handlers():
            handler.addFilter(is_from_elsewhere)
            stack.callback(handler.removeFilter, is_from_elsewhere)
        stack.enter_context(Muted(sys.stderr))
        warnings.simplefilter("ignore", FutureWarning)
        warnings.filterwarnings("ignore", "The tensor attribute.*_flat_weights")
        warnings.filterwarnings("ignore", "Using padding='same'")
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        yield


def handlers() -> set[logging.Handler]:
    loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    return {handler for logger in loggers for handler in getattr(logger, "handlers", ())}


class Muted:
    """Stands in for `sys.stderr`, and drops what the thread that entered it writes.

    A library that is first imported meanwhile may keep it, so afterwards it passes everything on.
    """

    def __init__(self, stream: TextIO | None) -> None:
        self.stream = stream
        self.thread: int | None = None

    def __enter__(self) -> None:
        self.thread, sys.stderr = threading.get_ident(), self

    def __exit__(self, *error: object) -> None:
        self.thread = None
        if sys.stderr is self:  # or else another thread has redirected it
            sys.stderr = self.stream

    def write(self, text: str) -> int:
        if self.stream is None or threading.get_ident() == self.thread:
            return len(text)
        return self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)
