"""Lowers ONNX's convolutions and poolings, where their sizes are static."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith

from padc.dialects.diagnostics import IRError
from padc.frontends import torch_values as values
from padc.frontends import windows
from padc.frontends.windows import Window
from padc.passes.support import constants, edit, maps
from padc.passes.support.index import Int


def capture(module: ir.Module) -> None:
    for op in edit.find_named(module.operation, "torch.operator"):
        lower = LOWERINGS.get(values.name_of(op))
        tensors = [v for v in [*op.operands, *op.results] if not values.is_none(v)]
        if lower and all(map(values.is_static, tensors)):
            with ir.InsertionPoint(op), op.location:
                values.replace(op, *lower(op, *map(values.optional, op.operands)))


def read_window(op: ir.OpView, taps: Sequence[int]) -> Window:
    ones = [1] * len(taps)
    stride, dilation = (values.onnx_attribute(op, key, ones) for key in ("strides", "dilations"))
    return Window(taps, stride, dilation, values.onnx_attribute(op, "pads", [0] * 3)[: len(taps)])


def sliding(op: ir.OpView, x: ir.Value, taps: Sequence[int]) -> Window:
    window, policy = read_window(op, taps), values.onnx_attribute(op, "auto_pad", "NOTSET")
    if not policy.startswith("SAME"):
        return window
    totals = [max(a - b, 0) for a, b in zip(window.spans(result_extents(op)), x.type.shape[2:])]
    return replace(window, low=[first_half(total, policy) for total in totals])


def first_half(total: int, policy: str) -> int:
    """The low side's share of the padding. Only SAME_UPPER puts an odd cell on the high side."""
    return total // 2 if policy == "SAME_UPPER" else total - total // 2


def result_extents(op: ir.OpView) -> list[int]:
    return values.builtin_type(op.results[0]).shape[2:]


def convolution(
    op: ir.OpView, x: ir.Value, weight: ir.Value, bias: ir.Value | None = None
) -> list[ir.Value]:
    groups, (features, channels, *taps) = values.onnx_attribute(op, "group", 1), weight.type.shape
    require_channels(op, x, weight, channels * groups, features, groups)
    sums = windows.convolution(x, weight, sliding(op, x, taps), groups, result_extents(op))
    return [windows.finish(sums, bias, x.type.element_type)]


def transposed_convolution(
    op: ir.OpView, x: ir.Value, weight: ir.Value, bias: ir.Value | None = None
) -> list[ir.Value]:
    groups, (channels, _, *taps) = values.onnx_attribute(op, "group", 1), weight.type.shape
    require_channels(op, x, weight, channels, channels, groups)
    window, extents = read_window(op, taps), result_extents(op)
    policy = values.onnx_attribute(op, "auto_pad", "NOTSET")
    if policy.startswith("SAME") or values.onnx_attribute(op, "output_shape", None):
        extra = values.onnx_attribute(op, "output_padding", [0] * len(taps))
        sizes = zip(window.spans(x.type.shape[2:]), extra, extents)
        window = replace(window, low=[first_half(max(a + b - n, 0), policy) for a, b, n in sizes])
    sums = windows.transposed_convolution(x, weight, window, groups, extents)
    return [windows.finish(sums, bias, x.type.element_type)]


def require_channels(
    op: ir.OpView, x: ir.Value, weight: ir.Value, channels: int, grouped: int, groups: int
) -> None:
    if groups < 1 or x.type.shape[1] != channels or grouped % groups:
        problem = f"weights of {weight.type.shape} in {groups} group(s)"
        raise IRError(op, f"cannot convolve an input of {x.type.shape} with {problem}")


def average_pool(op: ir.OpView, x: ir.Value) -> list[ir.Value]:
    window = sliding(op, x, values.onnx_attribute(op, "kernel_shape", None))
    element, shape = x.type.element_type, values.builtin_type(op.result).shape
    wide = edit.sum_type(element)
    sums = windows.pooling(
        [window.padded(x, shape[2:], edit.zero(element))],
        window,
        windows.filled(shape, edit.zero(wide)),
        lambda total, cell: arith.addf(total, edit.convert_float(cell, wide)),
    )
    counts = count_cells(op, window, x.type.shape[2:]).astype(f"float{wide.width}")
    if counts.min() == counts.max():
        count = arith.constant(wide, float(counts.min()))
        return [windows.elementwise(sums, element, lambda y: arith.divf(y, count))]
    divisors = constants.build_constant(counts, wide), maps.identity(range(2, len(shape)))
    return [windows.elementwise(sums, element, arith.divf, divisors)]


