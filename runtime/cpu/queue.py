"""Runs a model's commands on the caller's thread and on torch's, which are OpenMP's.

A second pool of workers would compete with torch's, which spin for a while after each op. Every
thread enters the artifact's own `padc_walk`, which hands out the workgroups of one step at a time.
"""

import _ctypes
import contextlib
import ctypes
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import POINTER, addressof, c_char_p, c_int64, c_uint8, c_uint16, c_uint32, c_void_p
from math import prod
from pathlib import Path

import numpy as np

from padc.runtime import files, forks
from padc.runtime.commands import Addresses, Command, Copy, Fill, Launch

WALK = "padc_walk"
LIBRARY_VERSION = 6  # of the structures below, in IREE's `executable_library.h`
PAUSE_SOFT = 1  # of `omp_pause_resource_t`
LINE = 64  # the bytes of a cache line
PIECE = 1 << 16  # the bytes of a copy that count as one workgroup


def words(*names: str) -> list[tuple[str, type[c_int64]]]:
    return [(name, c_int64) for name in names]


class Job(ctypes.Structure):
    """The argument of `padc_walk`. The last three fields are C functions.

    A step has a counter for each thread and one more. Each has a cache line, and starts at zero.
    """

    _fields_ = words(
        "steps", "count", "threads", "counters", "l1", "l1_bytes", "copy", "rest", "thread"
    )


class Step(ctypes.Structure):
    """A kernel with its `DispatchState` and the first two sizes of its grid, or else a copy.

    A copy's `state` and `source` point to its two addresses; `x` is its size, and `y` how far the
    source moves from piece to piece. A fill is a copy from one piece of its pattern.
    """

    _fields_ = words("kernel", "state", "workgroups", "x", "y", "source")


class DispatchState(ctypes.Structure):
    _fields_ = [
        *zip(("size_x", "size_y", "size_z"), (c_uint32, c_uint32, c_uint16)),
        ("number_count", c_uint16),
        *zip(("count_x", "count_y", "count_z"), (c_uint32, c_uint32, c_uint16)),
        ("concurrency", c_uint8),
        ("binding_count", c_uint8),
        *((name, c_void_p) for name in ("numbers", "bindings", "lengths")),
    ]


class WorkgroupState(ctypes.Structure):
    _fields_ = [
        *((name, c_uint32) for name in ("x", "y", "z", "processor")),  # z's upper half is unused
        ("l1", c_void_p),
        ("l1_bytes", c_uint32),
    ]


class Library(ctypes.Structure):
    _fields_ = [
        ("header_and_imports", c_void_p * 3),
        ("count", c_uint32),
        ("functions", POINTER(c_void_p)),
        ("attributes", c_void_p * 3),
        ("names", POINTER(c_char_p)),
    ]


def openmp() -> ctypes.CDLL | None:
    """The OpenMP runtime that this process has loaded, as it has once torch is imported."""
    if sys.platform != "linux":
        return None
    try:
        team = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:
        return None
    return team if hasattr(team, "omp_pause_resource_all") else None  # since GCC 9


def thread_counter(team: ctypes.CDLL) -> Callable[[], int]:
    """OpenMP's count is each thread's own, and torch sets that of a new thread only when asked."""
    return getattr(sys.modules.get("torch"), "get_num_threads", team.omp_get_max_threads)


def is_usable(threads: int | None) -> bool:
    return sys.platform == "linux" and (threads == 1 or openmp() is not None)


class Code:
    """A model's kernels, and the L1 in which they run. Their calls take turns."""

    def __init__(self, code: bytes) -> None:
        self.lock, self.functions = threading.RLock(), self.load(code)
        self.l1 = np.empty(0, np.uint8)

    def load(self, code: bytes) -> dict[str, int]:
        """Load from memory, under a name that no other library has had."""
        with contextlib.ExitStack() as stack:
            with files.writing("a temporary file for the model's kernels"):
                link = Path(stack.enter_context(tempfile.TemporaryDirectory()), "kernels.so")
                file = stack.enter_context(open(os.memfd_create("padc"), "wb"))
                file.write(code)
                file.flush()
                link.symlink_to(f"/proc/self/fd/{file.fileno()}")
            loaded = ctypes.CDLL(str(link))
        weakref.finalize(self, _ctypes.dlclose, loaded._handle).atexit = False
        query = loaded.iree_hal_executable_library_query
        query.restype = POINTER(Library)
        library = query(LIBRARY_VERSION, None).contents
        return {library.names[n].decode(): library.functions[n] for n in range(library.count)}

    def room(self, size: int) -> np.ndarray:
        if self.l1.size < size + LINE:
            self.l1 = np.empty(size + LINE, np.uint8)
        return self.l1


