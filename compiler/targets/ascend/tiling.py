"""The cost model: tiles that fit the unified buffer, and give every vector core the same work."""

from collections.abc import Iterator
from itertools import takewhile
from math import prod

from iree.compiler import ir

from padc.dialects import dma
from padc.passes.support import edit, maps
from padc.passes.support.kernel import Kernel, Name, Operand, Sizes, ceil_div
from padc.passes.support.tiling import Tiling
from padc.targets.ascend import chip
from padc.targets.ascend.epilogue import Schedule

DEPTH = 2  # slots for each tile that is copied in or out, so that copies overlap vector ops
MAX_AXES = 3  # The vendor's library copies boxes of at most so many axes.
ROW_BYTES = 512  # A row that is split is split into multiples of this.
RESERVED_BYTES = 8192  # for the small temporaries that the vendor's compiler adds
TILE_OVERHEAD = 1024  # what a tile costs beside its elements, in elements. It is not measured.


def choose(kernel: Kernel) -> Tiling:
    """Of the tiles that fit, the one with which the busiest core has the least to do."""

    def count(tile: Sizes) -> int:
        return prod(ceil_div(n, tile.get(loop, 1)) for loop, n in kernel.extents.items())

    def cost(tile: Sizes) -> int:
        return ceil_div(count(tile), chip.VECTOR_CORES) * (prod(tile.values()) + TILE_OVERHEAD)

    tile = min(fitting_tiles(kernel), key=cost)
    return Tiling(
        tile,
        lanes=lanes_of(kernel),
        product="copy",
        workers=min(count(tile), chip.VECTOR_CORES),
        depth={Name.IMAGE: DEPTH, Name.EPILOGUE_INPUT: DEPTH},
        accumulator=dma.Space.REGISTERS,  # It takes no room: the epilogue reads the image's tile.
    )


def lanes_of(kernel: Kernel) -> str:
    return str(maps.loops_in(kernel.output.axes)[-1])


def fitting_tiles(kernel: Kernel) -> list[Sizes]:
    """Tiles with all of the output's innermost axes and a part of the next. Rows are whole blocks.

    If none fits, it is a single block.
    """
    narrowest = min(x.itemsize for x in [kernel.image, *kernel.epilogue_inputs, kernel.output])
    lanes, *outer = maps.loops_in(kernel.output.axes)[::-1][:MAX_AXES]
    block, split = chip.BLOCK_BYTES // narrowest, ROW_BYTES // narrowest
    row = ceil_div(kernel.extent(lanes), block) * block

    def growing() -> Iterator[Sizes]:
        yield from ({lanes: size} for size in range(split, row, split))
        inner = {lanes: row}
        yield inner
        for loop in outer:
            yield from (inner | {loop: size} for size in range(2, kernel.extent(loop) + 1))
            inner = inner | {loop: kernel.extent(loop)}

    return list(takewhile(Room(kernel).holds, growing())) or [{lanes: block}]


class Room:
    """How much of the unified buffer a kernel takes, if none of its buffers share their place."""

    def __init__(self, kernel: Kernel) -> None:
        self.lanes, body = lanes_of(kernel), kernel.epilogue.body
        inputs = dict(zip(body.arguments, [kernel.image, *kernel.epilogue_inputs]))
        tiles = {argument: operand for argument, operand in inputs.items() if operand.axes}
        self.inputs = list(tiles.values())
        # The engine puts each element of a strided row in a block of its own. The vendor's compiler
        # then lays out every other buffer of the kernel in the same way.
        self.is_spread = any(operand.stride(self.lanes) > 1 for operand in self.inputs)
        # An input that is stored as it is needs no tile for the output, but `plan-l1` counts one.
        outputs = 1 if edit.yielded(body) in tiles else DEPTH
        whole = Schedule.of(body, tiles).temporaries + [kernel.output.element] * outputs
        self.bytes_per_element = sum(map(self.width, whole))

    def width(self, element: ir.Type) -> int:
        return chip.BLOCK_BYTES if self.is_spread else edit.element_bytes(element)

    def holds(self, tile: Sizes) -> bool:
        needed = self.bytes_per_element * prod(tile.values())
        needed += sum(self.of_input(operand, tile) for operand in self.inputs)
        return needed <= chip.UB_BYTES - RESERVED_BYTES

    def of_input(self, operand: Operand, tile: Sizes) -> int:
        elements, copied = prod(tile.values()), operand.elements(tile)
        width = self.width(operand.element)
        total = DEPTH * copied * (width if operand.has(self.lanes) else chip.BLOCK_BYTES)
        if copied < elements:  # the broadcast tile, and one for the vendor's compiler to get there
            total += 2 * elements * width
        if operand.padding.mode.is_backward:  # a box as it arrives, that in f32, and their sum
            wide = edit.accumulator_type(operand.element)
            total += copied * (width + 2 * self.width(wide) * (wide != operand.element))
        return total
