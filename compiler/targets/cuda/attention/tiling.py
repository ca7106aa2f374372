"""The tiles of an attention: as many keys at a time as registers and shared memory hold."""

from collections.abc import Iterator

from padc.dialects import dma
from padc.dialects.kernel import AttentionOp
from padc.dialects.kernel.attention import CHANNEL, FEATURE, KEY, QUERY, Strided
from padc.passes.memory.expand_attention import KEY_TILES, QUERY_TILES, VALUES, AttentionTile
from padc.passes.support import edit, shapes
from padc.passes.support.kernel import Name, ceil_div
from padc.passes.support.tiling import Tiling
from padc.targets.cuda import local_gpu, wgmma
from padc.targets.cuda.hopper import HOPPER
from padc.targets.search import divisors, even_split, round_up

PRODUCT = "attention"
ITEMSIZE = 2
WIDTHS = 64, 32, 16  # of a chunk, which is a row of a swizzle
KEY_STEP = wgmma.DEPTH_BYTES // ITEMSIZE
MOST_KEYS, MOST_COLUMNS = 176, 256
MOST_SLOTS = 4  # of a ring whose slots are whole blocks of keys


def choose(op: AttentionOp) -> Tiling:
    tile, depth = next((tile, depth) for tile in tiles(op) if (depth := rings(op, tile)))
    return Tiling(
        tile.sizes,
        "c",
        product=PRODUCT,
        workers=local_gpu.multiprocessors(),
        depth=depth,
        in_place=(Name.EPILOGUE_INPUT, Name.OUTPUT),
        accumulator=dma.Space.REGISTERS,
    )


def likely_extents(op: AttentionOp) -> list[int]:
    return [shapes.likely(shapes.read(extent)) for extent in op.extents]


def chunk_width(extent: int) -> int:
    """One chunk may reach past a narrow head. Those of a wider head divide it."""
    if extent <= WIDTHS[0]:
        return min(width for width in WIDTHS if width >= extent)
    return max(width for width in WIDTHS if round_up(extent, WIDTHS[-1]) % width == 0)


def tiles(op: AttentionOp) -> Iterator[AttentionTile]:
    """Those that fit the registers, the best first."""
    extents, queries = likely_extents(op), wgmma.ROWS * wgmma.WARPGROUPS
    channels, features = chunk_width(extents[CHANNEL]), chunk_width(extents[FEATURE])
    columns = even_split(extents[FEATURE], MOST_COLUMNS, features)
    # For each key, a thread holds half an element of each product, of the weights and of an input.
    per_key = (4 * op.pair_count + ITEMSIZE + sum(map(held_bytes, op.region_inputs))) / 8
    most_keys = min(int((wgmma.HELD_REGISTERS - columns // 2) / per_key), MOST_KEYS)
    for most in range(max(most_keys, KEY_STEP), KEY_STEP - 1, -KEY_STEP):
        keys = even_split(extents[KEY], most, KEY_STEP)
        for chunks in reversed(divisors(ceil_div(extents[CHANNEL], channels))):
            yield AttentionTile(queries, keys, channels, chunks, features, columns // features)


def held_bytes(x: Strided) -> float:
    """Of an input of the scores, for each score. A thread's two queries may share an element."""
    by_query, by_key = [bool(shapes.read(x.strides[loop])) for loop in (QUERY, KEY)]
    itemsize = max(edit.element_bytes(x.value.type.element_type), 2)
    return itemsize * by_key / (1 if by_query else 2)


def rings(op: AttentionOp, tile: AttentionTile) -> dict[str, int] | None:
    """The depth of each ring, or None if the keys and the values cannot have two slots each."""
    chunks = ceil_div(likely_extents(op)[CHANNEL], tile.channels)
    queries, keys = QUERY_TILES[: op.pair_count], KEY_TILES[: op.pair_count]
    values = [VALUES] if op.pair_count == 1 else []
    elements = {
        **dict.fromkeys(queries, tile.queries * chunks * tile.channels),
        **dict.fromkeys(keys, tile.keys * tile.key_chunks * tile.channels),
        **dict.fromkeys(values, tile.keys * tile.value_chunks * tile.features),
    }
    sizes = {name: round_up(n * ITEMSIZE, HOPPER.l1_alignment) for name, n in elements.items()}
    is_in_parts = tile.key_chunks < chunks
    if is_in_parts and not values:
        return None
    depth = dict.fromkeys(sizes, 2) | dict.fromkeys(queries, 1)
    depth |= dict.fromkeys(keys, 4 if is_in_parts else 2)
    free = HOPPER.l1_bytes - sum(sizes[name] * depth[name] for name in sizes)
    is_short = likely_extents(op)[KEY] <= 2 * tile.keys  # The next queries are then needed soon.
    most = dict.fromkeys(sizes, MOST_SLOTS) | dict.fromkeys(queries, MOST_SLOTS if is_short else 2)
    most |= dict.fromkeys(keys, HOPPER.max_depth if is_in_parts else MOST_SLOTS)
    for name in list(sizes) * HOPPER.max_depth:
        if depth[name] < most[name] and sizes[name] <= free:
            depth[name], free = depth[name] + 1, free - sizes[name]
    return depth if free >= 0 else None
