"""The arithmetic of the vector unit: what it has, and what can be written with that."""

from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, func, math

from padc.passes.support import edit

FLOATS = ("f32", "f16", "bf16")
Predicate = arith.CmpFPredicate

# The scalar ops that are one instruction in HIVM, by name, type of operand and type of result.
INSTRUCTIONS = {
    ("arith.addf", "f32", "f32"): "vadd",
    ("arith.subf", "f32", "f32"): "vsub",
    ("arith.mulf", "f32", "f32"): "vmul",
    ("arith.divf", "f32", "f32"): "vdiv",
    ("arith.maximumf", "f32", "f32"): "vmax",
    ("arith.minimumf", "f32", "f32"): "vmin",
    ("arith.select", "f32", "f32"): "vsel",
    ("math.absf", "f32", "f32"): "vabs",
    ("math.exp", "f32", "f32"): "vexp",
    ("math.log", "f32", "f32"): "vln",
    ("math.sqrt", "f32", "f32"): "vsqrt",
    ("arith.addi", "i32", "i32"): "vadd",
    ("arith.subi", "i32", "i32"): "vsub",
    ("arith.muli", "i32", "i32"): "vmul",
    ("arith.andi", "i32", "i32"): "vand",
    ("arith.andi", "i1", "i1"): "vand",
    ("arith.ori", "i1", "i1"): "vor",
    ("arith.xori", "i1", "i1"): "vnot",
    ("arith.cmpf", "f32", "i1"): "vcmp",
    ("arith.cmpi", "i32", "i1"): "vcmp",
    ("arith.extf", "f16", "f32"): "vcast",
    ("arith.extf", "bf16", "f32"): "vcast",
    ("arith.truncf", "f32", "f16"): "vcast",
    ("arith.truncf", "f32", "bf16"): "vcast",
    ("arith.sitofp", "i8", "f16"): "vcast",
    ("arith.sitofp", "i32", "f32"): "vcast",
    ("arith.fptosi", "f16", "i8"): "vcast",
    ("arith.fptosi", "f32", "i32"): "vcast",
}
# The vector unit's comparisons, by the names of their predicates. Those of floats are ordered.
COMPARISONS = {
    **{"oeq": "eq", "olt": "lt", "ole": "le", "ogt": "gt", "oge": "ge"},
    **{"eq": "eq", "ne": "ne", "slt": "lt", "sle": "le", "sgt": "gt", "sge": "ge"},
}
# Each unordered comparison, and the ordered one that is its negation.
NEGATIONS = {
    Predicate.UNE: Predicate.OEQ,
    Predicate.UGE: Predicate.OLT,
    Predicate.UGT: Predicate.OLE,
    Predicate.ULE: Predicate.OGT,
    Predicate.ULT: Predicate.OGE,
    Predicate.UEQ: Predicate.ONE,
    Predicate.UNO: Predicate.ORD,
}


def signature(op: ir.OpView) -> tuple[str, str, str]:
    source = op.operands[-1].type if op.operands else ""
    return op.name, str(source), ", ".join(map(str, op.results.types))


def instruction(op: ir.OpView) -> str | None:
    """The name in HIVM of the scalar op `op`, if it is one instruction."""
    has_constant_mask = any(str(x.type) == "i1" and edit.is_constant(x) for x in op.operands)
    match op:
        case arith.XOrIOp():
            fits = not edit.is_constant(op.lhs) and is_number(op.rhs, 1)
        case arith.CmpFOp() | arith.CmpIOp():
            fits = comparison(op) is not None
        case arith.TruncFOp():
            fits = "roundingmode" not in op.attributes
        case arith.FPToSIOp():  # `vcast` rounds to nearest, which is right for whole numbers.
            fits = holds_a_byte(op.in_)
        case _:
            fits = not has_constant_mask
    return INSTRUCTIONS.get(signature(op)) if fits else None


def comparison(op: arith.CmpFOp | arith.CmpIOp) -> str | None:
    predicates = Predicate if isinstance(op, arith.CmpFOp) else arith.CmpIPredicate
    return COMPARISONS.get(predicates(op.predicate.value).name.lower())


def is_number(value: ir.Value, wanted: int) -> bool:
    return isinstance(value.owner, arith.ConstantOp) and value.owner.value.value == wanted


def holds_a_byte(value: ir.Value) -> bool:
    """Whether the float `value` is known to be a whole number that fits an i8."""
    if isinstance(op := value.owner, arith.TruncFOp | arith.ExtFOp):
        return holds_a_byte(op.in_)
    if isinstance(op, arith.SIToFPOp):
        return str(op.in_.type) == "i8"
    is_select = isinstance(op, arith.SelectOp)
    return is_select and all(is_number(x, 0) or is_number(x, 1) for x in op.operands[1:])


def computing_ops(body: ir.Block) -> list[ir.OpView]:
    return [op for op in list(body.operations)[:-1] if not isinstance(op, arith.ConstantOp)]


class Rewritten:
    """A copy of a body of scalar ops, written with instructions wherever that is possible.

    It is in canonical form, so the passes that follow make no other ops of it.
    """

    def __init__(self, body: ir.Block) -> None:
        self.holder, function = scratch_function(
            body.arguments.types, lambda arguments: edit.inline(body, arguments)
        )
        self.body = function.entry_block
        edit.run_upstream(function, "canonicalize")
        for op in computing_ops(self.body):
            if is_known_in_f32(op) and not instruction(op):
                compute_in_f32(op)
        while found := list(filter(can_expand, computing_ops(self.body))):  # One may use another.
            for op in found:
                with ir.InsertionPoint(op), op.location:
                    edit.replace(op, EXPANSIONS[signature(op)](op))
        edit.run_upstream(function, "canonicalize,cse,canonicalize")

    @property
    def lacking(self) -> ir.OpView | None:
        """The first op that is no instruction."""
        return next((op for op in computing_ops(self.body) if not instruction(op)), None)

    def replace(self, body: ir.Block) -> None:
        *old, end = body.operations
        with ir.InsertionPoint(end):
            end.operands[0] = edit.inline(self.body, body.arguments)
        for op in reversed(old):
            edit.erase(op)


