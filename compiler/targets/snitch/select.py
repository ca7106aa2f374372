"""Which ops the cluster can run."""

from iree.compiler import ir
from iree.compiler.dialects import arith, math

from padc.passes.fusion.fusible import HOST
from padc.passes.support import edit, maps
from padc.targets.snitch import arithmetic

NATIVE = (math.AbsFOp, math.AbsIOp, math.CopySignOp, math.FmaOp)
NARROW_ONLY = ("arith.uitofp", "arith.fptoui", *edit.INTEGER_DIVISIONS)  # in 64 bits, a library's


def select_for_snitch(module: ir.Operation) -> None:
    """Mark as `padc.host` each op whose arithmetic the cluster lacks, so no kernel takes it."""
    for op in edit.find(module, ir.OpView, host_only=True):
        structured = maps.Structured.match(op)
        if structured and not all(map(runs, list(structured.body.operations)[:-1])):
            op.attributes[HOST] = ir.UnitAttr.get()


def runs(op: ir.OpView) -> bool:
    kinds = [value.type for value in [*op.operands, *op.results]]
    if any(isinstance(kind, ir.FloatType) and str(kind) not in ("f32", "f64") for kind in kinds):
        return False
    if op.name in NARROW_ONLY:
        return "i64" not in map(str, kinds)
    if op.name.startswith("math."):
        return isinstance(op, (*NATIVE, *arithmetic.FUNCTIONS))
    return not isinstance(op, arith.RemFOp)
