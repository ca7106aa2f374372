"""The arithmetic between a dequantisation and a quantisation moves to the integers."""

from collections.abc import Callable, Iterator

from iree.compiler import ir
from iree.compiler.dialects import linalg

from padc.dialects.diagnostics import remark
from padc.passes.fusion.fusible import elementwise
from padc.passes.graph.quantisation import dequantised, parameters, requantise
from padc.passes.graph.quantisation.integer_pools import fold_pool
from padc.passes.graph.quantisation.integer_products import Declined, fold_product
from padc.passes.support import edit, maps, views
from padc.passes.support.maps import Structured


def fold_quantisation(module: ir.Operation, *, signed: bool = False) -> None:
    """Compute a quantised model's products and poolings on its 8-bit codes, with i32 sums.

        %a = pad(dequantise(%x), 0.0)            %a = pad(%x, zero point)
        %s = contraction(%a, %w) : f32     ->    %s = contraction(%a, %codes_of_w) : i32
        %y = quantise(relu(%s + %bias))          %y = round(clamp((%s + %k) * %m + %b))

    The codes of every activation become unsigned, or `signed`, as the target's dot product takes
    them. An op that has no integer form dequantises its operands itself, so that only the codes
    are in memory. Run it after conv-to-implicit-gemm.
    """
    if not any(map(reads_bytes, edit.find(module, linalg.GenericOp, host_only=True))):
        return
    unify_signs(module, signed)
    rewrite(module, lambda op: fold_reduction(op, signed))
    # The quantisation of an input keeps its division, and so is exact.
    from_codes = set(computed_from_bytes(module))

    def fold_rounding(op: Structured) -> ir.Value | None:
        if op.op.result not in from_codes or is_only_flipped(op.op.result):
            return None
        found = requantise.read(op.op.result)
        return found and requantise.requantise(found)

    rewrite(module, fold_rounding)
    rewrite(module, absorb_dequantisations)


def reads_bytes(op: ir.OpView) -> bool:
    return any(str(edit.element_of(value.type)) == "i8" for value in op.inputs)


def rewrite(module: ir.Operation, rule: Callable[[Structured], ir.Value | None]) -> None:
    """Replace each generic by what `rule` gives for it, in program order."""
    for op in edit.find(module, linalg.GenericOp, host_only=True):
        if len(op.results) == 1 and (structured := Structured.match(op)):
            with ir.InsertionPoint(op), op.location:
                if (value := rule(structured)) is not None:
                    op.result.replace_all_uses_with(value)
                    erase_with_producers(op)
    edit.erase_unused(module)


def erase_with_producers(op: ir.OpView) -> None:
    """Erase `op` and what only it needed, so that the rules can count a value's users."""
    pending = [op]
    while pending:
        last = pending.pop()
        producers = {x.owner for x in last.operands if isinstance(x.type, ir.RankedTensorType)}
        edit.erase(last)
        pending += [op for op in producers if is_pure(op) and not edit.is_used(op)]


def is_pure(op: ir.OpView | ir.Block) -> bool:
    return not isinstance(op, ir.Block) and op.operation.name.startswith(("linalg.", "tensor."))


def unify_signs(module: ir.Operation, signed: bool) -> None:
    flips: dict[ir.Value, ir.Value] = {}

    def with_sign(op: Structured) -> ir.Value | None:
        x = dequantised.read(op.op.result)
        if x is None or not x.is_narrow or x.is_signed == signed:
            return None
        is_mere_cast = x.scale is None and x.element != edit.int_type(16)
        if is_mere_cast or parameters.elements_of(x.codes) is not None:
            return None
        if x.codes not in flips:
            with just_after(x.codes):
                flips[x.codes] = dequantised.flip(x.codes)
        return x.flipped(flips[x.codes]).build()

    rewrite(module, with_sign)


def just_after(value: ir.Value) -> ir.InsertionPoint:
    if isinstance(value.owner, ir.Block):
        return ir.InsertionPoint.at_block_begin(value.owner)
    return ir.InsertionPoint.after(value.owner)


def fold_reduction(op: Structured, signed: bool) -> ir.Value | None:
    if len(maps.loops_in(op.output[1])) == len(op.loops) or not op.inputs:
        return None
    is_product = len(op.inputs) == 2 and edit.has_uses(op.body.arguments[1])
    try:
        return fold_product(op, signed) if is_product else fold_pool(op)
    except Declined as reason:
        remark(op.op, f"not made a dot product of 8-bit integers: {reason}")
        return None


def computed_from_bytes(module: ir.Operation) -> Iterator[ir.Value]:
    """The tensors that depend on a float or a wider integer which was made of codes."""
    found: set[ir.Value] = set()
    for op in edit.find_where(module, lambda name: "." in name, host_only=True):
        widens = isinstance(op, linalg.GenericOp) and reads_bytes(op)
        widens = widens and dequantised.flip_source(op) is None
        if widens or (found and any(value in found for value in op.operands)):
            found.update(op.results)
            yield from op.results


def is_only_flipped(codes: ir.Value) -> bool:
    users = edit.users(codes)
    return len(users) == 1 and dequantised.flip_source(users[0]) is not None


def absorb_dequantisations(op: Structured) -> ir.Value | None:
    """An elementwise op that reads codes, where `op` reads what they are dequantised to."""
    if elementwise(op.op) is None or views.viewed(op.op) is not None:
        return None
    inputs, producers = list(op.inputs), {}
    for number, (value, axes) in enumerate(op.inputs):
        x = dequantised.trace(value) if isinstance(value.type, ir.ShapedType) else None
        if x and x.is_narrow and x.is_static and x.is_per_tensor and x.scale is not None:
            inputs[number], producers[number] = (x.codes, axes), x.build().owner
    if not producers:
        return None

    def body(*elements: ir.Value) -> ir.Value:
        given = list(elements)
        for number, producer in producers.items():
            given[number] = edit.inline(producer.regions[0].blocks[0], [given[number]])
        return edit.inline(op.body, given)

    return maps.generic(range(len(op.loops)), inputs, op.output, body).result
