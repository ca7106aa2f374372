"""The step that asks a target's cost model."""

from collections.abc import Iterator
from dataclasses import replace

from iree.compiler import ir
from iree.compiler.dialects import func

from padc import targets
from padc.passes.support.kernel import KERNEL, TF32, TILING, Kernel, kernels
from padc.passes.support.tiling import from_attribute


def choose_tiles(module: ir.Operation, *, target: str = "cpu") -> None:
    """Record on each kernel, as `padc.tiling`, the tiling that the target's cost model picks.

    A kernel that has one already keeps it.
    """
    choose = targets.of(module, target).choose_tiling
    for function, kernel in untiled(module):
        function.attributes[TILING] = choose(kernel).attribute()


def untiled(module: ir.Operation) -> Iterator[tuple[func.FuncOp, Kernel]]:
    """The kernels that have no tiling yet."""
    tf32 = from_attribute(module.attributes[TF32]) if TF32 in module.attributes else ()
    for function in kernels(module, bufferized=False):
        if TILING not in function.attributes:
            may_round = function.attributes[KERNEL].value in tf32
            yield function, replace(Kernel.read(function), tf32=may_round)
