"""How the artifacts of each target are read and opened."""

from padc.runtime.cpu.session import CpuSession
from padc.runtime.cuda.session import CudaSession
from padc.runtime.rocm.session import RocmSession
from padc.runtime.session import Session
from padc.runtime.snitch.host import ClusterSession, read_module

__all__ = ["read_module", "session_type"]

SESSIONS: dict[str, type[Session]] = {
    "cpu": CpuSession,
    "cuda": CudaSession,
    "rocm": RocmSession,
    "snitch": ClusterSession,
}


def session_type(target: str) -> type[Session]:
    """The class that opens `target`. One that is not listed runs on IREE's device for the host."""
    return SESSIONS.get(target, Session)
