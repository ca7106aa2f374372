"""Convolutions, their gradients and poolings. Each gives its accumulators, in at least f32.

An image is [batch, channels, spatial axes..], and a filter [outputs, inputs, taps..].
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from math import isinf, prod
from typing import Any

from iree.compiler.dialects import linalg

from padc.frontends.primitives import arithmetic, reductions, views
from padc.frontends.primitives.checks import require
from padc.frontends.primitives.dtypes import FLOAT32, Unsupported, bounds, is_float
from padc.frontends.primitives.products import accumulator_type, contract
from padc.frontends.primitives.scalar import Number, Scalar
from padc.frontends.primitives.tensor import (
    Shape,
    Size,
    Tensor,
    bounds_of,
    empty,
    filled,
    full,
    is_empty,
    is_static,
    map_elements,
    show,
    tabulate,
)
from padc.passes.support import maps

# The loops: batch, group, output channel and input channel. The spatial ones follow.
N, G, K, C = range(4)

LONGEST_WINDOW = 2048  # the most elements that a pooling adds up one by one


@dataclass(frozen=True)
class SlidingWindow:
    """Along each spatial axis, tap r at position p reads index p * stride + r * dilation - low."""

    taps: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]
    low: Shape

    @property
    def position_loops(self) -> range:
        return range(C + 1, C + 1 + len(self.taps))

    @property
    def tap_loops(self) -> range:
        return range(self.position_loops.stop, self.position_loops.stop + len(self.taps))

    @property
    def axes(self) -> list[maps.Terms]:
        steps = zip(self.position_loops, self.stride, self.tap_loops, self.dilation)
        return [{p: stride, r: dilation} for p, stride, r, dilation in steps]

    def spans(self, positions: Shape) -> list[Size]:
        """How many elements lie from the first tap at the first position to the very last tap."""
        steps = zip(positions, self.stride, self.taps, self.dilation)
        return [(p - 1) * stride + ((r - 1) * dilation + 1) for p, stride, r, dilation in steps]

    def positions(self, extents: Shape, high: Shape, ceil_mode: bool = False) -> list[Size]:
        """How many windows fit. `ceil_mode` adds a partial one, if it starts before the padding."""
        counts, reaches = [], self.spans([1] * len(self.taps))
        for extent, low, end, reach, stride in zip(extents, self.low, high, reaches, self.stride):
            count = (extent + (low + end - reach + (stride - 1) * ceil_mode)) // stride + 1
            if ceil_mode:
                count = arithmetic.minimum(count, (extent + (low - 1)) // stride + 1)
            counts.append(count)
        return counts

    def padded(self, x: Tensor, positions: Shape, fill: Scalar | Number) -> Tensor:
        """`x`, with all the elements around it that the window reaches from `positions`."""
        sizes = zip(self.spans(positions), self.low, x.shape[2:])
        high = [arithmetic.maximum(span - low - extent, 0) for span, low, extent in sizes]
        # Under a stride, the reach past an open size varies with that size. Its most is static.
        high = [n if isinf(most := bounds_of(n)[1]) else int(most) for n in high]
        return views.pad(x, [0, 0, *self.low], [0, 0, *high], fill=fill)

    def require_fit(self, extents: Shape, high: Shape, ceil_mode: bool = False) -> None:
        """Along each open axis, there must be an element and a position of the window."""
        axes = zip(extents, self.low, high, self.spans([1] * len(self.taps)), self.stride)
        for axis, (extent, low, end, reach, stride) in enumerate(axes, 2):
            if isinstance(extent, Scalar) and is_static([low, end, reach]):
                least = max(reach - low - end - (stride - 1) * ceil_mode, 1)
                need = f"{least} or more elements on axis {axis} for its window of {reach}"
                require(extent >= least, need)

    def trimmed(self, extents: Shape) -> "SlidingWindow":
        """Without the last taps, if they meet only padding at every position."""
        taps = [
            min(count, (extent + low - 1) // dilation + 1)
            if isinstance(extent, int) and isinstance(low, int)
            else count
            for count, extent, low, dilation in zip(self.taps, extents, self.low, self.dilation)
        ]
        return SlidingWindow(taps, self.stride, self.dilation, self.low)


def per_axis(values: Sequence[int], rank: int) -> list[int]:
    """To torch, one number stands for all the axes."""
    return list(values) * rank if len(values) == 1 else list(values)


def window_of(weight: Tensor, *lists: Sequence[int]) -> SlidingWindow:
    """From torch's stride, dilation and padding."""
    taps: Any = weight.shape[2:]
    return SlidingWindow(taps, *(per_axis(given, len(taps)) for given in lists))


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: SlidingWindow,
    groups: int,
    positions: Shape,
) -> Tensor:
    """y[n, g, k, p..] = sum of x[n, g, c, p * stride + r * dilation - low..] * w[g, k, c, r..]"""
    require_channels(x, weight, weight.shape[1] * groups, groups)
    padded = window.padded(x, positions, 0)
    shape, dtype = [x.shape[0], weight.shape[0], *positions], accumulator_type(x.dtype)
    is_named = groups == 1 and x.ndim == 4 and is_float(x.dtype) and x.dtype == weight.dtype
    if not is_named or is_empty(shape) or is_empty(padded.shape):
        return biased(slide(padded, weight, window, groups, positions), bias)
    if bias is None:
        start = filled(shape, Scalar.of(0, dtype))
    else:
        output = empty(shape, dtype)
        start = linalg.broadcast(
            bias.astype(dtype).value, outs=[output], dimensions=[0, 2, 3]
        ).result[0]
    steps = {"strides": list(window.stride), "dilations": list(window.dilation)}
    result = linalg.conv_2d_nchw_fchw(padded.value, weight.value, outs=[start], **steps)
    return Tensor(result, dtype, shape)


