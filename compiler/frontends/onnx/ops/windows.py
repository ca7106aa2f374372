"""Convolutions, poolings and their inverses."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from padc.frontends.onnx.ops import operands
from padc.frontends.onnx.ops.operands import require, require_choice
from padc.frontends.onnx.ops.table import lowers
from padc.frontends.primitives import (
    arithmetic,
    convolutions,
    functions,
    indexing,
    pool_places,
    reductions,
    views,
)
from padc.frontends.primitives.arithmetic import equal, maximum, where
from padc.frontends.primitives.convolutions import SlidingWindow
from padc.frontends.primitives.dtypes import Unsupported
from padc.frontends.primitives.loops import repeat
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Shape, Size, Tensor, full, show, tabulate, volume


@dataclass(frozen=True)
class Sliding:
    """Where the windows of an op lie on its input."""

    window: SlidingWindow
    high: Shape  # the padding after each spatial axis
    positions: Shape


def is_or_may_be(size: Size, number: int) -> bool:
    return not isinstance(size, int) or size == number


def read_window(
    taps: Shape,
    *,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    **unknown: Any,
) -> tuple[SlidingWindow, Shape]:
    """The window that an op's attributes give, and the padding after each axis."""
    if unknown:
        raise Unsupported(f"padc does not take its attribute {', '.join(unknown)}")
    counts: Any = list(taps)
    rank, static = len(taps), [n for n in taps if isinstance(n, int)]
    agrees = len(kernel_shape) == rank and all(map(is_or_may_be, taps, kernel_shape))
    require(not kernel_shape or agrees, f"a kernel_shape of {show(taps)}, as its weights have")
    strides, dilations, pads = (
        strides or [1] * rank,
        dilations or [1] * rank,
        pads or [0] * 2 * rank,
    )
    lengths = len(strides), len(dilations), len(pads)
    require(lengths == (rank, rank, 2 * rank), f"strides, dilations and pads for {rank} axes")
    require(min(*static, *strides, *dilations) > 0, "a positive filter size, stride and dilation")
    return SlidingWindow(counts, strides, dilations, pads[:rank]), pads[rank:]


def halves(totals: Shape, auto_pad: str) -> tuple[list[Size], list[Size]]:
    """Each side's share of the padding. Only SAME_UPPER puts an odd element on the high side."""
    smaller, larger = [n // 2 for n in totals], [n - n // 2 for n in totals]
    return (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)


def is_same(auto_pad: str) -> bool:
    require_choice(
        "auto_pad", auto_pad or "NOTSET", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    )
    return auto_pad.startswith("SAME")


def sliding(
    x: Tensor, taps: Shape, *, auto_pad: str = "NOTSET", ceil_mode: int = 0, **attributes: Any
) -> Sliding:
    operands.require_rank(x, len(taps) + 2, "an input")
    (window, high), extents = read_window(taps, **attributes), x.shape[2:]
    if is_same(auto_pad):
        positions = [(n + (step - 1)) // step for n, step in zip(extents, window.stride)]
        # With a stride of 1 the padding does not depend on the size, which may be open.
        axes = zip(window.spans(positions), extents, window.stride, window.spans([1] * len(taps)))
        totals = [maximum(span - n, 0) if step > 1 else reach - 1 for span, n, step, reach in axes]
        low, high = halves(totals, auto_pad)
        return Sliding(replace(window, low=low), high, positions)
    if auto_pad == "VALID":
        window, high = replace(window, low=[0] * len(taps)), [0] * len(taps)
    window.require_fit(extents, high, bool(ceil_mode))
    positions = window.positions(extents, high, bool(ceil_mode))
    require(all(n >= 0 for n in positions if isinstance(n, int)), f"a window that fits in {x}")
    return Sliding(window, high, positions)


def convolution_accumulators(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, group: int = 1, **attributes: Any
) -> Tensor:
    slid = sliding(x, weight.shape[2:], **attributes)
    require_bias(bias, weight.shape[0])
    return convolutions.convolution(x, weight, bias, slid.window, group, slid.positions)


def require_bias(bias: Tensor | None, channels: Size) -> None:
    if bias is not None:
        operands.require_rank(bias, 1, "a bias")
        require(equal(bias.shape[0], channels), f"a bias for each output channel, not {bias}")


@lowers("Conv")
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None, **attributes: Any) -> Tensor:
    return convolution_accumulators(x, weight, bias, **attributes).astype(x.dtype)


@lowers("ConvTranspose")
def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **attributes: Any,
) -> Tensor:
    operands.require_rank(x, weight.ndim, "an input")
    require_bias(bias, weight.shape[1] * group)
    (window, high), rank = read_window(weight.shape[2:], **attributes), x.ndim - 2
    extra, low = output_padding or [0] * rank, window.low
    unpadded = [span + n for span, n in zip(window.spans(x.shape[2:]), extra, strict=True)]
    if output_shape:
        low, _ = halves(
            [maximum(a - b, 0) for a, b in zip(unpadded, output_shape[-rank:])], auto_pad
        )
    elif is_same(auto_pad):  # The result is `stride` times as large, if the filter reaches so far.
        axes = zip(window.spans([1] * rank), extra, window.stride)
        low, high = halves([maximum(reach + n - stride, 0) for reach, n, stride in axes], auto_pad)
    elif auto_pad == "VALID":
        low = high = [0] * rank
    extents: Shape = output_shape[-rank:] or [n - (a + b) for n, a, b in zip(unpadded, low, high)]
    window = replace(window, low=low)
    return convolutions.transposed_convolution(x, weight, bias, window, group, extents).astype(
        x.dtype
    )


