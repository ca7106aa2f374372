"""The ops that read an image between its pixels, at places that the model computes."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from padc.frontends.onnx.ops import operands, windows
from padc.frontends.onnx.ops.operands import require, require_choice, require_rank
from padc.frontends.onnx.ops.table import lowers
from padc.frontends.primitives import arithmetic, reductions, sampling, views
from padc.frontends.primitives.arithmetic import clip, equal, floor, maximum, where
from padc.frontends.primitives.dtypes import FLOAT32, wide
from padc.frontends.primitives.loops import repeat
from padc.frontends.primitives.sampling import linear_taps, sample, weighted_terms, whole
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Tensor, tabulate


@lowers("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    mode, rank = mode.removeprefix("bi"), x.ndim - 2
    require_choice("mode", mode, sampling.KERNELS)
    require_choice("padding_mode", padding_mode, sampling.PADDING_MODES)
    require_rank(grid, x.ndim, "a grid")
    require(equal(grid.shape[0], x.shape[0]) & equal(grid.shape[-1], rank), f"a grid that fits {x}")
    return sampling.grid_sample(x, grid, mode, padding_mode, bool(align_corners))


@lowers("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    extents, matrices = operands.sizes(size)[2:], reductions.widened(theta)
    rank, dtype = len(extents), matrices.dtype
    require(theta.shape[1:] == (rank, rank + 1), f"a matrix for {rank} axes, not {theta}")

    def element(at: list[Scalar], total: Scalar, *factors: Scalar) -> Scalar:
        for i, extent, factor in zip(at[1:], extents, reversed(factors)):
            place, length = i.astype(dtype) * 2, Scalar.of(extent).astype(dtype)
            spread = place / maximum(length - 1, 1) if align_corners else (place + 1) / length
            total = total + (spread - 1) * factor
        return total.astype(theta.dtype)

    *factors, offset = (
        views.reshape(views.select(matrices, 2, column), [theta.shape[0], *[1] * rank, rank])
        for column in range(rank + 1)
    )
    return tabulate([theta.shape[0], *extents, rank], element, offset, *factors)


@lowers("RoiAlign", since=16)
def roi_align(
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "half_pixel",
) -> Tensor:
    """In the mode "max", as ONNX has it, the maximum is of the weighted pixels, not the samples."""
    require_choice("mode", mode, ("avg", "max"))
    transform = coordinate_transformation_mode
    require_choice("coordinate_transformation_mode", transform, ("half_pixel", "output_half_pixel"))
    require_rank(x, 4, "an input")
    dtype, bins = wide(x.dtype), (output_height, output_width)

    def element(at: list[Scalar], image: Scalar, *corners: Scalar) -> Scalar:
        left, top, right, bottom = (
            c.astype(dtype) * spatial_scale - (0.5 if transform == "half_pixel" else 0)
            for c in corners
        )
        lengths = [bottom - top, right - left]
        if transform != "half_pixel":
            lengths = [maximum(length, 1) for length in lengths]
        steps = [length / count for length, count in zip(lengths, bins)]
        samples: list[Any] = [sampling_ratio] * 2
        if (
            sampling_ratio <= 0
        ):  # about one for each pixel, of a region no larger than an image can be
            samples = [clip(whole(arithmetic.ceil(step)), 0, 1 << 12) for step in steps]
        count = Scalar.of(samples[0] * samples[1])

        def visit(number: Scalar, so_far: Scalar) -> list[Scalar]:
            taps, is_inside = [], Scalar.of(True)
            places = number // samples[1], number % samples[1]
            for start, step, n, i, place, extent in zip(
                (top, left), steps, samples, at[2:], places, x.shape[2:]
            ):
                length = Scalar.of(extent).astype(dtype)
                within = (place.astype(dtype) + 0.5) * step / Scalar.of(n).astype(dtype)
                point = start + i.astype(dtype) * step + within
                is_inside &= (point >= -1) & (point <= length)
                taps.append(linear_taps(clip(point, 0, length - 1)))
            combine = operator.add if mode == "avg" else maximum
            terms = weighted_terms(x, [image, at[1]], taps)
            return [combine(so_far, where(is_inside, functools.reduce(combine, terms), 0))]

        (result,) = repeat(count, [Scalar.of(0 if mode == "avg" else -math.inf, dtype)], visit)
        result = result / count.astype(dtype) if mode == "avg" else result
        return where(count > 0, result, 0).astype(x.dtype)

    columns = [images, *(views.select(regions, 1, number) for number in range(4))]
    shape = [regions.shape[0], x.shape[1], *bins]
    return tabulate(shape, element, *(views.along(column, 0, 4) for column in columns))


lowers("RoiAlign")(functools.partial(roi_align, coordinate_transformation_mode="output_half_pixel"))


@lowers("MaxRoiPool")
def max_roi_pool(
    x: Tensor, regions: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    def element(at: list[Scalar], image: Scalar, *corners: Scalar) -> Scalar:
        scaled = (corner.astype(FLOAT32) * spatial_scale for corner in corners)
        left, top, right, bottom = (
            arithmetic.trunc(c + arithmetic.copysign(0.5, c)) for c in scaled
        )
        firsts, counts = [], []
        for start, end, i, bins, extent in zip(
            (top, left), (bottom, right), at[2:], pooled_shape, x.shape[2:]
        ):
            step, place = maximum(end - start + 1, 1) / bins, i.astype(FLOAT32)
            edges = floor(place * step), arithmetic.ceil((place + 1) * step)
            first, last = (clip(whole(start + edge), 0, extent) for edge in edges)
            firsts.append(first)
            counts.append(last - first)

        def visit(n: Scalar, most: Scalar) -> list[Scalar]:
            row, column = firsts[0] + n // counts[1], firsts[1] + n % counts[1]
            return [maximum(most, x.read(whole(image.astype(FLOAT32)), at[1], row, column))]

        count = counts[0] * counts[1]
        return where(count > 0, repeat(count, [Scalar.of(-math.inf, x.dtype)], visit)[0], 0)

    columns = (views.along(views.select(regions, 1, number), 0, 4) for number in range(5))
    return tabulate([regions.shape[0], x.shape[1], *pooled_shape], element, *columns)


@lowers("DeformConv")
def deformable_convolution(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **attributes: Any,
) -> Tensor:
    """Each tap's samples become a channel, and a convolution of one tap does the rest."""
    slid = windows.sliding(x, weight.shape[2:], **attributes)
    window, (batch, channels), rank = slid.window, x.shape[:2], x.ndim - 2
    count, members, dtype = math.prod(window.taps), channels // offset_group, wide(x.dtype)

    def element(at: list[Scalar], scale: Scalar, *shifts: Scalar) -> Scalar:
        image, part, member, tap, *position = at
        taps = []
        for axis, shift in enumerate(shifts):
            step = tap // math.prod(window.taps[axis + 1 :]) % window.taps[axis]
            base = (
                position[axis] * window.stride[axis]
                + step * window.dilation[axis]
                - window.low[axis]
            )
            taps.append(linear_taps(base.astype(dtype) + shift.astype(dtype)))
        value = sample(x, [image, part * members + member], taps)
        return (value if mask is None else value * scale.astype(dtype)).astype(x.dtype)

    by_tap = [batch, offset_group, 1, count]
    moves = views.reshape(offsets, [*by_tap, rank, *slid.positions])
    shifts = [views.select(moves, 4, axis) for axis in range(rank)]
    scales = None if mask is None else views.reshape(mask, [*by_tap, *slid.positions])
    columns = tabulate(
        [batch, offset_group, members, count, *slid.positions], element, scales, *shifts
    )
    return windows.convolution(
        views.reshape(columns, [batch, channels * count, *slid.positions]),
        views.reshape(weight, [weight.shape[0], -1, *[1] * rank]),
        bias,
        group=group,
    )
