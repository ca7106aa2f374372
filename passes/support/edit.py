"""Finding, copying and erasing ops.

The bindings let an op be erased while it has uses, and crash later. All erasing goes through here.
"""

import io
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor, vector
from iree.compiler.passmanager import PassManager

from padc.dialects import dma

Kinds = type | tuple[type, ...]

# The ops whose regions hold device code, where no further kernel can be formed.
DEVICE_CODE = ("flow.executable", "flow.dispatch.", "stream.executable", "hal.executable")

INTEGER_DIVISIONS = tuple(
    f"arith.{name}"
    for name in ("divsi", "divui", "remsi", "remui", "ceildivsi", "ceildivui", "floordivsi")
)


def find_where(
    root: ir.Operation | ir.OpView, matches: Callable[[str], bool], *, host_only: bool = False
) -> list[Any]:
    """The ops in `root` whose names `matches` accepts, in program order.

    Most of a walk's time goes to making views of ops, so only those that match get one.
    """
    found = []
    advance, skip = ir.WalkResult.ADVANCE, ir.WalkResult.SKIP

    def visit(op: ir.Operation) -> ir.WalkResult:
        if matches(name := op.name):
            found.append(op.opview)
        is_skipped = host_only and (
            name.startswith(DEVICE_CODE) or (name == "func.func" and "padc.kernel" in op.attributes)
        )
        return skip if is_skipped else advance

    root.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def find(root: ir.Operation | ir.OpView, kinds: Kinds, *, host_only: bool = False) -> list[Any]:
    """The ops of `kinds` in `root`, in program order."""
    classes = kinds if isinstance(kinds, tuple) else (kinds,)
    names = {getattr(kind, "OPERATION_NAME", None) for kind in classes}
    matches = bool if None in names else names.__contains__  # A base class may have any name.
    return [op for op in find_where(root, matches, host_only=host_only) if isinstance(op, kinds)]


def find_named(root: ir.Operation | ir.OpView, *prefixes: str) -> list[Any]:
    """The ops in `root` whose names start with one of `prefixes`, for those that have no class."""
    return find_where(root, lambda name: name.startswith(prefixes))


def users(value: ir.Value) -> list[Any]:
    """The ops that use `value`, each once."""
    return list({use.owner.operation: use.owner.operation.opview for use in value.uses}.values())


def has_uses(value: ir.Value) -> bool:
    return next(value.uses, None) is not None


def is_used(op: ir.OpView) -> bool:
    return any(map(has_uses, op.results))


def erase(op: ir.OpView) -> None:
    assert not is_used(op), f"erasing {op.operation.name}, which still has uses"
    op.operation.erase()


def replace(op: ir.OpView, value: ir.Value) -> None:
    op.results[0].replace_all_uses_with(value)
    erase(op)


def erase_unused(root: ir.Operation | ir.OpView) -> None:
    """Erase unused tensor values. MLIR cannot: to it, a `dma` op may have any effect."""
    for op in reversed(find_named(root, "tensor.", "linalg.", "dma.", "arith.", "ub.")):
        results = op.results
        if results and isinstance(results[0].type, ir.RankedTensorType) and not is_used(op):
            erase(op)


def bytecode_of(op: ir.Operation | ir.OpView) -> bytes:
    bytecode = io.BytesIO()
    op.operation.write_bytecode(bytecode)
    return bytecode.getvalue()


def run_upstream(op: ir.Operation | ir.OpView, pipeline: str) -> None:
    PassManager.parse(f"any({pipeline})").run(op.operation)


def run_upstream_alone(function: ir.OpView, pipeline: str) -> None:
    """Run a pipeline of module passes on `function`, and not on its neighbours."""
    holder = ir.Operation.create("builtin.module", regions=1, ip=ir.InsertionPoint(function))
    holder.regions[0].blocks.append().append(function)
    run_upstream(holder, pipeline)
    function.move_before(holder)
    erase(holder)


def first_in_block(ops: Iterable[ir.OpView]) -> ir.OpView:
    return reduce(lambda first, op: op if op.is_before_in_block(first) else first, ops)


def precedes(value: ir.Value, op: ir.OpView) -> bool:
    """Whether `op` could use `value`, which an op after it in its block does."""
    source = value.owner
    is_outside = isinstance(source, ir.Block) or source.operation.block != op.operation.block
    return is_outside or source.is_before_in_block(op)


def int_type(bits: int) -> ir.IntegerType:
    return ir.IntegerType.get_signless(bits)


def f32(number: float) -> ir.Value:
    return arith.constant(ir.F32Type.get(), float(number))


def cast_to(value: ir.Value, wanted: ir.Type) -> ir.Value:
    return value if value.type == wanted else tensor.cast(wanted, value)


def accumulator_type(element: ir.Type) -> ir.Type:
    """The type in which values of type `element` are added up: narrow floats are summed in f32."""
    return ir.F32Type.get() if isinstance(element, ir.FloatType) and element.width < 32 else element


def convert_float(value: ir.Value, wanted: ir.Type) -> ir.Value:
    if value.type == wanted:
        return value
    widens = element_of(value.type).width < element_of(wanted).width
    return (arith.extf if widens else arith.truncf)(wanted, value)


def is_constant(value: ir.Value) -> bool:
    owner = value.owner
    return isinstance(owner, ir.OpView) and owner.name in ("arith.constant", "ub.poison")


def same(first: ir.Value | None, second: ir.Value | None) -> bool:
    """`==` for optional values: comparing a value with None raises."""
    return first is second if first is None or second is None else first == second


def is_zero(value: ir.Value | None) -> bool:
    """Whether `value` is the constant whose bits are all zero; -0.0 is not."""
    owner = None if value is None else value.owner
    attribute = zero_attribute(owner.type) if isinstance(owner, arith.ConstantOp) else None
    return owner is not None and attribute is not None and owner.value == attribute


