"""IREE's devices. Each is opened once, and shared by every model in the process."""

import functools
import re

import iree.runtime as rt
from iree.runtime import _binding

from padc.errors import Error
from padc.runtime import forks

WORKER_LOCAL_BYTES = 4 << 20  # bounds the L1 of a cpu kernel

# What is kept until exit would otherwise be reported as a leak.
_binding.disable_leak_checker()

# A driver reads IREE's global flags as it is created.
_flags_lock = forks.new_lock()
_opened: list[rt.HalDevice] = []


@functools.cache
def instance() -> rt.VmInstance:
    return rt.VmInstance()


@functools.cache
def cpu(threads: int | None) -> rt.HalDevice:
    """`threads` workers, or one for each physical core. One thread is the caller's own.

    Workers do not spin between calls: that takes a core from the caller, and was measured slower.
    """
    if threads == 1:
        return open_device("local-sync")
    return open_device(
        "local-task",
        f"--task_topology_group_count={threads or 0}",
        f"--task_worker_local_memory={WORKER_LOCAL_BYTES}",
    )


@functools.cache
def cuda(index: int) -> rt.HalDevice:
    """IREE tells the address of a buffer only if it is not from an asynchronous pool."""
    return open_device(f"cuda://{index}", "--cuda_async_allocations=false")


def open_device(uri: str, *flags: str) -> rt.HalDevice:
    try:
        with _flags_lock:
            rt.flags.parse_flags(*flags)
            _opened.append(_binding.create_hal_driver(uri).create_device_by_uri(uri))
            return _opened[-1]
    except (RuntimeError, ValueError) as error:
        raise Error(f"cannot open the device {uri}: {reason(error)}") from error


def abandon() -> None:
    """Forget all devices in a forked child, which lacks their threads and would hang on them."""
    forks.keep_forever(_opened)
    cpu.cache_clear()
    cuda.cache_clear()


forks.register(after_in_child=abandon)


def reason(error: Exception) -> str:
    """The message of an IREE status, less the place in IREE's source and the call stack."""
    return re.sub(r"^.*?:\d+: [A-Z_]+; |; (while invoking.*)?$", "", str(error).partition("\n")[0])
