"""padc-opt with small Python passes, which test the driver apart from padc's own."""

import sys

from iree.compiler import ir

from padc import Error, pipeline
from padc.dialects import diagnostics
from padc.tools import opt


def mark(op: ir.Operation, *, tag: str = "", times: int | None = None, loud: bool = False) -> None:
    """Record the options on the op.

    Only the first line is help.
    """
    op.attributes["test.mark"] = ir.StringAttr.get(f"{tag} {times} {loud}")


def decline(op: ir.Operation, *, some_reason: str) -> None:
    """Emit a remark."""
    diagnostics.remark(op, f"left alone: {some_reason}")


def refuse(op: ir.Operation) -> None:
    """Raise an error that has a location."""
    raise diagnostics.IRError(op, "is refused")


def give_up(op: ir.Operation) -> None:
    """Raise an error that has no location."""
    raise Error("gave up")


def drop_terminator(op: ir.Operation) -> None:
    """Leave a function that does not verify."""
    op.regions[0].blocks[0].operations[-1].erase()


for function in (mark, decline, refuse, give_up, drop_terminator):
    pipeline.PASSES["test-" + function.__name__.replace("_", "-")] = function
sys.exit(opt.main())
