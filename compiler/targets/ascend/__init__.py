"""The vector cores of an Ascend 910B: L1 is the unified buffer, and the kernels are HIVM."""

from padc.targets.ascend import chip, tiling
from padc.targets.cpu import machine
from padc.targets.target import Offload, Target

TARGET = Target(
    choose_tiling=tiling.choose,
    l1_bytes=chip.UB_BYTES,
    l1_alignment=chip.BLOCK_BYTES,
    has_sides=False,
    lowering="lower-to-ascend",
    finishing=["emulate-hivm"],
    iree_flags=machine.iree_flags(),
    offload=Offload(selection="select-for-ascend", legalization=["legalize-for-ascend"]),
    cpu=machine.HOST,
    local_device=machine.describe,
)
