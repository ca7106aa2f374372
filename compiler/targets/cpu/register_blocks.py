"""The blocks of accumulators that fit the CPU's registers, and an estimate of the time of each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import ceil, gcd, prod
from operator import attrgetter

from padc.dialects.kernel import Role
from padc.passes.graph import words
from padc.passes.support import edit
from padc.passes.support.kernel import REDUCE, Kernel, Operand, Sizes, ceil_div
from padc.targets.cpu import live_taps, other_sizes
from padc.targets.cpu.amx import blocks as amx_blocks
from padc.targets.cpu.costs import FMA_LATENCY, LANE_SUM_CYCLES
from padc.targets.cpu.machine import Machine
from padc.targets.cpu.transpositions import transposing_cycles
from padc.targets.search import combinations, trips, volume

EPILOGUE_REGISTERS = 8  # for the constants and the values of a requantisation
FEW_REGISTERS = 16  # as AVX2 has
SHORT_LOOP = 7  # the most trips that are unrolled
SHORT_SUM = 32  # steps, beside which a requantisation is long
MAP_VECTORS = 8  # of a map's block, if it takes several rows
CONTENDERS = 48  # blocks that are judged at other sizes than the example's


@dataclass(frozen=True)
class Block:
    """Accumulators in registers, of `width` lanes along the loop `lanes`, and unrolled trips."""

    lanes: str
    width: int
    sizes: Sizes
    cycles: float  # for the whole kernel
    product: str = "fma"
    checks_filter: bool = False  # whether it skips taps in each tile whose weights are finite

    def size(self, loop: str) -> int:
        return self.sizes.get(loop, 1)


def ranked_blocks(kernel: Kernel, machine: Machine) -> list[Block]:
    """The best first. With open pixels, the leading ones are judged at other sizes too."""
    blocks = sorted(register_blocks(kernel, machine), key=attrgetter("cycles"))
    factor = other_sizes.factor(kernel)
    near = [
        replace(block, cycles=block.cycles * factor(block.lanes, block.width, block.sizes))
        for block in blocks[:CONTENDERS]
    ]
    return sorted(near, key=attrgetter("cycles")) + blocks[CONTENDERS:]


def register_blocks(kernel: Kernel, machine: Machine) -> Iterator[Block]:
    full = machine.vector_bytes // lane_bytes(kernel)
    for estimate, block in amx_blocks.scored(kernel) if machine.has_amx else ():
        yield Block(
            "k", full, block, estimate + transposing_cycles(kernel, "k"), amx_blocks.PRODUCT
        )
    live_share = live_taps.share(kernel)
    splits = words.read_dot(kernel.reduction.body) in words.BYTES and not machine.has_dot_product
    kept_loops = [loop for loop in ("k", "g") if loop in kernel.extents] + kernel.pixels[-1:]
    for lanes in kept_loops + ["c"] * (kernel.is_product and "c" in kernel.extents) or ["p0"]:
        width = min(full, 1 << (kernel.extent(lanes) - 1).bit_length())
        others = [loop for loop in [*kernel.pixels[-2:], "k"] if loop != lanes]
        choices = {loop: range(1, min(kernel.extent(loop), 30) + 1) for loop in others}
        most = 1 if lanes == "c" else min(ceil_div(kernel.extent(lanes), width), 8)
        choices[lanes] = range(width, width * most + 1, width)
        # These have nothing to reuse, and memory serves one run best.
        if is_map(kernel) or (kernel.kind == REDUCE and kernel.open_extents):
            most_rows = max(MAP_VECTORS // ceil_div(kernel.extent(lanes), width), 1)
            choices |= {loop: range(1, 2) for loop in others}
            for loop in [loop for loop in kernel.pixels[-2:] if loop != lanes][-1:]:
                choices[loop] = range(1, min(kernel.extent(loop), most_rows) + 1)
        short, transposing = unrolled(kernel, lanes, machine), transposing_cycles(kernel, lanes)
        for sizes in combinations(choices):
            if prod(sizes.values()) // width < machine.registers:
                sizes |= short
                if cycles := block_cycles(kernel, lanes, width, sizes, machine, live_share, splits):
                    checks = not kernel.constant_filter and live_share(sizes) < 1
                    yield Block(lanes, width, sizes, cycles + transposing, checks_filter=checks)


def is_map(kernel: Kernel) -> bool:
    return not kernel.reduced and not kernel.filter


def lane_bytes(kernel: Kernel) -> int:
    """A map of codes mostly computes on floats, and has no use for a vector of bytes."""
    size = edit.element_bytes(kernel.accumulator)
    kinds = (str(op.results[0].type) for op in list(kernel.epilogue.body.operations)[:-1])
    return 4 if is_map(kernel) and size == 1 and "f32" in kinds else size


def is_quantised(kernel: Kernel) -> bool:
    """Whether it is a product that gives codes, whose epilogue is a large share of its time."""
    return kernel.filter is not None and str(kernel.output.element) == "i8"


def unrolled(kernel: Kernel, lanes: str, machine: Machine) -> dict[str, int]:
    """The innermost loop of the reduction, if it is too short to be worth a branch."""
    loop = "c" if "c" in kernel.extents else next(reversed(kernel.taps), lanes)
    if kernel.is_weight_gradient and kernel.extent(kernel.taps[-1]) > SHORT_LOOP:
        return {}  # Each tile would hold the whole batch, and so only short runs of its rows.
    if loop == "c" and kernel.open_extents and machine.registers <= FEW_REGISTERS:
        return {}  # With open sizes, three unrolled channels take 1.4 times as long as a loop.
    # LLVM would keep a long row's elements in registers from tap to tap, and spill.
    most = 3 if loop != "c" and "k" in kernel.extents and is_quantised(kernel) else SHORT_LOOP
    return {loop: kernel.extent(loop)} if loop != lanes and kernel.extent(loop) <= most else {}


def vectors(operand: Operand | None, lanes: str, width: int, sizes: Sizes) -> int:
    """The loads from `operand` in one step of a block."""
    if operand is None:
        return 0
    steps = {**sizes, lanes: ceil_div(sizes[lanes], width)}
    apart = prod(n for loop, n in steps.items() if operand.has(loop))
    if "c" in sizes or not Role.TAP.among(sizes):
        return apart
    # Unrolled taps meet the same elements, unless the lanes slide over those.
    slides = any(lanes in terms and len(terms) > 1 for terms in operand.axes)
    return apart if slides else min(apart, operand.elements(steps))


def block_cycles(
    kernel: Kernel,
    lanes: str,
    width: int,
    sizes: Sizes,
    machine: Machine,
    live_share: Callable[[Sizes], float],
    splits_words: bool = False,
) -> float | None:
    """An estimate for all the kernel's products, or None if the block overfills the registers."""
    image, weights = kernel.image, kernel.filter
    held = {loop: n for loop, n in sizes.items() if loop in kernel.parallel or loop == lanes}
    held.setdefault(lanes, width)
    accumulators = prod(held.values()) // width
    operands = [vectors(operand, lanes, width, held) for operand in (image, weights)]
    shares_elements = "k" not in kernel.extents and "c" not in kernel.extents
    kept = vectors(weights, lanes, width, sizes) if shares_elements else min(operands)
    if splits_words:  # Each factor is then two vectors, and there are a mask and a product.
        kept = 2 * kept + 3
    if lanes != "c" and sizes.get("c", 1) > 1:
        # LLVM's scheduler mixes the unrolled channels, and spills unless it has room to.
        kept += machine.registers // 6
    if accumulators + kept + 1 > machine.registers:
        return None
    updates = prod(sizes.values()) // width
    if sizes != held:
        operands = [vectors(operand, lanes, width, sizes) for operand in (image, weights)]
    image_loads, filter_loads = operands
    if lanes[0] == "p":  # Unaligned, and element by element if the window has a stride.
        image_loads *= 2 if all(terms.get(lanes, 1) == 1 for terms in image.axes) else 2 * width
    emitted, taken = live_taps.shares_between_zeros(kernel, lanes, sizes)
    updates, image_loads = ceil(updates * emitted), ceil(image_loads * emitted)
    loads = image_loads + filter_loads
    step = max(updates, loads * 1.25, FMA_LATENCY * updates / accumulators) / 2 + loads * 0.08 + 0.3
    if splits_words:  # Four instructions for each update, and two or three for each load.
        step = (4 * updates + 2 * image_loads + 3 * filter_loads) / 3
    # The filter comes from the second-level cache, at less than a vector a cycle.
    step = max(step, filter_loads * 1.8 * (lanes in ("k", "c"))) + filter_loads * 0.05
    if lanes[0] == "p" and kernel.is_weight_gradient:  # So does its image.
        step = max(step, image_loads)
    blocks = trips(kernel, sizes, kernel.parallel)
    cycles = blocks * trips(kernel, sizes, kernel.reduced) * step * live_share(sizes) * taken
    is_short = "k" in kernel.extents and volume(kernel.extents, kernel.reduced) <= SHORT_SUM
    if is_short and is_quantised(kernel):
        # The epilogue's constants need registers, and it stores runs of four vectors or two.
        crowded = accumulators > machine.registers - EPILOGUE_REGISTERS
        stores = 1 / gcd(held[lanes] // width, 4)
        cycles += blocks * accumulators * (stores + 0.5 * crowded)
    return cycles + blocks * (accumulators * (LANE_SUM_CYCLES if lanes == "c" else 1) + 15)
