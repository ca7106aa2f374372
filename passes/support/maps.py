"""Linear indexing maps as plain data, and `linalg.generic` built from them."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import linalg, tensor

from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.dialects.kernel import LOOP_NAME
from padc.passes.support import edit
from padc.passes.support.index import Int
from padc.passes.support.shapes import shape_of

# One axis of an operand, as a sum of loops times coefficients: {p: stride, r: dilation}.
Terms = Mapping[Any, int]
Access = tuple[ir.Value, Sequence[Terms]]

LOOPS = "padc.loops"


def identity(loops: Iterable[Hashable]) -> list[Terms]:
    return [{loop: 1} for loop in loops]


def evaluate(terms: Terms, at: Mapping[Any, Int]) -> Int:
    """The coordinate along an axis. A loop that `at` lacks is at zero."""
    return sum((at[loop] * scale for loop, scale in terms.items() if loop in at), Int())


def span(terms: Terms, extents: Mapping[Any, Any]) -> Any:
    """How many elements lie from the first coordinate of an axis to its last, as a `Size`."""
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


@dataclass(frozen=True)
class Structured:
    """A linalg op, named or generic, with linear maps.

    Its loops go by the names that padc gave them, or else by their numbers.
    """

    op: ir.OpView
    loops: Sequence[Any]
    inputs: Sequence[Access]
    output: Access
    further_outputs: Sequence[Access] = ()

    @staticmethod
    def match(op: ir.OpView | ir.Block, *, several_outputs: bool = False) -> "Structured | None":
        maps = None if isinstance(op, ir.Block) else linalg.get_indexing_maps(op)
        outputs = 0 if maps is None else len(op.regions[0].blocks[0].operations[-1].operands)
        if maps is None or not (outputs == 1 or (several_outputs and outputs)):
            return None
        loops: list[Any] = list(range(maps[0].value.n_dims))
        if LOOPS in op.attributes:
            loops = loop_names(op, len(loops))
        accesses = []
        for value, attribute in zip(op.operands, maps):
            axes: list[Any] = [read_terms(each, loops) for each in attribute.value.results]
            if None in axes:
                return None
            accesses.append((value, axes))
        first, *further = accesses[-outputs:]
        return Structured(op, loops, accesses[:-outputs], first, further)

    @staticmethod
    def read(op: ir.OpView) -> "Structured":
        structured = Structured.match(op, several_outputs=True)
        if structured is None:
            raise IRError(op, "must have an output and linear indexing maps")
        return structured

    @property
    def outputs(self) -> list[Access]:
        return [self.output, *self.further_outputs]

    @property
    def body(self) -> ir.Block:
        return self.op.regions[0].blocks[0]

    @property
    def used_operands(self) -> list[Access]:
        """The operands that the body reads, which may include the output."""
        pairs = zip([*self.inputs, self.output], self.body.arguments)
        return [access for access, argument in pairs if edit.has_uses(argument)]

    @property
    def is_elementwise(self) -> bool:
        """Whether each element of the output comes from one element of each input."""
        return (
            is_projection(self.output[1])
            and len(loops_in(self.output[1])) == len(self.loops)
            and all(is_projection(axes) for _, axes in self.inputs)
        )

    @property
    def extents(self) -> dict[Any, Any]:
        """The `Size` of each loop."""
        sizes = {
            loop: size
            for value, axes in [*self.inputs, self.output]
            for terms, size in zip(axes, shape_of(value))
            for loop in terms
            if terms == {loop: 1}
        }
        return {loop: sizes[loop] for loop in self.loops}


def loop_names(op: ir.OpView, count: int) -> list[str]:
    attribute = op.attributes[LOOPS]
    listed = list(attribute) if isinstance(attribute, ir.ArrayAttr) else [None]
    names = [name.value if isinstance(name, ir.StringAttr) else "" for name in listed]
    known = all(re.fullmatch(f"{LOOP_NAME}|k0", name) for name in names)
    if not known or not count == len(names) == len(set(names)):
        raise IRError(
            op,
            f"needs '{LOOPS}' to give its {count} loops names from t, p0.., s0.., g, q, k, r0.., c",
        )
    return names


def loops_in(axes: Sequence[Terms]) -> list[Any]:
    return [loop for terms in axes for loop in terms]


def is_projection(axes: Sequence[Terms]) -> bool:
    """Whether each axis is a loop of its own, or stays at zero."""
    loops = loops_in(axes)
    return len(set(loops)) == len(loops) and all(sum(terms.values()) <= 1 for terms in axes)


def is_whole(access: Access) -> bool:
    """Whether `access` meets each element of its tensor, along loops of their own."""
    value, axes = access
    return is_projection(axes) and all(terms or n == 1 for terms, n in zip(axes, value.type.shape))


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
    """A generic that reduces over the loops which its output lacks.

    The loops are a range of numbers, or else names, which are recorded on the op.
    """
    return generic_with_outputs(loops, inputs, [output], lambda *elements: [body(*elements)])


def generic_with_outputs(
    loops: Sequence[Hashable],
    inputs: Sequence[Access],
    outputs: Sequence[Access],
    body: Callable[..., Sequence[ir.Value]],
) -> linalg.GenericOp:
    """As `generic`, with a `body` that gives an element for each of several outputs."""
    kept = [loop for _, axes in outputs for loop in loops_in(axes)]
    operands = [*inputs, *outputs]
    op = linalg.GenericOp(
        [value.type for value, _ in outputs if isinstance(value.type, ir.RankedTensorType)],
        [value for value, _ in inputs],
        [value for value, _ in outputs],
        [affine_map(loops, axes) for _, axes in operands],
        ["parallel" if loop in kept else "reduction" for loop in loops],
    )
    if not isinstance(loops, range):
        op.attributes[LOOPS] = ir.ArrayAttr.get([ir.StringAttr.get(loop) for loop in loops])
    block = op.regions[0].blocks.append(*[edit.element_of(value.type) for value, _ in operands])
    with ir.InsertionPoint(block):
        linalg.yield_(list(body(*block.arguments)))
    return op


def tabulate(
    shape: Sequence[dma.Index], element: ir.Type, compute: Callable[[list[Int]], ir.Value]
) -> ir.Value:
    """The tensor that holds `compute(coordinates)`."""
    loops = range(len(shape))
    return generic(
        loops,
        [],
        (tensor.empty(list(shape), element), identity(loops)),
        lambda _: compute([Int.of(linalg.IndexOp(axis).result) for axis in loops]),
    ).result
