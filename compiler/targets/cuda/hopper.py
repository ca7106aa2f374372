"""The limits of a Hopper GPU, and how a kernel divides a multiprocessor."""

from dataclasses import dataclass

from padc.runtime.cuda.driver import Isa
from padc.targets.gpu.machine import Costs, Gpu

WARP = 32
WARPGROUP = 4 * WARP
QUAD = 4  # the threads that share a row of a tensor core's accumulator
SHARED_BYTES = 227 * 1024
# After the tiles come the rings' barriers and the TMA descriptors that are being written.
RESERVED_BYTES = 1024


@dataclass(frozen=True)
class Hopper(Gpu):
    # The registers of three threads, one of each warpgroup. They are shared out unevenly, and the
    # producer's depend on how it copies: by TMA, by `cp.async`, or through its registers.
    registers: int = 3 * 168
    tma_registers: int = 40
    gather_registers: int = 56
    register_gather_registers: int = 88
    # TMA's rules, besides `engine_box`.
    tma_rank: int = 5
    tma_step: int = 8
    tma_alignment: int = 16


HOPPER = Hopper(
    multiprocessors=132,  # of an H100 SXM and an H200
    warp=WARP,
    schedulers=4,
    resident_threads=2048,
    # Two warpgroups are the consumers. A third is the producer, whose first warp drives TMA.
    computing_threads=2 * WARPGROUP,
    gather_threads=WARPGROUP - WARP,
    accumulator_registers=128,
    vector_bytes=16,
    line_bytes=128,
    l1_bytes=SHARED_BYTES - RESERVED_BYTES,
    l1_alignment=1024,  # A swizzle repeats after so many bytes, and a buffer must start there.
    max_depth=8,
    async_copy_bytes=(16, 8, 4),
    engine_box=256,
    skips_padding=True,
    has_teams=True,
    l2_bytes=50 << 20,
    # These are fitted to times on an H200, so they are not all the hardware's own.
    costs=Costs(
        l2_bytes_per_cycle=56,
        memory_bytes_per_cycle=1600,
        copy_latency=600,
        shortest_product=400,
        per_product=40,
        per_tile=300,
        gather_address=280,
        gather_row=60,
        gather_element=8,
        gather_batch=700,
        per_page=24,
    ),
)


def device_targets(isa: Isa) -> str:
    """IREE has no entry for sm_90, so a module names its own target."""
    return f"""[#hal.device.target<"cuda", [#hal.executable.target<"cuda", "cuda-nvptx-fb", {{
  iree_codegen.target_info = #iree_gpu.target<
    arch = "{isa.target}", features = "+ptx{isa.version.replace(".", "")}", wgp = <
    compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8,
    subgroup = shuffle|arithmetic, dot = dp4xi8toi32, subgroup_size_choices = [32],
    max_workgroup_sizes = [1024, 1024, 1024], max_thread_count_per_workgroup = 1024,
    max_workgroup_memory_bytes = {SHARED_BYTES},
    max_workgroup_counts = [2147483647, 65535, 65535]>>}}>]> : !hal.device]"""


# Without padc's kernels a module is compiled for the newest GPU that IREE knows; its PTX runs on.
IREE_FLAGS = ["--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80"]
