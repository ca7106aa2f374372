"""Lowering the recurrences alone, so that their code can be read before that of other kernels."""

from collections.abc import Iterator
from contextlib import contextmanager

from iree.compiler import ir
from iree.compiler.dialects import func

from padc import targets
from padc.errors import Error
from padc.passes.recurrences.recurrence import RECURRENCE
from padc.passes.support import edit
from padc.passes.support.kernel import KERNEL

# What a recurrence needs before its target's lowering. Each skips a kernel that has had it.
STEPS = (
    *("choose-tiles", "tile-for-l1", "pack-constants", "promote-pads-to-l1"),
    *("bufferize", "assign-ring-slots", "plan-l1"),
)


def lower_recurrences(module: ir.Operation, *, target: str = "cpu") -> None:
    """Take each recurrence through the steps that are left to it, and leave the other kernels."""
    from padc import pipeline  # It lists this pass.

    kernels = [op for op in edit.find(module, func.FuncOp) if KERNEL in op.attributes]
    found = [op for op in kernels if op.attributes[KERNEL] == ir.StringAttr.get(RECURRENCE)]
    record, recipe = targets.get(target), pipeline.recipe(target)
    if not found:
        return
    if record.recurrences is None:
        raise Error(f"the target {target} has no kernel for a recurrence")
    if record.recurrences.lower:
        return record.recurrences.lower(module)
    with unmarked([op for op in kernels if op not in found]):
        for step in (*STEPS, record.lowering):
            # Run on the module, this step would take the host's pads too.
            for root in found if step == "promote-pads-to-l1" else [module]:
                pipeline.PASSES[step](root.operation, **recipe[step])


@contextmanager
def unmarked(kernels: list[func.FuncOp]) -> Iterator[None]:
    """Hide `kernels` from the passes."""
    kinds = [kernel.attributes[KERNEL] for kernel in kernels]
    for kernel in kernels:
        del kernel.attributes[KERNEL]
    try:
        yield
    finally:
        for kernel, kind in zip(kernels, kinds):
            kernel.attributes[KERNEL] = kind
