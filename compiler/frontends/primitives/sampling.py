"""Reading an image between its pixels, at places that the model computes."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from padc.frontends.primitives import arithmetic, views
from padc.frontends.primitives.arithmetic import absolute, clip, floor, where
from padc.frontends.primitives.dtypes import FLOAT32, INT32, INT64, is_float, wide
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Size, Tensor, tabulate

FAR = 2.0**30  # A coordinate is held within this, so that it converts to an integer.


class Tap(NamedTuple):
    """An index along one axis, which may lie outside the image, and its weight."""

    place: Scalar
    weight: Scalar


def whole(at: Scalar) -> Scalar:
    """A float with no fraction as an index. A NaN lies far outside."""
    return where(at > -FAR, arithmetic.minimum(at, FAR), -FAR).astype(INT32).astype(INT64)


def nearest_taps(at: Scalar) -> list[Tap]:
    return [Tap(whole(arithmetic.round_even(at)), Scalar.of(1, at.dtype))]


def linear_taps(at: Scalar) -> list[Tap]:
    first, fraction = whole(floor(at)), at - floor(at)
    return [Tap(first, 1 - fraction), Tap(first + 1, fraction)]


def cubic(distance: Scalar, a: float = -0.75) -> Scalar:
    """Keys's kernel."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = ((distance * a - 5 * a) * distance + 8 * a) * distance - 4 * a
    return where(distance <= 1, near, where(distance < 2, far, 0))


def cubic_taps(at: Scalar) -> list[Tap]:
    first, fraction = whole(floor(at)), at - floor(at)
    return [Tap(first + n, cubic(absolute(fraction - n))) for n in range(-1, 3)]


KERNELS = {"nearest": nearest_taps, "linear": linear_taps, "cubic": cubic_taps}
PADDING_MODES = ("zeros", "border", "reflection")


def weighted_terms(x: Tensor, image: Sequence[Scalar], taps: Sequence[list[Tap]]) -> list[Scalar]:
    """A term for each choice of one tap along each spatial axis. Outside `x` lie zeros."""
    terms, extents = [], x.shape[len(image) :]
    for corner in itertools.product(*taps):
        inside = [(tap.place >= 0) & (tap.place < n) for tap, n in zip(corner, extents)]
        pixel = x.read(*image, *(clip(tap.place, 0, n - 1) for tap, n in zip(corner, extents)))
        weight = functools.reduce(operator.mul, [tap.weight for tap in corner])
        term = weight * pixel.astype(weight.dtype)
        terms.append(where(functools.reduce(operator.and_, inside), term, 0))
    return terms


def sample(x: Tensor, image: Sequence[Scalar], taps: Sequence[list[Tap]]) -> Scalar:
    return functools.reduce(operator.add, weighted_terms(x, image, taps))


def reflected(at: Scalar, least: Scalar, most: Scalar) -> Scalar:
    period = (most - least) * 2
    distance = absolute(at - least)
    phase = distance - floor(distance / period) * period
    return where(period > 0, least + arithmetic.minimum(phase, period - phase), least)


def grid_sample(
    x: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool
) -> Tensor:
    """As torch's, for any rank. `mode` is one of `KERNELS`, and `padding_mode` of `PADDING_MODES`.

    A cubic kernel pads each tap, and the others pad the coordinate.
    """
    rank = x.ndim - 2
    dtype = max(wide(grid.dtype), wide(x.dtype) if is_float(x.dtype) else FLOAT32)

    def taps(normalised: Scalar, extent: Size) -> list[Tap]:
        length, margin = Scalar.of(extent).astype(dtype), 0.0 if align_corners else 0.5

        def padded(at: Scalar) -> Scalar:
            if padding_mode == "reflection":
                at = reflected(at, Scalar.of(-margin, dtype), length - 1 + margin)
            return at if padding_mode == "zeros" else clip(at, 0, length - 1)

        shifted = normalised.astype(dtype) + 1
        at = shifted / 2 * (length - 1) if align_corners else (shifted * length - 1) / 2
        if mode != "cubic":
            return KERNELS[mode](padded(at))
        return [Tap(whole(padded(i.astype(dtype))), weight) for i, weight in cubic_taps(at)]

    def element(at: list[Scalar], *coordinates: Scalar) -> Scalar:
        return sample(x, at[:2], list(map(taps, coordinates, x.shape[2:]))).astype(x.dtype)

    # The grid lists the coordinates from the last axis to the first.
    coordinates = [views.unsqueeze(views.select(grid, -1, n), 1) for n in reversed(range(rank))]
    return tabulate([*x.shape[:2], *grid.shape[1:-1]], element, *coordinates)
