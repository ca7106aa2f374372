"""Sizes that the host reads from a tensor, or computes from floats."""

import weakref
from math import inf

from iree.compiler import ir
from iree.compiler.dialects import util

from padc.frontends.primitives.scalar import OpenSize, Scalar

# A number gives the same size each time, so that tensors of that size are known to be alike.
SIZES: weakref.WeakKeyDictionary[Scalar, Scalar] = weakref.WeakKeyDictionary()


def size_of(number: Scalar, least: float = -inf) -> Scalar:
    """An integer of the host, which is known to be at `least` so much, as an `index`.

    It is behind a barrier. Without one, IREE copies the arithmetic behind the size into each
    dispatch, and may then be unable to tell how many workgroups to launch.
    """
    if number.is_index or number.known is not None:
        return number
    if number not in SIZES:
        with ir.InsertionPoint.after(number.value.owner):
            size = number.index
            opaque = util.OptimizationBarrierOp([size.type], [size]).result
            SIZES[number] = OpenSize.new(opaque, least)
    return SIZES[number]
