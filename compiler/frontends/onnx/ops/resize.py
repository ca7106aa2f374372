"""Resize and Upsample. Coordinates are in f32 and in ONNX Runtime's order, so that ties agree."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from padc.frontends.onnx.ops import axes as axis_lists
from padc.frontends.onnx.ops import operands
from padc.frontends.onnx.ops.operands import require, require_choice
from padc.frontends.onnx.ops.table import lowers
from padc.frontends.primitives import arithmetic, views
from padc.frontends.primitives.arithmetic import ceil, clip, equal, floor, where
from padc.frontends.primitives.dtypes import FLOAT32, FLOAT64, INT64, is_float, wide
from padc.frontends.primitives.loops import repeat
from padc.frontends.primitives.sampling import cubic
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Size, Tensor, is_empty, map_elements, tabulate

UNROLLED_TAPS = 8


def real(number: Size | float) -> Scalar:
    return Scalar.of(number).astype(FLOAT32)


@dataclass(frozen=True)
class Axis:
    """One axis of a resize: its size before and after, its scale, and the region to crop."""

    extent: Size
    count: Size
    scale: Scalar
    start: Scalar
    end: Scalar

    def source(self, i: Scalar, mode: str) -> Scalar:
        """Where element `i` of the result lies in the input."""
        at, extent, count = real(i), real(self.extent), real(self.count)
        centred = (at + 0.5) / self.scale - 0.5
        match mode:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                offset = extent / 2 * (1 - count / (self.scale * extent))
                precise = (at.astype(FLOAT64) + 0.5) / self.scale.astype(FLOAT64)
                return real(offset.astype(FLOAT64) + precise - 0.5)
            case "pytorch_half_pixel":
                return where(count > 1, centred, 0)
            case "align_corners":
                return where(count > 1, at * (extent - 1) / (count - 1), 0)
            case "asymmetric":
                return at / self.scale
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / self.scale
        require_choice("coordinate_transformation_mode", mode, ["tf_crop_and_resize"])
        spread = self.start * (extent - 1) + at * (self.end - self.start) * (extent - 1) / (
            count - 1
        )
        return where(count > 1, spread, (self.start + self.end) * 0.5 * (extent - 1))

    @property
    def is_unchanged(self) -> bool:
        return self.scale.is_number(1) and self.start.is_number(0) and self.end.is_number(1)


ROUNDINGS: dict[str, Callable[[Scalar, Axis], Scalar]] = {
    "round_prefer_floor": lambda at, _: ceil(at - 0.5),
    "round_prefer_ceil": lambda at, _: floor(at + 0.5),
    "floor": lambda at, _: floor(at),
    "ceil": lambda at, _: ceil(at),
    # As ONNX Runtime rounds for the opsets before 11, which do not say.
    "by_scale": lambda at, axis: where(axis.scale < 1, ceil(at), floor(at)),
}


def triangle(distance: Scalar) -> Scalar:
    return arithmetic.maximum(1 - distance, 0)


def given(x: Tensor | None) -> bool:
    """Opset 11 has an empty tensor for an operand that is left out."""
    return x is not None and not is_empty(x.shape)


def plan(
    x: Tensor,
    listed: Sequence[int],
    roi: Tensor | None,
    scales: Tensor | Sequence[float] | None,
    sizes: Tensor | None,
    policy: str,
) -> dict[int, Axis]:
    """The axes that change."""
    extents = [x.shape[axis] for axis in listed]
    if sizes is not None:
        counts = operands.sizes(sizes)
        factors = [real(1) if a == b else real(a) / real(b) for a, b in zip(counts, extents)]
        if policy != "stretch":
            require_choice("keep_aspect_ratio_policy", policy, ("not_larger", "not_smaller"))
            pick = arithmetic.minimum if policy == "not_larger" else arithmetic.maximum
            factors = [common := functools.reduce(pick, factors)] * len(counts)
            counts = [operands.as_size(floor(common * real(n) + 0.5)) for n in extents]
    else:
        require(scales is not None, "scales or sizes")
        factors = list(map(real, operands.scalars(scales)))  # type: ignore[arg-type]
        counts = list(map(scaled_size, extents, factors))
    require(len(factors) == len(listed), f"a scale or a size for each of {len(listed)} axes")
    region = (
        [0] * len(listed) + [1] * len(listed)
        if roi is None
        else operands.scalars(roi.astype(FLOAT32))
    )
    starts, ends = map(real, region[: len(listed)]), map(real, region[len(listed) :])
    axes = map(Axis, extents, counts, factors, starts, ends)
    return {
        number: axis for number, axis in zip(listed, axes, strict=True) if not axis.is_unchanged
    }


def scaled_size(extent: Size, scale: Scalar) -> Size:
    require(scale > 0, "positive scales")
    if scale.known is not None and scale.known % 1 == 0:
        return extent * int(scale.known)
    return operands.as_size(real(extent) * scale)


@lowers("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | Sequence[float] | None = None,
    sizes: Tensor | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    require_choice("mode", mode, ("nearest", "linear", "cubic"))
    require_choice("nearest_mode", nearest_mode, ROUNDINGS)
    transform = coordinate_transformation_mode
    crops = transform == "tf_crop_and_resize"
    listed = [views.axis_of(x, axis) for axis in axes or range(x.ndim)]
    roi, sizes = roi if crops and given(roi) else None, sizes if given(sizes) else None
    changed = plan(x, listed, roi, scales, sizes, keep_aspect_ratio_policy)
    sources = {
        number: tabulate([axis.count], lambda at, axis=axis: axis.source(at[0], transform))  # type: ignore[misc]
        for number, axis in changed.items()
    }
    if mode == "nearest":
        y = nearest(x, changed, sources, ROUNDINGS[nearest_mode])
    else:
        weight = triangle if mode == "linear" else functools.partial(cubic, a=cubic_coeff_a)
        kernel = Kernel(
            weight, 1 if mode == "linear" else 2, bool(antialias), bool(exclude_outside)
        )
        y = x.astype(wide(x.dtype) if is_float(x.dtype) else FLOAT32)
        for number in sorted(changed, key=lambda n: pass_order(n, changed[n])):
            y = kernel.interpolate(y, number, changed[number], sources[number])
        if not is_float(x.dtype):
            y = arithmetic.saturate(arithmetic.round_even(y), x.dtype)
        y = y.astype(x.dtype)
    for number, axis in changed.items() if crops else ():
        at = views.along(sources[number], number, x.ndim)
        y = where((at < 0) | (at > real(axis.extent) - 1), extrapolation_value, y)
    return y


def pass_order(number: int, axis: Axis) -> int:
    """The last axis, whose reads are scattered, is resized while the tensor is smallest."""
    shrinks = axis.scale.known is not None and axis.scale.known < 1
    return number - 2**8 if shrinks else -number


def nearest(
    x: Tensor,
    changed: dict[int, Axis],
    sources: dict[int, Tensor],
    rounding: Callable[[Scalar, Axis], Scalar],
) -> Tensor:
    def chosen(at: Scalar, axis: Axis) -> Scalar:
        return clip(rounding(at, axis).astype(INT64), 0, axis.extent - 1)

    places = {
        number: map_elements(chosen, sources[number], axis) for number, axis in changed.items()
    }
    shape = [changed[n].count if n in changed else extent for n, extent in enumerate(x.shape)]
    if all(repeats_evenly(places[number], axis) for number, axis in changed.items()):
        # This is a broadcast, which padc's kernels read in place.
        pairs = [
            (n, shape[number] // n if number in changed else 1) for number, n in enumerate(x.shape)
        ]
        spread = views.reshape(x, [size for extent, _ in pairs for size in (extent, 1)])
        return views.reshape(views.broadcast_to(spread, [n for pair in pairs for n in pair]), shape)

    def element(at: list[Scalar], *indices: Scalar) -> Scalar:
        return x.read(*axis_lists.by_axis(indices, list(places), at))

    return tabulate(shape, element, *(views.along(i, n, x.ndim) for n, i in places.items()))


def repeats_evenly(places: Tensor, axis: Axis) -> bool:
    """Whether `places` take each element of the axis the same number of times, in order."""
    if places.known is None or not isinstance(axis.extent, int) or not places.known.size:
        return False
    return np.array_equal(
        places.known, np.arange(axis.extent).repeat(places.known.size // axis.extent)
    )


@dataclass(frozen=True)
class Kernel:
    """How an interpolation weighs an element by its distance, which is less than `radius`."""

    weight: Callable[[Scalar], Scalar]
    radius: int
    antialias: bool  # whether the kernel widens as the image shrinks
    exclude_outside: bool  # whether taps outside the image are dropped, or else read its edge

    def interpolate(self, x: Tensor, number: int, axis: Axis, sources: Tensor) -> Tensor:
        """Resize axis `number` of `x`."""
        narrowing = arithmetic.minimum(axis.scale, 1) if self.antialias else real(1)
        reach = operands.as_size(ceil(self.radius / narrowing))

        def element(at: list[Scalar], source: Scalar) -> Scalar:
            first = floor(source).astype(INT64) - (reach - 1)

            def add(tap: Size, total: Scalar, weights: Scalar) -> list[Scalar]:
                i = first + tap
                weight = self.weight(arithmetic.absolute(real(i) - source) * narrowing).astype(
                    x.dtype
                )
                if self.exclude_outside:
                    weight = where((i >= 0) & (i < axis.extent), weight, 0)
                term = x.read(*views.replaced(at, number, clip(i, 0, axis.extent - 1)))
                return [total + weight * term, weights + weight]

            sums = [Scalar.of(0, x.dtype)] * 2
            if isinstance(reach, int) and 2 * reach <= UNROLLED_TAPS:
                for tap in range(2 * reach):
                    sums = add(tap, *sums)
            else:
                sums = repeat(2 * reach, sums, add)
            total, weights = sums
            is_partial = self.antialias or self.exclude_outside
            return total / where(equal(weights, 0), 1, weights) if is_partial else total

        shape = views.replaced(x.shape, number, axis.count)
        return tabulate(shape, element, views.along(sources, number, x.ndim))


@lowers("Resize")
@lowers("Upsample", since=7)
def upsample(x: Tensor, scales: Tensor | Sequence[float], *, mode: str = "nearest") -> Tensor:
    mode = "linear" if mode == "bilinear" else mode
    return resize(
        x,
        None,
        scales,
        mode=mode,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="by_scale",
    )


@lowers("Upsample")
def upsample_image(
    x: Tensor, *, height_scale: float, width_scale: float, mode: str = "nearest"
) -> Tensor:
    return upsample(x, [1, 1, height_scale, width_scale], mode=mode)
