"""Memory for the tensors of a call whose sizes are not known when it starts."""

from collections.abc import Callable
from typing import Any

from padc.runtime.arrays import ALIGNMENT

LEAST_CHUNK = 4 << 20  # From this size on, NumPy asks for huge pages.


class Arena:
    def __init__(self, new_chunk: Callable[[int], tuple[Any, int]]) -> None:
        """`new_chunk` gives memory of a size, and its address. It must refuse a negative size."""
        self.new_chunk = new_chunk
        self.clear()

    def clear(self) -> None:
        self.chunks: list[Any] = []
        self.bounds: list[tuple[int, int]] = []  # the addresses of each chunk's ends

    def allocate(self, size: int, *ends: int) -> int:
        """The first place for `size` bytes. `ends` has each live tensor's start and end."""
        live = sorted(zip(ends[::2], ends[1::2]))
        for address, limit in self.bounds:
            for start, end in live:
                if end > address:
                    if start >= address + size:
                        break
                    address = end + -end % ALIGNMENT
            if address + size <= limit and size >= 0:
                return address
        return self.add_chunk(size)

    def add_chunk(self, size: int) -> int:
        least = max(sum(end - start for start, end in self.bounds), LEAST_CHUNK)
        size = size if size < 0 else max(size, least)
        chunk, address = self.new_chunk(size)
        self.chunks.append(chunk)
        self.bounds.append((address, address + size))
        return address
