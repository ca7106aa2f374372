"""The tensors that a model keeps from one call to the next."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from padc.runtime import arrays
from padc.runtime.signature import Signature


class State:
    """A model's state, which moves to the device of each call's inputs.

    On the host a call's results replace it. On a GPU they are copied into buffers that never move,
    so that a CUDA graph which captured a call goes on from replay to replay.
    """

    def __init__(self, signature: Signature) -> None:
        self.signature, self.lock = signature, threading.Lock()
        end = len(signature.results) - len(signature.mutated)
        self.results = slice(end - len(signature.state), end)
        self.device: Any = None  # torch's, or None for NumPy
        self.gpu_buffers: dict[Any, list[Any]] = {}
        self.values: list[Any] = self.initial()

    def initial(self) -> list[np.ndarray]:
        values = self.signature.results[self.results]
        return [kept.array(value) for kept, value in zip(self.signature.state, values)]

    def advance(
        self, call: Callable[[Sequence[Any]], list[Any]], inputs: Sequence[Any], device: Any
    ) -> list[Any]:
        """Make one call. If it fails, the state stays as it was."""
        with self.lock:
            if device != self.device:
                self.place(self.on_host(), device)
            results = call([*inputs, *self.values])
            if device in self.gpu_buffers:
                from padc.runtime import tensors

                tensors.copy_each(self.values, results[self.results])
            else:
                self.values = results[self.results]
            return results

    def read(self) -> list[np.ndarray]:
        with self.lock:
            return [np.array(value) for value in self.on_host()]

    def write(self, values: Sequence[np.ndarray]) -> None:
        with self.lock:
            self.place(values, self.device)

    def on_host(self) -> list[np.ndarray]:
        if self.device is None:
            return self.values
        from padc.runtime import tensors

        return list(map(tensors.to_numpy, self.values))

    def place(self, values: Sequence[np.ndarray], device: Any) -> None:
        kinds = self.signature.results[self.results]
        placed: list[Any] = list(map(arrays.laid_out, values, kinds))
        if device is not None:
            from padc.runtime import tensors

            placed = list(map(tensors.from_numpy, placed))
            if device.type != "cpu":
                if device not in self.gpu_buffers:
                    self.gpu_buffers[device] = tensors.lasting_buffers(kinds, device)
                tensors.copy_each(self.gpu_buffers[device], placed)
                placed = self.gpu_buffers[device]
        self.values, self.device = placed, device
