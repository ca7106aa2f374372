"""The epilogue on the GPU: from each thread's registers straight to main memory."""

from iree.compiler import ir

from padc.passes.support import edit, index, maps
from padc.passes.support.index import Int
from padc.targets import blocks
from padc.targets.blocks import Generic
from padc.targets.cuda.products import Product

Loaded = dict[int, list[ir.Value]]  # by operand, a vector for each piece of the sums


def load_early(epilogue: Generic, sums: Product) -> Loaded:
    """Start loading residuals, so that they arrive while the tile is multiplied."""
    pieces, room, loaded = sums.pieces(), sums.spare_bytes(), {}
    for number, side in enumerate(epilogue.inputs):
        if side and set(maps.loops_in(side.axes)) == set(epilogue.op.loops):
            room -= sum(piece.width for piece in pieces) * edit.element_bytes(side.memory.element)
            if room >= 0:
                loaded[number] = [side.load(p.at, p.loop, p.width) for p in pieces]
    return loaded


def finish(epilogue: Generic, sums: Product, early: Loaded) -> None:
    shared: dict[tuple[int | Int, ...], ir.Value] = {}  # A bias serves many pieces.
    for count, (piece, values) in enumerate(zip(sums.pieces(), sums.values())):
        sides = []
        for number, side in enumerate(epilogue.inputs):
            if number in early:
                sides.append(early[number][count])
            elif side:
                key = number, *(piece.at.get(loop, Int()) for loop in maps.loops_in(side.axes))
                if key not in shared:
                    shared[key] = side.load(piece.at, piece.loop, piece.width)
                sides.append(shared[key])
        with index.when(piece.wanted):
            blocks.finish(epilogue, values, sides, piece.at, piece.loop, piece.width)
