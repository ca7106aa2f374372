"""Where a max pooling finds its maxima, and the gradient that goes back to those places.

A place is a row-major index of an image's spatial axes. With static sizes and few taps, both are
elementwise arithmetic on lookups, which one kernel absorbs: nothing is scattered.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from math import prod
from typing import Any

import numpy as np
from iree.compiler.dialects import arith

from padc.frontends.primitives import arithmetic, indexing, reductions, views
from padc.frontends.primitives.convolutions import SlidingWindow
from padc.frontends.primitives.dtypes import INT32, INT64, dtype_of, wide
from padc.frontends.primitives.loops import repeat
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import (
    Shape,
    Size,
    Tensor,
    constant,
    full,
    is_empty,
    is_static,
    map_elements,
    tabulate,
    volume,
)
from padc.passes.support.views import sole_input

MOST_LOOKUPS = 9  # of an element

Source = Callable[[Sequence[Scalar]], list[Scalar]]  # from spatial indices to those that are read


def suits_lookups(window: SlidingWindow, extents: Any, count: int) -> bool:
    is_known = is_static([*extents, *window.low]) and not is_empty(extents)
    return is_known and count <= MOST_LOOKUPS and prod(extents[2:]) < 2**31


def coordinates(shape: Shape) -> list[Tensor]:
    """The indices along each spatial axis. Read from tensors, they make an extraction a lookup."""
    ranges = [constant(np.arange(extent, dtype=INT32)) for extent in shape[2:]]  # type: ignore[arg-type]
    return [views.along(indices, axis, len(shape)) for axis, indices in enumerate(ranges, 2)]


def looked_up(x: Tensor, grid: Sequence[Tensor], source: Source) -> Tensor:
    """The element of `x` that is nearest to the `source` of each of the `coordinates` in `grid`."""

    def element(at: list[Scalar], *own: Scalar) -> Scalar:
        inside = (arithmetic.clip(i, 0, n - 1) for i, n in zip(source(own), x.shape[2:]))
        return x.read(*at[:2], *inside)

    return tabulate([*x.shape[:2], *(indices.size for indices in grid)], element, *grid)


def place_of(indices: Sequence[Scalar], extents: Shape) -> Scalar:
    """It is -1 outside the image."""
    number, is_inside = indices[0] * 0, Scalar.of(True)
    for i, extent in zip(indices, extents):
        number, is_inside = number * extent + i, is_inside & (i >= 0) & (i < extent)
    return arithmetic.where(is_inside, number, -1)


def tapped(window: SlidingWindow, taps: Sequence[Size], position: Sequence[Scalar]) -> list[Scalar]:
    """The element that one tap of the window at `position` reads."""
    axes = zip(position, window.stride, taps, window.dilation, window.low)
    return [p * stride + (r * gap - low) for p, stride, r, gap, low in axes]


def max_pool_places(x: Tensor, maxima: Tensor, window: SlidingWindow) -> Tensor:
    """The first place of each of `maxima`. As in torch, that of NaNs is the last."""
    extents, window = x.shape[2:], window.trimmed(x.shape[2:])

    def visit(source: Source, element: Scalar, most: Scalar, found: Scalar, *own: Scalar) -> Scalar:
        place = place_of(source(own), extents)
        is_best = (arithmetic.equal(element, most) & (found < 0)) | arithmetic.isnan(element)
        return arithmetic.where((place >= 0) & is_best, place, found)

    def in_a_loop(at: list[Scalar], most: Scalar) -> Scalar:
        def step(tap: Scalar, found: Scalar) -> list[Scalar]:
            taps = [
                tap // volume(window.taps[n + 1 :]) % size for n, size in enumerate(window.taps)
            ]
            source = partial(tapped, window, taps)
            inside = (arithmetic.clip(i, 0, n - 1) for i, n in zip(source(at[2:]), extents))
            return [visit(source, x.read(*at[:2], *inside), most, found, *at[2:])]

        return repeat(volume(window.taps), [Scalar.of(-1)], step)[0]

    if not suits_lookups(window, x.shape, prod(window.taps)):
        return tabulate(maxima.shape, in_a_loop, maxima)
    found, grid = constant(np.asarray(-1, INT32)), coordinates(maxima.shape)
    for taps in product(*map(range, window.taps)):
        source = partial(tapped, window, taps)
        found = map_elements(
            partial(visit, source), looked_up(x, grid, source), maxima, found, *grid
        )
    return found.astype(INT64)


def max_pool_gradient(
    gradient: Tensor, places: Tensor, window: SlidingWindow, shape: Shape
) -> Tensor:
    """Each element of an image of `shape` adds up the gradients of the windows that chose it."""
    reaches: Any = window.spans([1] * len(window.taps))
    sharing = [-(-reach // stride) for reach, stride in zip(reaches, window.stride)]
    if not suits_lookups(window, shape, prod(sharing)):
        return scattered(gradient, places, shape)

    def position(earlier: Sequence[int], own: Sequence[Scalar]) -> list[Scalar]:
        axes = zip(own, window.low, window.stride, earlier)
        return [(i + low) // stride - back for i, low, stride, back in axes]

    def add(source: Source, total: Scalar, share: Scalar, place: Scalar, *own: Scalar) -> Scalar:
        exists = place_of(source(own), places.shape[2:]) >= 0
        is_chosen = exists & arithmetic.equal(place.astype(INT32), place_of(own, shape[2:]))
        return total + arithmetic.where(is_chosen, share.astype(total.dtype), 0)

    total, grid = constant(np.zeros([], wide(gradient.dtype))), coordinates(shape)
    places = before_extension(places)
    for earlier in product(*map(range, sharing)):
        source = partial(position, earlier)
        terms = (looked_up(x, grid, source) for x in (gradient, places))
        total = map_elements(partial(add, source), total, *terms, *grid)
    return total


def before_extension(places: Tensor) -> Tensor:
    """The narrow integers that `places` were cast from, if any. A lookup reads those in place."""
    op = places.value.owner
    source = sole_input(op, widened=True, cast=arith.ExtSIOp)
    if source is None or source.type.shape != places.value.type.shape:
        return places
    return Tensor(source, dtype_of(source.type.element_type), places.shape)


def scattered(gradient: Tensor, places: Tensor, shape: Shape) -> Tensor:
    images = volume(shape[:2])
    shares, chosen = (views.reshape(x, [images, volume(x.shape[2:])]) for x in (gradient, places))
    zeros = full([images, volume(shape[2:])], 0, wide(gradient.dtype))
    rows = views.along(views.arange(images), 0, 2)
    totals = indexing.scatter(zeros, [rows, chosen], reductions.widened(shares), operator.add)
    return views.reshape(totals, shape)
