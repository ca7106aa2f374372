"""Keeps a model loaded for as long as a CUDA graph that has captured one of its calls exists.

The graph owns a CUDA user object, whose destructor runs on a thread of the driver's. That thread
may neither call CUDA nor wait for the GIL, so the destructor is `sem_post`, and `forget_destroyed`
looks at the semaphores later.
"""

import ctypes
from ctypes import byref, c_int, c_uint64, c_void_p

from padc.runtime import forks
from padc.runtime.cuda.driver import check, library

CAPTURE_NONE, CAPTURE_ACTIVE = 0, 1  # of `CUstreamCaptureStatus`
NO_DESTRUCTOR_SYNC, MOVE_REFERENCE = 1, 1  # the flags of a new user object, and of its transfer


class Hold:
    """One graph's claim on `owner`."""

    def __init__(self, owner: object, graph: c_void_p) -> None:
        self.owner, self.libc = owner, ctypes.CDLL(None)
        self.destroyed = (c_uint64 * 8)()  # room for a `sem_t`
        self.libc.sem_init(self.destroyed, 0, 0)
        cuda, handle, post = library(), c_void_p(), self.libc.sem_post
        check(cuda.cuUserObjectCreate(byref(handle), self.destroyed, post, 1, NO_DESTRUCTOR_SYNC))
        check(cuda.cuGraphRetainUserObject(graph, handle, 1, MOVE_REFERENCE))

    def has_ended(self) -> bool:
        """True just once, after the graph and its executables are gone."""
        return self.libc.sem_trywait(self.destroyed) == 0


# By the identifiers of the capture and of the owner. The driver may post during exit.
_holds: dict[tuple[int, int], Hold] = {}
forks.keep_forever(_holds)


def hold_if_capturing(stream: int, owner: object) -> bool:
    """Tell whether `stream` is being captured."""
    status, capture, graph = c_int(), c_uint64(), c_void_p()
    outputs = byref(status), byref(capture), byref(graph), None, None
    check(library().cuStreamGetCaptureInfo_v2(c_void_p(stream), *outputs))
    if status.value == CAPTURE_ACTIVE and (capture.value, id(owner)) not in _holds:
        forget_destroyed()
        _holds[capture.value, id(owner)] = Hold(owner, graph)
    return status.value != CAPTURE_NONE


def forget_destroyed() -> None:
    """Let go of the owners of the graphs that have been destroyed."""
    for key, hold in _holds.copy().items():
        if hold.has_ended():
            del _holds[key]
