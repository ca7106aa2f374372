"""Calls with torch tensors. This module is imported only once a caller has passed one."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch

from padc.runtime.arrays import ALIGNMENT, checked_scalar, takes_number
from padc.runtime.cuda_queue import CudaQueue
from padc.runtime.session import Session, has_commands
from padc.runtime.signature import Signature, Value, describe


class Layout:
    """A static `Value` in torch's terms, worked out once so that a call need not."""

    def __init__(self, value: Value) -> None:
        self.dtype: torch.dtype = getattr(torch, value.dtype)
        self.complex = self.dtype.is_complex
        self.shape = cast(tuple[int, ...], value.shape)
        self.strides = torch.empty_permuted(self.shape, value.order, device="meta").stride()

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def holds(self, x: torch.Tensor) -> bool:
        """Whether a kernel can read the memory of `x` as it is."""
        address = x.data_ptr()  # 0 for a tensor that has none, as autograd's zeros do
        if address % ALIGNMENT or not address or x.is_neg() or (self.complex and x.is_conj()):
            return False
        strides = x.stride()
        return strides == self.strides or all(
            size == 1 or given == wanted
            for size, given, wanted in zip(self.shape, strides, self.strides)
        )


class InPlaceCall:
    """Reads the inputs and writes the results where torch keeps them."""

    def __init__(self, session: Session, signature: Signature, device: torch.device) -> None:
        self.session, self.signature, self.device = session, signature, device
        self.inputs = [Layout(value) for value in signature.inputs]
        self.results = [Layout(value) for value in signature.results]
        self.on_gpu = device.type == "cuda"
        queues = self.on_gpu and has_commands(session.module)
        self.queue = CudaQueue(*session.listing(), device.index) if queues else None
        # For each result that replaces the whole of an input, the number of that input.
        changed = enumerate(signature.mutated, len(self.results) - len(signature.mutated))
        self.overwrites = {y: x for y, x in changed if x in signature.unread}

    def __call__(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        device, arguments = self.device, []
        for number, (x, layout) in enumerate(zip(inputs, self.inputs)):
            if not layout.shape:
                x = self.as_cell(number, x)
            if not (
                isinstance(x, torch.Tensor)
                and x.dtype is layout.dtype
                and x.shape == layout.shape
                and x.device == device
                and x.layout is torch.strided
            ):
                raise self.signature.mismatch(number, describe_input(x, device))
            if not layout.holds(x):
                dense = layout.empty(device)
                x = dense if number in self.signature.unread else dense.copy_(x.detach())
            arguments.append(x)
        results = [layout.empty(device) for layout in self.results]
        for result, number in self.overwrites.items():
            results[result] = arguments[number]
            torch.autograd.graph.increment_version(arguments[number])
        addresses = [x.data_ptr() for x in arguments + results]
        if self.queue:
            # Torch's allocator knows the stream, so the scratch can be dropped while it is in use.
            scratch = torch.empty(self.session.scratch_bytes, dtype=torch.uint8, device=device)
            addresses.append(scratch.data_ptr())
            self.queue(addresses, torch._C._cuda_getCurrentRawStream(device.index))
            return results
        if self.on_gpu:
            # IREE has a stream of its own, and returns once that is done. Torch's must be done
            # first: it writes the inputs, and may still use the memory it gave the results.
            torch.cuda.current_stream(device).synchronize()
        self.session.call_into(addresses)
        return results

    def as_cell(self, number: int, given: Any) -> Any:
        """A 0-d input may come as a Python number, or as a tensor on the host."""
        if takes_number(self.signature, number, given):
            value = checked_scalar(self.signature, number, given)
            return torch.tensor(value, dtype=self.inputs[number].dtype, device=self.device)
        is_host_cell = isinstance(given, torch.Tensor) and given.is_cpu and not given.ndim
        return given.to(self.device) if is_host_cell else given


def describe_input(given: Any, device: torch.device) -> str:
    if not isinstance(given, torch.Tensor):
        return f"a {type(given).__name__} among torch tensors"
    if given.layout is not torch.strided:
        return f"a {given.layout} tensor"
    place = f" on {given.device}, not {device}" if given.device != device else ""
    return describe(given.dtype, given.shape) + place


def on_host(signature: Signature, number: int, given: Any, device: torch.device) -> Any:
    """Input `number` of a call that goes through NumPy."""
    if not isinstance(given, torch.Tensor):
        return given
    try:
        return to_numpy(given)
    except (TypeError, RuntimeError) as error:  # It is sparse, quantized or without memory.
        raise signature.mismatch(number, describe_input(given, device)) from error


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """`Tensor.numpy`, for the types of `ml_dtypes` too."""
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    if dtype.isbuiltin == 1:
        return tensor.numpy(force=True)
    bits = tensor.detach().resolve_neg().view(getattr(torch, f"int{8 * dtype.itemsize}"))
    return bits.numpy(force=True).view(dtype)


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """`torch.from_numpy`, for the types of `ml_dtypes` too. It copies what torch cannot share."""
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = np.array(array)
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
