"""L1 and main memory, and the rules for who may touch what.

Between two barriers the cores run one after another, the DMA core first. That gives the result of
any other order only if none writes a byte of L1 that another touches, so that is checked too.
"""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from padc.errors import Error
from padc.runtime.snitch.abi import SHARED
from padc.runtime.snitch.hardware import (
    L1,
    L1_BYTES,
    MAIN_MEMORY,
    STACK_BYTES,
    STACKS,
    STREAM_WORD,
    Fault,
)

PAGE = 4096
RETURN = PAGE  # where a core goes when it is done
TRANSFER = 0xFF  # as a mark on a byte; a core's mark is its number plus one
READ, WRITE = False, True

Bytes = slice | np.ndarray  # of L1, counted from its start


def stack_of(core: int) -> range:
    start = STACKS + core * STACK_BYTES
    return range(start, start + STACK_BYTES)


def pages(size: int) -> np.ndarray:
    """Whole pages of zeros that hold `size` bytes."""
    size += -size % PAGE
    storage = np.zeros(size + PAGE, np.uint8)
    return storage[-storage.ctypes.data % PAGE :][:size]


def lay_out(sizes: Sequence[int]) -> list[range]:
    """The addresses of buffers in main memory. A page between them catches stray accesses."""
    buffers, end = [], MAIN_MEMORY
    for size in sizes:
        buffers.append(range(end, end + size))
        end += size + -size % PAGE + PAGE
    if end > 1 << 32:
        raise Error(f"{sum(sizes)} bytes of buffers do not fit the cluster's main memory")
    return buffers


class Memory:
    def __init__(self, sizes: Sequence[int], plan_bytes: int, *, in_order: bool = False) -> None:
        """Main memory gets a buffer of each of `sizes`. The plan is the start of L1.

        In a memory that is `in_order`, unlike the cluster's, no access can overtake another.
        """
        if not 0 <= plan_bytes <= (room := STACKS - L1):
            raise Error(f"a plan of {plan_bytes} bytes does not fit L1, which has {room}")
        self.plan, self.in_order = range(L1, L1 + plan_bytes), in_order
        self.buffers = lay_out(sizes)
        self.l1, self.main = pages(L1_BYTES), pages(self.buffers[-1].stop - MAIN_MEMORY)
        self.l1[:] = 0xFF  # NaNs, so that what was never written shows
        # Both are indexed by READ or WRITE: who forbids it, and what the running core has done.
        self.forbidden, self.touched = (np.zeros((2, L1_BYTES), np.uint8) for _ in range(2))
        self.rows = [(f.data, t.data) for f, t in zip(self.forbidden, self.touched)]

    def view(self, address: int, size: int) -> np.ndarray:
        memory, start = (self.main, MAIN_MEMORY) if address >= MAIN_MEMORY else (self.l1, L1)
        return memory[address - start :][:size]

    def check_bounds(self, core: int, start: int, end: int, writes: bool) -> None:
        """The addresses from `start` up to `end` must lie in the plan or in one buffer."""
        homes = self.buffers if start >= MAIN_MEMORY else [self.plan, SHARED]
        home = next((home for home in homes if start in home), None)
        if home is None or end > home.stop:
            where = f"L1's plan of {len(self.plan)} bytes"
            where = "every buffer in main memory" if start >= MAIN_MEMORY else where
            address = start if home is None else home.stop
            raise Fault(core, f"{verb(writes)} {address:#010x}, outside {where}")

    def access(self, core: int, address: int, size: int, writes: bool) -> None:
        """A load or a store."""
        if address in stack_of(core):
            return
        self.check_bounds(core, address, address + size, writes)
        if address < MAIN_MEMORY:
            span, (forbidden, touched) = slice(address - L1, address - L1 + size), self.rows[writes]
            if any(forbidden[span]):
                self.refuse(core, span, writes)
            touched[span] = bytes([core + 1] * size)

    def stream(self, core: int, addresses: np.ndarray, writes: bool) -> None:
        """Words of L1, as a stream takes them."""
        first, last = int(addresses.min()), int(addresses.max())
        if last >= MAIN_MEMORY:
            raise Fault(core, f"streams {last:#010x}, but a stream reaches only L1")
        self.check_bounds(core, first, last + STREAM_WORD, writes)
        if (misaligned := addresses % STREAM_WORD).any():
            address = addresses[misaligned.argmax()]
            raise Fault(core, f"streams {address:#010x}, which is no multiple of {STREAM_WORD}")
        words = (addresses - L1) // STREAM_WORD
        if self.forbidden[int(writes)].view(np.uint64)[words].any():
            self.refuse(core, np.add.outer(addresses - L1, range(STREAM_WORD)).ravel(), writes)
        self.touched[int(writes)].view(np.uint64)[words] = (core + 1) * 0x0101_0101_0101_0101

    def start_transfer(self, core: int, span: Bytes, writes: bool) -> None:
        if self.forbidden[int(writes), span].any():
            self.refuse(core, span, writes)
        self.touched[int(writes), span] = core + 1
        self.mark_transfer(span, writes, TRANSFER)

    def mark_transfer(self, span: Bytes, writes: bool, mark: int) -> None:
        self.forbidden[int(WRITE), span] = mark
        if writes:
            self.forbidden[int(READ), span] = mark

    def end_turn(self) -> None:
        """What the running core has touched is now forbidden to the others."""
        (no_read, no_write), (read, written) = self.forbidden, self.touched
        np.maximum(no_read, written, out=no_read)
        np.maximum(no_write, np.maximum(read, written), out=no_write)
        self.touched[:] = 0

    def pass_barrier(self) -> None:
        self.forbidden[:] = 0

    def refuse(self, core: int, span: Bytes, writes: bool) -> NoReturn:
        offsets, marks = np.arange(L1_BYTES)[span], self.forbidden[int(writes), span]
        first = np.flatnonzero(marks)[0]
        why = f"which core {marks[first] - 1} also touches, with no barrier in between"
        if marks[first] == TRANSFER:
            why = "in a buffer whose transfer has not been waited for"
        raise Fault(core, f"{verb(writes)} {L1 + offsets[first]:#010x}, {why}")


def verb(writes: bool) -> str:
    return "writes" if writes else "reads"
