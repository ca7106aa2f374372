"""Errors and remarks that point at a source line."""

from collections.abc import Callable

from iree.compiler import ir

from padc.errors import Error


class IRError(Error):
    """Something is wrong with the op at `location`."""

    def __init__(self, op: ir.Operation | ir.OpView, message: str) -> None:
        self.location: ir.Location = op.location
        self.message = f"'{op.operation.name}' op {message}"
        super().__init__(f"{source_line(self.location)}: {self.message}")


def remark(op: ir.Operation | ir.OpView, message: str) -> None:
    """Say why `op` was left alone. It is heard where a context has a listener."""
    op.location.emit_remark(ir.RemarkKind.MISSED, "declined", category="padc", message=message)


def listen_to_remarks(context: ir.Context, listener: Callable[[ir.Location, str], None]) -> None:
    """The context must have no threads, like those of `dma.new_context`."""

    def on_remark(found: ir.Remark) -> None:
        listener(subclassed(found.location), dict(found.args)["Remark"])

    context.enable_remarks(all_filter="padc", callback=on_remark)


def subclassed(location: ir.Location) -> ir.Location:
    """The location of a diagnostic or a remark lacks its subclass until it is rebuilt."""
    return ir.Location.from_attr(location.attr, location.context)


def source_line(location: ir.Location) -> str:
    """`file:line:column` of the first place in a file that `location` names."""
    if isinstance(location, ir.FileLineColLoc):
        return f"{location.filename}:{location.start_line}:{location.start_col}"
    if isinstance(location, ir.NameLoc):
        is_only_named = location.child_loc == ir.Location.unknown(location.context)
        return location.name_str if is_only_named else source_line(location.child_loc)
    if isinstance(location, ir.CallSiteLoc):
        return source_line(location.callee)
    if isinstance(location, ir.FusedLoc) and location.locations:
        return source_line(location.locations[0])
    return "<unknown>"
