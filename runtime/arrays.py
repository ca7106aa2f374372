"""Calls with NumPy arrays."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import iree.runtime as rt
import numpy as np

from padc.errors import Error
from padc.runtime.session import Session
from padc.runtime.signature import Signature, Value, describe

ALIGNMENT = 64  # IREE's kernels assume it of every buffer
ARRAYS = (np.ndarray, np.generic)
BYTE_TYPES = ("bool", "int8", "uint8", "float8_e4m3fn", "float8_e5m2")  # those that kernels take


def checked(signature: Signature, number: int, given: Any) -> Any:
    """Input `number` as an array or a Python number, if it is what the signature asks for."""
    value = signature.inputs[number]
    if value.scalar:
        return checked_scalar(signature, number, given)
    if takes_number(signature, number, given):
        return np.array(checked_scalar(signature, number, given), value.dtype)
    if not isinstance(given, ARRAYS) or hasattr(given, "mask"):
        raise signature.mismatch(number, f"a {type(given).__name__}")
    if given.dtype != value.dtype or not value.admits(given.shape):
        raise signature.mismatch(number, describe(given.dtype, given.shape))
    if number in signature.mutated and not given.flags.writeable:
        raise signature.mismatch(number, "a read-only array, which the model writes to")
    return np.asarray(given)


def takes_number(signature: Signature, number: int, given: Any) -> bool:
    """Whether `given` is a Python number that can stand for the 0-d input `number`."""
    is_unchanged_scalar = not signature.inputs[number].shape and number not in signature.mutated
    return is_unchanged_scalar and isinstance(given, int | float)


def checked_scalar(signature: Signature, number: int, given: Any) -> float | int:
    dtype = np.dtype(signature.inputs[number].dtype)
    if isinstance(given, ARRAYS):
        if given.ndim:
            raise signature.mismatch(number, describe(given.dtype, given.shape))
        given = given.item()
    if dtype.kind not in "biu" and isinstance(given, numbers.Real):
        return float(given)
    if not isinstance(given, int):
        raise signature.mismatch(number, f"a {type(given).__name__}")
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not least <= given <= most:
        raise signature.mismatch(number, str(given))
    return int(given)


def call_in_place(session: Session, signature: Signature, inputs: Sequence[Any]) -> list[Any]:
    """Run on the cpu, reading the inputs and writing the results where NumPy keeps them."""
    arguments = [dense(x.transpose(value.order)) for x, value in zip(inputs, signature.inputs)]
    results = [empty([r.shape[axis] for axis in r.order], r.dtype) for r in signature.results]
    session.runner()([x.ctypes.data for x in arguments + results])
    return [y.transpose(value.inverse_order) for y, value in zip(results, signature.results)]


def call_by_copy(session: Session, signature: Signature, inputs: Sequence[Any]) -> list[Any]:
    """Copy the inputs to the device, let IREE allocate the results, and copy those back.

    A session that has a plan for open sizes needs none of these copies.
    """
    try:
        if session.call_open:
            return session.call_open(inputs)
        results = session.call([upload(session.device, *x) for x in zip(inputs, signature.inputs)])
    except Error as error:
        if all(value.static for value in signature.inputs):  # Their sizes cannot be the cause.
            raise
        given = (describe(x.dtype, x.shape) if hasattr(x, "shape") else str(x) for x in inputs)
        raise Error(f"{error} (the inputs were {', '.join(given)})") from error
    return [download(session.device, results, *result) for result in enumerate(signature.results)]


def empty(shape: Sequence[Any], dtype: str | np.dtype) -> np.ndarray:
    dtype = np.dtype(dtype)
    storage = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, storage, -storage.ctypes.data % ALIGNMENT)


def dense(array: np.ndarray) -> np.ndarray:
    """`array`, or a copy if a kernel cannot read its memory as it is."""
    if array.flags.c_contiguous and array.ctypes.data % ALIGNMENT == 0:
        return array
    copy = empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def laid_out(array: np.ndarray, value: Value) -> np.ndarray:
    """A copy of `array` that is aligned, and has the order of `value`."""
    copy = empty([array.shape[axis] for axis in value.order], array.dtype)
    copy[...] = array.transpose(value.order)
    return copy.transpose(value.inverse_order)


def upload(device: rt.HalDevice, given: Any, value: Value) -> Any:
    if value.scalar:
        return given
    array = given.transpose(value.order)
    contents = array.ravel().view(np.uint8) if array.size else np.zeros(1, np.uint8)
    buffer: Any = device.allocator.allocate_buffer_copy(
        rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, device, contents
    )
    return rt.HalBufferView(buffer, array.shape, element_type(array.dtype))


def element_type(dtype: np.dtype) -> Any:
    """IREE's name for a type. One that padc only converts, such as int4, is passed as bytes."""
    is_converted = dtype.itemsize == 1 and dtype.name not in BYTE_TYPES
    return rt.dtypes.map_dtype_to_hal_element_type(np.dtype("uint8") if is_converted else dtype)


def download(device: rt.HalDevice, results: rt.VmVariantList, number: int, value: Value) -> Any:
    if value.scalar:
        return np.array(results.get_variant(number)).astype(value.dtype)[()]
    view = results.get_as_object(number, rt.HalBufferView)
    array = empty(view.shape, value.dtype)
    if array.size:
        raw = rt.HalBufferView(view.get_buffer(), [array.nbytes], rt.HalElementType.UINT_8)
        array.reshape(-1).view(np.uint8)[:] = rt.DeviceArray(device, raw).to_host()
    return array.transpose(value.inverse_order)
