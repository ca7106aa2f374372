"""Scratch memory that models share, as a training step's forward and backward do."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from padc.runtime import arrays
from padc.runtime.cpu.spares import Spares

LEAST_SHARED = 8 << 20  # bytes. A model with less is quick, so it keeps its own at hand.


class SharedScratch:
    """One model's claim to `size` bytes for each call. It needs no lock.

    The largest claim owns one buffer, which it lends to one call at a time, of any model. A call
    that finds it in use takes a spare of its own model's. Memory is freed with its model.
    """

    largest: Callable[[], "SharedScratch | None"] = staticmethod(lambda: None)

    def __init__(self, size: int) -> None:
        self.size, self.spares = size, Spares(partial(arrays.empty, [size], "uint8"))
        self.to_lend: list[np.ndarray] = []

    @contextmanager
    def borrowed(self) -> Iterator[int]:
        """Gives the address of the memory for one call."""
        home = self.lender().to_lend
        try:
            memory = home.pop()
        except IndexError:
            home, memory = self.spares.idle, self.spares.take()
        yield memory.ctypes.data
        home.append(memory)

    def lender(self) -> "SharedScratch":
        largest = SharedScratch.largest()
        if largest and largest.size >= self.size:
            return largest
        if largest:
            largest.to_lend = []
        self.to_lend, SharedScratch.largest = [self.spares.take()], weakref.ref(self)
        return self


def shared_bytes() -> int:
    """The size of the buffer that is lent."""
    largest = SharedScratch.largest()
    return largest.size if largest else 0
