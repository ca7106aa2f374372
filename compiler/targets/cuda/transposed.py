"""`wgmma` on tiles whose rows are the terms of the sum, as those of a weight gradient are.

A row of the image holds the last pixel loop, and one of the filter its features. Each tile lies in
L1 in chunks of columns that are one swizzled row wide. An instruction takes 16 rows, in two groups
of 8 adjacent ones. Its 64 pixels are one chunk, or several narrow ones from different taps.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from itertools import product as every
from math import prod

from iree.compiler.dialects import nvvm

from padc.codegen.blocks import Generic
from padc.codegen.windows import Operand
from padc.dialects.diagnostics import IRError
from padc.dialects.kernel import Role
from padc.passes.support.index import Int
from padc.passes.support.kernel import Kernel, Sizes, footprint, is_reduction
from padc.passes.support.tiling import Tiling, l1_order
from padc.targets.cuda import wgmma
from padc.targets.cuda.swizzle import Chunked
from padc.targets.cuda.wgmma import CORE_ROWS, ROWS, WARPGROUPS, Descriptors
from padc.targets.gpu.candidates import Candidate, epilogue_cycles
from padc.targets.gpu.products import offset_of
from padc.targets.search import combinations, divisors, even_split, volume

PRODUCT = "transposed"
TERMS = wgmma.DEPTH_BYTES // Chunked.ITEMSIZE  # of one instruction
FEWEST_TERMS, MOST_TERMS = 32, 256  # of a tile that has a choice


class Transposed(wgmma.Wgmma):
    """The two warpgroups share a tile's blocks of 64 pixels, and each takes all its features."""

    TRANSPOSED = True

    def multiply(self, product: Generic, *, overwrites: bool = False) -> None:
        image, weights = product.inputs
        assert image and weights
        a, b = (Chunked.of(each.memory.shape) for each in (image, weights))
        terms = {n: range(self.tiling.size(n)) for n in product.op.loops if is_reduction(n)}
        *taps, lanes = self.pixels
        pixels = {n: range(self.pixels[n]) for n in taps} | {lanes: range(0, a.columns, a.width)}
        blocks = evenly_spaced(offsets(image, a, pixels), ROWS // a.width)
        steps = term_steps(image, a, terms), term_steps(weights, b, terms)
        if not (blocks and all(steps) and self.tiling.lanes == lanes and b.columns == self.columns):
            raise IRError(product.op.op, f"has a tile that wgmma cannot read: {self.tiling.tile}")
        count = len(self.accumulators)
        structs = [variable.get() for variable in self.accumulators]
        nvvm.WgmmaFenceAlignedOp()
        for (a_first, a_gap), (b_first, b_gap) in zip(*steps):
            filters = Descriptors(weights, Int(), b.width, b_gap // b.width, b.chunk_elements)
            for number, ((first, apart), (other, _)) in enumerate(zip(blocks, blocks[-count:])):
                shift = self.warpgroup * (other - first)
                images = Descriptors(image, shift, a.width, a_gap // a.width, apart)
                factors = images.at(first + a_first), filters.at(b_first)
                structs[number] = self.instruction(structs[number], factors, image.memory.element)
        nvvm.WgmmaGroupSyncAlignedOp()
        for variable, value in zip(self.accumulators, structs):
            variable.set(value)


def offsets(operand: Operand, swizzle: Chunked, loops: Mapping[str, range]) -> list[int]:
    """Where each trip of `loops` lies in a tile, before its rows are swizzled."""
    places = (dict(zip(loops, map(Int.of, at))) for at in every(*loops.values()))
    return [swizzle.chunked(Int.of(offset_of(operand, at))).offset for at in places]


def evenly_spaced(places: Sequence[int], count: int) -> list[tuple[int, int]]:
    """The first of each `count` places and their one distance. It is empty if any has two."""
    runs = [places[at : at + count] for at in range(0, len(places), count)]
    distances = [{later - earlier for earlier, later in pairwise(run)} or {0} for run in runs]
    if len(places) % count or len(set().union(*distances)) > 1 or min(distances[0]) < 0:
        return []
    return [(run[0], min(apart)) for run, apart in zip(runs, distances)]


def term_steps(
    operand: Operand, swizzle: Chunked, terms: Mapping[str, range]
) -> list[tuple[int, int]]:
    """For each instruction, where its first group of rows starts, and how far on its second."""
    groups = evenly_spaced(offsets(operand, swizzle, terms), CORE_ROWS)
    if len(groups) % 2 or any(apart != swizzle.width for _, apart in groups):
        return []
    return [(first, second - first) for (first, _), (second, _) in zip(groups[::2], groups[1::2])]


def candidates(kernel: Kernel) -> Iterator[Candidate]:
    """For a kernel of 16-bit factors, neither of which has a reduced loop innermost in memory."""
    lanes, weights = kernel.pixels[-1], kernel.filter
    if not weights or kernel.constant_filter or kernel.open_extents or not kernel.reduced:
        return
    is_transposed = kernel.image.axes[-1] == {lanes: 1} and weights.axes[-1] == {"k": 1}
    if not is_transposed or kernel.image.itemsize != Chunked.ITEMSIZE:
        return
    for pixels in pixel_tiles(kernel):
        rows = WARPGROUPS * wgmma.share_of(prod(pixels.values()), WARPGROUPS)
        for columns in widths(kernel.extent("k")):
            if rows * columns > wgmma.MOST_ACCUMULATORS:
                continue
            tile = pixels | {"k": columns}
            epilogue = epilogue_cycles(kernel, tile, 8 if kernel.output.stride("k") == 1 else 4)
            for terms in term_tiles(kernel, pixels):
                tiling = Tiling(tile | terms, lanes, product=PRODUCT, filters_outer=True)
                cycles = wgmma.cycles(columns) * rows / ROWS * prod(terms.values()) / TERMS
                yield Candidate(tiling, cycles, epilogue, asynchronous=True, may_be_resident=False)


def widths(extent: int) -> list[int]:
    """The columns of a tile: one narrow chunk, or whole ones."""
    narrow = [n for n in Chunked.NARROW_COLUMNS if n >= extent][:1]
    return narrow or sorted({even_split(extent, most, ROWS) for most in range(ROWS, 257, ROWS)})


def pixel_tiles(kernel: Kernel) -> Iterator[dict[str, int]]:
    """Each has whole instructions, whose chunks are those of one row of taps."""
    *taps, lanes = kernel.pixels
    for width in widths(kernel.extent(lanes)):
        chunks = max(ROWS // width, 1)
        if not taps:
            yield {lanes: width * chunks}
            continue
        *outer, last = taps
        for count in {even_split(kernel.extent(last), most, chunks) for most in (1, 4, 8, 12)}:
            yield {last: count, lanes: width}
            if outer and count >= kernel.extent(last):
                for rows in {even_split(kernel.extent(outer[-1]), most) for most in (2, 4, 8)}:
                    yield {outer[-1]: rows, last: count, lanes: width}


def term_tiles(kernel: Kernel, pixels: Sizes) -> list[dict[str, int]]:
    """The tiles of the reduced loops in which each 8 terms are adjacent rows of the image."""

    axes = kernel.image.axes
    *row_axes, _ = (axes[number] for number in l1_order(axes, kernel.pixels[-1]))

    def sizes(loop: str) -> set[int]:
        extent, is_inner = kernel.extent(loop), loop in kernel.reduced[-2:]
        may_round = Role.CHANNEL.has(loop) or (is_inner and kernel.is_weight_gradient)
        rounded = {even_split(extent, most, CORE_ROWS) for most in (8, 16, 32, 64, 128)}
        is_odd_row = [loop] == kernel.taps[-1:] and extent % 2 and kernel.is_weight_gradient
        if is_odd_row and kernel.extent("c") >= CORE_ROWS:  # Two trips and 8 images are 16 terms.
            rounded |= {even_split(extent, most, 2) for most in (4, 8, 12, 20)}
        exact = {n for n in divisors(extent) if n <= (16 if is_inner else 4)}
        return (exact if Role.TAP.has(loop) else {1}) | (rounded if may_round else set())

    def has_adjacent_rows(tile: Sizes) -> bool:
        inner = [loop for loop in kernel.reduced if tile.get(loop, 1) > 1][-1]
        boxes = [(axis, *footprint(axis, {**pixels, **tile})) for axis in row_axes]
        axis, _, step = [box for box in boxes if box[1] > 1][-1]
        return tile[inner] % CORE_ROWS == 0 and axis.get(inner) == step

    every_tile = combinations({loop: sorted(sizes(loop)) for loop in kernel.reduced[-3:]})
    counted = [(volume(tile, kernel.reduced), tile) for tile in every_tile]
    whole = [(n, tile) for n, tile in counted if n % TERMS == 0 and has_adjacent_rows(tile)]
    usual = [tile for n, tile in whole if FEWEST_TERMS <= n <= MOST_TERMS]
    return usual or [tile for n, tile in whole if n <= MOST_TERMS]
