"""The dialect, its types and its memory spaces."""

from collections.abc import Sequence
from enum import StrEnum

from iree.compiler import ir
from iree.compiler.dialects._ods_common import _cext


class Space(StrEnum):
    """The memory spaces of a kernel's buffers. Its arguments, in main memory, have none."""

    L1 = "l1"
    REGISTERS = "registers"
    WINDOW = "window"


@_cext.register_dialect
class DmaDialect(ir.Dialect):
    DIALECT_NAMESPACE = "dma"


register = _cext.register_operation(DmaDialect)


def token_type() -> ir.Type:
    return ir.OpaqueType.get("dma", "token")


def ring_type() -> ir.Type:
    return ir.OpaqueType.get("dma", "ring")


def buffer_type(shape: Sequence[int], element: ir.Type, space: Space) -> ir.MemRefType:
    return ir.MemRefType.get(list(shape), element, memory_space=ir.StringAttr.get(space))


def space_of(buffer: ir.Type) -> Space | None:
    space = buffer.memory_space if isinstance(buffer, ir.MemRefType) else None
    name = space.value if isinstance(space, ir.StringAttr) else None
    return next((known for known in Space if known == name), None)


def new_context() -> ir.Context:
    """A context that accepts padc's ops."""
    context = ir.Context()
    context.allow_unregistered_dialects = True
    # The verifier holds Python's lock while it waits for its threads, which need it to report.
    context.enable_multithreading(False)
    return context
