"""What a target supplies to the shared pipeline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from padc.passes.support.kernel import Kernel, Tiling


@dataclass(frozen=True)
class Target:
    # The cost model.
    choose_tiling: Callable[[Kernel], Tiling]
    # The most that a kernel may take of L1, and what each buffer there is aligned to.
    l1_bytes: int
    l1_alignment: int
    # Whether copying and computing run on different hardware.
    has_sides: bool
    # The name of its last pass.
    lowering: str
    # The flags that select it in IREE.
    iree_flags: Sequence[str]
