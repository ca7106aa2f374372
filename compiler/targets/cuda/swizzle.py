"""The swizzles that `wgmma` reads and TMA writes."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import ClassVar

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


@dataclass(frozen=True)
class Chunked(Swizzle):
    """A tile of `rows` by `columns` as several in turn, each with one swizzled row of columns."""

    ITEMSIZE: ClassVar = 2  # The tensor cores transpose no other elements.
    NARROW_COLUMNS: ClassVar = (8, 16, 32)  # of a tile that is less than one whole chunk

    rows: int = 1
    columns: int = 1

    @staticmethod
    def of(shape: Sequence[int]) -> "Chunked":
        *rows, columns = shape
        return Chunked(gcd(columns * Chunked.ITEMSIZE, max(ROW_BYTES)), prod(rows), columns)

    @property
    def width(self) -> int:
        return self.row_bytes // self.ITEMSIZE

    @property
    def chunk_elements(self) -> int:
        return self.rows * self.width

    def chunked(self, offset: Int) -> Int:
        """Where the element `offset` of the row-major tile lies, before its row is swizzled."""
        counts = {"row": self.rows, "chunk": self.columns // self.width, "within": self.width}
        at = index.unravel(offset, counts)
        return at["chunk"] * self.chunk_elements + at["row"] * self.width + at["within"]

    def place(self, offset: Int, itemsize: int, further: int = 0) -> Int:
        return super().place(self.chunked(offset), itemsize, further)
