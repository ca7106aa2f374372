"""Diagnostics as plain records, and MLIR's way of printing them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from iree.compiler import ir

from padc.dialects.diagnostics import subclassed
from padc.frontends.mlir import UNNAMED


@dataclass(frozen=True)
class Place:
    file: str
    line: int
    column: int


@dataclass(frozen=True)
class Message:
    severity: str  # error, warning, remark or note
    place: Place | None
    text: str


@dataclass(frozen=True)
class Source:
    """The input that messages point into. Bytecode has no lines."""

    name: str
    lines: Sequence[str]

    def place_of(self, location: ir.Location) -> Place | None:
        """The first place in a file that `location` names."""
        if isinstance(location, ir.FileLineColLoc):
            file = self.name if location.filename == UNNAMED else location.filename
            return Place(file, location.start_line, location.start_col)
        if isinstance(location, ir.NameLoc):
            return self.place_of(location.child_loc)
        if isinstance(location, ir.CallSiteLoc):
            return self.place_of(location.callee)
        if isinstance(location, ir.FusedLoc):
            return next(filter(None, map(self.place_of, location.locations)), None)
        return None

    def messages_of(self, diagnostic: ir.Diagnostic | ir.DiagnosticInfo) -> Iterator[Message]:
        """A diagnostic and its notes, less the dump of the op that the source line stands for."""
        place = self.place_of(subclassed(diagnostic.location))
        if not diagnostic.message.startswith("see current operation:"):
            yield Message(diagnostic.severity.name.lower(), place, diagnostic.message)
        for note in diagnostic.notes:
            yield from self.messages_of(note)

    def render(self, message: Message) -> str:
        """`file:line:column: severity: text`, then the source line and a caret."""
        place = message.place or Place("<unknown>", 0, 0)
        heading = f"{place.file}:{place.line}:{place.column}: {message.severity}: {message.text}"
        if place.file != self.name or not 0 < place.line <= len(self.lines):
            return heading
        line = self.lines[place.line - 1]
        before = line.encode()[: max(place.column - 1, 0)].decode(errors="ignore")
        return f"{heading}\n{line.expandtabs()}\n{' ' * len(before.expandtabs())}^"
