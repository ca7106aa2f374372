"""Convolutions, matrix products and poolings become one kind of contraction."""

from math import inf, nan
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg

from padc.dialects.diagnostics import remark
from padc.passes.graph.totals import EXTREMES, SUMS, empty_like, finish
from padc.passes.support import edit, maps
from padc.passes.support.kernel import loop_order
from padc.passes.support.maps import Access, Structured


class Declined(Exception):
    """The op reduces two operands, but cannot be brought to the form."""


def conv_to_implicit_gemm(module: ir.Operation) -> None:
    """Rewrite each convolution as a contraction that sees its input through a coordinate map.

        out[n,p,q,g,k] += image[n, p*S + r*D, q*S + s*D, g, c] * filter[g,k,r,s,c]

    Rank, layout, stride, dilation and groups are data in the maps, and `padc.loops` names the
    role of each loop. No data moves: there is no im2col matrix, and a pad in front is left to
    fold into the copy of each tile. A matrix product is the case with no taps, and a pooling
    the case with no filter. Sums start at zero and are kept in at least f32; adding the
    initial value and rounding follow as an elementwise op.
    """
    for op in edit.find(module, ir.OpView, host_only=True):
        if not op.operation.name.startswith("linalg.") or maps.LOOPS in op.attributes:
            continue
        structured = Structured.match(op)
        if structured and is_candidate(structured):
            try:
                with ir.InsertionPoint(op), op.location:
                    edit.replace(op, rewrite(structured))
            except Declined as reason:
                remark(op, f"not made an implicit GEMM: {reason}")
    edit.erase_unused(module)


def tensor_inputs(op: Structured) -> list[int]:
    return [n for n, (value, _) in enumerate(op.inputs) if isinstance(value.type, ir.ShapedType)]


def is_candidate(op: Structured) -> bool:
    reduces = len(maps.loops_in(op.output[1])) < len(op.loops)
    return reduces and len(op.op.results) == 1 and len(tensor_inputs(op)) == 2


def rewrite(op: Structured) -> ir.Value:
    if any(getattr(value.type, "encoding", None) is not None for value in op.op.operands):
        raise Declined("an operand has an encoding")
    order = sorted(tensor_inputs(op), key=lambda n: maps.is_projection(op.inputs[n][1]))
    image, weights = (op.inputs[n] for n in order)
    is_pooling = not edit.has_uses(op.body.arguments[order[1]])
    names = name_loops(op, image, weights, is_pooling)
    combiner, term = split_body(op)

    def named(access: Access) -> Access:
        return access[0], [{names[loop]: n for loop, n in terms.items()} for terms in access[1]]

    def accumulate(first: ir.Value, second: ir.Value, total: ir.Value) -> ir.Value:
        arguments = [value for value, _ in op.inputs]  # Scalars, such as zero points, stay.
        arguments[order[0]], arguments[order[1]] = first, second
        if isinstance(term.owner, arith.MulFOp):  # Widened first, the product is not rounded.
            factors = [edit.inline(op.body, arguments, factor) for factor in term.owner.operands]
            value = arith.mulf(*(edit.convert_float(factor, total.type) for factor in factors))
        else:
            value = edit.convert_float(edit.inline(op.body, arguments, term), total.type)
        return type(combiner)(total, value).result

    initial, axes = named(op.output)
    element, fill = initial.type.element_type, edit.constant_fill(initial)
    if isinstance(combiner, SUMS):
        start = edit.zero(edit.accumulator_type(element))
    else:
        start = neutral(combiner, element) if fill is None else fill
    accumulator = linalg.fill(start, outs=[empty_like(initial, start.type)])
    loops = sorted(names.values(), key=loop_order)
    accumulator = maps.generic(
        loops, [named(image), named(weights)], (accumulator, axes), accumulate
    ).result
    includes_initial = edit.same(start, fill) or edit.is_zero(fill)
    return finish(accumulator, initial, None if includes_initial else type(combiner))


def neutral(combiner: ir.OpView, element: ir.Type) -> ir.Value:
    """The value that a maximum or minimum passes over."""
    name, bits = combiner.operation.name.removeprefix("arith."), getattr(element, "width", 64)
    if isinstance(element, ir.FloatType):
        if bits < 16:
            raise Declined(f"{element} has no infinity for a maximum or minimum to start from")
        return arith.constant(element, {"maximumf": -inf, "minimumf": inf}.get(name, nan))
    if bits > 64:
        raise Declined(f"{element} is wider than 64 bits")
    half = 1 << (bits - 1)
    return arith.constant(
        element, {"maxsi": -half, "minsi": half - 1, "maxui": 0, "minui": -1}[name]
    )


def name_loops(op: Structured, image: Access, weights: Access, is_pooling: bool) -> dict[Any, str]:
    """The role of each loop, from the operands that it runs over."""
    if not (maps.is_whole(weights) and maps.is_whole(op.output)):
        raise Declined("only one operand may be seen through a window")
    in_image, in_filter, kept = (maps.loops_in(access[1]) for access in (image, weights, op.output))
    reduced = [loop for loop in in_image if loop not in kept]
    if len(set(in_image)) < len(in_image) or not set(reduced) <= set(in_filter):
        raise Declined("each reduced loop must run once over each operand")
    if len(reduced) + len(kept) < len(op.loops):
        raise Declined("each reduced loop must run once over each operand")
    alone = [loop for terms in image[1] for loop in terms if terms == {loop: 1}]
    if is_pooling:  # Of the axes that no window slides along, the first is the batch.
        groups, features, channels = [loop for loop in kept if loop in alone][1:][-1:], [], []
    else:
        groups = [loop for loop in kept if loop in in_filter and loop in in_image]
        features = [loop for loop in kept if loop in in_filter and loop not in in_image]
        channels = [loop for loop in reduced if loop in alone][-1:]
    if len(groups) > 1 or len(features) > 1:
        raise Declined("it has more than one group or output-channel loop")
    names = {loop: "g" for loop in groups} | {loop: "k" for loop in features}
    names |= {loop: "c" for loop in channels}
    for role, loops in (("p", kept), ("r", reduced)):
        rest = [loop for loop in loops if loop not in names]
        names |= {loop: f"{role}{number}" for number, loop in enumerate(rest)}
    return names


def split_body(op: Structured) -> tuple[ir.OpView, ir.Value]:
    """The op that updates the output, and the term that it takes in."""
    combiner, total = edit.yielded(op.body).owner, op.body.arguments[-1]
    if not edit.is_scalar_code(op.body) or not isinstance(combiner, SUMS + EXTREMES):
        raise Declined("its body is no plain sum, maximum or minimum")
    terms = [value for value in combiner.operands if value != total]
    if len(terms) != 1 or len(list(total.uses)) != 1:
        raise Declined("its body must use the output once, to update it")
    return combiner, terms[0]
