"""What every front end produces, and the few tools they share."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.passmanager import PassManager

from padc.dialects.diagnostics import source_line
from padc.errors import Error
from padc.runtime.signature import Signature


@dataclass(frozen=True)
class Program:
    """Linalg on tensors with a public `func.func @main`, and how the caller sees that function."""

    module: ir.Module
    signature: Signature


@contextlib.contextmanager
def reporting(context: ir.Context) -> Iterator[ir.Context]:
    """Work in `context`, and raise the first of MLIR's errors as a one-line `Error`."""
    try:
        with context, ir.Location.unknown():
            yield context
    except ir.MLIRError as error:
        first = next(iter(error.error_diagnostics), None)
        if first is None:
            raise Error(error.message) from error
        message = first.message.partition("\n")[0]
        raise Error(f"{source_line(first.location)}: {message}") from error


def run_passes(module: ir.Module, pipeline: str) -> None:
    PassManager.parse(f"builtin.module({pipeline})", module.context).run(module.operation)


def find(root: ir.Operation | ir.OpView, *prefixes: str) -> list[ir.OpView]:
    """The ops in `root` whose names start with one of `prefixes`, in program order."""
    found = []

    def collect(op: ir.Operation) -> ir.WalkResult:
        if op.name.startswith(prefixes):
            found.append(op.opview)
        return ir.WalkResult.ADVANCE

    root.operation.walk(collect, ir.WalkOrder.PRE_ORDER)
    return found
