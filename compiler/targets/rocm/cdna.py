"""The sizes of each CDNA chip, and how a kernel divides a compute unit."""

from dataclasses import dataclass, replace

from padc.errors import Error
from padc.targets.gpu.machine import Costs, Gpu
from padc.targets.target import HOST

WAVE = 64
WAVES = 8  # of a workgroup: two on each SIMD, so that one multiplies while the other waits
THREADS = WAVES * WAVE
SIMDS = 4  # of a compute unit. Each has a matrix core.
CHUNK = 16  # the bytes of a thread's widest load


@dataclass(frozen=True, kw_only=True)
class Cdna(Gpu):
    name: str
    lds_bytes_per_cycle: int
    # Whether a buffer load can write 16 bytes a thread to LDS, through no register.
    has_direct_loads: bool
    # The most terms that one 16x16 MFMA adds up, for each element type that it takes.
    mfma_depths: tuple[tuple[str, int], ...]


# An MI300X. The sizes and the rates of memory are published. The other costs are instruction
# counts and a guess at a latency, which no measurement has checked.
GFX942 = Cdna(
    name="gfx942",
    multiprocessors=304,
    warp=WAVE,
    schedulers=1,  # Each SIMD takes four cycles over a wave.
    resident_threads=2048,
    computing_threads=THREADS,
    gather_threads=THREADS,
    accumulator_registers=128,  # of the 256 that each of two waves on a SIMD may have
    vector_bytes=CHUNK,
    line_bytes=128,
    l1_bytes=64 * 1024,
    l1_alignment=WAVE * CHUNK,  # what one wave loads at once, and a multiple of a swizzle's period
    max_depth=2,
    async_copy_bytes=(16, 8, 4),
    lds_bytes_per_cycle=128,
    has_direct_loads=False,
    mfma_depths=(("f16", 16), ("bf16", 16), ("f32", 4)),  # Its fp8 formats are not torch's.
    costs=Costs(
        l2_bytes_per_cycle=64,
        memory_bytes_per_cycle=5300 / 2.1,  # GB/s over GHz
        copy_latency=700,
        shortest_product=100,
        per_product=100,
        per_tile=300,
        gather_address=100,
        gather_row=40,
        gather_element=24,
        gather_batch=700,
    ),
)

# An MI355X.
GFX950 = replace(
    GFX942,
    name="gfx950",
    multiprocessors=256,
    l1_bytes=160 * 1024,
    lds_bytes_per_cycle=256,
    has_direct_loads=True,
    mfma_depths=(("f16", 32), ("bf16", 32), ("f32", 4), ("f8E4M3FN", 32), ("f8E5M2", 32)),
    costs=replace(GFX942.costs, memory_bytes_per_cycle=8000 / 2.4),
)

CHIPS = {each.name: each for each in (GFX942, GFX950)}


def chip(name: str) -> Cdna:
    """The chip that LLVM calls `name`. With no processor chosen, it is gfx942."""
    if name != HOST and name not in CHIPS:
        raise Error(f"unknown processor {name!r} for rocm: choose from {', '.join(CHIPS)}")
    return CHIPS.get(name, GFX942)
