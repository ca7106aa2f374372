"""Which operands of a kernel are transposed on their way to or from L1, and what that costs."""

from padc.passes.support.kernel import Kernel, Operand, ceil_div, footprint
from padc.targets.cpu.costs import ELEMENT_CYCLES
from padc.targets.cpu.moves import SQUARE
from padc.targets.search import volume

SQUARE_CYCLES = 1.2  # to transpose an element as part of a square


def transposing_cycles(kernel: Kernel, lanes: str) -> float:
    """The cost of the operands that are not contiguous along the lanes."""
    image, weights, output, cycles = kernel.image, kernel.filter, kernel.output, 0.0

    def once(operand: Operand) -> float:
        """Squares turn in registers. Short or strided rows move by elements."""
        length, step = footprint(operand.axes[-1], kernel.extents) if operand.axes else (1, 1)
        across = kernel.extent(last_in_l1(operand, lanes) or lanes)
        has_squares = weights is not None and step == 1 and min(length, across) >= SQUARE
        return operand.elements(kernel.extents) * (SQUARE_CYCLES if has_squares else ELEMENT_CYCLES)

    if is_transposed(kernel, image, lanes):
        cycles += once(image) * ceil_div(kernel.extent("k"), 256)
    if weights and is_transposed(kernel, weights, lanes) and not kernel.constant_filter:
        cycles += once(weights) * ceil_div(volume(kernel.extents, kernel.pixels), 256)
    if lanes != "c" and innermost(output) != lanes:
        cycles += once(output)
    return cycles


def innermost(operand: Operand) -> str | None:
    """The loop, other than a tap, that runs along the last axis."""
    return next((loop for terms in operand.axes[-1:] for loop in terms if loop[0] != "r"), None)


def is_unpermuted(kernel: Kernel, operand: Operand, lanes: str) -> bool:
    """A weight gradient's `c` is the batch, whose few elements would make slow rows in L1."""
    return kernel.is_weight_gradient and not operand.has(lanes)


def last_in_l1(operand: Operand, lanes: str) -> str | None:
    return next((loop for loop in (lanes, "k", "c") if operand.has(loop)), None)


def is_transposed(kernel: Kernel, operand: Operand, lanes: str) -> bool:
    """Whether its order in L1, which has the lanes or else the channels last, is not its own."""
    last = last_in_l1(operand, lanes)
    return last not in (None, innermost(operand)) and not is_unpermuted(kernel, operand, lanes)
