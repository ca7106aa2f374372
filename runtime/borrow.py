"""Memory that someone else owns, as an IREE buffer.

DLPack is the bindings' one way to import both host and device memory. A capsule from torch or NumPy
would own its array, and IREE may drop it on a worker thread, which would then wait for the GIL.
These capsules own nothing: the caller keeps the array alive for as long as the call lasts.
"""

import ctypes
import functools

import iree.runtime as rt

from padc.runtime import forks


class ManagedTensor(ctypes.Structure):
    """DLPack's `DLManagedTensor`, with its nested structures written out."""

    _fields_ = [
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    ]


CAPSULE_NAME = b"dltensor"

new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))
open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

# One record serves every import. IREE reads its (null) deleter whenever a buffer dies, which may be
# as the interpreter shuts down, so it is given a reference that is never dropped.
_bytes = ManagedTensor(ndim=1, bits=8, lanes=1, shape=ctypes.pointer(ctypes.c_int64()))
forks.keep_forever(_bytes)
_lock = forks.new_lock()


def device_address(device: rt.HalDevice, view: rt.HalBufferView) -> int:
    """Where the memory of one of IREE's own buffers on a GPU starts."""
    capsule = device.create_dlpack_capsule(view, 0, 0)
    tensor = ManagedTensor.from_address(open_capsule(capsule, CAPSULE_NAME))
    return tensor.data + tensor.byte_offset


@functools.lru_cache(maxsize=256)  # allocators hand out the same addresses call after call
def borrow(device: rt.HalDevice, address: int, size: int) -> rt.VmRef:
    """A buffer view of the `size` bytes at `address`."""
    with _lock:
        _bytes.data, _bytes.shape[0] = address, size
        capsule = new_capsule(ctypes.addressof(_bytes), CAPSULE_NAME, None)
        return device.from_dlpack_capsule(capsule, memory_access=rt.MemoryAccess.ALL).ref
