"""How the cells of a tile are arranged in shared memory, for `wgmma` to read them."""

from dataclasses import dataclass
from math import gcd

from iree.compiler.dialects import arith

from padc.passes.support import index
from padc.passes.support.index import Int

CHUNK = 16  # the bytes that a swizzle moves as one
ROW_BYTES = (32, 64, 128)
INTERLEAVED_ROWS = 32


@dataclass(frozen=True)
class Swizzle:
    """The 16-byte chunks of each row of `row_bytes` are permuted, to spread rows over the banks.

    `wgmma` gives a thread the columns 8j + 2t and 8j + 2t + 1 of the sums, for its place t in a
    quad. If the filter's rows are `interleaved`, row 8t + 2j + e lies at 8j + 2t + e. A thread
    then holds eight adjacent output channels, which it loads and stores as 16 bytes.
    """

    row_bytes: int = 0  # one of ROW_BYTES; 0 leaves every cell where it is
    interleaved: bool = False

    def place(self, cell: Int, itemsize: int, further: int = 0) -> Int:
        """Where `cell + further` lies, counted from a multiple of 1024 bytes.

        Adding `further` must not carry. Cells that differ only in it share their arithmetic.
        """
        if not self.row_bytes:
            return cell + further
        per_row, per_chunk = self.row_bytes // itemsize, CHUNK // itemsize
        if self.interleaved:
            digits = index.unravel(cell, {"rest": 2, "t": 4, "j": 4, "cells": 2 * per_row})
            pairs = digits["rest"] * 16 + digits["j"] * 4 + digits["t"]
            cell = pairs * (2 * per_row) + digits["cells"]
        turn = cell // (128 // itemsize) % (self.row_bytes // CHUNK) * per_chunk
        moved = arith.xori(cell.value, turn.value)
        if further:
            moved = arith.xori(moved, index.constant(further))
        return Int(moved, 0, gcd(cell.divisor, per_chunk, further))
