"""The front end for MLIR text and bytecode: linalg, `dma` ops, or the torch dialect."""

from collections.abc import Sequence
from typing import Any

from iree.compiler import ir

from padc.dialects import dma
from padc.frontends import entry, torch_dialect
from padc.frontends.program import Program, find, reporting

BYTECODE_MAGIC = b"ML\xefR"


class MlirSource:
    def __init__(self, contents: bytes, name: str) -> None:
        self.contents, self.name = contents, name

    def examples(self) -> None:
        return None

    def to_program(self, inputs: Sequence[Any] | None) -> Program:
        with reporting(dma.new_context()):
            module = self.parse()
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
        return ir.Module.parse(source)
