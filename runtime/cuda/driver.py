"""NVIDIA's driver library: its errors, a GPU's context, and whether a GPU can run some PTX."""

import contextlib
import ctypes
import functools
import re
from collections.abc import Iterator
from ctypes import byref, c_int, c_void_p
from dataclasses import dataclass

from padc.errors import Error

# Of `CUdevice_attribute`.
MULTIPROCESSOR_COUNT, CAPABILITY_MAJOR, CAPABILITY_MINOR = 16, 75, 76
CAPTURE_MODE_RELAXED = 2

# For each version of PTX that padc has written, the first driver that runs it: its release of
# CUDA and its branch. PTX 7.6 is older than `cuLaunchKernelEx`, which padc needs too.
FIRST_DRIVERS = {
    "7.6": ((11, 8), "R520"),
    "8.3": ((12, 3), "R545"),
    "8.4": ((12, 4), "R550"),
    "8.6": ((12, 7), "R565"),
}

Version = tuple[int, int]


@functools.cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise Error("NVIDIA's driver (libcuda.so.1) is not installed") from error


def check(status: int) -> None:
    if status:
        message = ctypes.c_char_p()
        library().cuGetErrorString(status, byref(message))
        raise Error(f"CUDA failed: {(message.value or b'').decode()} (error {status})")


def is_initialized() -> bool:
    """Whether this process has used CUDA, after which a forked child cannot."""
    return library().cuDeviceGetCount(byref(c_int())) == 0


def device_handle(index: int) -> c_int:
    device = c_int()
    check(library().cuInit(0))
    check(library().cuDeviceGet(byref(device), index))
    return device


def current_index() -> int:
    """The GPU of this thread's current context, or the first if it has none."""
    device = c_int()
    return 0 if library().cuCtxGetDevice(byref(device)) else device.value


class Context:
    """The primary context of a device, which torch and IREE use too. Entering makes it current."""

    def __init__(self, index: int) -> None:
        cuda, self.handle = library(), c_void_p()
        check(cuda.cuDevicePrimaryCtxRetain(byref(self.handle), device_handle(index)))
        self.push, self.pop = cuda.cuCtxPushCurrent_v2, cuda.cuCtxPopCurrent_v2

    def __enter__(self) -> None:
        check(self.push(self.handle))

    def __exit__(self, *error: object) -> None:
        self.pop(None)


@contextlib.contextmanager
def outside_captures() -> Iterator[None]:
    """Let this thread free memory and code, which would otherwise invalidate a graph capture."""
    exchange, mode = library().cuThreadExchangeStreamCaptureMode, c_int(CAPTURE_MODE_RELAXED)
    exchange(byref(mode))
    try:
        yield
    finally:
        exchange(byref(mode))


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: Version
    multiprocessors: int
    driver: Version  # the newest release of CUDA that its driver runs


def gpu(index: int) -> Gpu:
    cuda, device = library(), device_handle(index)

    def attribute(number: int) -> int:
        value = c_int()
        check(cuda.cuDeviceGetAttribute(byref(value), number, device))
        return value.value

    name, release = ctypes.create_string_buffer(256), c_int()
    check(cuda.cuDeviceGetName(name, len(name), device))
    check(cuda.cuDriverGetVersion(byref(release)))
    return Gpu(
        name.value.decode(),
        (attribute(CAPABILITY_MAJOR), attribute(CAPABILITY_MINOR)),
        attribute(MULTIPROCESSOR_COUNT),
        (release.value // 1000, release.value % 1000 // 10),
    )


@dataclass(frozen=True)
class Isa:
    """The `.version` and `.target` of some PTX."""

    version: str
    target: str

    @staticmethod
    def of(ptx: bytes) -> "Isa":
        """Of several modules, the newest."""
        version, target = max(re.findall(rb"\.version (\S+)\s+\.target (\w+)", ptx))
        return Isa(version.decode(), target.decode())

    def unmet_need(self, found: Gpu) -> str | None:
        """What the PTX needs and `found` lacks. A target that ends in "a" runs on no newer GPU."""
        capability = divmod(int(self.target.removeprefix("sm_").removesuffix("a")), 10)
        is_exact = self.target.endswith("a")
        if found.capability < capability or (is_exact and found.capability != capability):
            wanted = f"compute capability {dotted(capability)}"
            kind = f"a Hopper GPU ({wanted})" if is_exact else f"a GPU of {wanted} or later"
            return f"{kind}, but the {found.name} has {dotted(found.capability)}"
        release, branch = FIRST_DRIVERS.get(self.version, (found.driver, ""))
        if found.driver < release:
            return (
                f"NVIDIA's driver {branch} (CUDA {dotted(release)}) or later, "
                f"but this one is for CUDA {dotted(found.driver)}"
            )
        return None


# That of padc's own kernels. `tensormap.replace` is the newest of their instructions.
HOPPER_ISA = Isa("8.3", "sm_90a")
INT8_ISA = Isa("8.4", "sm_90a")  # of those that multiply unsigned bytes by signed ones


def hopper_multiprocessors() -> int:
    """The multiprocessors of the current GPU, or 0 if padc's kernels cannot run on it."""
    found = gpu(current_index())
    return 0 if HOPPER_ISA.unmet_need(found) else found.multiprocessors


def dotted(version: Version) -> str:
    return ".".join(map(str, version))
