"""Linear indexing maps as plain data, and `linalg.generic` built from them."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import linalg

from padc.passes.support.index import Int

# One axis of an operand, as a sum of loops times coefficients: {p: stride, r: dilation}.
Terms = Mapping[Any, int]
Access = tuple[ir.Value, Sequence[Terms]]

LOOPS = "padc.loops"


def identity(loops: Iterable[Hashable]) -> list[Terms]:
    return [{loop: 1} for loop in loops]


def evaluate(terms: Terms, at: Mapping[Any, Int]) -> Int:
    """The coordinate along an axis. A loop that `at` lacks is at zero."""
    return sum((at[loop] * scale for loop, scale in terms.items() if loop in at), Int())


def span(terms: Terms, extents: Mapping[Any, int]) -> int:
    """How many cells lie from the first coordinate of an axis to its last."""
    return 1 + sum(scale * (extents.get(loop, 1) - 1) for loop, scale in terms.items())


def read_terms(expression: ir.AffineExpr, loops: Sequence[Hashable]) -> Terms | None:
    """`expression` as a sum of `loops` with positive coefficients, if it is one."""
    if isinstance(expression, ir.AffineDimExpr):
        return {loops[expression.position]: 1}
    if isinstance(expression, ir.AffineConstantExpr):
        return None if expression.value else {}
    if not isinstance(expression, ir.AffineAddExpr | ir.AffineMulExpr):
        return None
    left, right = read_terms(expression.lhs, loops), expression.rhs
    if left is None:
        return None
    if isinstance(expression, ir.AffineMulExpr):
        scale = right.value if isinstance(right, ir.AffineConstantExpr) else 0
        return {loop: n * scale for loop, n in left.items()} if scale > 0 else None
    rest = read_terms(right, loops)
    return None if rest is None or left.keys() & rest.keys() else {**left, **rest}


def loops_of(op: linalg.GenericOp) -> list[Any]:
    """The names that padc gave the loops of `op`, or else their numbers."""
    if LOOPS in op.attributes:
        return [name.value for name in op.attributes[LOOPS]]
    return list(range(len(op.iterator_types)))


def read_maps(op: linalg.GenericOp) -> list[list[Terms]] | None:
    """The axes of each operand, if all are linear."""
    loops, operands = loops_of(op), []
    for attribute in op.indexing_maps:
        axes = [read_terms(expression, loops) for expression in attribute.value.results]
        if None in axes:
            return None
        operands.append([terms for terms in axes if terms is not None])
    return operands


def accesses(op: linalg.GenericOp) -> list[Access]:
    """Each operand of a generic whose maps are known to be linear, with its axes."""
    operands = read_maps(op)
    assert operands is not None
    return list(zip(op.operands, operands))


def extents_of(op: linalg.GenericOp) -> dict[Any, int]:
    sizes = {
        loop: size
        for value, axes in accesses(op)
        for terms, size in zip(axes, getattr(value.type, "shape", ()))
        for loop in terms
        if terms == {loop: 1}
    }
    return {loop: sizes[loop] for loop in loops_of(op)}


def affine_map(loops: Sequence[Hashable], axes: Sequence[Terms]) -> ir.AffineMap:
    def expression(terms: Terms) -> ir.AffineExpr:
        parts = (ir.AffineDimExpr.get(loops.index(loop)) * n for loop, n in terms.items())
        return sum(parts, ir.AffineConstantExpr.get(0))

    return ir.AffineMap.get(len(loops), 0, [expression(terms) for terms in axes])


def generic(
    loops: Sequence[Hashable],
    inputs: Sequence[Access],
    output: Access,
    body: Callable[..., ir.Value],
) -> linalg.GenericOp:
    """A generic that reduces over the loops which its output lacks. Named loops are recorded."""
    kept = {loop for terms in output[1] for loop in terms}
    operands = [*inputs, output]
    op = linalg.GenericOp(
        [output[0].type],
        [value for value, _ in inputs],
        [output[0]],
        [affine_map(loops, axes) for _, axes in operands],
        ["parallel" if loop in kept else "reduction" for loop in loops],
    )
    if any(isinstance(loop, str) for loop in loops):
        op.attributes[LOOPS] = ir.ArrayAttr.get([ir.StringAttr.get(loop) for loop in loops])
    block = op.regions[0].blocks.append(*[value.type.element_type for value, _ in operands])
    with ir.InsertionPoint(block):
        linalg.yield_([body(*block.arguments)])
    return op
