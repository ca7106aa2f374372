"""Runs a model's commands on the caller's thread and on those of a team.

Every thread enters the artifact's own `padc_walk`, which hands out the workgroups of one step at a
time.
"""

import _ctypes
import contextlib
import ctypes
import tempfile
import threading
import weakref
from collections.abc import Sequence
from ctypes import POINTER, addressof, c_char_p, c_int64, c_uint8, c_uint16, c_uint32, c_void_p
from math import prod
from pathlib import Path
from typing import IO

import numpy as np

from padc.runtime import files
from padc.runtime.commands import Addresses, Command, Copy, Fill, Launch
from padc.runtime.cpu import teams
from padc.runtime.cpu.scratch import LEAST_SHARED, SharedScratch
from padc.runtime.cpu.spares import Spares

WALK = "padc_walk"
LIBRARY_VERSION = 6  # of the structures below, in IREE's `executable_library.h`
CLOSE_ON_EXEC = 1  # of `memfd_create`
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


def anonymous_file() -> IO[bytes]:
    """A file in memory. It comes from the C library, since some Pythons lack `os.memfd_create`."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    descriptor = create(b"padc", CLOSE_ON_EXEC) if create else -1
    return open(descriptor, "wb") if descriptor >= 0 else tempfile.TemporaryFile()


class Code:
    """A model's kernels."""

    def __init__(self, code: bytes) -> None:
        self.functions = self.load(code)

    def load(self, code: bytes) -> dict[str, int]:
        """Load from memory, under a name that no other library has had."""
        with contextlib.ExitStack() as stack:
            with files.writing("a temporary file for the model's kernels"):
                link = Path(stack.enter_context(tempfile.TemporaryDirectory()), "kernels.so")
                file = stack.enter_context(anonymous_file())
                file.write(code)
                file.flush()
                link.symlink_to(f"/proc/self/fd/{file.fileno()}")
            loaded = ctypes.CDLL(str(link))
        weakref.finalize(self, _ctypes.dlclose, loaded._handle).atexit = False
        query = loaded.iree_hal_executable_library_query
        query.restype = POINTER(Library)
        library = query(LIBRARY_VERSION, None).contents
        return {library.names[n].decode(): library.functions[n] for n in range(library.count)}


class L1(threading.local):
    """The L1 of a thread and of its team, for whichever model that thread calls."""

    size = address = 0

    def grow(self, size: int) -> None:
        storage = np.empty(size + LINE, np.uint8)
        vars(self).update(storage=storage, size=size, address=aligned(storage))


_l1 = L1()


class Steps:
    """A list of commands, as `padc_walk` takes it. It serves one call at a time."""

    def __init__(
        self, code: Code, commands: list[Command], fixed: Sequence[int], threads: int | None
    ) -> None:
        """`fixed` has the addresses of the last buffers, which are the same in every call."""
        self.code, self.threads, self.addresses = code, threads, Addresses(commands, fixed)
        self.kept: list[object] = []  # what the steps point to
        steps = list(map(self.prepare, commands, self.addresses.pointers))
        self.steps = (Step * len(steps))(*steps)
        self.team = teams.new_team()
        self.is_parallel = any(step.workgroups > 1 for step in steps)
        l1_bytes = max((c.l1_bytes for c in commands if isinstance(c, Launch)), default=0)
        libc = ctypes.CDLL(None)
        self.job = Job(
            addressof(self.steps),
            len(steps),
            l1_bytes=l1_bytes + -l1_bytes % 4096,
            copy=ctypes.cast(libc.memcpy, c_void_p).value,
            rest=ctypes.cast(libc.sched_yield, c_void_p).value,
            thread=self.team.thread_number,
        )
        self.walk = ctypes.CFUNCTYPE(None, c_void_p)(code.functions[WALK])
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
        kernel = self.code.functions[command.kernel]
        return Step(kernel, addressof(state), prod(command.grid), *command.grid[:2])

    def __call__(self, arguments: list[int]) -> None:
        """Run one call on the buffers at the addresses `arguments`. The fixed ones follow them."""
        self.addresses.update(arguments)
        self.run()

    def run(self) -> None:
        job = self.job
        threads = (self.threads or self.team.default_threads()) if self.is_parallel else 1
        if threads != job.threads:
            self.make_room(threads)
        if _l1.size < self.l1_bytes:
            _l1.grow(self.l1_bytes)
        self.counters[:], job.l1 = self.zeros, _l1.address
        if threads > 1:
            self.team.run(self.walk, self.argument, threads, 0)
        else:
            self.walk(self.argument)

    def make_room(self, threads: int) -> None:
        job = self.job
        self.zeros = bytes((job.count * (threads + 1) + 1) * LINE)
        self.l1_bytes = threads * job.l1_bytes
        counters = np.empty(len(self.zeros), np.uint8)
        self.counters, job.counters = counters.data, aligned(counters)
        job.threads = threads


class CpuQueue:
    """The commands of a model of static sizes. Calls that overlap share no scratch memory."""

    def __init__(
        self,
        code: Sequence[bytes],
        commands: list[Command],
        constants: Sequence[int],
        scratch_bytes: int,
        threads: int | None,
    ) -> None:
        loaded = Code(*code)
        self.shared = SharedScratch(scratch_bytes) if scratch_bytes >= LEAST_SHARED else None

        def new_steps() -> Steps:
            if self.shared:
                return Steps(loaded, commands, constants, threads)
            scratch = np.empty(scratch_bytes + LINE, np.uint8)
            steps = Steps(loaded, commands, [aligned(scratch), *constants], threads)
            steps.kept.append(scratch)
            return steps

        self.spares = Spares(new_steps)

    def __call__(self, arguments: list[int]) -> None:
        steps = self.spares.take()
        if self.shared:
            with self.shared.borrowed() as scratch:
                steps([*arguments, scratch])
        else:
            steps.addresses.update(arguments)
            steps.run()
        self.spares.give_back(steps)


def aligned(storage: np.ndarray) -> int:
    return storage.ctypes.data + -storage.ctypes.data % LINE
