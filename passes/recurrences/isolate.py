"""Running the kernel passes on a module's recurrences alone."""

from collections.abc import Iterator
from contextlib import contextmanager

from iree.compiler import ir
from iree.compiler.dialects import func

from padc.passes.recurrences.recurrence import RECURRENCE
from padc.passes.support import edit
from padc.passes.support.kernel import KERNEL


@contextmanager
def only_recurrences(module: ir.Operation) -> Iterator[list[func.FuncOp]]:
    """Give the recurrences of `module`. Meanwhile its other kernels are not marked as kernels."""
    functions = edit.find(module, func.FuncOp)
    kernels = [(op, op.attributes[KERNEL]) for op in functions if KERNEL in op.attributes]
    recurrence = ir.StringAttr.get(RECURRENCE)
    others = [(kernel, kind) for kernel, kind in kernels if kind != recurrence]
    for kernel, _ in others:
        del kernel.attributes[KERNEL]
    try:
        yield [kernel for kernel, kind in kernels if kind == recurrence]
    finally:
        for kernel, kind in others:
            kernel.attributes[KERNEL] = kind
