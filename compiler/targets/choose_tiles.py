"""The step that asks a target's cost model."""

from iree.compiler import ir

from padc import targets
from padc.passes.support.kernel import TILING, Kernel, kernels


def choose_tiles(module: ir.Operation, *, target: str = "cpu") -> None:
    """Record on each kernel, as `padc.tiling`, the tiling that the target's cost model picks.

    A kernel that has one already keeps it.
    """
    choose = targets.get(target).choose_tiling
    for function in kernels(module, bufferized=False):
        if TILING not in function.attributes:
            function.attributes[TILING] = choose(Kernel.read(function)).attribute()