@lowers("AveragePool")
def average_pool(
    x: Tensor, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **attributes: Any
) -> Tensor:
    slid = sliding(x, kernel_shape, **attributes)
    totals = convolutions.sum_pool(x, slid.window, slid.positions)
    first: Shape = [0] * len(kernel_shape)
    end = x.shape[2:]
    if count_include_pad:
        first, end = [-n for n in slid.window.low], tuple(map(operator.add, end, slid.high))
    # As in ONNX's reference, what `ceil_mode` adds counts as padding only if `pads` is absent.
    is_whole = count_include_pad and "pads" not in attributes
    is_unpadded = all(n == 0 for n in [*slid.window.low, *slid.high]) and not attributes.get(
        "ceil_mode"
    )
    if is_whole or is_unpadded:
        return (totals / math.prod(kernel_shape)).astype(x.dtype)
    counts = convolutions.taps_between(slid.window, slid.positions, first, end)
    return (totals / counts.astype(totals.dtype)).astype(x.dtype)


@lowers("LpPool")
def lp_pool(x: Tensor, *, kernel_shape: Sequence[int], p: float = 2, **attributes: Any) -> Tensor:
    slid = sliding(x, kernel_shape, **attributes)
    powers = functions.power(arithmetic.absolute(reductions.widened(x)), p)
    totals = convolutions.sum_pool(powers, slid.window, slid.positions)
    return functions.power(totals, 1 / p).astype(x.dtype)


@lowers("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    storage_order: int = 0,
    outputs: int,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    slid, extents = sliding(x, kernel_shape, **attributes), x.shape[2:]
    maxima = convolutions.max_pool(x, slid.window, slid.positions)
    if outputs == 1:
        return (maxima,)

    def in_whole(at: list[Scalar], place: Scalar) -> Scalar:
        if storage_order:  # The first spatial axis is the fastest.
            rest, place = place, Scalar.of(0)
            for extent in reversed(extents):
                rest, place = rest // extent, place * extent + rest % extent
        return (at[0] * x.shape[1] + at[1]) * volume(extents) + place

    places = pool_places.max_pool_places(x, maxima, slid.window)
    return maxima, tabulate(maxima.shape, in_whole, places)


@lowers("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return reductions.mean(x, range(2, x.ndim), keepdims=True)


@lowers("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return reductions.amax(x, range(2, x.ndim), keepdims=True)


@lowers("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    powers = functions.power(arithmetic.absolute(reductions.widened(x)), p)
    totals = reductions.sum(powers, range(2, x.ndim), keepdims=True)
    return functions.power(totals, 1 / p).astype(x.dtype)


@lowers("MaxUnpool")
def max_unpool(
    x: Tensor,
    places: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    **attributes: Any,
) -> Tensor:
    window, high = read_window(kernel_shape, **attributes)
    extents = [n - a - b for n, a, b in zip(window.spans(x.shape[2:]), window.low, high)]
    shape = [*x.shape[:2], *extents] if output_shape is None else operands.sizes(output_shape)
    return views.reshape(indexing.scatter(full([volume(shape)], 0, x.dtype), [places], x), shape)


@lowers("Col2Im")
def columns_to_image(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Tensor:
    """Each element of the image adds up the taps that lie on it."""
    extents, taps = operands.sizes(image_shape), operands.sizes(block_shape)
    window, high = read_window([1] * len(taps), strides=strides, dilations=dilations, pads=pads)
    window = replace(window, taps=taps)  # type: ignore[arg-type]
    positions, count = window.positions(extents, high), volume(taps)
    require(equal(x.shape[2], volume(positions)), f"a column for each block, not {x}")
    require(equal(x.shape[1] % count, 0), f"a row for each tap of each channel, not {x}")
    columns = reductions.widened(x)

    def element(at: list[Scalar]) -> Scalar:
        def add(tap: Scalar, total: Scalar) -> list[Scalar]:
            block, is_hit = Scalar.of(0), Scalar.of(True)
            for axis, (blocks, stride) in enumerate(zip(positions, window.stride)):
                step = tap // volume(taps[axis + 1 :]) % taps[axis]
                origin = at[2 + axis] + window.low[axis] - step * window.dilation[axis]
                is_hit &= (origin >= 0) & equal(origin % stride, 0) & (origin // stride < blocks)
                block = block * blocks + origin // stride
            term = columns.read(at[0], at[1] * count + tap, where(is_hit, block, 0))
            return [where(is_hit, total + term, total)]

        return repeat(count, [Scalar.of(0, columns.dtype)], add)[0].astype(x.dtype)

    return tabulate([x.shape[0], x.shape[1] // count, *extents], element)
