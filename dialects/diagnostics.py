"""Errors and remarks that point at a source line."""

from iree.compiler import ir

from padc.errors import Error


class IRError(Error):
    """Something is wrong with the op at `location`."""

    def __init__(self, op: ir.Operation | ir.OpView, message: str) -> None:
        self.location: ir.Location = op.location
        self.message = f"'{op.operation.name}' op {message}"
        super().__init__(f"{source_line(self.location)}: {self.message}")


def remark(op: ir.Operation | ir.OpView, message: str) -> None:
    """Say why `op` was left alone. It is heard where `Context.enable_remarks` takes "padc"."""
    op.location.emit_remark(ir.RemarkKind.MISSED, "declined", category="padc", message=message)


def source_line(location: ir.Location) -> str:
    """`file:line:column` of the first place in a file that `location` names."""
    if isinstance(location, ir.FileLineColLoc):
        return f"{location.filename}:{location.start_line}:{location.start_col}"
    if isinstance(location, ir.NameLoc):
        return source_line(location.child_loc)
    if isinstance(location, ir.CallSiteLoc):
        return source_line(location.callee)
    if isinstance(location, ir.FusedLoc) and location.locations:
        return source_line(location.locations[0])
    return "<unknown>"
