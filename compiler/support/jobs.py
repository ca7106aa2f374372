"""Runs a function on many arguments side by side: in threads, or in processes.

padc's passes are Python, so only processes run them at once. A fork of the user's process could
deadlock, and `multiprocessing`'s other methods run the user's script again. So a new interpreter,
the server, imports the passes once and forks the workers.
"""

import contextlib
import multiprocessing
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib import import_module
from typing import IO, Any, TypeVar

from padc.errors import Error
from padc.support import fingerprint

VARIABLE = "PADC_JOBS"
MOST_BY_DEFAULT = 16

Argument = TypeVar("Argument")
Result = TypeVar("Result")


class WorkerError(Error):
    """A job failed in another process, or that process did."""


def limit() -> int:
    """How many jobs may run at once."""
    text = os.environ.get(VARIABLE)
    if not text:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
        return min(cores or 1, MOST_BY_DEFAULT)
    if not (text.isdecimal() and 1 <= int(text) <= 256):
        raise Error(f"{VARIABLE} must be a number from 1 to 256, but is {text!r}")
    return int(text)


def in_threads(
    function: Callable[[Argument], Result], arguments: Sequence[Argument]
) -> list[Result]:
    """For work that waits for a subprocess, or that releases Python's lock."""
    if len(arguments) < 2:
        return list(map(function, arguments))
    pool = ThreadPoolExecutor(limit())
    try:
        return list(pool.map(function, arguments))
    finally:
        pool.shutdown(cancel_futures=True)


class Workers(contextlib.AbstractContextManager["Workers"]):
    """Threads, until `start_processes` is called. The processes end with the `with` block."""

    def __init__(
        self, module: str, environment: Callable[[], Mapping[str, str]], is_shared: bool = False
    ) -> None:
        """The processes import `module` in advance, and have `environment` added to this one's."""
        self.module, self.environment, self.is_shared = module, environment, is_shared
        self.count = limit()
        self.starting, self.asking = threading.Lock(), threading.Lock()
        self.server: subprocess.Popen[bytes] | None = None

    def start_processes(self) -> None:
        """Return at once. The server takes a second or two to import, so call this early."""
        if self.server or self.count == 1 or os.name != "posix" or not sys.executable:
            return
        if fingerprint.compiler() is None:  # The workers would run other code than this process.
            return
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        own = {"PYTHONPATH": search_path, "OPENBLAS_NUM_THREADS": "1"}
        with self.starting, contextlib.suppress(OSError):  # Threads can do the work too.
            self.server = self.server or subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, self.module, str(self.count)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, **self.environment(), **own},
                start_new_session=True,
            )

    def map(
        self,
        function: Callable[[Argument], Result],
        arguments: Sequence[Argument],
        *,
        use_threads: bool = True,
    ) -> list[Result]:
        """The function, its arguments and its results must be such that they can be pickled."""
        if (server := self.server) is None or len(arguments) < 2:
            return in_threads(function, arguments) if use_threads else [*map(function, arguments)]
        assert server.stdin and server.stdout
        try:
            with self.asking:
                send((function, arguments), server.stdin)
                answer = pickle.load(server.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError) as error:
            raise WorkerError("the worker processes ended early") from error
        if isinstance(answer, str):
            raise WorkerError(answer)
        return list(answer)

    def release(self) -> None:
        """The caller has no more work, so the processes' memory may be freed."""
        if not self.is_shared:
            self.stop_processes()

    def __exit__(self, *error: object) -> None:
        self.stop_processes()

    def stop_processes(self) -> None:
        """Any further work is done by threads."""
        server, self.server, self.count = self.server, None, 1
        if server:
            with contextlib.suppress(OSError), server:
                os.killpg(server.pid, signal.SIGKILL)


def send(message: object, stream: IO[bytes]) -> None:
    pickle.dump(message, stream)
    stream.flush()


def serve(module: str, count: int) -> None:
    """Answer each request with the list of its results, or with the text of an error."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    import_module(module)
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    os.register_at_fork(after_in_child=answers.close)  # or the server's death would go unnoticed
    pool = ProcessPoolExecutor(count, context)
    pool.submit(int).result()  # The workers are forked now, while there is no other thread.
    waiting: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        """If the compiling process dies, so do the server and the workers."""
        try:
            while True:
                waiting.put(pickle.load(requests))
        finally:
            os.killpg(0, signal.SIGKILL)

    threading.Thread(target=listen).start()
    while True:
        try:
            send(list(pool.map(*waiting.get())), answers)
        except Exception as error:
            send(f"{type(error).__name__}: {error}", answers)


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
