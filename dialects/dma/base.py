"""The dialect's types, what its ops share, and the verifier that stands in for MLIR's."""

from collections.abc import Sequence
from enum import StrEnum
from typing import ClassVar

from iree.compiler import ir
from iree.compiler.dialects._ods_common import _cext

from padc.dialects.diagnostics import IRError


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


class DmaOp(ir.OpView):
    """An op whose verifier first checks the kinds of its operands and results."""

    OPERANDS: ClassVar[tuple[str, ...] | None] = ()  # None: the op counts them itself
    RESULTS: ClassVar[tuple[str, ...]] = ()
    REGIONS: ClassVar[int] = 0

    def require(self, condition: object, message: str) -> None:
        if not condition:
            raise IRError(self, message)

    def check_kinds(self, what: str, values: Sequence[ir.Value], kinds: Sequence[str]) -> None:
        found = len(values)
        self.require(found == len(kinds), f"needs {len(kinds)} {what}(s), but has {found}")
        for number, (value, kind) in enumerate(zip(values, kinds)):
            shaped = {"tensor": ir.RankedTensorType, "memref": ir.MemRefType}.get(kind)
            right = isinstance(value.type, shaped) if shaped else str(value.type) == kind
            self.require(right, f"{what} {number} must be a {kind}, but is {value.type}")

    def check(self) -> None:
        if self.OPERANDS is not None:
            self.check_kinds("operand", self.operands, self.OPERANDS)
        self.check_kinds("result", self.results, self.RESULTS)
        self.require(self.REGIONS or not len(self.regions), "takes no region")


def verify(root: ir.Operation) -> None:
    """Raise an `IRError` for the first malformed `dma` op in `root`."""
    found: list[ir.OpView] = []

    def collect(op: ir.Operation) -> ir.WalkResult:
        if op.name.startswith("dma."):
            found.append(op.opview)
        return ir.WalkResult.ADVANCE

    root.walk(collect, ir.WalkOrder.PRE_ORDER)
    for op in found:
        if not isinstance(op, DmaOp):
            raise IRError(op, "is not an op of the dma dialect")
        op.check()


def new_context() -> ir.Context:
    """A context that accepts `dma` ops."""
    context = ir.Context()
    context.allow_unregistered_dialects = True
    # The verifier holds Python's lock while it waits for its threads, which need it to report.
    context.enable_multithreading(False)
    return context
