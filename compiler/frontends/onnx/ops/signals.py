"""Fourier transforms and the mel scale. The last axis of a signal holds its one or two parts."""

import math
from collections.abc import Callable

from padc.frontends.onnx.ops import axes as axis_lists
from padc.frontends.onnx.ops import operands
from padc.frontends.onnx.ops.operands import require
from padc.frontends.onnx.ops.table import lowers
from padc.frontends.primitives import (
    arithmetic,
    fourier,
    functions,
    products,
    reductions,
    trigonometry,
    views,
)
from padc.frontends.primitives.arithmetic import equal, where
from padc.frontends.primitives.dtypes import FLOAT64
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Size, Tensor, full, tabulate


def parts_of(x: Tensor) -> list[Tensor]:
    """The real part of a signal, and any imaginary one."""
    count = x.shape[-1]
    require(equal(count, 1) | equal(count, 2), f"a last axis of 1 or 2, not {x}")
    if isinstance(count, int):
        return [views.select(x, -1, n) for n in range(count)]
    return [views.select(x, -1, 0), where(count > 1, views.select(x, -1, -1), 0)]


def transform(x: Tensor, axis: int, length: Size | None, inverse: bool, onesided: bool) -> Tensor:
    real, *rest = (views.moveaxis(part, axis, -1) for part in parts_of(x))
    gives_real = inverse and onesided
    if length is None:
        length = 2 * (x.shape[axis] - 1) if gives_real else x.shape[axis]
    require(length > 0, "a positive length")
    if not isinstance(length, int) or not isinstance(real.shape[-1], int):
        bins = length // 2 + 1 if onesided else length
        parts = by_definition([real, *rest], length, bins, inverse, gives_real)
    elif gives_real:
        imag = rest[0] if rest else full(real.shape, 0, real.dtype)
        parts = [fourier.inverse_real_dft(real, imag, length)]
    else:
        signal = fourier.resized(real, length), fourier.resized(rest[0], length) if rest else None
        parts = list(fourier.dft(*signal, inverse, length // 2 + 1 if onesided else None))
    parts = [(reductions.divided(y, length) if inverse else y).astype(x.dtype) for y in parts]
    return views.stack([views.moveaxis(part, -1, axis) for part in parts], -1)


def by_definition(
    parts: list[Tensor], length: Size, bins: Size, inverse: bool, gives_real: bool
) -> list[Tensor]:
    """A transform of dynamic length: a product with a matrix that each call computes."""
    rows = arithmetic.minimum(parts[0].shape[-1], bins if gives_real else length)
    real, *imag = (reductions.widened(views.narrow(x, -1, 0, rows)) for x in parts)

    def root(at: list[Scalar], function: Callable[[Scalar], Scalar]) -> Scalar:
        steps = at[0] * at[1] % length
        turns = steps.astype(real.dtype) / Scalar.of(length).astype(real.dtype)
        value = function(turns * (2 * math.pi if inverse else -2 * math.pi))
        is_quarter_turn = equal(steps * 4 % length, 0)
        value = where(is_quarter_turn, arithmetic.round_even(value), value)
        stands_for_two = (
            (at[0] > 0) & (at[0] * 2 < length) & gives_real
        )  # itself and its mirror image
        return where(stands_for_two, value * 2, value)

    shape = [rows, length if gives_real else bins]
    cos, sin = (
        tabulate(shape, root, function) for function in (trigonometry.cos, trigonometry.sin)
    )
    results = [products.matmul(real, cos), products.matmul(real, sin)]
    for x in imag:
        results = [results[0] - products.matmul(x, sin), results[1] + products.matmul(x, cos)]
    return results[:1] if gives_real else results


@lowers("DFT", since=20)
def dft(
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    (chosen,) = axis_lists.from_front(
        axis if isinstance(axis, Tensor) else [-2 if axis is None else axis], x.ndim
    )
    count = None if length is None else operands.size(length)
    needs_two_bins = inverse and onesided and count is None
    candidates = [n for n, extent in enumerate(x.shape[:-1]) if extent != 1 or not needs_two_bins]
    return axis_lists.along_any(
        chosen, candidates, lambda n: transform(x, n, count, bool(inverse), bool(onesided))
    )


@lowers("DFT")
def early_dft(
    x: Tensor, length: Tensor | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return dft(x, length, axis, inverse=inverse, onesided=onesided)


@lowers("STFT")
def stft(
    x: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    signal = views.unsqueeze(x, 2) if x.ndim == 2 else x  # as torch exports a real one
    (batch, samples, parts), step = signal.shape, operands.size(frame_step)
    length = samples if frame_length is None else operands.size(frame_length)
    if window is not None:
        require(
            frame_length is None or equal(length, window.shape[0]), "a window as long as a frame"
        )
        length = window.shape[0]
    require((step > 0) & (length <= samples), "a positive step, and a frame within its signal")
    frames = tabulate(
        [batch, (samples - length) // step + 1, length, parts],
        lambda at: signal.read(at[0], at[1] * step + at[2], at[3]),
    )
    frames = reductions.widened(frames)
    if window is not None:
        frames = frames * views.along(window.astype(frames.dtype), 2, 4)
    return transform(frames, 2, length, False, bool(onesided)).astype(x.dtype)


@lowers("MelWeightMatrix")
def mel_weights(
    bands: Tensor,
    length: Tensor,
    rate: Tensor,
    lowest: Tensor,
    highest: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    """Triangles whose corners are the bins nearest to even steps of the mel scale."""
    count, points = operands.size(bands), operands.size(length)
    low, high = (
        functions.log1p(views.reshape(x, []).astype(FLOAT64) / 700) for x in (lowest, highest)
    )

    def corner(at: list[Scalar], low: Scalar, high: Scalar, rate: Scalar) -> Scalar:
        step = (high - low) / Scalar.of(count + 2).astype(FLOAT64)
        hertz = functions.expm1(at[0].astype(FLOAT64) * step + low) * 700
        return arithmetic.floor(
            Scalar.of(points + 1).astype(FLOAT64) * hertz / rate.astype(FLOAT64)
        )

    def weight(at: list[Scalar], left: Scalar, centre: Scalar, right: Scalar) -> Scalar:
        place = at[0].astype(FLOAT64)
        slope = where(
            place < centre, (place - left) / (centre - left), (right - place) / (right - centre)
        )
        height = where(equal(place, centre), 1, where((place > left) & (place < right), slope, 0))
        return height.astype(operands.dtype_of(output_datatype))

    corners = tabulate([count + 2], corner, low, high, views.reshape(rate, []))
    return tabulate(
        [points // 2 + 1, count], weight, *(views.narrow(corners, 0, n, count) for n in range(3))
    )