def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: SlidingWindow,
    groups: int,
    extents: Shape,
) -> Tensor:
    """The adjoint of `convolution`: a convolution of `x` spread out, with the taps reversed."""
    require_channels(x, weight, weight.shape[0], groups)
    for axis, sizes in enumerate(zip(x.shape[2:], extents), 2):
        for size, tensor in zip(sizes, ("input", "result")):
            if isinstance(size, Scalar):
                require(size >= 1, f"an element on axis {axis} of its {tensor}")
    padded, dense = spread_out(x, window, extents)
    return biased(slide(padded, weight, dense, groups, extents, is_adjoint=True), bias)


def spread_out(x: Tensor, window: SlidingWindow, extents: Shape) -> tuple[Tensor, SlidingWindow]:
    """`x` with zeros between and around its elements, and the window of the adjoint over that."""
    rank, sizes = len(extents), x.shape[2:]
    reach = [span - 1 for span in window.spans([1] * rank)]
    spread = [(n - 1) * stride + 1 for n, stride in zip(sizes, window.stride)]
    padded = views.pad(
        x,
        [0, 0, *(count - low for count, low in zip(reach, window.low))],
        [0, 0, *(n + low - count for n, low, count in zip(extents, window.low, spread))],
        interior=[0, 0, *(0 if n == 1 else stride - 1 for n, stride in zip(sizes, window.stride))],
    )
    return padded, SlidingWindow(window.taps, [1] * rank, window.dilation, [0] * rank)


def require_channels(x: Tensor, weight: Tensor, channels: Size, groups: int) -> None:
    """Dynamic sizes are checked as the model runs."""
    disagree = x.ndim != weight.ndim or (
        is_static([x.shape[1], channels]) and x.shape[1] != channels
    )
    if groups < 1 or disagree or (is_static(weight.shape[:1]) and weight.shape[0] % groups):
        problem = f"weights of {show(weight.shape)} in {groups} group(s)"
        raise Unsupported(f"cannot convolve an input of {x!r} with {problem}")


