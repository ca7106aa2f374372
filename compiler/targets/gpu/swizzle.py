"""How the elements of a tile are arranged in shared memory, to spread its rows over the banks."""

from dataclasses import dataclass
from math import gcd

from iree.compiler.dialects import arith

from padc.passes.support import index
from padc.passes.support.index import Int

CHUNK = 16  # the bytes that a swizzle moves as one
BANKS_BYTES = 128  # after which the banks repeat


@dataclass(frozen=True)
class Swizzle:
    """The 16-byte chunks of each row of `row_bytes` are permuted by an exclusive or."""

    row_bytes: int = 0  # 32, 64 or 128; 0 leaves every element where it is

    def place(self, offset: Int, itemsize: int, further: int = 0) -> Int:
        """Where the element `offset + further` lies, counted from a multiple of 1024 bytes.

        Adding `further` must not carry. Elements that differ only in it share their arithmetic.
        """
        if not self.row_bytes:
            return offset + further
        per_chunk = CHUNK // itemsize
        turn = offset // (BANKS_BYTES // itemsize) % (self.row_bytes // CHUNK) * per_chunk
        moved = arith.xori(offset.value, turn.value)
        if further:
            moved = arith.xori(moved, index.constant(further))
        return Int(moved, 0, gcd(offset.divisor, per_chunk, further))
