"""The limits of a Hopper GPU, and how a kernel divides a multiprocessor."""

from dataclasses import dataclass

from padc.runtime.cuda.driver import HOPPER_ISA

WARP = 32
WARPGROUP = 4 * WARP
QUAD = 4  # the threads that share a row of a tensor core's accumulator


@dataclass(frozen=True)
class Hopper:
    shared_bytes: int = 227 * 1024
    # After the tiles come the rings' barriers and the TMA descriptors that are being written.
    reserved_bytes: int = 1024
    # A swizzle repeats after so many bytes, and a buffer must start where it does.
    l1_alignment: int = 1024
    max_depth: int = 8
    # Two warpgroups compute and a third copies. They share their registers unevenly.
    computing_threads: int = 2 * WARPGROUP
    registers: int = 3 * 168  # for a thread of each
    tma_registers: int = 40
    gather_registers: int = 56
    register_gather_registers: int = 88  # if the cells pass through them
    # TMA's rules.
    tma_rank: int = 5
    tma_box: int = 256
    tma_step: int = 8
    tma_alignment: int = 16

    @property
    def l1_bytes(self) -> int:
        return self.shared_bytes - self.reserved_bytes


HOPPER = Hopper()

# IREE has no entry for sm_90, so a module names its own target.
DEVICE_TARGETS = f"""[#hal.device.target<"cuda", [#hal.executable.target<"cuda", "cuda-nvptx-fb", {{
  iree_codegen.target_info = #iree_gpu.target<
    arch = "{HOPPER_ISA.target}", features = "+ptx{HOPPER_ISA.version.replace(".", "")}", wgp = <
    compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8,
    subgroup = shuffle|arithmetic, dot = dp4xi8toi32, subgroup_size_choices = [32],
    max_workgroup_sizes = [1024, 1024, 1024], max_thread_count_per_workgroup = 1024,
    max_workgroup_memory_bytes = {HOPPER.shared_bytes},
    max_workgroup_counts = [2147483647, 65535, 65535]>>}}>]> : !hal.device]"""

# Without padc's kernels a module is compiled for the newest GPU that IREE knows; its PTX runs on.
IREE_FLAGS = ["--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80"]
