"""Rewrites of device code into the forms that GPUs run fast, and of what IREE gets wrong there."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

from iree.compiler import ir
from iree.compiler.dialects import arith, hal, llvm, vector

from padc.codegen.open_sizes import ANY_LENGTH
from padc.passes.support import edit, index, maps
from padc.passes.support.index import Int
from padc.passes.support.symbolic import Size, is_open

EXTREMES = {arith.MaximumFOp: llvm.intr_maximum, arith.MinimumFOp: llvm.intr_minimum}
INDEX_OPS = (
    *(arith.AddIOp, arith.MulIOp, arith.DivUIOp, arith.RemUIOp),
    *(arith.XOrIOp, arith.CmpIOp, arith.SelectOp),
)
# With more elements than this in a binding, an index or a window's overhang may not fit 32 bits.
NARROW_ELEMENTS = 3 * 2**29


def tidy(kernel: ir.OpView) -> None:
    """Apply to a lowered kernel the rewrites that change none of its results."""
    use_native_arithmetic(kernel)
    load_in_words(kernel)
    narrow_indices(kernel)


def use_native_arithmetic(kernel: ir.OpView) -> None:
    """Round to bf16 and take a ReLU with one instruction for two elements."""
    for op in edit.find(kernel, (arith.SelectOp, arith.TruncFOp, *EXTREMES)):
        with ir.InsertionPoint(op), op.location:
            if type(op) in EXTREMES:
                edit.replace(op, EXTREMES[type(op)](op.lhs, op.rhs))
            elif isinstance(op, arith.SelectOp) and is_relu(op):
                edit.replace(op, llvm.intr_maximum(op.true_value, op.false_value))
            elif isinstance(op, arith.TruncFOp) and str(edit.element_of(op.out.type)) == "bf16":
                edit.replace(op, llvm.fptrunc(op.out.type, op.in_))


def is_relu(select: arith.SelectOp) -> bool:
    """Whether `select` is `x > 0 or x is NaN ? x : 0`."""
    test = select.condition.owner
    return (
        isinstance(test, arith.CmpFOp)
        and test.predicate.value == arith.CmpFPredicate.UGT
        and test.lhs == select.true_value
        and all(edit.is_zero(scalar(value)) for value in (test.rhs, select.false_value))
    )


def scalar(value: ir.Value) -> ir.Value:
    is_splat = getattr(value.owner, "name", None) == "vector.broadcast"
    return value.owner.operands[0] if is_splat else value


def replace_in_f32(kernel: ir.OpView, kind: type, build: Callable[..., ir.Value]) -> None:
    """Replace each op of `kind` on f32 or a narrower float, lane by lane."""

    def in_f32(*operands: ir.Value) -> ir.Value:
        wide = build(*(edit.convert_float(x, ir.F32Type.get()) for x in operands))
        return edit.convert_float(wide, operands[0].type)

    for op in edit.find(kernel, kind):
        if str(edit.element_of(op.result.type)) in ("f16", "bf16", "f32"):
            with ir.InsertionPoint(op), op.location:
                edit.replace(op, by_lanes(in_f32, *op.operands))


def by_lanes(build: Callable[..., ir.Value], *operands: ir.Value) -> ir.Value:
    """Apply `build`, which takes scalars, to scalars or to vectors."""
    kind = operands[0].type
    if not isinstance(kind, ir.VectorType):
        return build(*operands)
    lanes = ([vector.extract(x, [], [n]) for x in operands] for n in range(*kind.shape))
    results = [build(*lane) for lane in lanes]
    return vector.from_elements(ir.VectorType.get(kind.shape, results[0].type), results)


def load_in_words(kernel: ir.OpView) -> None:
    """Load a run of 16-bit elements that may start anywhere as aligned pairs, and shift those.

    One by one, the loads would be too many for the rate of memory.
    """
    word = ir.IntegerType.get_signless(32)
    for op in edit.find(kernel, vector.LoadOp):
        (width,), element = op.result.type.shape, op.result.type.element_type
        is_binding = isinstance(op.base.owner, hal.InterfaceBindingSubspanOp)
        in_pairs = width >= 4 and width % 2 == 0 and op.base.type.shape[0] % 2 == 0
        in_pairs &= op.base.type.shape[0] != ANY_LENGTH
        may_start_anywhere = edit.element_bytes(element) == op.alignment.value == 2
        if is_binding and in_pairs and may_start_anywhere:
            with ir.InsertionPoint(op), op.location:
                odd = Int.of(op.indices[0]) % 2
                first, pair = Int.of(op.indices[0]) - odd, ir.VectorType.get([2], element)
                places = [*(first + n for n in range(0, width, 2)), first + odd * 2 + (width - 2)]
                pairs = (vector.load(pair, op.base, [at.value], alignment=4) for at in places)
                words, shift = [llvm.bitcast(word, x) for x in pairs], (odd * 16).cast(32)
                shifted = [llvm.intr_fshr(high, low, shift) for low, high in pairwise(words)]
                joined = vector.from_elements(ir.VectorType.get([width // 2], word), shifted)
                edit.replace(op, llvm.bitcast(op.result.type, joined))


def narrow_indices(kernel: ir.OpView) -> None:
    """Compute indices in 32 bits, if they fit. A GPU needs two instructions or more for 64."""
    bindings = edit.find(kernel, hal.InterfaceBindingSubspanOp)
    if all(op.result.type.shape[0] <= NARROW_ELEMENTS for op in bindings):
        narrow_within(kernel)


def narrow_if_small(elements: Size, build: Callable[[], object]) -> None:
    """`build` code that indexes so many `elements`. If they are open, it comes in both widths."""
    if not is_open(elements):
        build()
        return
    with index.when(Int.of(elements) < NARROW_ELEMENTS):
        build()
        small = ir.InsertionPoint.current.block.owner
    narrow_within(small)
    with index.when(Int.of(elements) >= NARROW_ELEMENTS):
        build()


def narrow_within(root: ir.OpView) -> None:
    narrow, wide = ir.IntegerType.get_signless(32), ir.IndexType.get()
    for op in edit.find(root, INDEX_OPS):
        if op.operands[1].type == wide:
            with ir.InsertionPoint(op), op.location:
                for number, value in enumerate(op.operands):
                    if value.type == wide:
                        op.operands[number] = arith.index_cast(narrow, value)
            if isinstance(op, arith.AddIOp | arith.MulIOp):
                op.attributes["overflowFlags"] = ir.Attribute.parse("#arith.overflow<nsw>")
            if op.result.type == wide:
                op.result.set_type(narrow)
                with ir.InsertionPoint.after(op), op.location:
                    widened = arith.IndexCastOp(wide, op.result)
                op.result.replace_all_uses_except(widened.result, widened.operation)


def generalize_packed_products(module: ir.Operation) -> None:
    """Make each `mmt4d` that is left to IREE a generic. IREE's threads race on its accumulators."""
    for op in edit.find_named(module, "linalg.mmt4d", "linalg.batch_mmt4d"):
        product = maps.Structured.read(op)
        with ir.InsertionPoint(op), op.location:
            loops, body = range(len(product.loops)), partial(inline_body, product.body)
            edit.replace(op, maps.generic(loops, product.inputs, product.output, body).result)


def inline_body(body: ir.Block, *arguments: ir.Value) -> ir.Value:
    return edit.inline(body, arguments)


def keep_nans(module: ir.Operation) -> None:
    """Spell out `maximumf` and `minimumf` in the ops left to IREE, whose lowering drops NaN."""
    for op in edit.find(module, tuple(EXTREMES), host_only=True):
        runs_on_host = not edit.in_scalar_code(op) and not isinstance(op.result.type, ir.ShapedType)
        if runs_on_host:
            continue
        with ir.InsertionPoint(op), op.location:
            extreme = arith.maxnumf if isinstance(op, arith.MaximumFOp) else arith.minnumf
            has_nan = arith.cmpf(arith.CmpFPredicate.UNO, op.lhs, op.rhs)
            edit.replace(
                op, arith.select(has_nan, arith.addf(op.lhs, op.rhs), extreme(op.lhs, op.rhs))
            )
