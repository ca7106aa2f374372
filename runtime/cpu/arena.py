"""Memory for the tensors of a call whose sizes are not known when it starts."""

import numpy as np

from padc.runtime.arrays import ALIGNMENT
from padc.runtime.cpu.open_calls import allocated

LEAST_CHUNK = 4 << 20  # From this size on, NumPy asks for huge pages.


class Arena:
    """It is kept from call to call, since a fault on each new page costs more than many kernels."""

    def __init__(self) -> None:
        self.chunks: list[np.ndarray] = []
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
        least = max(sum(chunk.size for chunk in self.chunks), LEAST_CHUNK)
        chunk = allocated(size if size < 0 else max(size, least))  # It refuses a negative size.
        self.chunks.append(chunk)
        self.bounds.append((chunk.ctypes.data, chunk.ctypes.data + chunk.size))
        return chunk.ctypes.data
