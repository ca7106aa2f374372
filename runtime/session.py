"""An artifact loaded on one device, and its two entry points."""

import io
import threading
import zipfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import iree.runtime as rt
import numpy as np

from padc.errors import Error
from padc.runtime import commands, devices
from padc.runtime.borrow import borrow, device_address
from padc.runtime.signature import MAIN, MAIN_INTO, Signature

HOST = "cpu"  # torch's name for the host's memory
# A module is also a zip archive, in which each executable is a file.
CODE_SUFFIXES = (".so", "_nvptx_fb.fb")

Call = Callable[[Sequence[Any]], list[Any]]  # from the flat inputs to the flat results
Runner = Callable[[list[int]], None]  # runs a call on the addresses of its inputs and results


def has_commands(module: rt.VmModule) -> bool:
    return module.lookup_function(commands.MAIN_CONSTANTS) is not None


def code_files(module: rt.VmModule) -> list[bytes]:
    with zipfile.ZipFile(MemoryFile(memoryview(module.stashed_flatbuffer_blob))) as archive:
        return [archive.read(x) for x in archive.infolist() if x.filename.endswith(CODE_SUFFIXES)]


class MemoryFile(io.BytesIO):
    """Reads memory where it lies. `BytesIO` would copy it, with all the weights."""

    def __init__(self, memory: memoryview) -> None:
        self.memory = memory

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        if whence == io.SEEK_END:
            return super().seek(len(self.memory) + offset)
        return super().seek(offset, whence)

    def read(self, size: int | None = -1, /) -> bytes:
        part = self.memory[self.tell() :][: None if size == -1 else size]
        self.seek(len(part), io.SEEK_CUR)
        return bytes(part)


class Session:
    """An artifact on one device. A target's subclass says how that device is opened and used.

    Calls take turns, since they share the context's state and the scratch buffer.
    """

    # Torch's name for the memory that the kernels use in place. With None, each call copies.
    MEMORY: ClassVar[str | None] = None
    # What takes the place of `call` for a model with open sizes, on arrays where they lie.
    call_open: Call | None = None

    @classmethod
    def open(
        cls, module: rt.VmModule, signature: Signature, threads: int | None, index: int
    ) -> "Session":
        """Load `module` on the device of number `index`, with so many `threads` on the host."""
        return cls(module, signature, devices.cpu(threads))

    @staticmethod
    def default_index() -> int:
        """The device that takes a call whose inputs are on the host."""
        return 0

    def __init__(
        self,
        module: rt.VmModule,
        signature: Signature,
        device: rt.HalDevice,
        imports: Sequence[rt.VmModule] = (),
        current: AbstractContextManager[None] | None = None,
    ) -> None:
        """Load `module` on `device`, which a thread may use only inside `current`, if given."""
        self.module, self.device, self.current = module, device, current or nullcontext()
        self.lock = threading.Lock()
        self.scratch: rt.HalBuffer | None = None
        hal = rt.create_hal_module(devices.instance(), device)
        try:
            with self.current:
                self.context = rt.VmContext(devices.instance(), [hal, *imports, module])
        except (RuntimeError, ValueError) as error:
            raise Error(f"cannot load the model: {devices.reason(error)}") from error
        self.main = module.lookup_function(MAIN)
        self.main_into = module.lookup_function(MAIN_INTO)
        if self.main_into:
            self.sizes = [value.nbytes for value in signature.inputs + signature.results]
            self.scratch_bytes = int(self.main_into.reflection["iree.abi.transients.size.constant"])

    @property
    def estimate(self) -> Any:
        """What a simulator knows about this thread's latest call."""
        return None

    def runner(self) -> Runner:
        """The quickest function that does what `call_into` does."""
        return self.call_into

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

    def call_into(self, addresses: list[int]) -> None:
        """Run `main_into` on the device's memory: the inputs, then storage for the results."""
        packed = rt.VmVariantList(len(addresses) + 1)
        for address, size in zip(addresses, self.sizes):
            packed.push_ref(borrow(self.device, address, size))
        if self.scratch is None:
            self.scratch = self.new_scratch()
        packed.push_ref(self.scratch)
        self.invoke(self.main_into, packed)

    def new_scratch(self) -> rt.HalBuffer:
        return self.device.allocator.allocate_buffer(
            rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, max(self.scratch_bytes, 1)
        )

    def listing(self) -> tuple[list[bytes], list[commands.Command], list[int]]:
        """What a queue needs: the kernels' code, the commands, and the constants' addresses."""
        listed = commands.from_json(self.main_into.reflection[commands.COMMANDS])
        return code_files(self.module), listed, list(map(self.address_of, self.constants()))

    def constants(self) -> list[rt.HalBufferView]:
        function = self.module.lookup_function(commands.MAIN_CONSTANTS)
        found = self.invoke(function, rt.VmVariantList(0))
        return [found.get_as_object(number, rt.HalBufferView) for number in range(len(found))]

    def address_of(self, view: rt.HalBufferView) -> int:
        if view.get_buffer().memory_type() & int(rt.MemoryType.HOST_VISIBLE):
            return view.map().asarray([1], np.dtype(np.uint8)).ctypes.data
        return device_address(self.device, view)

    def invoke(self, function: Any, arguments: rt.VmVariantList) -> rt.VmVariantList:
        results = rt.VmVariantList(1)
        try:
            with self.lock:
                self.context.invoke(function, arguments, results)
        except (RuntimeError, ValueError, IndexError) as error:
            raise Error(f"the model failed: {devices.reason(error)}") from error
        return results
