"""NVIDIA's Hopper GPUs (sm_90a): L1 is shared memory."""

from padc.passes.fusion.policy import FusionPolicy
from padc.targets.cuda import device, local_gpu, tiling, wgmma
from padc.targets.cuda.attention import tiling as attention_tiling
from padc.targets.cuda.hopper import HOPPER, IREE_FLAGS
from padc.targets.target import DotProducts, EdgeOptions, PhaseOptions, Recurrences, Sharing, Target

TARGET = Target(
    choose_tiling=tiling.choose,
    l1_bytes=HOPPER.l1_bytes,
    l1_alignment=HOPPER.l1_alignment,
    has_sides=True,
    lowering="lower-to-cuda",
    iree_flags=IREE_FLAGS,
    candidates=tiling.tunable,
    attention_tiling=attention_tiling.choose,
    recurrences=Recurrences(f64=False, step_rows=8),
    fusion=FusionPolicy(
        min_elements=1 << 16,
        reduction_threads=1 << 16,
        reduction_team=32,
        channels_per_copy=256,
        prologue_inputs=4,
        filters_as_they_lie=True,
        second_results=True,
        lookups=True,
        open_lookups=True,
        moments=True,
        open_sizes=True,
        open_taps=True,
        slices=True,
        thin_pads=True,
        attention_channels=512,
        row_elements=1 << 14,
    ),
    phases=PhaseOptions(least_cells=1 << 20, least_saved=1500, open_sizes=True),
    has_phase_loops=True,
    # Shorter sums do not hide the epilogue's loads of the edges.
    edges=EdgeOptions(least_elements=1 << 25, least_terms=2048),
    sharing=lambda: Sharing(local_gpu.multiprocessors(), wgmma.MOST_ACCUMULATORS),
    expansions=["skip-padding"],
    after_translation=device.align_shared_memory,
    local_device=lambda: f"{local_gpu.multiprocessors()} multiprocessors",
    environment=lambda: {local_gpu.VARIABLE: str(local_gpu.multiprocessors())},
    has_tf32=True,
    dot_products=DotProducts,
    object_suffix=".ptx",
)
