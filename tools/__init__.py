"""The command lines. This module is the first that any of them imports."""

import signal
import sys
from types import TracebackType

_print_exception = sys.excepthook


def end_as_interrupted() -> None:
    """At once, and so that a shell sees the signal. Unloading torch would take seconds."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)


def _unless_interrupted(
    kind: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    """Ctrl-C during a command's imports is silent too."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, KeyboardInterrupt):
        cause = cause.__context__  # An extension module turns it into an `ImportError`.
    if cause is not None:
        end_as_interrupted()
    _print_exception(kind, error, traceback)


sys.excepthook = _unless_interrupted
