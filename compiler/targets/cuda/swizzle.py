"""The swizzles that `wgmma` reads and TMA writes."""

from padc.passes.support import index
from padc.passes.support.index import Int
from padc.targets.gpu.swizzle import Swizzle

ROW_BYTES = (32, 64, 128)
INTERLEAVED_ROWS = 32


class Interleaved(Swizzle):
    """A swizzle of a filter that also moves its row 8t + 2j + e to 8j + 2t + e.

    `wgmma` gives the thread t of a quad the columns 8j + 2t and 8j + 2t + 1 of the accumulator.
    With this order those are eight adjacent output channels, which it stores as 16 bytes.
    """

    def place(self, offset: Int, itemsize: int, further: int = 0) -> Int:
        two_rows = 2 * self.row_bytes // itemsize
        at = index.unravel(offset, {"rest": 2, "t": 4, "j": 4, "within": two_rows})
        pair = at["rest"] * 16 + at["j"] * 4 + at["t"]
        return super().place(pair * two_rows + at["within"], itemsize, further)
