"""What every front end produces, and the few tools they share."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

from iree.compiler import ir

from padc.dialects.diagnostics import source_line, subclassed
from padc.errors import Error
from padc.passes.support.constants import Weight
from padc.passes.support.kernel import TF32
from padc.runtime.signature import Signature


@dataclass(frozen=True)
class Program:
    """Linalg on tensors with a public `func.func @main`, and how the caller sees that function."""

    module: ir.Module
    signature: Signature
    # The kinds of kernel that the model's framework would let round f32 operands to TF32.
    tf32: tuple[str, ...] = ()
    # The constants that `module` has only by name, in the order of their numbers.
    weights: list[Weight] = field(default_factory=list)


def record_tf32(program: Program) -> None:
    if program.tf32:
        kinds = [ir.StringAttr.get(kind) for kind in program.tf32]
        program.module.operation.attributes[TF32] = ir.ArrayAttr.get(kinds)


def recorded_tf32(module: ir.Module) -> list[str]:
    attributes = module.operation.attributes
    return [kind.value for kind in attributes[TF32]] if TF32 in attributes else []


class UnvouchedOpWarning(UserWarning):
    """An op goes through IREE's lowering, whose numbers no test of padc's vouches for."""


def warn_unvouched(op: str, place: str) -> None:
    warnings.warn(
        f"{place}: padc has no tested lowering of {op}, and uses IREE's: check the results",
        UnvouchedOpWarning,
        stacklevel=2,
    )


@contextlib.contextmanager
def reporting(context: ir.Context) -> Iterator[ir.Context]:
    """Work in `context`, and raise the first of MLIR's errors as a one-line `Error`."""
    try:
        with context, ir.Location.unknown():
            yield context
    except ir.MLIRError as error:
        raise Error(one_line(error)) from error
    except RuntimeError as error:
        pass_on_interrupt(error)
        raise


def pass_on_interrupt(error: Exception) -> None:
    """The bindings turn whatever is raised during a walk, Ctrl-C too, into a `RuntimeError`."""
    text = str(error).rstrip(": \n")
    if text.startswith("Exception raised in callback") and text.endswith("KeyboardInterrupt"):
        raise KeyboardInterrupt from None


def one_line(error: ir.MLIRError) -> str:
    """The place and text of the first diagnostic, less any op that it quotes."""
    for first in error.error_diagnostics:
        message = first.message.partition("\n")[0].partition(": %")[0]
        return f"{source_line(subclassed(first.location))}: {message}"
    return f"<unknown>: {error.message}"


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turn whatever a framework or the user's code raises into a one-line `Error`."""
    try:
        yield
    except Error as error:
        error.args = (str(error).partition("\n\nWhile executing")[0],)  # fx appends its node.
        raise
    except Exception as error:
        pass_on_interrupt(error)
        first = str(error).strip().partition("\n")[0]
        first += "".join(f" ({note})" for note in getattr(error, "__notes__", [])[:1])
        raise Error(f"{what}: {type(error).__name__}: {first}") from error
