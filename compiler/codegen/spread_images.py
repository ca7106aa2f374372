"""Which products of a register block meet an element of a spread image, and not a zero between two.

The data gradient of a strided convolution reads such an image. Along an axis, a tap that is a loop
steps from element to element, and of the unrolled products only those that meet one are emitted.
"""

from collections.abc import Callable, Mapping

from padc.dialects.kernel import Role
from padc.passes.support import edit, gaps, maps
from padc.passes.support.index import Int, Span
from padc.passes.support.kernel import Kernel, Sizes

At = Mapping[str, Int]


def spread_axes(kernel: Kernel) -> list[tuple[maps.Terms, int]]:
    """The axes of the image whose zeros between elements a product skips, each with its step."""
    image, padding = kernel.image, kernel.image.padding
    if not (any(padding.interior) and edit.is_zero(padding.fill) and kernel.is_product):
        return []
    return [(terms, n + 1) for terms, n in zip(image.axes, padding.interior) if n]


def steps_of_loops(kernel: Kernel) -> dict[str, int]:
    """Blocks and tiles that are multiples of these all have their zeros in the same places."""
    return {loop: step for terms, step in spread_axes(kernel) for loop in terms}


def can_step(terms: maps.Terms, step: int, block: Sizes) -> bool:
    """Whether the block has one place along this axis, which every `step`-th tap meets."""
    taps = Role.TAP.among(terms)
    is_one_place = all(block.get(loop, 1) == 1 for loop in terms)
    return is_one_place and len(taps) == 1 and terms[taps[0]] % step == 1


def stepping(
    product: maps.Structured, block: Sizes, origin: At, ranges: Mapping[str, range | Span]
) -> dict[str, Span]:
    """The trips that are left of those tap loops in `ranges` that can step."""
    found = {}
    for terms, (step, start) in zip(product.inputs[0][1], gaps.read(product.op)):
        if can_step(terms, step, block):
            (tap,) = Role.TAP.among(terms)
            first = Int.of(ranges[tap].start)
            beyond = (maps.evaluate(terms, {**origin, tap: first}) + start) % step
            found[tap] = Span(first + (beyond * -1 + step) % step, Int.of(ranges[tap].stop), step)
    return found


def meets_element(product: maps.Structured, lanes: str, at: At) -> Callable[[At], bool]:
    """Tells, for a place within the block at `at`, whether its product may be needed."""
    known = [
        (terms, step, first.offset)
        for terms, (step, start) in zip(product.inputs[0][1], gaps.read(product.op))
        if step > 1 and lanes not in terms
        if (first := maps.evaluate(terms, at) + start).factor % step == 0
    ]
    return lambda place: (
        not any((first + maps.evaluate(terms, place).offset) % step for terms, step, first in known)
    )
