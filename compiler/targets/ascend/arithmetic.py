"""The arithmetic of the vector unit: what it has, and what can be written with that."""

from collections.abc import Callable

from iree.compiler import ir
from iree.compiler.dialects import arith, func, math

from padc.passes.support import edit

FLOATS = ("f32", "f16", "bf16")
Predicate = arith.CmpFPredicate

# For each op that is one instruction: its name in HIVM, and the types of result that it gives.
INSTRUCTIONS = {
    "arith.addf": ("vadd", FLOATS),
    "arith.subf": ("vsub", FLOATS),
    "arith.mulf": ("vmul", FLOATS),
    "arith.divf": ("vdiv", FLOATS),
    "arith.maximumf": ("vmax", FLOATS),
    "arith.minimumf": ("vmin", FLOATS),
    "math.absf": ("vabs", FLOATS),
    "math.exp": ("vexp", FLOATS),
    "math.log": ("vln", FLOATS),
    "math.sqrt": ("vsqrt", FLOATS),
    "arith.extf": ("vcast", ("f32",)),
    "arith.truncf": ("vcast", ("f16", "bf16")),
    "arith.sitofp": ("vcast", ("f32",)),
    "arith.cmpf": ("vcmp", ("i1",)),
    "arith.select": ("vsel", FLOATS),
    "arith.addi": ("vadd", ("i32",)),
    "arith.subi": ("vsub", ("i32",)),
    "arith.muli": ("vmul", ("i32",)),
    "arith.andi": ("vand", ("i1",)),
    "arith.ori": ("vor", ("i1",)),
    "arith.xori": ("vnot", ("i1",)),  # only with `true`
}
# The vector unit's comparisons, which are all ordered.
COMPARISONS = {
    Predicate.OEQ: "eq",
    Predicate.OLT: "lt",
    Predicate.OLE: "le",
    Predicate.OGT: "gt",
    Predicate.OGE: "ge",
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
CASTS = (arith.ExtFOp, arith.TruncFOp, arith.SIToFPOp)


def lacks(op: ir.OpView) -> bool:
    """Whether the scalar op `op` is neither an instruction, nor one that `expand` rewrites."""
    if isinstance(op, arith.ConstantOp):
        return False
    sources, result = {str(value.type) for value in op.operands}, str(op.results[0].type)
    has_constant_mask = any(str(x.type) == "i1" and edit.is_constant(x) for x in op.operands)
    if has_constant_mask:
        return not is_negation(op)
    match op:
        case arith.CmpFOp() if predicate_of(op) in (Predicate.AlwaysFalse, Predicate.AlwaysTrue):
            return True
        case arith.SIToFPOp():
            return (sources, result) != ({"i32"}, "f32")
        case arith.UIToFPOp():
            return sources != {"i1"} or result not in FLOATS
        case arith.TruncFOp() if "roundingmode" in op.attributes:
            return True
        case arith.CmpFOp() | arith.TruncFOp() | arith.ExtFOp() if not sources <= set(FLOATS):
            return True
    if type(op) in EXPANSIONS and op.name not in INSTRUCTIONS:
        return result not in FLOATS
    return op.name not in INSTRUCTIONS or result not in INSTRUCTIONS[op.name][1]


def predicate_of(op: arith.CmpFOp) -> Predicate:
    return Predicate(op.predicate.value)


def is_negation(op: ir.OpView) -> bool:
    if not isinstance(op, arith.XOrIOp) or edit.is_constant(op.lhs):
        return False
    return isinstance(op.rhs.owner, arith.ConstantOp) and not edit.is_zero(op.rhs)


def expand(generic: ir.OpView) -> None:
    """Rewrite the body of `generic` with instructions alone, and its floats in f32."""
    for op in edit.find_named(generic, "arith.", "math."):
        if not isinstance(op, (arith.ConstantOp, *CASTS)):
            compute_in_f32(op)
    # One may be written with another.
    while found := [op for op in edit.find(generic, tuple(EXPANSIONS)) if not is_instruction(op)]:
        for op in found:
            with ir.InsertionPoint(op), op.location:
                edit.replace(op, EXPANSIONS[type(op)](op))
    for op in edit.find(generic, arith.SelectOp):
        if is_negation(negation := op.condition.owner):
            swapped = negation.lhs, op.false_value, op.true_value
            for number, value in enumerate(swapped):
                op.operands[number] = value
    for op in reversed(edit.find_named(generic, "arith.", "math.")):
        if not edit.is_used(op):
            edit.erase(op)


def is_instruction(op: ir.OpView) -> bool:
    if isinstance(op, arith.CmpFOp):
        return predicate_of(op) in COMPARISONS
    return is_negation(op)


def compute_in_f32(op: ir.OpView) -> None:
    """The vector unit has no arithmetic in bf16, and `expand`'s polynomials are for f32."""
    f32, narrow = ir.F32Type.get(), op.result.type
    with ir.InsertionPoint(op), op.location:
        for number, value in enumerate(op.operands):
            if is_narrow(value.type):
                op.operands[number] = widened(value)
    if is_narrow(narrow):
        op.result.set_type(f32)
        with ir.InsertionPoint.after(op), op.location:
            rounded = arith.truncf(narrow, op.result)
        op.result.replace_all_uses_except(rounded, rounded.owner.operation)


def is_narrow(kind: ir.Type) -> bool:
    return isinstance(kind, ir.F16Type | ir.BF16Type)


def widened(value: ir.Value) -> ir.Value:
    is_number = isinstance(value.owner, arith.ConstantOp)
    return number(value.owner.value.value) if is_number else arith.extf(ir.F32Type.get(), value)


def number(value: float) -> ir.Value:
    return arith.constant(ir.F32Type.get(), value)


def negated(mask: ir.Value) -> ir.Value:
    return arith.xori(mask, arith.constant(mask.type, 1))


def compare(op: arith.CmpFOp) -> ir.Value:
    predicate, a, b = predicate_of(op), op.lhs, op.rhs
    if predicate == Predicate.ONE:
        return arith.ori(arith.cmpf(Predicate.OLT, a, b), arith.cmpf(Predicate.OGT, a, b))
    if predicate == Predicate.ORD:
        return arith.andi(arith.cmpf(Predicate.OEQ, a, a), arith.cmpf(Predicate.OEQ, b, b))
    return negated(arith.cmpf(NEGATIONS[predicate], a, b))


def exclusive_or(op: arith.XOrIOp) -> ir.Value:
    return arith.andi(arith.ori(op.lhs, op.rhs), negated(arith.andi(op.lhs, op.rhs)))


def polynomial(op: ir.OpView) -> ir.Value:
    """MLIR's approximation of a function of one f32, since the vendor's library has none."""
    scratch, f32 = ir.Module.create(), ir.F32Type.get()
    function = func.FuncOp("approximation", ([f32], [f32]), ip=ir.InsertionPoint(scratch.body))
    with ir.InsertionPoint(function.add_entry_block()):
        func.return_([type(op)(function.arguments[0]).result])
    edit.run_upstream(function, "iree-codegen-math-transform")
    return edit.inline(function.entry_block, op.operands)


def from_mask(op: arith.UIToFPOp) -> ir.Value:
    return arith.select(op.in_, number(1.0), number(0.0))


EXPANSIONS: dict[type, Callable[[ir.OpView], ir.Value]] = {
    arith.CmpFOp: compare,
    arith.XOrIOp: exclusive_or,
    arith.UIToFPOp: from_mask,
    arith.NegFOp: lambda op: arith.mulf(op.operand, number(-1.0)),
    math.FmaOp: lambda op: arith.addf(arith.mulf(op.a, op.b), op.c),
    # HIVM's `vrsqrt` is an estimate.
    math.RsqrtOp: lambda op: arith.divf(number(1.0), math.sqrt(op.operand)),
    math.TanhOp: polynomial,
    math.ErfOp: polynomial,
}
