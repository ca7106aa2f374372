"""An artifact loaded on the host's processor."""

from collections.abc import Callable

import iree.runtime as rt

from padc.runtime import devices
from padc.runtime.cpu import queue
from padc.runtime.session import Session, has_commands
from padc.runtime.signature import Signature


class CpuSession(Session):
    """A session that launches the kernels itself if it can, which is quicker than through IREE."""

    MEMORY = "cpu"
    cpu_queue: queue.CpuQueue | None = None

    @classmethod
    def open(
        cls, module: rt.VmModule, signature: Signature, threads: int | None, index: int
    ) -> Session:
        if not (has_commands(module) and queue.is_usable(threads)):
            return super().open(module, signature, threads, index)
        session = cls(module, signature, devices.cpu(1))
        session.cpu_queue = queue.CpuQueue(*session.listing(), session.scratch_bytes, threads)
        return session

    def runner(self) -> Callable[[list[int]], None]:
        return self.cpu_queue.__call__ if self.cpu_queue else self.call_into
