"""The front end for MLIR text and bytecode: linalg, `dma` ops, or the torch dialect."""

from collections.abc import Sequence
from typing import Any

from iree.compiler import ir

from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.errors import Error
from padc.frontends import entry, torch_dialect
from padc.frontends.program import Program, find, one_line, reporting
from padc.passes.support import edit

BYTECODE_MAGIC = b"ML\xefR"


class MlirSource:
    def __init__(self, contents: bytes, name: str) -> None:
        self.contents, self.name = contents, name

    def examples(self) -> None:
        return None

    def to_program(self, inputs: Sequence[Any] | None) -> Program:
        with reporting(dma.new_context()):
            module = self.parse()
            require_known_ops(module)
            dma.verify(module.operation)
            if find(module.operation, "torch."):
                torch_dialect.lower(module)
            main = entry.make_main(module)
            if inputs is not None:
                entry.specialise(module, main, inputs)
            return Program(module, entry.signature_of(main))

    def parse(self) -> ir.Module:
        source: str | bytes = self.contents
        if not self.contents.startswith(BYTECODE_MAGIC):
            source = self.contents.decode("utf-8-sig", errors="replace")
        # The parser takes no name for what it reads, and calls it "-".
        try:
            module = ir.Module.parse(source)
        except ir.MLIRError as error:
            place, _, message = one_line(error).partition(": ")
            line = place[1:] if place.startswith("-:") else ""
            raise Error(f"{self.name}{line}: {message}") from error
        for op in edit.find(module.operation, ir.OpView):
            at = op.location
            if isinstance(at, ir.FileLineColLoc) and at.filename == "-":
                op.operation.location = ir.Location.file(self.name, at.start_line, at.start_col)
        return module


def require_known_ops(module: ir.Module) -> None:
    """The context accepts any op, for the sake of `dma`. IREE would crash on the others."""
    for op in edit.find(module.operation, ir.OpView):
        name = op.operation.name
        if not name.startswith("dma.") and not module.context.is_registered_operation(name):
            raise IRError(op, "is unknown")
