"""What padc's ops share, and the verifier that stands in for MLIR's.

The bindings cannot load a dialect from Python, so these ops are unregistered, and print in generic
form. Each op's docstring is its contract.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

from iree.compiler import ir

from padc.dialects.diagnostics import IRError

PREFIXES = ("dma.", "kernel.")  # of the names of padc's ops


class CheckedOp(ir.OpView):
    """An op whose verifier first checks the kinds of its operands and results."""

    OPERANDS: ClassVar[tuple[str, ...] | None] = ()  # None: the op counts them itself
    RESULTS: ClassVar[tuple[str, ...]] = ()
    REGIONS: ClassVar[int] = 0

    def require(self, condition: object, message: str) -> None:
        if not condition:
            raise IRError(self, message)

    def attribute(self, name: str, kind: type) -> Any:
        found = self.attributes[name] if name in self.attributes else None  # noqa: SIM401 (no dict)
        self.require(isinstance(found, kind), f"needs '{name}' to be a {kind.__name__}")
        return found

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
    """Raise an `IRError` for the first malformed op of padc's in `root`."""
    found: list[ir.OpView] = []

    def collect(op: ir.Operation) -> ir.WalkResult:
        if op.name.startswith(PREFIXES):
            found.append(op.opview)
        return ir.WalkResult.ADVANCE

    root.walk(collect, ir.WalkOrder.PRE_ORDER)
    for op in found:
        if not isinstance(op, CheckedOp):
            raise IRError(op, f"is not an op of the {op.operation.name.partition('.')[0]} dialect")
        op.check()
