"""The threads that enter a model's `padc_walk` together with the caller's.

They are torch's, which are OpenMP's: a second pool of workers would compete with those, which spin
for a while after each op. Only a process without OpenMP gets helper threads of padc's.
"""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from ctypes import c_int, c_void_p
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from padc.runtime import forks

PAUSE_SOFT = 1  # of `omp_pause_resource_t`
MOST_THREADS = 64


def openmp() -> ctypes.CDLL | None:
    """The OpenMP runtime that this process has loaded, as it has once torch is imported."""
    if sys.platform != "linux":
        return None
    try:
        library = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:
        return None
    return library if hasattr(library, "omp_pause_resource_all") else None  # since GCC 9


class OpenMpTeam:
    def __init__(self, library: ctypes.CDLL) -> None:
        # OpenMP's count is each thread's own, and torch sets that of a new thread only when asked.
        torch = sys.modules.get("torch")
        self.default_threads = getattr(torch, "get_num_threads", library.omp_get_max_threads)
        self.thread_number = ctypes.cast(library.omp_get_thread_num, c_void_p).value
        self.run = library.GOMP_parallel


class HelperTeam:
    """It serves one call at a time. All teams share one set of `Helpers`."""

    def __init__(self) -> None:
        self.default_threads, self.numbers = physical_cores, [0]
        # It runs no Python code, in which an interrupt could be raised and lost.
        self.take_number = ctypes.CFUNCTYPE(c_int)(self.numbers.pop)
        self.thread_number = ctypes.cast(self.take_number, c_void_p).value

    def run(self, walk: Callable[[Any], None], job: Any, threads: int, flags: int) -> None:
        """As `GOMP_parallel`. It does not wait for a helper that has not started by the end."""
        self.numbers[:] = range(threads - 1, -1, -1)
        pool, claims = helpers(), [threading.Lock() for _ in range(threads - 1)]
        pool.grow(len(claims))
        try:
            for claim in claims[: pool.count]:
                pool.tasks.put((claim, walk, job))
            walk(job)
        finally:
            for claim in claims:
                claim.acquire()


class Helpers:
    """Threads that take tasks. One runs a task only while it holds the task's claim."""

    def __init__(self) -> None:
        self.tasks: SimpleQueue[tuple[threading.Lock, Callable[[Any], None], Any]] = SimpleQueue()
        self.count = 0

    def grow(self, count: int) -> None:
        while self.count < count:
            try:
                threading.Thread(target=self.serve, name="padc", daemon=True).start()
            except RuntimeError:  # Python is exiting, or the process may have no more threads.
                return
            self.count += 1

    def serve(self) -> None:
        while True:
            claim, walk, job = self.tasks.get()
            if claim.acquire(blocking=False):
                walk(job)
                claim.release()


helpers = functools.cache(Helpers)


def new_team() -> OpenMpTeam | HelperTeam:
    return OpenMpTeam(library) if (library := openmp()) else HelperTeam()


@functools.cache
def physical_cores() -> int:
    """Of those that this process may run on."""

    def siblings(cpu: int) -> str:
        path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return path.read_text() if path.exists() else str(cpu)

    return min(len(set(map(siblings, os.sched_getaffinity(0)))), MOST_THREADS)


def dismiss_workers() -> None:
    """End this thread's OpenMP workers, for which a forked child would wait. New ones start."""
    if library := openmp():
        library.omp_pause_resource_all(PAUSE_SOFT)


forks.register(before=dismiss_workers, after_in_child=helpers.cache_clear)