def scratch_function(
    kinds: Sequence[ir.Type], compute: Callable[[Sequence[ir.Value]], ir.Value]
) -> tuple[ir.Module, func.FuncOp]:
    """A function for upstream's passes to work on, and the module that keeps it alive."""
    holder = ir.Module.create()
    with ir.InsertionPoint(holder.body):
        function = func.FuncOp.from_py_func(*kinds, name="scratch")(lambda *x: compute(x)).func_op
    return holder, function


def can_expand(op: ir.OpView) -> bool:
    return signature(op) in EXPANSIONS and not instruction(op)


def is_known_in_f32(op: ir.OpView) -> bool:
    name, *kinds = signature(op)
    return (
        name,
        *("f32" if kind in FLOATS else kind for kind in kinds),
    ) in INSTRUCTIONS | EXPANSIONS


def compute_in_f32(op: ir.OpView) -> None:
    """The vector unit has no arithmetic in bf16, and the polynomials below are for f32."""
    f32, narrow = ir.F32Type.get(), op.results[0].type
    with ir.InsertionPoint(op), op.location:
        for position, value in enumerate(op.operands):
            if is_narrow(value.type):
                op.operands[position] = arith.extf(f32, value)
    if is_narrow(narrow):
        op.result.set_type(f32)
        with ir.InsertionPoint.after(op), op.location:
            rounded = arith.truncf(narrow, op.result)
        op.result.replace_all_uses_except(rounded, rounded.owner.operation)


def is_narrow(kind: ir.Type) -> bool:
    return isinstance(kind, ir.F16Type | ir.BF16Type)


def number(value: float) -> ir.Value:
    return arith.constant(ir.F32Type.get(), value)


def negated(mask: ir.Value) -> ir.Value:
    return arith.xori(mask, arith.constant(mask.type, 1))


def compare(op: arith.CmpFOp) -> ir.Value:
    predicate, a, b = Predicate(op.predicate.value), op.lhs, op.rhs
    if predicate in NEGATIONS:
        return negated(arith.cmpf(NEGATIONS[predicate], a, b))
    if predicate == Predicate.ONE:
        return arith.ori(arith.cmpf(Predicate.OLT, a, b), arith.cmpf(Predicate.OGT, a, b))
    if predicate == Predicate.ORD:
        return arith.andi(arith.cmpf(Predicate.OEQ, a, a), arith.cmpf(Predicate.OEQ, b, b))
    return arith.constant(op.result.type, int(predicate == Predicate.AlwaysTrue))


def exclusive_or(op: arith.XOrIOp) -> ir.Value:
    return arith.andi(arith.ori(op.lhs, op.rhs), negated(arith.andi(op.lhs, op.rhs)))


def polynomial(op: ir.OpView) -> ir.Value:
    """MLIR's approximation of a function of one f32, since the vendor's library has none."""
    _holder, function = scratch_function(op.results.types, lambda x: type(op)(*x).result)
    edit.run_upstream(function, "iree-codegen-math-transform")
    return edit.inline(function.entry_block, op.operands)


def mask_to_float(op: ir.OpView) -> ir.Value:
    return arith.select(op.in_, number(1.0), number(0.0))


def byte_to_float(op: ir.OpView) -> ir.Value:
    """The vendor's library widens an i8 only to f16."""
    return arith.extf(ir.F32Type.get(), arith.sitofp(ir.F16Type.get(), op.in_))


def byte_to_mask(op: arith.TruncIOp) -> ir.Value:
    """A bool is a byte in global memory, and a bit in the unified buffer."""
    one = arith.constant(ir.IntegerType.get_signless(32), 1)
    return arith.cmpi(arith.CmpIPredicate.eq, arith.andi(arith.extsi(one.type, op.in_), one), one)


def mask_to_byte(op: arith.ExtUIOp) -> ir.Value:
    return arith.fptosi(op.result.type, arith.truncf(ir.F16Type.get(), mask_to_float(op)))


EXPANSIONS: dict[tuple[str, str, str], Callable[[ir.OpView], ir.Value]] = {
    ("arith.cmpf", "f32", "i1"): compare,
    ("arith.xori", "i1", "i1"): exclusive_or,
    ("arith.uitofp", "i1", "f32"): mask_to_float,
    ("arith.extui", "i1", "i8"): mask_to_byte,
    ("arith.trunci", "i8", "i1"): byte_to_mask,
    ("arith.sitofp", "i8", "f32"): byte_to_float,
    ("arith.extsi", "i8", "i32"): lambda op: arith.fptosi(op.result.type, byte_to_float(op)),
    ("arith.negf", "f32", "f32"): lambda op: arith.mulf(op.operand, number(-1.0)),
    ("math.fma", "f32", "f32"): lambda op: arith.addf(arith.mulf(op.a, op.b), op.c),
    # HIVM's `vrsqrt` is an estimate.
    ("math.rsqrt", "f32", "f32"): lambda op: arith.divf(number(1.0), math.sqrt(op.operand)),
    ("math.tanh", "f32", "f32"): polynomial,
    ("math.erf", "f32", "f32"): polynomial,
}