def zero_attribute(element: ir.Type) -> ir.Attribute | None:
    if isinstance(element, ir.FloatType):
        return ir.FloatAttr.get(element, 0.0)
    if isinstance(element, ir.IntegerType | ir.IndexType):
        return ir.IntegerAttr.get(element, 0)
    if isinstance(element, ir.VectorType):
        return ir.DenseElementsAttr.get_splat(element, zero_attribute(element.element_type))
    return None


def zero(element: ir.Type) -> ir.Value:
    if isinstance(element, ir.ComplexType):
        parts = ir.ArrayAttr.get([zero_attribute(element.element_type)] * 2)
        return ir.Operation.create(
            "complex.constant", [element], attributes={"value": parts}
        ).result
    attribute = zero_attribute(element)
    return poison(element) if attribute is None else arith.ConstantOp(element, attribute).result


def poison(element: ir.Type) -> ir.Value:
    return ir.Operation.create("ub.poison", [element]).result


def splat(value: ir.Value, width: int) -> ir.Value:
    """`value` as a vector of `width` lanes. A width of 1 is a scalar."""
    if width == 1 or isinstance(value.type, ir.VectorType):
        return value
    return vector.broadcast(ir.VectorType.get([width], value.type), value)


def copy_op(op: ir.OpView, operands: Sequence[ir.Value]) -> ir.OpView:
    """Clone `op` onto `operands`. If any is a vector, so are the others and the results."""
    widths = [value.type.shape[0] for value in operands if isinstance(value.type, ir.VectorType)]
    operands = [splat(value, max(widths, default=1)) for value in operands]
    clone = op.operation.clone()
    for number, value in enumerate(operands):
        clone.operands[number] = value
    for result in clone.results if widths else ():
        result.set_type(ir.VectorType.get(widths[:1], element_of(result.type)))
    return clone


def inline(
    body: ir.Block,
    arguments: Iterable[ir.Value | None],
    result: ir.Value | None = None,
    copy: Callable[[ir.OpView, Sequence[ir.Value]], ir.OpView] = copy_op,
) -> ir.Value:
    """Compute what a body of scalar ops yields, or its value `result`, from `arguments`."""
    return inline_all(body, arguments, [yielded(body) if result is None else result], copy)[0]


def inline_all(
    body: ir.Block,
    arguments: Iterable[ir.Value | None],
    results: Sequence[ir.Value] | None = None,
    copy: Callable[[ir.OpView, Sequence[ir.Value]], ir.OpView] = copy_op,
) -> list[ir.Value]:
    """As `inline`, for all that the body yields or for several `results`."""
    wanted = results or body.operations[-1].operands
    return inline_known(dict(zip(body.arguments, arguments)), wanted, copy)


def inline_known(
    values: dict[ir.Value, Any],
    results: Iterable[ir.Value],
    copy: Callable[[ir.OpView, Sequence[ir.Value]], ir.OpView] = copy_op,
) -> list[ir.Value]:
    """Compute `results` of a body from its `values` that are known, and add to those."""

    def compute(value: ir.Value) -> ir.Value:
        if value not in values:
            op = value.owner
            clone = copy(op, [compute(operand) for operand in op.operands])
            values.update(zip(op.results, clone.results))
        return values[value]

    return list(map(compute, results))


def yielded(body: ir.Block) -> ir.Value:
    return body.operations[-1].operands[0]


def is_scalar_code(body: ir.Block, *also: str) -> bool:
    """Whether `body` is arithmetic on its arguments and on constants, which can never trap.

    A kernel computes the elements past the end of a tensor too, where a divisor would be zero.
    The ops named in `also` count as arithmetic.
    """
    ops = list(body.operations)
    known = {*body.arguments, *(result for op in ops for result in op.results)}
    operands = [value for op in ops for value in op.operands]
    return (
        all(op.name.startswith(("arith.", "math.", *also)) for op in ops[:-1])
        and all(value in known or is_constant(value) for value in operands)
        and not any(isinstance(value.type, ir.ShapedType) for value in operands)
        and all(is_constant(op.operands[1]) for op in ops if op.name in INTEGER_DIVISIONS)
    )


def in_scalar_code(op: ir.OpView) -> bool:
    """Whether `op` will run on the device, which cannot fail."""
    parent = op.operation.parent
    device = ("linalg.", "iree_linalg_ext.", "tensor.", "scf.forall")
    return parent is not None and (parent.name.startswith(device) or in_scalar_code(parent.opview))


def element_of(kind: ir.Type) -> ir.Type:
    return kind.element_type if isinstance(kind, ir.ShapedType) else kind


def constant_fill(value: ir.Value) -> ir.Value | None:
    """The constant in every element of the tensor `value`, if `linalg.fill` put one there."""
    op = value.owner
    if not isinstance(op, linalg.FillOp) or op.inputs[0].type != value.type.element_type:
        return None
    return op.inputs[0] if is_constant(op.inputs[0]) else None


def element_bytes(element: ir.Type) -> int:
    if isinstance(element, ir.ComplexType):
        return 2 * element_bytes(element.element_type)
    return -(-getattr(element, "width", 64) // 8)


def mixed(static: Iterable[int], dynamic: Iterable[ir.Value]) -> list[dma.Index]:
    return dma.merge(list(static), iter(dynamic))


def split(indices: Sequence[dma.Index]) -> tuple[list[ir.Value], list[int]]:
    """Undo `mixed`."""
    dynamic = [index for index in indices if isinstance(index, ir.Value)]
    return dynamic, [index if isinstance(index, int) else dma.DYNAMIC for index in indices]
