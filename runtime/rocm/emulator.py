"""A device for IREE's `hip` driver whose kernels run on tinygrad's emulator of CDNA.

The driver loads `hip_stand_in.c` in place of the HIP runtime, so an artifact runs as it is, with
its host code. The kernels run in a process of their own: IREE holds Python's lock while it loads a
model, which may launch kernels, and a stray address then ends only that process.
"""

import ctypes
import functools
import mmap
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import iree.runtime as rt

from padc.errors import Error
from padc.runtime import devices, files, forks

VARIABLE = "PADC_AMD_EMULATOR"
EMULATOR = "test/mockgpu/amd/emu.py"  # in a checkout of tinygrad. No package has it.
WORKER = "padc.runtime.rocm.worker"
STAND_IN = Path(__file__).with_name("hip_stand_in.c")
MEMORY_BYTES = 1 << 40  # of addresses. Only the pages in use take memory.


@functools.cache
def emulator(checkout: str) -> "Emulator":
    return Emulator(checkout)


forks.register(after_in_child=emulator.cache_clear)


class Emulator:
    def __init__(self, checkout: str) -> None:
        if not Path(checkout, EMULATOR).is_file():
            raise Error(
                f"{VARIABLE} must name a checkout of tinygrad: {checkout} has no {EMULATOR}"
            )
        if shutil.which("clang") is None:
            raise Error("tinygrad's emulator needs clang, which is not on PATH")
        self.checkout, self.lock = os.path.abspath(checkout), threading.Lock()
        self.worker: subprocess.Popen[bytes] | None = None
        self.file = os.memfd_create("padc-emulator")
        try:
            os.ftruncate(self.file, MEMORY_BYTES)
            self.memory = mmap.mmap(self.file, MEMORY_BYTES)
        except OSError as error:
            raise Error(f"cannot map the emulator's memory: {error.strerror}") from error
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        forks.keep_forever(self)
        with files.writing("a temporary file"), tempfile.TemporaryDirectory() as folder:
            path = build_stand_in(Path(folder))
            self.library = ctypes.CDLL(str(path))
            ctypes.c_void_p.in_dll(self.library, "padc_memory").value = self.address
            ctypes.c_size_t.in_dll(self.library, "padc_memory_bytes").value = MEMORY_BYTES
            flag = f"--hip_dylib_path=file:{path}"
            self.device: rt.HalDevice = devices.open_device("hip://0", flag)
        self.failed = ctypes.c_int.in_dll(self.library, "padc_failed")

    def require_worker(self) -> None:
        """Start the process that runs the kernels, unless it is running. It ends with this one."""
        if self.worker and self.worker.poll() is None:
            return
        self.socket, theirs = socket.socketpair()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-P", "-m", WORKER, self.checkout, self.file, self.address]
        with theirs:
            self.worker = subprocess.Popen(
                list(map(str, command)),
                stdin=theirs.fileno(),
                stderr=self.log,
                pass_fds=[self.file],
            )
        ctypes.c_int.in_dll(self.library, "padc_socket").value = self.socket.fileno()
        self.failed.value = 0

    def raise_failure(self) -> None:
        """If the worker has ended during a launch, raise its last words."""
        if not (self.worker and self.failed.value):
            return
        self.socket.close()
        status = self.worker.wait()
        with self.log:
            self.log.seek(0)
            lines = self.log.read().decode(errors="replace").splitlines()
        causes = [*lines[-1:], *([str(signal.strsignal(-status))] if status < 0 else [])]
        raise Error(f"the emulator has failed: {': '.join(causes)}")


def build_stand_in(folder: Path) -> Path:
    path = folder / "hip_stand_in.so"
    command = ["clang", "-shared", "-fPIC", "-O1", str(STAND_IN), "-o", str(path)]
    built = subprocess.run(command, capture_output=True, text=True)
    if built.returncode:
        cause = built.stderr.partition("\n")[0]
        raise Error(f"clang cannot build the emulator's stand-in for HIP: {cause}")
    return path
