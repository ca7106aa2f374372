"""An artifact loaded on one device, and its two entry points."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import iree.runtime as rt

from padc.errors import Error
from padc.runtime import commands, devices, driver
from padc.runtime.borrow import address_of, borrow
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
        self.module, self.device = module, device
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
            self.scratch_bytes = int(self.main_into.reflection["iree.abi.transients.size.constant"])

    @functools.cached_property
    def scratch(self) -> rt.VmRef:
        return self.device.allocator.allocate_buffer(
            rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, max(self.scratch_bytes, 1)
        ).ref

    def queue(self, index: int) -> driver.Queue | None:
        """What queues the work of `main_into` on the GPU `index`, if the compiler could list it."""
        listed = self.main_into.reflection.get(commands.COMMANDS)
        if listed is None:
            return None
        found = self.invoke(
            self.module.lookup_function(commands.MAIN_CONSTANTS), rt.VmVariantList(0)
        )
        views = (found.get_as_object(number, rt.HalBufferView) for number in range(len(found)))
        constants = [address_of(self.device, view) for view in views]
        contents = memoryview(self.module.stashed_flatbuffer_blob)
        return driver.Queue(contents, commands.from_json(listed), index, constants)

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
