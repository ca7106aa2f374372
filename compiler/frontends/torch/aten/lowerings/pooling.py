"""Poolings, fixed and adaptive."""

from collections.abc import Sequence
from math import prod
from typing import Any

from padc.frontends.primitives import arithmetic, convolutions, pool_places, reductions, views
from padc.frontends.primitives.convolutions import SlidingWindow, per_axis
from padc.frontends.primitives.pool_gradients import sum_pool_gradient
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Shape, Size, Tensor, is_static, tabulate
from padc.frontends.torch.aten.lowerings.resampling import resampled, unit_matrix
from padc.frontends.torch.aten.table import Expected, aten, lowers


def window_of(
    rank: int,
    taps: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int] = (1,),
) -> SlidingWindow:
    return SlidingWindow(
        *(per_axis(given, rank) for given in (taps, stride or taps, dilation, padding))
    )


def batched(x: Tensor, rank: int) -> Tensor:
    """`x` as [batch, channels, `rank` spatial axes]."""
    return views.reshape(x, [*[1] * (rank + 2 - x.ndim), *x.shape])


def divided(totals: Tensor, divisors: Any) -> Tensor:
    divisors = divisors.astype(totals.dtype) if isinstance(divisors, Tensor) else divisors
    return (
        totals / divisors
        if totals.dtype.kind == "f"
        else arithmetic.truncating_divide(totals, divisors)
    )


def average_divisors(
    window: SlidingWindow, extents: Shape, positions: Shape, with_padding: bool
) -> Tensor:
    margins = window.low if with_padding else [0] * len(extents)
    first, end = [-n for n in margins], [extent + n for extent, n in zip(extents, margins)]
    return convolutions.taps_between(window, positions, first, end)


def register_fixed(rank: int) -> None:
    @lowers(getattr(aten, f"avg_pool{rank}d"))
    def average(
        expected: Expected,
        x: Tensor,
        taps: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor: int | None = None,
    ) -> Tensor:
        window, positions = window_of(rank, taps, stride, padding), expected.shape[-rank:]
        window.require_fit(x.shape[-rank:], window.low, ceil_mode)
        totals = convolutions.sum_pool(batched(x, rank), window, positions)
        divisors = divisor or average_divisors(
            window, x.shape[-rank:], positions, count_include_pad
        )
        return views.reshape(divided(totals, divisors), expected.shape)

    @lowers(getattr(aten, f"avg_pool{rank}d_backward"))
    def average_gradient(
        _: Expected,
        gradient: Tensor,
        x: Tensor,
        taps: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        ceil_mode: bool,
        count_include_pad: bool,
        divisor: int | None,
    ) -> Tensor:
        window, extents = window_of(rank, taps, stride, padding), x.shape[-rank:]
        divisors = divisor or average_divisors(
            window, extents, gradient.shape[-rank:], count_include_pad
        )
        shares = batched(divided(reductions.widened(gradient), divisors), rank)
        return views.reshape(sum_pool_gradient(shares, window, extents), x.shape)

    @lowers(getattr(aten, f"max_pool{rank}d_with_indices"))
    def maximum(
        expected: Expected,
        x: Tensor,
        taps: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        dilation: Sequence[int] = (1,),
        ceil_mode: bool = False,
    ) -> list[Tensor]:
        window, x = window_of(rank, taps, stride, padding, dilation), batched(x, rank)
        window.require_fit(x.shape[2:], window.low, ceil_mode)
        maxima = convolutions.max_pool(x, window, expected.shape[-rank:])
        places = pool_places.max_pool_places(x, maxima, window)
        return [views.reshape(y, expected.shape) for y in (maxima, places)]

    @lowers(getattr(aten, f"max_pool{rank}d_with_indices_backward"))
    def maximum_gradient(
        _: Expected,
        gradient: Tensor,
        x: Tensor,
        taps: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        ceil_mode: bool,
        places: Tensor,
    ) -> Tensor:
        window, shape = window_of(rank, taps, stride, padding, dilation), batched(x, rank).shape
        gradient, places = batched(gradient, rank), batched(places, rank)
        return views.reshape(
            pool_places.max_pool_gradient(gradient, places, window, shape), x.shape
        )