class Steps:
    """A list of commands, as `padc_walk` takes it."""

    def __init__(
        self, code: Code, commands: list[Command], fixed: Sequence[int], threads: int | None
    ) -> None:
        """`fixed` has the addresses of the last buffers, which are the same in every call."""
        self.code, self.lock, self.functions = code, code.lock, code.functions
        self.threads, self.addresses = threads, Addresses(commands, fixed)
        self.kept: list[object] = []  # what the steps point to
        steps = list(map(self.prepare, commands, self.addresses.pointers))
        self.steps = (Step * len(steps))(*steps)
        self.team = openmp() if any(step.workgroups > 1 for step in steps) else None
        self.default_threads = thread_counter(self.team) if self.team else lambda: 1
        l1_bytes = max((c.l1_bytes for c in commands if isinstance(c, Launch)), default=0)
        libc = ctypes.CDLL(None)
        self.job = Job(
            addressof(self.steps),
            len(steps),
            l1_bytes=l1_bytes + -l1_bytes % 4096,
            copy=ctypes.cast(libc.memcpy, c_void_p).value,
            rest=ctypes.cast(libc.sched_yield, c_void_p).value,
            thread=ctypes.cast(self.team.omp_get_thread_num, c_void_p).value if self.team else 0,
        )
        self.walk = ctypes.CFUNCTYPE(None, c_void_p)(self.functions[WALK])
        self.argument = ctypes.byref(self.job)

    def prepare(self, command: Command, pointers: list[c_void_p]) -> Step:
        match command:
            case Copy(size=size):
                return Step(
                    0,
                    addressof(pointers[0]),
                    -(-size // PIECE),
                    size,
                    PIECE,
                    addressof(pointers[1]),
                )
            case Fill(bits=bits, pattern=pattern, count=count):
                piece = np.full(min(count, PIECE * 8 // bits), pattern, f"uint{bits}")
                source, size = c_void_p(piece.ctypes.data), count * bits // 8
                self.kept += [piece, source]
                return Step(
                    0, addressof(pointers[0]), -(-size // PIECE), size, 0, addressof(source)
                )
        numbers = (c_uint32 * len(command.numbers))(*command.numbers)
        state = DispatchState(*command.block, len(numbers), *command.grid, 1, len(pointers))
        state.numbers, state.bindings = addressof(numbers), addressof(pointers[0])
        self.kept += [numbers, state]
        kernel = self.functions[command.kernel]
        return Step(kernel, addressof(state), prod(command.grid), *command.grid[:2])

    def __call__(self, arguments: list[int]) -> None:
        """Run one call on the buffers at the addresses `arguments`. The fixed ones follow them."""
        team, job = self.team, self.job
        threads = (self.threads or self.default_threads()) if team else 1
        with self.lock:
            self.addresses.update(arguments)
            if threads != job.threads:
                self.make_room(threads)
            self.counters[:] = self.zeros
            if team and threads > 1:
                team.GOMP_parallel(self.walk, self.argument, threads, 0)
            else:
                self.walk(self.argument)

    def make_room(self, threads: int) -> None:
        job = self.job
        self.zeros = bytes((job.count * (threads + 1) + 1) * LINE)
        self.l1 = self.code.room(threads * job.l1_bytes)
        counters = np.empty(len(self.zeros), np.uint8)
        self.counters, job.counters, job.l1 = counters.data, aligned(counters), aligned(self.l1)
        job.threads = threads


class CpuQueue(Steps):
    """The commands of a model of static sizes, with its scratch memory."""

    def __init__(
        self,
        code: Sequence[bytes],
        commands: list[Command],
        constants: Sequence[int],
        scratch_bytes: int,
        threads: int | None,
    ) -> None:
        self.scratch = np.empty(scratch_bytes + LINE, np.uint8)
        super().__init__(Code(*code), commands, [aligned(self.scratch), *constants], threads)


def aligned(storage: np.ndarray) -> int:
    return storage.ctypes.data + -storage.ctypes.data % LINE


def dismiss_workers() -> None:
    """End this thread's OpenMP workers, for which a forked child would wait. New ones start."""
    if team := openmp():
        team.omp_pause_resource_all(PAUSE_SOFT)


forks.register(before=dismiss_workers)
