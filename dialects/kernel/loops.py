"""The loops of a kernel, and the role that each has in its implicit GEMM."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from iree.compiler import ir


class Role(StrEnum):
    """A kernel's loops are in this order."""

    STEP = "step"  # time: the one loop whose trips run in order, and carry states
    PIXEL = "pixel"  # GEMM's M: the batch and the output's spatial axes
    PHASE = "phase"  # of an upsampled axis: each has its own filter, and may shift the image
    GROUP = "group"  # GEMM's batch: each group has its own channels and filters
    GATE = "gate"  # more of GEMM's N, of which the epilogue takes each trip as an operand
    FEATURE = "feature"  # GEMM's N: the output channels
    TAP = "tap"  # GEMM's K: the filter's spatial axes
    CHANNEL = "channel"  # GEMM's K: the input channels

    @staticmethod
    def of(loop: str) -> "Role":
        """The role of the loop with that name."""
        return BY_LETTER[loop[0]]

    @property
    def is_reduction(self) -> bool:
        return self in (Role.TAP, Role.CHANNEL)

    def has(self, loop: str) -> bool:
        return BY_LETTER[loop[0]] is self

    def among(self, loops: Iterable[str]) -> list[str]:
        return list(filter(self.has, loops))


# Tilings and stages refer to a loop by its name, which starts with this letter. Pixels, phases and
# taps are numbered, and so are the gates and channels of each product after the first.
BY_LETTER = dict(zip("tpsgqkrc", Role))
LOOP_NAME = r"[psr]\d+|[qc]\d*|[tgk]"
STEP = "t"


@dataclass(frozen=True)
class Loop:
    """As an attribute it reads `#kernel.loop<p0 : pixel, 56>`, with `?` for a symbolic extent."""

    name: str
    role: Role
    extent: int | None  # None for a symbol

    def attribute(self) -> ir.Attribute:
        return ir.Attribute.parse(f"#kernel.loop<{self.name} : {self.role}, {self.extent or '?'}>")

    @staticmethod
    def read(attribute: ir.Attribute) -> "Loop | None":
        roles = "|".join(Role)
        pattern = rf"#kernel\.loop<({LOOP_NAME}) *: *({roles}), *(?:([1-9]\d*)|\?)>"
        found = re.fullmatch(pattern, str(attribute))
        return found and Loop(found[1], Role(found[2]), int(found[3]) if found[3] else None)
