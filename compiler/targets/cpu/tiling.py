"""The CPU's cost model: a tile for the cache, around one of the best register blocks."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations_with_replacement
from math import gcd, prod
from operator import itemgetter
from typing import Any

from padc.codegen import spread_images
from padc.dialects import dma
from padc.passes.support import edit
from padc.passes.support.kernel import (
    ROWS,
    Kernel,
    Name,
    Operand,
    Sizes,
    ceil_div,
    footprint,
)
from padc.passes.support.tiling import Tiling
from padc.targets.cpu import cell_tiling, rows, threads, winograd_tiling
from padc.targets.cpu.amx import blocks as amx_blocks
from padc.targets.cpu.costs import (
    ELEMENT_CYCLES,
    FAR_LINE_CYCLES,
    FIRST_LEVEL_BYTES,
    LANE_SUM_CYCLES,
    LINE,
    RUN_CYCLES,
    STEP_CYCLES,
    TILE_CYCLES,
    panel_tiles,
)
from padc.targets.cpu.machine import Machine
from padc.targets.cpu.register_blocks import Block, is_map, is_quantised, ranked_blocks
from padc.targets.cpu.transpositions import is_transposed, is_unpermuted
from padc.targets.search import combinations, divisors, even_split, round_up, trips, volume

SET_BYTES = 4096  # Lines so far apart share a set of the first-level cache.
WAYS = 6  # of a set, that the image may take
BLOCKS = 12  # that the tuner is offered
LONG_ROW = 256  # terms of a weight gradient's sum, beyond which a tile may take a part of a row


def choose(kernel: Kernel, machine: Machine) -> Tiling:
    if kernel.is_recurrent:
        return cell_tiling.choose(kernel, machine)
    if kernel.kind == ROWS:
        return rows.choose(kernel, machine)
    best, *others = ranked_blocks(kernel, machine)
    # Lanes along the channels are added up after each tile of those, which a block cannot know.
    rivals = [block for block in others if block.lanes != "c"][:1] if best.lanes == "c" else []
    found = [best_tiling(kernel, block, machine) for block in [best, *rivals]]
    return min([*found, *winograd_tiling.scored(kernel, machine)], key=itemgetter(0))[1]


def scored(kernel: Kernel, machine: Machine) -> Iterator[tuple[float, Tiling]]:
    """The best tile for each of the most promising register blocks, with its estimate."""
    if kernel.is_recurrent or kernel.kind == ROWS:
        return
    for block in ranked_blocks(kernel, machine)[:BLOCKS]:
        yield best_tiling(kernel, block, machine)
    yield from winograd_tiling.scored(kernel, machine)


def tile_sizes(extent: int, block: int, most: int) -> list[int]:
    """A few tiles of whole blocks that cover `extent` evenly."""
    limits = [block << n for n in range(12) if block << n < 2 * min(extent, most) or not n]
    exact = [n * block for n in divisors(ceil_div(extent, block)) if n * block <= most]
    return sorted({*(even_split(extent, limit, block) for limit in limits), *exact[-3:]})


def panel_of(kernel: Kernel, block: Block) -> int:
    return block.size("k") if kernel.constant_filter and block.lanes == "k" else 0


def tile_choices(kernel: Kernel, block: Block) -> dict[str, Sequence[int]]:
    choices: dict[str, Sequence[int]] = {loop: [block.size(loop)] for loop in kernel.extents}
    # A map may read along a loop that is an outer one of its result, as an interleaving does.
    operands = [kernel.image, *kernel.epilogue_inputs] if is_map(kernel) else []
    read = [loop for loop in kernel.pixels if any(x.stride(loop) == 1 for x in operands)]
    steps = spread_images.steps_of_loops(kernel)
    for loop in [*read, *kernel.pixels[-3:], *{"g", "k"} & set(kernel.extents)]:
        most = 512 if kernel.filter else 16384
        unit = steps.get(loop, 1) if block.size(loop) == 1 else block.size(loop)
        choices[loop] = tile_sizes(kernel.extent(loop), unit, most)
    if panel := panel_of(kernel, block):
        choices["k"] = panel_tiles(kernel, panel)
    if "c" in kernel.extents:
        channels, step = kernel.extent("c"), block.size("c")
        exact = [n for n in divisors(channels) if n % step == 0]
        even = [even_split(channels, most, step) for most in (64, 128, 256, 512, 2048)]
        takes_tail = kernel.is_product or block.product == amx_blocks.PRODUCT
        choices["c"] = sorted({*even} if takes_tail else {*exact[:1], *exact[-8:]})
    for tap in kernel.taps:  # Taps that are far apart share few elements, so a tile may take one.
        choices[tap] = sorted({block.size(tap), kernel.extent(tap)})
    if kernel.is_weight_gradient:
        for loop in kernel.reduced:
            if loop not in block.sizes and loop not in kernel.open_extents:
                choices[loop] = pieces_of_sum(kernel.extent(loop))
    return choices


def pieces_of_sum(length: int) -> list[int]:
    """Tiles along an axis of a weight gradient's sum. Zeros end a long one with no divisor."""
    if length <= LONG_ROW:
        return divisors(length)
    exact = [n for n in divisors(length) if n >= LONG_ROW // 4]
    if exact and exact[0] <= 2 * LONG_ROW:
        return exact
    return sorted({*exact, *(even_split(length, LONG_ROW << n) for n in range(3))})


def best_tiling(kernel: Kernel, block: Block, machine: Machine) -> tuple[float, Tiling]:
    """Change two loops' sizes at a time, from two starts, for as long as the estimate falls."""
    choices = tile_choices(kernel, block)

    @cache
    def cycles(sizes: tuple[int, ...]) -> float:
        return score(kernel, block, dict(zip(choices, sizes)), machine)[0]

    def descend(tile: dict[str, int]) -> tuple[int, ...]:
        while True:
            pairs = combinations_with_replacement(choices, 2)
            changes = (c for pair in pairs for c in combinations({n: choices[n] for n in pair}))
            best = min(
                (tuple((tile | change).values()) for change in changes), key=cycles, default=()
            )
            if cycles(best) >= cycles(tuple(tile.values())):
                return tuple(tile.values())
            tile = dict(zip(choices, best))

    least = {loop: sizes[0] for loop, sizes in choices.items()}
    starts = least, least | {loop: choices[loop][-1] for loop in kernel.taps}
    found = [dict(zip(choices, descend(start))) for start in starts]
    return min((score(kernel, block, tile, machine) for tile in found), key=itemgetter(0))


def runs(operand: Operand, tile: Sizes) -> float:
    """How many separate runs of memory a tile of `operand` is made of."""
    length = 1
    for terms, extent in zip(reversed(operand.axes), reversed(operand.shape)):
        size, step = footprint(terms, tile)
        if step > 1 and length * operand.itemsize >= LINE:
            break
        length *= size
        if size * step < extent:
            break
    return operand.elements(tile) / length


def score(kernel: Kernel, block: Block, tile: Sizes, machine: Machine) -> tuple[float, Tiling]:
    """The tiling with `tile` around `block`, after an estimate of its cycles."""
    image, weights, lanes = kernel.image, kernel.filter, block.lanes
    panel = panel_of(kernel, block)
    tiles, steps = trips(kernel, tile, kernel.parallel), trips(kernel, tile, kernel.reduced)
    waste = prod(
        round_up(n, tile[loop]) / round_up(n, block.size(loop))
        for loop, n in kernel.extents.items()
    )
    image_bytes, filter_bytes = (
        prod(operand.shape) * operand.itemsize if operand else 0 for operand in (image, weights)
    )
    filters_outer = filter_bytes > max(machine.l1_bytes, image_bytes)
    filters_outer = threads.takes_filters_first(kernel, tile, filters_outer)
    # What is read before the same elements come round again.
    lap = {**kernel.extents, **{n: tile[n] for n in tile if n in ("g", "k") and filters_outer}}
    in_place, unpermuted = [Name.EPILOGUE_INPUT, Name.OUTPUT], []
    accumulators = volume(tile, kernel.parallel)
    used: float = accumulators * edit.element_bytes(kernel.accumulator)
    step = STEP_CYCLES + (3 * used / LINE + LANE_SUM_CYCLES * accumulators * (lanes == "c")) * (
        steps > 1
    )
    if transposes_inputs(kernel, lanes):
        in_place.remove(Name.EPILOGUE_INPUT)
        used += sum(x.elements(tile) * x.itemsize + LINE for x in kernel.epilogue_inputs)
        step += sum(runs(x, tile) for x in kernel.epilogue_inputs) * RUN_CYCLES
    for name, operand in ((Name.IMAGE, image), (Name.FILTER, weights)):
        if operand is None:
            continue
        size = operand.elements(tile) * operand.itemsize
        packed = name == Name.FILTER and kernel.constant_filter
        used += size * (panel / tile["k"] if packed and panel else 1)
        far = operand.elements(lap) * operand.itemsize > machine.l1_bytes
        step += size / LINE * (FAR_LINE_CYCLES if far else 1) + (
            0 if packed else runs(operand, tile) * RUN_CYCLES
        )
        unpermuted += [name] * is_unpermuted(kernel, operand, lanes)
        is_checked = name == Name.FILTER and block.checks_filter  # in its copy
        step += is_checked * size / LINE
        if packed or (not is_checked and reads_in_place(kernel, operand, lanes, tile)):
            in_place.append(name)
        elif is_transposed(kernel, operand, lanes):
            step += operand.elements(tile) * ELEMENT_CYCLES
        else:
            step += size / LINE * (1.5 + (size > FIRST_LEVEL_BYTES))
    if (
        weights
        and weights.has(lanes)
        and tile[lanes] > block.size(lanes)
        and lanes == "k"
        and not panel
    ):
        waste *= 1.02  # A block's filters are no longer one run.
    # The copy for AMX spreads its rows over the sets.
    if lanes in ("k", "c") and (block.product != amx_blocks.PRODUCT or Name.IMAGE in in_place):
        waste *= (
            1 + max(lines_in_one_set(kernel, block, tile, Name.IMAGE in in_place) - WAYS, 0) / 6
        )
    finishing = sum(runs(o, tile) for o in [kernel.output, *kernel.epilogue_inputs]) * RUN_CYCLES
    if is_quantised(kernel) and any(kernel.extent(n) % tile[n] for n in kernel.parallel):
        finishing += accumulators / block.width  # Each store has a branch or a mask.
    cycles = block.cycles * waste + tiles * (TILE_CYCLES + finishing + steps * step)
    crowding = used / (machine.l1_bytes - 4 * LINE)
    cycles *= 1e6 * crowding if crowding > 1 else 1 + 0.2 * max(crowding - 0.5, 0)
    cycles = threads.shared(kernel, tile, filters_outer, cycles)
    tiling = Tiling(
        tile={loop: size for loop, size in tile.items() if size > 1},
        lanes=lanes,
        block={loop: size for loop, size in block.sizes.items() if size > 1},
        width=block.width,
        product=block.product,
        packed=kernel.constant_filter,
        panel=panel,
        filters_outer=filters_outer,
        in_place=in_place,
        unpermuted=unpermuted,
        skips_padding=block.checks_filter,
    )
    return cycles, tiling


def lines_in_one_set(kernel: Kernel, block: Block, tile: Sizes, in_place: bool) -> float:
    """How many of a block's pixels fall into the same set of the first-level cache."""
    image = kernel.image
    for pixel in filter(image.has, kernel.pixels[-1:]):
        terms = next(terms for terms in image.axes if pixel in terms)
        copied = terms[pixel] // footprint(terms, tile)[1] * volume(tile, "gc")
        pitch = (image.stride(pixel) if in_place else copied) * image.itemsize
        return block.size(pixel) * gcd(pitch, SET_BYTES) / SET_BYTES
    return 0


def transposes_inputs(kernel: Kernel, lanes: str) -> bool:
    """Whether it is a map whose further inputs go through L1, since a large one is strided."""
    inputs, elements = kernel.epilogue_inputs, volume(kernel.extents, kernel.parallel)
    is_strided = (x.stride(lanes) > 1 and prod(x.shape) >= elements for x in inputs)
    return is_map(kernel) and any(is_strided) and all(all(x.axes) for x in inputs)


def reads_in_place(kernel: Kernel, operand: Operand, lanes: str, tile: Sizes) -> bool:
    """Whether a copy would gain nothing: there is no padding, and the layout suits the lanes."""
    if not all(operand.axes):  # It is looked up, and may be read anywhere.
        return True
    extents: dict[str, Any] = {**kernel.extents, **kernel.open_extents}
    exact = all(n % tile[loop] == 0 for loop, n in extents.items() if operand.has(loop))
    suits = not operand.has(lanes) or operand.stride(lanes) == 1
    # Rows that are a multiple of 4 KiB apart would all fall into one set of the cache.
    long = [loop for loop in kernel.extents if operand.has(loop) and tile[loop] > 8]
    conflicts = any(operand.stride(loop) * operand.itemsize % SET_BYTES == 0 for loop in long)
    if is_map(kernel):  # It reads each element once, so a copy pays only if it transposes.
        return suits and operand.padding.mode in (dma.Mode.CONSTANT, dma.Mode.POISON)
    return exact and suits and not conflicts and not operand.is_padded
