"""A Snitch cluster beside the host: L1 is its scratchpad, and its DMA core copies."""

from padc.runtime.snitch.hardware import DMA_BYTES, PLAN_BYTES
from padc.targets.cpu import machine
from padc.targets.snitch import link, tiling
from padc.targets.target import Offload, Target

TARGET = Target(
    choose_tiling=tiling.choose,
    l1_bytes=PLAN_BYTES,
    l1_alignment=DMA_BYTES,
    has_sides=False,
    pipelines_copies=True,
    lowering="lower-to-snitch",
    iree_flags=machine.iree_flags(),
    offload=Offload(selection="select-for-snitch", link=link.link),
    cpu=machine.HOST,
    local_device=machine.describe,
)
