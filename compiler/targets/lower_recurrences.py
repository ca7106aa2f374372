"""The step that hands each recurrence to its target."""

from iree.compiler import ir

from padc import targets
from padc.errors import Error
from padc.passes.recurrences.recurrence import recurrences


def lower_recurrences(module: ir.Operation, *, target: str = "cpu") -> None:
    """Lower each recurrence to an executable that holds its loop, and pack its weights."""
    support = targets.get(target).recurrences
    if not recurrences(module):
        return
    if support is None:
        raise Error(f"the target {target} has no kernel for a recurrence")
    support.lower(module)
