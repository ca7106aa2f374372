"""An artifact loaded on one device, and its two entry points."""

import threading
from collections.abc import Sequence
from typing import Any

import iree.runtime as rt

from padc.errors import Error
from padc.runtime import devices
from padc.runtime.borrow import borrow
from padc.runtime.signature import MAIN, MAIN_INTO, Signature


class Session:
    """Calls take turns, since they share the context's state and the scratch buffer."""

    def __init__(
        self,
        module: rt.VmModule,
        signature: Signature,
        device: rt.HalDevice,
        imports: Sequence[rt.VmModule] = (),
    ) -> None:
        self.device = device
        self.lock = threading.Lock()
        hal = rt.create_hal_module(devices.instance(), device)
        try:
            self.context = rt.VmContext(devices.instance(), [hal, *imports, module])
        except (RuntimeError, ValueError) as error:
            raise Error(f"cannot load the model: {devices.reason(error)}") from error
        self.main = module.lookup_function(MAIN)
        self.main_into = module.lookup_function(MAIN_INTO)
        if self.main_into:
            self.sizes = [value.nbytes for value in signature.inputs + signature.results]
            size = int(self.main_into.reflection["iree.abi.transients.size.constant"])
            self.scratch = device.allocator.allocate_buffer(
                rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, max(size, 1)
            ).ref

    def call(self, arguments: Sequence[Any]) -> rt.VmVariantList:
        """Run `main` on buffer views and numbers."""
        packed = rt.VmVariantList(len(arguments))
        for argument in arguments:
            if isinstance(argument, float):
                packed.push_float(argument)
            elif isinstance(argument, int):
                packed.push_int(argument)
            else:
                packed.push_ref(argument)
        return self.invoke(self.main, packed)

    def call_into(self, addresses: Sequence[int]) -> None:
        """Run `main_into` on the device's memory: the inputs, then storage for the results."""
        packed = rt.VmVariantList(len(addresses) + 1)
        for address, size in zip(addresses, self.sizes):
            packed.push_ref(borrow(self.device, address, size))
        packed.push_ref(self.scratch)
        self.invoke(self.main_into, packed)

    def invoke(self, function: Any, arguments: rt.VmVariantList) -> rt.VmVariantList:
        results = rt.VmVariantList(1)
        try:
            with self.lock:
                self.context.invoke(function, arguments, results)
        except (RuntimeError, ValueError, IndexError) as error:
            raise Error(f"the model failed: {devices.reason(error)}") from error
        return results
