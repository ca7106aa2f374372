"""An artifact loaded on an AMD GPU through IREE's `hip` driver, or on the emulator."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import iree.runtime as rt

from padc.errors import Error
from padc.runtime import devices, forks
from padc.runtime.rocm.emulator import VARIABLE, Emulator, emulator
from padc.runtime.session import Session
from padc.runtime.signature import Signature


@functools.cache
def hip_device(index: int) -> rt.HalDevice:
    try:
        return devices.open_device(f"hip://{index}")
    except Error as error:
        cause = str(error).partition(": ")[2].partition(": please")[0]
        raise Error(
            f"the model needs an AMD GPU, and none can be opened: {cause}. "
            f"To run it on an emulator, set {VARIABLE} to a checkout of tinygrad"
        ) from error


forks.register(after_in_child=hip_device.cache_clear)


class RocmSession(Session):
    """Each call copies its inputs to the device, and its results back."""

    @classmethod
    def open(
        cls, module: rt.VmModule, signature: Signature, threads: int | None, index: int
    ) -> Session:
        if checkout := os.environ.get(VARIABLE):
            return EmulatedSession(module, signature, emulator(checkout))
        return cls(module, signature, hip_device(index))


class EmulatedSession(Session):
    def __init__(self, module: rt.VmModule, signature: Signature, emulator: Emulator) -> None:
        self.emulator = emulator
        with self.reporting():  # Loading runs the kernels that compute constants.
            super().__init__(module, signature, emulator.device)

    def invoke(self, function: Any, arguments: rt.VmVariantList) -> rt.VmVariantList:
        with self.reporting():
            return super().invoke(function, arguments)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Raise what went wrong in the emulator. Calls take turns, so that it is this call's."""
        with self.emulator.lock:
            self.emulator.require_worker()
            try:
                yield
            finally:
                self.emulator.raise_failure()
