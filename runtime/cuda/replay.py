"""Consecutive launches as one CUDA graph, which the host queues with a single call."""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_ubyte, c_uint, c_ulonglong, c_void_p
from dataclasses import dataclass

from padc.runtime.cuda import driver
from padc.runtime.cuda.driver import Context, check, library

# A `CUgraphEdgeData` from the programmatic port, of the programmatic type.
PROGRAMMATIC_EDGE = (c_ubyte * 8)(1, 0, 1)


class KernelParameters(ctypes.Structure):
    """The driver's `CUDA_KERNEL_NODE_PARAMS_v1`."""

    _fields_ = [
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("arguments", c_void_p),
        ("extra", c_void_p),
    ]


@dataclass(frozen=True)
class Node:
    parameters: KernelParameters  # Its arguments are always those of the current call.
    buffers: frozenset[int]  # the numbers of the buffers that it is given
    starts_early: bool  # whether it may start while the kernel before it runs


class Replay:
    """A graph of `nodes` in a line. It follows the buffers when they move."""

    def __init__(self, nodes: Sequence[Node], starts: list[int], context: Context) -> None:
        cuda, graph, self.executable = library(), c_void_p(), c_void_p()
        self.starts = starts
        self.nodes = [(c_void_p(), node) for node in nodes]
        self.users: dict[int, list[int]] = {}  # of each buffer, as numbers of nodes
        with driver.outside_captures():
            check(cuda.cuGraphCreate(byref(graph), 0))
            weakref.finalize(self, destroy, context, graph, self.executable).atexit = False
            for number in range(len(nodes)):
                self.add(graph, number)
            check(cuda.cuGraphInstantiateWithFlags(byref(self.executable), graph, c_ulonglong(0)))

    def add(self, graph: c_void_p, number: int) -> None:
        cuda, (handle, node) = library(), self.nodes[number]
        before, is_early = byref(self.nodes[number - 1][0]), number > 0 and node.starts_early
        waits_for = c_size_t(number > 0 and not is_early)
        parameters = byref(node.parameters)
        check(cuda.cuGraphAddKernelNode(byref(handle), graph, before, waits_for, parameters))
        if is_early:
            edge = before, byref(handle), PROGRAMMATIC_EDGE
            check(cuda.cuGraphAddDependencies_v2(graph, *edge, c_size_t(1)))
        for buffer in node.buffers:
            self.users.setdefault(buffer, []).append(number)

    def launch(self, starts: list[int], stream: c_void_p) -> None:
        """Queue the graph, for buffers that begin at `starts`."""
        cuda = library()
        if starts != self.starts:
            lasts, self.starts = self.starts, [0] * len(starts)  # in case of an interrupt
            moved = [buffer for buffer in self.users if starts[buffer] != lasts[buffer]]
            for number in {number for buffer in moved for number in self.users[buffer]}:
                handle, node = self.nodes[number]
                parameters = byref(node.parameters)
                check(cuda.cuGraphExecKernelNodeSetParams(self.executable, handle, parameters))
            self.starts = starts
        check(cuda.cuGraphLaunch(self.executable, stream))


def destroy(context: Context, graph: c_void_p, executable: c_void_p) -> None:
    """The driver keeps a graph that is queued until it has run."""
    with context, driver.outside_captures():
        library().cuGraphExecDestroy(executable)
        library().cuGraphDestroy(graph)
