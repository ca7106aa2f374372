"""Convolutions, their gradients and poolings as `linalg.generic`, on static tensors.

Every tensor is [batch, channels, spatial axes..], and every filter [outputs, inputs, taps..].
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from padc.dialects import dma
from padc.passes.support import constants, edit, maps, pads
from padc.passes.support.maps import Access, Terms

# The loops: batch, group, output channel and input channel. The spatial ones follow.
N, G, K, C = range(4)


@dataclass(frozen=True)
class Window:
    """Along each spatial axis, tap r at position p lies on cell p * stride + r * dilation - low."""

    taps: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]
    low: Sequence[int]

    @property
    def position_loops(self) -> range:
        return range(C + 1, C + 1 + len(self.taps))

    @property
    def tap_loops(self) -> range:
        return range(self.position_loops.stop, self.position_loops.stop + len(self.taps))

    @property
    def axes(self) -> list[Terms]:
        steps = zip(self.position_loops, self.stride, self.tap_loops, self.dilation)
        return [{p: stride, r: dilation} for p, stride, r, dilation in steps]

    def spans(self, positions: Sequence[int]) -> list[int]:
        """How many cells lie from the first tap at the first position to the last at the last."""
        steps = zip(positions, self.stride, self.taps, self.dilation)
        return [(p - 1) * stride + (r - 1) * dilation + 1 for p, stride, r, dilation in steps]

    def padded(self, x: ir.Value, positions: Sequence[int], fill: ir.Value) -> ir.Value:
        """`x`, with all the cells around it that the window reaches from `positions`."""
        sizes = zip(self.spans(positions), self.low, x.type.shape[2:])
        high = [max(span - low - extent, 0) for span, low, extent in sizes]
        padding = dma.Padding([0, 0, *self.low], [0, 0, *high], dma.Mode.CONSTANT, fill)
        return pads.build_pad(x, padding)


def per_axis(values: Sequence[int], rank: int) -> list[int]:
    """To torch, one number stands for all the axes."""
    return list(values) * rank if len(values) == 1 else list(values)


def convolution(
    x: ir.Value, weight: ir.Value, window: Window, groups: int, positions: Sequence[int]
) -> ir.Value:
    """y[n, g, k, p..] = sum of x[n, g, c, p * stride + r * dilation - low..] * w[g, k, c, r..]"""
    padded = window.padded(x, positions, edit.zero(x.type.element_type))
    return contract(padded, weight, (K, C), window, groups, positions)


def transposed_convolution(
    x: ir.Value, weight: ir.Value, window: Window, groups: int, extents: Sequence[int]
) -> ir.Value:
    """The adjoint of `convolution`: a convolution of `x` spread out, with the taps reversed."""
    rank, element = len(extents), x.type.element_type
    reach = [span - 1 for span in window.spans([1] * rank)]
    spread = [(n - 1) * stride + 1 for n, stride in zip(x.type.shape[2:], window.stride)]
    padding = dma.Padding(
        [0, 0, *(cells - low for cells, low in zip(reach, window.low))],
        [0, 0, *(n + low - cells for n, low, cells in zip(extents, window.low, spread))],
        dma.Mode.CONSTANT,
        edit.zero(element),
        interior=[0, 0, *((s - 1) * (n > 1) for n, s in zip(x.type.shape[2:], window.stride))],
    )
    if any([*padding.low, *padding.high, *padding.interior]):
        shape = [*x.type.shape[:2], *map(sum, zip(extents, reach))]
        x = dma.PadOp(ir.RankedTensorType.get(shape, element), x, padding).result
    dense = Window(window.taps, [1] * rank, window.dilation, [0] * rank)
    return contract(x, reverse_taps(weight), (C, K), dense, groups, extents)


def contract(
    padded: ir.Value,
    weight: ir.Value,
    channels: tuple[int, int],
    window: Window,
    groups: int,
    positions: Sequence[int],
) -> ir.Value:
    """`channels` are the loops over the first two axes of `weight`."""
    filters = split(weight, 0, groups)
    shape = [padded.type.shape[0], groups, filters.type.shape[1 + channels.index(K)], *positions]
    sums = sum_of_products(
        (split(padded, 1, groups), [*maps.identity([N, G, C]), *window.axes]),
        (filters, maps.identity([G, *channels, *window.tap_loops])),
        shape,
        [N, G, K, *window.position_loops],
    )
    return join(sums, 1)


def weight_gradient(x: ir.Value, gradient: ir.Value, window: Window, groups: int) -> ir.Value:
    """w[g, k, c, r..] = sum of x[n, g, c, p * stride + r * dilation - low..] * dy[n, g, k, p..]"""
    _, features, *positions = gradient.type.shape
    padded = window.padded(x, positions, edit.zero(x.type.element_type))
    sums = sum_of_products(
        (split(padded, 1, groups), [*maps.identity([N, G, C]), *window.axes]),
        (split(gradient, 1, groups), maps.identity([N, G, K, *window.position_loops])),
        [groups, features // groups, x.type.shape[1] // groups, *window.taps],
        [G, K, C, *window.tap_loops],
    )
    return join(sums, 0)


def bias_gradient(gradient: ir.Value) -> ir.Value:
    """A sum pooling whose one window holds the whole batch."""
    batch, features, *positions = gradient.type.shape
    whole, wide = split(gradient, 0, 1), edit.sum_type(gradient.type.element_type)
    loops = range(whole.type.rank)
    sums = maps.generic(
        loops,
        [(whole, maps.identity(loops)), extents([batch, *positions], [1, *loops[3:]])],
        (filled([1, features], edit.zero(wide)), maps.identity([0, 2])),
        lambda cell, _, total: arith.addf(total, edit.convert_float(cell, wide)),
    )
    return join(sums.result, 0)


def pooling(
    images: Sequence[ir.Value],
    window: Window,
    start: ir.Value,
    update: Callable[..., ir.Value],
    others: Sequence[ir.Value] = (),
) -> ir.Value:
    """Fold `update(total, *cells)` over each window of the padded `images`, from `start`.

    Each of `others` has the shape of `start`, and gives one more cell.
    """
    rank = start.type.rank
    kept, taps = range(rank), range(rank, 2 * rank - 2)
    steps = zip(kept[2:], window.stride, taps, window.dilation)
    axes = [*maps.identity(kept[:2]), *({p: s, r: d} for p, s, r, d in steps)]
    inputs = [(x, axes) for x in images] + [(y, maps.identity(kept)) for y in others]
    return maps.generic(
        range(taps.stop),
        [*inputs, extents(window.taps, taps)],
        (start, maps.identity(kept)),
        lambda *cells: update(cells[-1], *cells[:-2]),
    ).result


def finish(sums: ir.Value, bias: ir.Value | None, element: ir.Type) -> ir.Value:
    """Add any `bias` along the channels, and round to `element`."""
    if bias is not None:
        wide = sums.type.element_type
        return elementwise(
            sums, element, lambda y, b: arith.addf(y, edit.convert_float(b, wide)), (bias, [{1: 1}])
        )
    return sums if sums.type.element_type == element else elementwise(sums, element, lambda y: y)


def elementwise(
    x: ir.Value, element: ir.Type, body: Callable[..., ir.Value], *others: Access
) -> ir.Value:
    axes = maps.identity(range(x.type.rank))
    return maps.generic(
        range(x.type.rank),
        [(x, axes), *others],
        (tensor.empty(x.type.shape, element), axes),
        lambda *cells: edit.convert_float(body(*cells[:-1]), element),
    ).result


def reverse_taps(weight: ir.Value) -> ir.Value:
    shape, element = weight.type.shape, weight.type.element_type
    spatial = tuple(range(2, len(shape)))
    if max(shape[2:]) == 1:
        return weight
    if constants.is_constant(weight):
        return constants.build_constant(np.flip(constants.read_bits(weight), spatial), element)
    # A reflection by all but one cell, with as many cropped behind it, is a reversal. So is its
    # adjoint, which may crop.
    low = [0, 0, *(shape[axis] - 1 for axis in spatial)]
    mirror = dma.Padding(low, [-n for n in low], dma.Mode.REFLECT)
    return dma.UnpadOp(weight.type, weight, mirror).result


def sum_of_products(
    image: Access, weights: Access, shape: Sequence[int], kept: Sequence[int]
) -> ir.Value:
    wide = edit.sum_type(image[0].type.element_type)
    return maps.generic(
        range(len({*maps.loops_in(image[1]), *kept})),
        [image, weights],
        (filled(shape, edit.zero(wide)), maps.identity(kept)),
        lambda a, b, total: arith.addf(
            total, arith.mulf(edit.convert_float(a, wide), edit.convert_float(b, wide))
        ),
    ).result


def extents(sizes: Sequence[int], loops: Sequence[int]) -> Access:
    """As in linalg's poolings, an operand that is never read gives loops their extents."""
    return tensor.empty(list(sizes), ir.F32Type.get()), maps.identity(loops)


def filled(shape: Sequence[int], value: ir.Value) -> ir.Value:
    return linalg.fill(value, outs=[tensor.empty(list(shape), value.type)])


def split(x: ir.Value, axis: int, groups: int) -> ir.Value:
    """Give the groups along `axis` an axis of their own."""
    shape = x.type.shape
    shape[axis : axis + 1] = groups, shape[axis] // groups
    result = ir.RankedTensorType.get(shape, x.type.element_type)
    return tensor.expand_shape(result, x, pairing(len(shape), axis), [], shape)


def join(x: ir.Value, axis: int) -> ir.Value:
    """Undo `split`."""
    shape = x.type.shape
    shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
    result = ir.RankedTensorType.get(shape, x.type.element_type)
    return tensor.collapse_shape(result, x, pairing(x.type.rank, axis))


def pairing(rank: int, axis: int) -> list[list[int]]:
    return [[n, n + 1] if n == axis else [n] for n in range(rank) if n != axis + 1]