def biased(accumulators: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return accumulators
    by_channel = views.along(bias, 1, accumulators.ndim)
    return map_elements(lambda total, b: total + b.astype(total.dtype), accumulators, by_channel)


def grouped(x: Tensor, axis: int, groups: int) -> Tensor:
    """Give the groups along `axis` an axis of their own."""
    return views.reshape(x, views.replaced(x.shape, axis, groups, x.shape[axis] // groups))


def slide(
    padded: Tensor,
    weight: Tensor,
    window: SlidingWindow,
    groups: int,
    positions: Shape,
    is_adjoint: bool = False,
) -> Tensor:
    """The `weight` of an adjoint has its inputs before its outputs, and its taps reversed."""
    filters, channels = grouped(weight, 0, groups), (C, K) if is_adjoint else (K, C)
    extents = dict(zip([G, *channels], filters.shape)) | {N: padded.shape[0]}
    is_depthwise = groups > 1 and extents[C] == extents[K] == 1
    absent = [K, C] if is_depthwise else [G] if groups == 1 else []

    def present(*loops: int) -> list[int]:
        return [loop for loop in loops if loop not in absent]

    def factor(x: Tensor, loops: list[int], spatial: Sequence[maps.Terms]) -> tuple:
        shape = [*(extents[loop] for loop in loops), *x.shape[-len(spatial) :]]
        return views.reshape(x, shape), [*maps.identity(loops), *spatial]

    filters, along = factor(weight, present(G, *channels), maps.identity(window.tap_loops))
    accumulators = contract(
        factor(padded, present(N, G, C), window.axes),
        (views.flip(filters, range(-len(window.taps), 0)) if is_adjoint else filters, along),
        [*(extents[loop] for loop in present(N, G, K)), *positions],
        [*present(N, G, K), *window.position_loops],
    )
    return views.reshape(accumulators, [extents[N], groups * extents[K], *positions])


def gradients(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    window: SlidingWindow,
    groups: int,
    transposed: bool,
) -> list[Tensor]:
    """For the data, the weights and the bias. A convolution's adjoint is its data gradient."""
    adjoint = convolution if transposed else transposed_convolution
    large, small = (gradient, x) if transposed else (x, gradient)
    # A transposed convolution whose result has whole phases is one kernel. So is any depthwise one.
    is_exact = transposed or x.shape[1] == gradient.shape[1] == groups > 1
    sizes = zip(x.shape[2:], window.stride)
    extra = [-n % stride if isinstance(n, int) and not is_exact else 0 for n, stride in sizes]
    extents = [n + more for n, more in zip(x.shape[2:], extra)]
    data = adjoint(gradient, weight, None, window, groups, extents).astype(x.dtype)
    return [
        views.pad(data, [0] * x.ndim, [0, 0, *(-more for more in extra)]),
        weight_gradient(large, small, window, groups),
        bias_gradient(gradient),
    ]


def bias_gradient(gradient: Tensor) -> Tensor:
    """A sum pooling whose one window holds the whole batch."""
    image = views.unsqueeze(views.swapaxes(gradient, 0, 1), 0)
    taps: Any = image.shape[2:]
    ones = [1] * len(taps)
    totals = sum_pool(image, SlidingWindow(taps, ones, ones, [0] * len(taps)), ones)
    return views.reshape(totals, [gradient.shape[1]])


def weight_gradient(x: Tensor, gradient: Tensor, window: SlidingWindow, groups: int) -> Tensor:
    """w[g, k, c, r..] = sum of x[n, g, c, p * stride + r * dilation - low..] * dy[n, g, k, p..]"""
    padded, features = window.padded(x, gradient.shape[2:], 0), gradient.shape[1]
    channels = x.shape[1] // groups
    accumulators = contract(
        (grouped(padded, 1, groups), [*maps.identity([N, G, C]), *window.axes]),
        (grouped(gradient, 1, groups), maps.identity([N, G, K, *window.position_loops])),
        [groups, features // groups, *window.taps, channels],
        [G, K, *window.tap_loops, C],
    )
    return views.moveaxis(views.reshape(accumulators, [features, *window.taps, channels]), -1, 1)


def pool(
    x: Tensor, window: SlidingWindow, positions: Shape, combine: reductions.Combine, start: Scalar
) -> Tensor:
    """Fold `combine` over each window, in the type of `start`, which is also the padding."""
    shape, window = [*x.shape[:2], *positions], window.trimmed(x.shape[2:])
    if is_empty(shape) or is_empty(x.shape):
        return full(shape, start)
    padded = window.padded(x, positions, start.astype(x.dtype))
    kept, taps = range(x.ndim), range(x.ndim, 2 * x.ndim - 2)
    steps = zip(kept[2:], window.stride, taps, window.dilation)
    axes = [*maps.identity(kept[:2]), *({p: stride, r: gap} for p, stride, r, gap in steps)]
    # As in linalg's poolings, an operand that is never read gives the taps their extents.
    extents = empty(window.taps, FLOAT32), maps.identity(taps)
    op = maps.generic(
        range(taps.stop),
        [(padded.value, axes), extents],
        (filled(shape, start), maps.identity(kept)),
        lambda element, _, total: (
            combine(Scalar(total, start.dtype), Scalar(element, x.dtype).astype(start.dtype)).value
        ),
    )
    return Tensor(op.result, start.dtype, shape)


def max_pool(x: Tensor, window: SlidingWindow, positions: Shape) -> Tensor:
    return pool(x, window, positions, arithmetic.maximum, Scalar.of(bounds(x.dtype)[0], x.dtype))


def sum_pool(x: Tensor, window: SlidingWindow, positions: Shape) -> Tensor:
    """Large windows that lie side by side are a reduction, which adds up in stages."""
    dtype, taps = accumulator_type(x.dtype), window.trimmed(x.shape[2:]).taps
    axes = zip(positions, taps, window.stride, window.dilation)
    are_adjacent = all(gap == 1 and (count == 1 or stride == n) for count, n, stride, gap in axes)
    if prod(taps) <= LONGEST_WINDOW or not are_adjacent:
        return pool(x, window, positions, operator.add, Scalar.of(0, dtype))
    # A window that is longer than an open axis has one position, and need not reach past the end.
    reaches = (extent + low for extent, low in zip(x.shape[2:], window.low))
    pairs = list(zip(positions, map(arithmetic.minimum, taps, reaches)))
    high = [
        count * n - low - extent for (count, n), low, extent in zip(pairs, window.low, x.shape[2:])
    ]
    covered = views.pad(x, [0, 0, *window.low], [0, 0, *high])
    windows = views.reshape(covered, [*x.shape[:2], *(size for pair in pairs for size in pair)])
    return reductions.sum(windows.astype(dtype), range(3, windows.ndim, 2))


def taps_between(window: SlidingWindow, positions: Shape, first: Shape, end: Shape) -> Tensor:
    """For each position, how many taps lie from `first` to before `end`: an average's divisor."""

    def count(at: list[Scalar]) -> Scalar:
        total = Scalar.of(1)
        for axis, position in enumerate(at):
            origin, gap = position * window.stride[axis] - window.low[axis], window.dilation[axis]
            before, through = (
                arithmetic.clip((bound[axis] - origin + (gap - 1)) // gap, 0, window.taps[axis])
                for bound in (first, end)
            )
            total = total * (through - before)
        return total

    counts = tabulate(positions, count)
    is_uniform = counts.known is not None and len(set(counts.known.flat)) == 1
    return full([], counts.read(*[0] * counts.ndim)) if is_uniform else counts