def count_cells(op: ir.OpView, window: Window, extents: Sequence[int]) -> np.ndarray:
    """The divisor at each position.

    As in ONNX's reference, the cells that `ceil_mode` adds are padding only if `pads` is absent.
    """
    rank, counts = len(extents), []
    with_pads = values.onnx_attribute(op, "count_include_pad", 0)
    high = values.onnx_attribute(op, "pads", [math.inf] * 2 * rank)[rank:]
    for axis, positions in enumerate(result_extents(op)):
        starts = np.arange(positions) * window.stride[axis] - window.low[axis]
        cells = np.add.outer(starts, np.arange(window.taps[axis]) * window.dilation[axis])
        first, end = (-math.inf, extents[axis] + high[axis]) if with_pads else (0, extents[axis])
        counts.append(((first <= cells) & (cells < end)).sum(axis=1))
    return functools.reduce(np.multiply.outer, counts)


def max_pool(op: ir.OpView, x: ir.Value) -> list[ir.Value]:
    window = sliding(op, x, values.onnx_attribute(op, "kernel_shape", None))
    element, shape = x.type.element_type, values.builtin_type(op.results[0]).shape
    maximum: Any
    if isinstance(element, ir.FloatType):
        least, maximum = arith.constant(element, -math.inf), arith.maximumf
    elif values.is_unsigned(op.operands[0]):
        least, maximum = edit.zero(element), arith.maxui
    else:
        least, maximum = arith.constant(element, -(1 << element.width - 1)), arith.maxsi
    padded = window.padded(x, shape[2:], least)
    maxima = windows.pooling([padded], window, windows.filled(shape, least), maximum)
    if len(op.results) == 1 or values.is_none(op.results[1]):
        return [maxima, maxima]
    places = first_places(x, window.padded(x, shape[2:], least), maxima, window)
    if values.onnx_attribute(op, "storage_order", 0):
        places = windows.elementwise(places, places.type.element_type, column_major(x.type.shape))
    return [maxima, places]


def first_places(x: ir.Value, padded: ir.Value, maxima: ir.Value, window: Window) -> ir.Value:
    """The least row-major index in `x` at which each window has its maximum."""
    i64, shape = ir.IntegerType.get_signless(64), x.type.shape
    nowhere = arith.constant(i64, math.prod(shape))

    def number(at: list[Int]) -> ir.Value:
        return sum((i * math.prod(shape[axis + 1 :]) for axis, i in enumerate(at)), Int()).cast(64)

    def update(best: ir.Value, cell: ir.Value, place: ir.Value, maximum: ir.Value) -> ir.Value:
        if isinstance(cell.type, ir.FloatType):  # A NaN is the maximum of its window.
            equal = arith.cmpf(arith.CmpFPredicate.OEQ, cell, maximum)
            found = arith.ori(equal, arith.cmpf(arith.CmpFPredicate.UNO, cell, cell))
        else:
            found = arith.cmpi(arith.CmpIPredicate.eq, cell, maximum)
        return arith.minsi(best, arith.select(found, place, nowhere))

    numbers = window.padded(maps.tabulate(shape, i64, number), maxima.type.shape[2:], nowhere)
    start = windows.filled(maxima.type.shape, nowhere)
    return windows.pooling([padded, numbers], window, start, update, [maxima])


def column_major(shape: Sequence[int]) -> Any:
    """The function that renumbers a row-major index, so that the first spatial axis is fastest."""

    def renumber(place: ir.Value) -> ir.Value:
        rest, within = Int.of(place), Int()
        for extent in reversed(shape[2:]):
            rest, within = rest // extent, within * extent + rest % extent
        return (rest * math.prod(shape[2:]) + within).cast(64)

    return renumber


LOWERINGS: dict[str, Any] = {
    "onnx.Conv": convolution,
    "onnx.ConvTranspose": transposed_convolution,
    "onnx.AveragePool": average_pool,
    "onnx.MaxPool": max_pool,
}
