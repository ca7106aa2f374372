"""The module `snitch`, which a model's host code imports to run kernels on the cluster.

snitch.bind(view)                                     adds an input to the next launch
snitch.launch(elf, name, result bytes, plan bytes)    runs a kernel, and gives its result
"""

import io
import os
import threading
import zipfile
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np

from padc.errors import Error
from padc.runtime import artifact, devices
from padc.runtime.session import Session
from padc.runtime.signature import Signature
from padc.runtime.snitch.icache import SharedCache
from padc.runtime.snitch.trace import Estimate, Launch

MODULE, BIND, LAUNCH = "snitch", "bind", "launch"
FROM_PLUGIN = "padc.snitch.from_plugin"  # a key in the reflection of `main`


class Host(threading.local):
    """The functions of the module `snitch`. Each thread has the state of its own latest call."""

    def __init__(self, device: rt.HalDevice) -> None:
        self.device = device
        self.begin_call()

    def begin_call(self) -> None:
        self.inputs: list[np.ndarray] = []
        self.launches: list[Launch] = []
        self.cache = SharedCache()
        self.failure: BaseException | None = None  # IREE passes on only its text

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.launches)

    def module(self) -> rt.VmModule:
        interface = rt.PyModuleInterface(MODULE, lambda _: self)
        interface.export(BIND, "0r_v", Host.bind)
        interface.export(LAUNCH, "0rrII_r", Host.launch)
        return interface.create()

    def bind(self, view: rt.VmRef) -> None:
        self.inputs.append(contents(view))

    def launch(self, file: rt.VmRef, name: rt.VmRef, result_bytes: int, plan_bytes: int) -> Any:
        inputs, self.inputs = self.inputs, []
        code, kernel = (bytes(each.deref(rt.VmBuffer)) for each in (file, name))
        try:
            from padc.runtime.snitch.launch import launch  # It needs Unicorn.

            sizes = result_bytes, plan_bytes
            result, record = launch(code, kernel.decode(), inputs, *sizes, self.cache)
        except (Error, KeyboardInterrupt) as error:
            self.failure = error
            raise
        self.launches.append(record)
        return self.device.allocator.allocate_buffer_copy(
            rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, self.device, result
        ).ref


class ClusterSession(Session):
    """An artifact on the host's device, with the cluster beside it."""

    def __init__(self, module: rt.VmModule, signature: Signature, device: rt.HalDevice) -> None:
        self.host = Host(device)
        super().__init__(module, signature, device, [self.host.module()])

    @property
    def estimate(self) -> Estimate:
        return self.host.estimate

    def invoke(self, function: Any, arguments: rt.VmVariantList) -> rt.VmVariantList:
        self.host.begin_call()
        try:
            return super().invoke(function, arguments)
        except Error:
            if self.host.failure is None:
                raise
            raise self.host.failure from None


def contents(reference: rt.VmRef) -> np.ndarray:
    view = reference.deref(rt.HalBufferView)
    return view.map().asarray([view.byte_length], np.dtype(np.uint8)).copy()


def read_module(path: str | os.PathLike[str]) -> bytes | memoryview:
    """The module of an artifact, or one that `iree-compile` wrote for snitch, with no checksum."""
    try:
        return artifact.read(path)
    except Error:
        module = (
            Path(path).read_bytes() if os.path.isfile(path) and os.access(path, os.R_OK) else b""
        )
        if FROM_PLUGIN.encode() not in module or not zipfile.is_zipfile(io.BytesIO(module)):
            raise
    try:
        rt.VmModule.copy_buffer(devices.instance(), module)
    except (RuntimeError, ValueError) as error:
        raise Error(f"{path} is damaged: {devices.reason(error)}") from error
    return module
