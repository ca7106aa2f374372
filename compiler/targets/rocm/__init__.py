"""AMD's CDNA GPUs (gfx942 and gfx950): L1 is the local data share, or LDS."""

from functools import partial

from padc.passes.fusion.policy import FusionPolicy
from padc.targets.rocm import cdna, tiling
from padc.targets.target import HOST, PhaseOptions, Target


def for_processor(name: str) -> Target:
    chip = cdna.chip(name)
    return Target(
        choose_tiling=partial(tiling.choose, chip),
        l1_bytes=chip.l1_bytes,
        l1_alignment=chip.l1_alignment,
        has_sides=False,
        lowering="lower-to-rocm",
        iree_flags=["--iree-hal-target-device=hip", f"--iree-rocm-target={chip.name}"],
        fusion=FusionPolicy(min_elements=1 << 16, reduction_threads=1 << 16, channels_per_copy=256),
        phases=PhaseOptions(least_cells=1 << 20, least_saved=1500),
        expansions=["skip-padding"],
        pipelines_copies=True,
    )


TARGET = for_processor(HOST)
