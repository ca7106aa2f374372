"""The front end for MLIR text and bytecode: linalg, `dma` ops, or the torch dialect."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from iree.compiler import ir

from padc.dialects import dma
from padc.dialects.base import PREFIXES
from padc.dialects.diagnostics import IRError
from padc.errors import Error
from padc.frontends import limits, open_sizes
from padc.frontends.mlir import entry, torch_dialect
from padc.frontends.primitives.tensor import Tensor
from padc.frontends.program import Program, one_line, reporting
from padc.frontends.safety import input_checks, sizes
from padc.passes.support import constants, edit

BYTECODE_MAGIC = b"ML\xefR"
UNNAMED = "-"  # what MLIR calls text that was parsed from memory


class MlirSource:
    dynamic_shapes: Any = None

    def __init__(self, contents: bytes, name: str) -> None:
        self.contents, self.name = contents, name

    def examples(self) -> None:
        return None

    def to_program(self, inputs: Sequence[Any] | None) -> Program:
        with reporting(dma.new_context()):
            module = self.parse()
            require_known_ops(module)
            constants.require_inside(module.operation)
            dma.verify(module.operation)
            if edit.find_named(module.operation, "torch."):
                torch_dialect.warn_of_unvouched(module)
                torch_dialect.lower(module)
            main = entry.make_main(module)
            values, axes = entry.fixed_inputs(entry.signature_of(main), inputs, self.dynamic_shapes)
            if inputs is not None:
                entry.specialise(module, main, values)
                open_sizes.record_likely_shapes(main, values, list(map(np.shape, inputs)))
            with ir.InsertionPoint.at_block_begin(main.entry_block):
                opened = {number: Tensor.of(main.arguments[number]).shape for number, _ in axes}
                open_sizes.constrain([opened.get(n, ()) for n in range(len(values))], axes, ())
            signature = input_checks.recorded(main, entry.signature_of(main))
            sizes.add_checks(module)
            return Program(module, signature)

    def parse(self) -> ir.Module:
        try:
            module = ir.Module.parse(decode(self.contents, self.name))
        except ir.MLIRError as error:
            place, _, message = one_line(error).partition(": ")
            line = place.removeprefix(UNNAMED) if place.startswith(f"{UNNAMED}:") else ""
            raise Error(f"{self.name}{line}: {message}") from error
        name_locations(module.operation, self.name)
        return module


def decode(contents: bytes, name: str) -> str | bytes:
    """What MLIR's parser can be given of a file: its bytecode, or its text."""
    if contents.startswith(BYTECODE_MAGIC):
        return contents
    try:
        text = io.TextIOWrapper(io.BytesIO(contents), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise Error(f"{name} is neither MLIR bytecode nor UTF-8 text") from None
    limits.require_shallow(text, name)
    return text


def name_locations(module: ir.Operation, name: str) -> None:
    """Put the input's name in the parser's locations, since `Module.parse` takes none."""

    def named(location: ir.Location) -> ir.Location:
        if isinstance(location, ir.FileLineColLoc) and location.filename == UNNAMED:
            return ir.Location.file(name, location.start_line, location.start_col)
        return location

    for op in edit.find(module, ir.OpView):
        op.operation.location = named(op.location)
        for region in op.regions:
            for block in region:
                for argument in block.arguments:
                    argument.set_location(named(argument.location))


def require_known_ops(module: ir.Module) -> None:
    """The context accepts any op, for the sake of padc's. IREE would crash on the others."""
    for op in edit.find(module.operation, ir.OpView):
        name = op.operation.name
        if not name.startswith(PREFIXES) and not module.context.is_registered_operation(name):
            raise IRError(op, "is unknown")
