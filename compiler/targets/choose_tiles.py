"""The step that asks a target's cost model."""

from dataclasses import replace

from iree.compiler import ir

from padc import targets
from padc.passes.support.kernel import KERNEL, TILING, Kernel, kernels
from padc.passes.support.tiling import from_attribute

TF32 = "padc.tf32"  # on a module: the kinds of kernel that may multiply f32 as TF32


def choose_tiles(module: ir.Operation, *, target: str = "cpu") -> None:
    """Record on each kernel, as `padc.tiling`, the tiling that the target's cost model picks.

    A kernel that has one already keeps it.
    """
    choose = targets.get(target).choose_tiling
    tf32 = from_attribute(module.attributes[TF32]) if TF32 in module.attributes else ()
    for function in kernels(module, bufferized=False):
        if TILING not in function.attributes:
            kernel = replace(Kernel.read(function), tf32=function.attributes[KERNEL].value in tf32)
            function.attributes[TILING] = choose(kernel).attribute()
