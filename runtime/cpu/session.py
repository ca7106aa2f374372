"""An artifact loaded on the host's processor."""

import sys
from collections.abc import Callable
from typing import Any

import iree.runtime as rt
import numpy as np

from padc.runtime import devices
from padc.runtime.cpu import queue
from padc.runtime.cpu.open_calls import OpenCalls
from padc.runtime.cpu.program_calls import ProgramCalls
from padc.runtime.host_program import HostProgram
from padc.runtime.plan import Plan
from padc.runtime.session import Session, code_files, has_commands
from padc.runtime.signature import MAIN, MAIN_INTO, Signature


class CpuSession(Session):
    """A session that launches the kernels itself if it can, which is quicker than through IREE."""

    MEMORY = "cpu"
    cpu_queue: queue.CpuQueue | None = None

    @classmethod
    def open(
        cls, module: rt.VmModule, signature: Signature, threads: int | None, index: int
    ) -> Session:
        main = module.lookup_function(MAIN)
        plan = Plan.of(main) or HostProgram.of(main)
        is_listed = plan or (has_commands(module) and module.lookup_function(MAIN_INTO))
        if not (is_listed and sys.platform == "linux"):
            return super().open(module, signature, threads, index)
        session = cls(module, signature, devices.cpu(1))
        if plan:
            weights = [x.map().asarray(x.shape, np.dtype(np.uint8)) for x in session.constants()]
            code = queue.Code(*code_files(module))
            calls: Any = OpenCalls if isinstance(plan, Plan) else ProgramCalls
            session.call_open = calls(plan, signature, code, weights, threads)
        else:
            session.cpu_queue = queue.CpuQueue(*session.listing(), session.scratch_bytes, threads)
        return session

    def runner(self) -> Callable[[list[int]], None]:
        return self.cpu_queue.__call__ if self.cpu_queue else self.call_into
