"""An artifact loaded on one GPU."""

import math
import sys
from collections.abc import Sequence
from ctypes import c_void_p
from functools import cached_property
from typing import Any, cast

import iree.runtime as rt
import numpy as np

from padc.errors import Error
from padc.runtime import arrays, commands, devices
from padc.runtime.commands import COOPERATIVE, Command
from padc.runtime.cuda import driver, graphs
from padc.runtime.cuda.driver import Context, Isa
from padc.runtime.cuda.early_start import EarlyMemory
from padc.runtime.cuda.queue import Code, CudaQueue, assemble_side_by_side, ptx_modules
from padc.runtime.plan import Plan
from padc.runtime.session import Session, code_files, has_commands
from padc.runtime.signature import Signature

PER_THREAD_STREAM = 2  # the driver's handle for the calling thread's own stream


class IreeContext(Context):
    """The context for work that goes through IREE, whose threads would invalidate a capture."""

    def __enter__(self) -> None:
        super().__enter__()
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self.__exit__()
            raise Error(
                "cannot capture this call in a CUDA graph: call the model once before the capture, "
                "which loads it. It must have static sizes, and its inputs must be on the GPU"
            )


class CudaSession(Session):
    """A session that leaves each thread's context as it was, and may be collected at any moment."""

    MEMORY = "cuda"

    @classmethod
    def open(
        cls, module: rt.VmModule, signature: Signature, threads: int | None, index: int
    ) -> Session:
        return cls(module, signature, index)

    @staticmethod
    def default_index() -> int:
        """Torch's current GPU, or without torch the first."""
        cuda = sys.modules.get("torch.cuda")
        return cuda.current_device() if cuda and cuda.is_initialized() else 0

    def __init__(self, module: rt.VmModule, signature: Signature, index: int) -> None:
        modules = ptx_modules(code_files(module))
        ptx = b"".join(modules)
        try:
            gpu = driver.gpu(index)
        except Error as error:
            raise Error(f"cannot open the device cuda://{index}: {error}") from error
        if ptx and (need := Isa.of(ptx).unmet_need(gpu)):
            raise Error(f"the model needs {need}")
        graphs.forget_destroyed()
        self.index, self.signature = index, signature
        self.is_cooperative = COOPERATIVE.encode() in ptx
        self.primary, current = Context(index), IreeContext(index)
        with current:  # IREE replaces the current context as it opens a device.
            device = devices.cuda(index)
            assemble_side_by_side(modules, self.primary)
        super().__init__(module, signature, device, current=current)
        self.plan, self.early_memory = Plan.of(self.main), EarlyMemory(ptx.decode())
        if self.main_into:
            self.scratch_bytes = self.early_memory.added_to(self.scratch_bytes)

    @cached_property
    def loaded(self) -> tuple[Code, list[int]]:
        """The kernels, and the addresses of the constants."""
        with self.current:
            constants = list(map(self.address_of, self.constants()))
            return Code(code_files(self.module), self.index), constants

    @cached_property
    def queue(self) -> CudaQueue:
        listed = commands.from_json(self.main_into.reflection[commands.COMMANDS])
        return self.queue_of(listed, self.scratch_bytes)

    def queue_of(self, listed: list[Command], scratch_bytes: int) -> CudaQueue:
        """`scratch_bytes` includes the early memory."""
        end = len(self.signature.inputs) + len(self.signature.results), scratch_bytes
        code, constants = self.loaded
        return CudaQueue(code, self.early_memory.assign(listed, end), constants)

    def enqueue(self, addresses: list[int], stream: int) -> None:
        """Queue `main_into` on `stream`, for the inputs, results and scratch at `addresses`."""
        self.queue(addresses, stream, self)

    def call(self, arguments: Sequence[Any]) -> rt.VmVariantList:
        """IREE cannot launch a kernel cooperatively, so the queue runs a model that has one."""
        if not (self.is_cooperative and self.main_into and has_commands(self.module)):
            return super().call(arguments)
        results = [
            self.new_view([cast(int, value.shape[axis]) for axis in value.order], value.dtype)
            for value in self.signature.results
        ]
        views = [*arguments, *results, self.new_view([max(self.scratch_bytes, 1)], "uint8")]
        self.enqueue(list(map(self.address_of, views)), PER_THREAD_STREAM)
        driver.check(driver.library().cuStreamSynchronize(c_void_p(PER_THREAD_STREAM)))
        packed = rt.VmVariantList(len(results))
        for view in results:
            packed.push_ref(view)
        return packed

    def new_view(self, shape: list[int], dtype: str) -> rt.HalBufferView:
        kind = np.dtype(dtype)
        buffer = self.device.allocator.allocate_buffer(
            rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, math.prod(shape) * kind.itemsize
        )
        return rt.HalBufferView(buffer, shape, arrays.element_type(kind))

    def __del__(self) -> None:
        """Free the weights and the code. The driver first waits for the kernels that are queued."""
        if "primary" in vars(self) and not sys.is_finalizing():
            with self.primary, driver.outside_captures():
                vars(self).clear()
            graphs.forget_destroyed()
