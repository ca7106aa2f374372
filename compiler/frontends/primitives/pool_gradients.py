"""The gradient of a sum pooling: each element adds up the shares of the windows that hold it."""

import operator
from functools import reduce
from typing import Any

from padc.frontends.primitives import convolutions, views
from padc.frontends.primitives.convolutions import SlidingWindow
from padc.frontends.primitives.tensor import Shape, Tensor, is_static

LONGEST_SPREAD = 4  # the longest step of a window over which a pooling adds up zeros


def sum_pool_gradient(shares: Tensor, window: SlidingWindow, extents: Shape) -> Tensor:
    """A pooling of the `shares` with zeros between them, but for the axes where most would be."""
    taps, strides, lows = list(window.taps), list(window.stride), list(window.low)
    sizes: Any = extents
    for axis, (count, extent) in enumerate(zip(shares.shape[2:], sizes)):
        low: Any = lows[axis]
        if not is_static([count, extent, low]):
            continue
        length = min(taps[axis], extent + low)
        step = taps[axis] if count == 1 else strides[axis]
        if step > LONGEST_SPREAD:
            step = min(step, extent + low)
            shares = repeated(shares, axis + 2, length, step, low, extent)
            taps[axis], strides[axis], lows[axis] = 1, 1, 0
    rest = SlidingWindow(taps, strides, window.dilation, lows)
    padded, dense = convolutions.spread_out(shares, rest, extents)
    return convolutions.sum_pool(padded, dense, extents) if max(taps) > 1 else padded


def repeated(shares: Tensor, axis: int, length: int, step: int, low: int, extent: int) -> Tensor:
    """Along one axis, for windows of `length` elements that are `step` apart.

    Cut into pieces of `step` elements, the windows' first pieces lie side by side, and so on.
    """
    count: Any = shares.shape[axis]

    def padded(x: Tensor, along: int, before: int, after: int) -> Tensor:
        zeros = [0] * x.ndim
        return views.pad(
            x, views.replaced(zeros, along, before), views.replaced(zeros, along, after)
        )

    def pieces(start: int) -> Tensor:
        size, each = min(step, length - start), views.unsqueeze(shares, axis + 1)
        each = views.broadcast_to(each, views.replaced(each.shape, axis + 1, size))
        shape = views.replaced(shares.shape, axis, count * step)
        row = views.reshape(padded(each, axis + 1, 0, step - size), shape)
        return padded(row, axis, start - low, extent + low - start - count * step)

    return reduce(operator.add, map(pieces, range(0, length, step)))
