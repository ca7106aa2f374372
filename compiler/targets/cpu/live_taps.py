"""The taps at which a register block meets any element of the image, and not only its zero padding.

The others add nothing, provided that every weight is finite. A dilated filter has many of them.
A constant filter is checked at compile time, and any other tile by tile, after its copy.
"""

from collections.abc import Callable
from functools import cache
from math import prod

from padc.codegen import blocks, spread_images
from padc.codegen.blocks import At
from padc.codegen.windows import Window
from padc.dialects import dma
from padc.dialects.kernel import Role
from padc.passes.graph import words
from padc.passes.support import edit, index, maps, shapes
from padc.passes.support.index import Condition, Int, Span
from padc.passes.support.kernel import Kernel, Sizes, ceil_div
from padc.passes.tiling.pack_constants import EXPONENTS

MOST_LIVE = 0.9  # the largest share of live products for which checking a filter's tiles pays


def spans(
    product: maps.Structured, window: Window, block: Sizes, origin: At, is_finite: Condition
) -> dict[str, Span]:
    """Those of the block at `origin`, in a tile that was copied from `window`.

    Unless the filter `is_finite`, every tap is live.
    """
    if is_finite is False or window.mode != dma.Mode.CONSTANT or window.fill is not None:
        return {}
    found = {}
    axes = zip(product.inputs[0][1], window.origin, window.steps, window.borders)
    for terms, start, step, border in axes:
        tap = max(terms, default="")
        if tap.startswith("r") and tap not in block and max(border.low, border.high) > 0:
            first, gap = start + maps.evaluate(terms, origin) * step, terms[tap] * step
            last = first + (maps.span(terms, block) - 1) * step
            stop = count(first * -1 + border.end, gap)
            taps = Int.of(product.extents[tap])
            stop = index.choose(index.all_of(is_finite, stop < taps), stop, taps)
            found[tap] = Span(index.choose(is_finite, count(last * -1, gap), Int()), stop, 1)
    return found


def count(distance: Int, gap: int) -> Int:
    """The taps, `gap` apart, that lie within `distance`."""
    return (index.choose(distance < 0, Int(), distance) + gap - 1) // gap


def share(kernel: Kernel) -> Callable[[Sizes], float]:
    """Gives, for a register block, which part of the kernel's products are at such taps."""
    image, padding = kernel.image, kernel.image.padding
    zeros = padding.mode == dma.Mode.CONSTANT and edit.is_zero(padding.fill)
    is_bf16 = words.read_dot(kernel.reduction.body) is words.Element.BF16
    has_floats = kernel.filter is not None and str(kernel.filter.element) in EXPONENTS
    may_check = has_floats and kernel.has_static_filter and not any(padding.interior)
    is_product = is_bf16 or blocks.fused_factors(kernel.reduction)
    skips = zeros and is_product and (kernel.constant_filter or may_check)
    # The axes that have a tap loop, each with its pixel loop, if it has one, and that tap loop.
    sliding = [
        (axis, min(terms) if len(terms) > 1 else "", max(terms))
        for axis, terms in enumerate(image.axes)
        if skips and Role.TAP.among(terms)
    ]

    @cache
    def along(axis: int, pixel: str, tap: str, pixels: int) -> float:
        terms = image.axes[axis]
        low, end = padding.low[axis], padding.spread(axis, image.shape[axis])
        if pixel in kernel.open_extents:  # The kernel may stand for another size than its image's.
            end += (kernel.extent(pixel) - shapes.likely(kernel.open_extents[pixel])) * terms[pixel]
        step, width = terms.get(pixel, 1) * pixels, maps.span(terms, {pixel: pixels})
        total, live = ceil_div(kernel.extent(pixel), pixels), 0
        for offset in range(-low, kernel.extent(tap) * terms[tap] - low, terms[tap]):
            first = max(ceil_div(1 - width - offset, step), 0)
            live += max(min(ceil_div(end - offset, step), total) - first, 0)
        return max(live, 1) / (total * kernel.extent(tap))

    def of_block(block: Sizes) -> float:
        live = prod(
            along(axis, pixel, tap, block.get(pixel, 1))
            for axis, pixel, tap in sliding
            if tap not in block
        )
        return live if kernel.constant_filter or live <= MOST_LIVE else 1.0

    return of_block


def shares_between_zeros(kernel: Kernel, lanes: str, block: Sizes) -> tuple[float, float]:
    """With such zeros, which part of a block's products is emitted, and of its trips is taken."""
    emitted = taken = 1.0
    for terms, step in spread_images.spread_axes(kernel):
        if spread_images.can_step(terms, step, block):
            taken /= step
        elif lanes not in terms and all(
            block.get(loop, 1) * n % step == 0 or block.get(loop, 1) == kernel.extent(loop)
            for loop, n in terms.items()
        ):
            emitted /= step
    return emitted, taken
