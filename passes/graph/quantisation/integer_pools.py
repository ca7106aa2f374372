"""Poolings and sums of dequantised codes, as those of the codes.

max((x - z) * s)    ->    (max(x) - z) * s
sum((x - z) * s)    ->    (sum(x) - count * z) * s
"""

from collections.abc import Callable
from dataclasses import replace
from math import inf, prod

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, linalg

from padc.dialects import dma
from padc.passes.fusion.kernel_body import unread_window
from padc.passes.graph.quantisation import dequantised, parameters
from padc.passes.graph.quantisation.dequantised import Dequantised, build_code
from padc.passes.graph.quantisation.parameters import uniform
from padc.passes.support import edit, maps, pads, shapes
from padc.passes.support.edit import int_type
from padc.passes.support.maps import Structured
from padc.passes.support.shapes import shape_of
from padc.passes.support.symbolic import is_open

LONGEST_SUM = 1 << 15  # of codes less a zero point, that f32 holds exactly


def fold_pool(op: Structured) -> ir.Value | None:
    """The result of `op` from integers, if it is a sum or a maximum of its first input."""
    combiner, arguments = edit.yielded(op.body).owner, list(op.body.arguments)
    start = edit.constant_fill(op.output[0])
    if start is None or start.type != ir.F32Type.get() or isinstance(combiner, ir.Block):
        return None
    combines_input = set(combiner.operands) == {arguments[0], arguments[-1]}
    if not combines_input or not all(map(shapes.is_known, op.op.operands)):
        return None
    if isinstance(combiner, arith.AddFOp) and parameters.number_of(start) == 0:
        return fold_sum(op)
    if isinstance(combiner, arith.MaximumFOp) and parameters.number_of(start) == -inf:
        return fold_maximum(op)
    return None


def is_plain(x: Dequantised) -> bool:
    return x.is_narrow and x.is_static and x.is_per_tensor and 0 < (uniform(x.scale) or 0) < inf


def fold_sum(op: Structured) -> ir.Value | None:
    kept, i32 = maps.loops_in(op.output[1]), int_type(32)
    count = prod(extent for loop, extent in op.extents.items() if loop not in kept)
    x = dequantised.trace(op.inputs[0][0], padded=True)
    if x is None or not is_plain(x) or is_open(count) or count > LONGEST_SUM:
        return None
    totals = rebuild(op, x.codes, edit.zero(i32), lambda code: x.widen(code, i32), arith.addi)
    return replace(with_codes(x, totals, count), is_signed=True).build()


def fold_maximum(op: Structured) -> ir.Value | None:
    image = op.inputs[0][0]
    pad = pads.read_pad(image.owner)
    has_own_padding = pad and pad.padding.mode == dma.Mode.CONSTANT and not pad.window
    if pad and has_own_padding and parameters.number_of(pad.padding.fill) == -inf:
        if not meets_source(op, pad.padding):
            return None
        image = pad.source
    else:
        pad = None
    if (x := dequantised.trace(image, padded=True)) is None or not is_plain(x):
        return None
    least = build_code(x.limits[0])
    codes = pads.build_pad(x.codes, replace(pad.padding, fill=least)) if pad else x.codes
    maximum = arith.maxsi if x.is_signed else arith.maxui
    return with_codes(x, rebuild(op, codes, least, lambda code: code, maximum), 1).build()


def meets_source(op: Structured, padding: dma.Padding) -> bool:
    """Whether no window lies wholly in the padding, where the maximum is minus infinity."""
    kept = maps.loops_in(op.output[1])
    amounts = zip(op.inputs[0][1], pads.static(padding.low), pads.static(padding.high))

    def adjacent_taps(terms: maps.Terms) -> int:
        return max((op.extents[n] for n in terms if n not in kept and terms[n] == 1), default=1)

    return not any([*padding.interior, *padding.tail]) and all(
        0 <= min(low, high) <= max(low, high) < adjacent_taps(terms) for terms, low, high in amounts
    )


def rebuild(
    op: Structured,
    codes: ir.Value,
    start: ir.Value,
    widen: Callable[[ir.Value], ir.Value],
    combine: Callable[[ir.Value, ir.Value], ir.Value],
) -> ir.Value:
    """The loops of `op`, over `codes`."""
    empty, inputs = shapes.empty(shape_of(op.op.result), start.type), list(op.inputs[1:])
    loops, axes, result_axes = op.loops, op.inputs[0][1], op.output[1]
    if is_global_pooling(op):  # It gets the roles of a pooling, and so a kernel.
        loops = ["p0", "g", *(f"r{number}" for number in range(len(axes) - 2))]
        axes, result_axes = maps.identity(loops), maps.identity(loops[:2])
        inputs = [unread_window(dict(zip(loops[2:], codes.type.shape[2:])))]
    elif maps.LOOPS not in op.op.attributes:
        loops = range(len(loops))
    return maps.generic(
        loops,
        [(codes, axes), *inputs],
        (linalg.fill(start, outs=[empty]), result_axes),
        lambda code, *rest: combine(rest[-1], widen(code)),
    ).result


def is_global_pooling(op: Structured) -> bool:
    """Whether `op` reduces two or more static axes after a batch and channels."""
    (image, axes), in_order = op.inputs[0], maps.identity(op.loops)
    is_whole = len(op.inputs) == 1 and list(axes) == in_order and list(op.output[1]) == in_order[:2]
    return is_whole and len(axes) > 3 and dma.DYNAMIC not in image.type.shape[2:]


def with_codes(x: Dequantised, codes: ir.Value, count: int) -> Dequantised:
    """The parameters of `x`, for `codes` that are each the sum of `count` of its own."""
    ones = [1] * codes.type.rank
    zero, scale = (np.full(ones, uniform(parameter)) for parameter in (x.zero, x.scale))
    return replace(x, codes=codes, zero=zero * count, scale=scale)