for spatial_rank in (2, 3):
    register_fixed(spatial_rank)


def adaptive_range(position: Scalar, extent: int, count: int) -> tuple[Scalar, Scalar]:
    """Where one of `count` windows over `extent` elements starts and ends."""
    return position * extent // count, ((position + 1) * extent + (count - 1)) // count


def adaptive_length(extent: Any, count: Any) -> Any:
    """The size of the longest window, or for open sizes one that no window exceeds."""
    if not is_static([extent, count]):
        return (extent + (count - 1)) // count + 1
    return max(-((n + 1) * extent // -count) - n * extent // count for n in range(count))


def adaptive_sums(x: Tensor, axis: int, count: int) -> Tensor:
    """The average of each window along one axis."""
    extent: Any = x.shape[axis]

    def share(at: list[Scalar]) -> Scalar:
        start, end = adaptive_range(at[axis], extent, count)
        element = x.read(
            *views.replaced(at[:-1], axis, arithmetic.minimum(start + at[-1], end - 1))
        )
        return arithmetic.where(start + at[-1] < end, element / (end - start).astype(x.dtype), 0)

    shape = [*views.replaced(x.shape, axis, count), adaptive_length(extent, count)]
    return reductions.sum(tabulate(shape, share), [-1])


@lowers(aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d, aten.adaptive_avg_pool3d)
@lowers(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_average(expected: Expected, x: Tensor, counts: list[int]) -> Tensor:
    """A plain pooling, where all the windows have one size."""
    rank = len(counts)
    extents: Any = x.shape[-rank:]
    if not is_static(extents) and all(count == 1 for count in counts):
        return reductions.mean(x, range(-rank, 0), keepdims=True)
    divides = (n % count == 0 for n, count in zip(extents, counts))
    if is_static([*extents, *counts]) and all(divides):
        taps = [extent // count for extent, count in zip(extents, counts)]
        totals = convolutions.sum_pool(batched(x, rank), window_of(rank, taps, taps, [0]), counts)
        return views.reshape(totals / prod(taps), expected.shape)
    x = reductions.widened(x)
    for axis, count in enumerate(counts, x.ndim - rank):
        x = adaptive_sums(x, axis, count)
    return x


@lowers(aten._adaptive_avg_pool2d_backward, aten._adaptive_avg_pool3d_backward)
def adaptive_average_gradient(_: Expected, gradient: Tensor, x: Tensor) -> Tensor:
    for axis, (count, extent) in enumerate(zip(gradient.shape, x.shape)):
        if count != extent:
            unit = unit_matrix(extent)
            gradient = resampled(gradient, axis, aten.adaptive_avg_pool1d(unit, [count]).numpy())
    return gradient


@lowers(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_maximum(expected: Expected, x: Tensor, counts: list[int]) -> list[Tensor]:
    rank = len(counts)
    extents: Any = x.shape[-rank:]
    lengths = list(map(adaptive_length, extents, counts))

    def source(at: list[Scalar], tap: Scalar) -> list[Scalar]:
        """A window that is shorter than the longest repeats its last element."""
        places = []
        for axis, (position, extent, count) in enumerate(zip(at[-rank:], extents, counts)):
            start, end = adaptive_range(position, extent, count)
            step = tap // prod(lengths[axis + 1 :]) % lengths[axis]
            places.append(arithmetic.minimum(start + step, end - 1))
        return places

    def place(at: list[Scalar], tap: Scalar) -> Size:
        return sum(i * prod(extents[n + 1 :]) for n, i in enumerate(source(at, tap)))

    shape = [*expected.shape, prod(lengths)]
    windows = tabulate(shape, lambda at: x.read(*at[: -rank - 1], *source(at[:-1], at[-1])))
    return [
        reductions.amax(windows, [-1]),
        tabulate(expected.shape, place, reductions.argmax(windows, -1)),
    ]
