"""A tensor of floats as a sum of integer tensors times constants, perhaps clamped."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith

from padc.passes.fusion.fusible import elementwise
from padc.passes.graph.quantisation import dequantised, parameters
from padc.passes.graph.quantisation.parameters import number_of, uniform
from padc.passes.support import edit
from padc.passes.support.maps import Structured

Predicate = arith.CmpFPredicate
GREATER = Predicate.OGT, Predicate.OGE, Predicate.UGT, Predicate.UGE
LESS = Predicate.OLT, Predicate.OLE, Predicate.ULT, Predicate.ULE
MOST_TERMS = 4


@dataclass(frozen=True, eq=False)
class Term:
    source: ir.Value
    is_signed: bool
    factor: np.ndarray


@dataclass(frozen=True, eq=False)
class Linear:
    """`clamp(offset + sum(source * factor), low, high)`. With no terms it is a constant."""

    terms: Sequence[Term]
    offset: np.ndarray
    low: float = -inf
    high: float = inf

    @property
    def is_clamped(self) -> bool:
        return (self.low, self.high) != (-inf, inf)

    def times(self, factor: np.ndarray) -> "Linear | None":
        number = uniform(factor) if self.is_clamped else 1
        if number is None or number <= 0 or not np.isfinite(factor).all():
            return None
        terms = [replace(term, factor=term.factor * factor) for term in self.terms]
        return Linear(terms, self.offset * factor, self.low * number, self.high * number)

    def plus(self, other: "Linear | None") -> "Linear | None":
        if other is None or self.is_clamped or other.is_clamped:
            return None
        terms = [*self.terms, *other.terms]
        return Linear(terms, self.offset + other.offset) if len(terms) <= MOST_TERMS else None

    def clamped(self, low: float, high: float) -> "Linear":
        return replace(self, low=min(max(self.low, low), high), high=min(max(self.high, low), high))


def trace(value: ir.Value) -> Linear | None:
    """`value` in terms of codes and accumulators, through floats that nothing else needs."""
    if (x := dequantised.trace(value)) and x.is_static:
        scale = np.asarray(1 if x.scale is None else x.scale, np.float64)
        return Linear([Term(x.codes, x.is_signed, scale)], -x.zero * scale)
    op = elementwise(value.owner)
    if op is None or len(edit.users(value)) > 1:
        return None
    return evaluate(op, edit.yielded(op.body))


def evaluate(op: Structured, scalar: ir.Value) -> Linear | None:
    """What `scalar` is, in the body of the elementwise `op`."""
    if scalar.type != ir.F32Type.get():
        return None
    if isinstance(constant := parameters.read(op, scalar), np.ndarray):
        return Linear([], constant.astype(np.float64))
    if (source := parameters.whole_input(op, scalar)) is not None:
        return trace(source)
    if clamp := read_clamp(scalar):
        inner = evaluate(op, clamp[0])
        return inner and inner.clamped(*clamp[1:])
    last = scalar.owner
    if not isinstance(last, arith.AddFOp | arith.SubFOp | arith.MulFOp | arith.DivFOp):
        return None
    left = evaluate(op, last.lhs)
    if left is None or (right := evaluate(op, last.rhs)) is None:
        return None
    if isinstance(last, arith.AddFOp | arith.SubFOp):
        return left.plus(right if isinstance(last, arith.AddFOp) else right.times(np.array(-1)))
    if isinstance(last, arith.MulFOp) and right.terms:
        left, right = right, left
    if right.terms or right.is_clamped:
        return None
    with np.errstate(all="ignore"):
        return left.times(right.offset if isinstance(last, arith.MulFOp) else 1 / right.offset)


def read_clamp(scalar: ir.Value) -> tuple[ir.Value, float, float] | None:
    """What `scalar` is a maximum or a minimum of, with a constant, and the bounds that gives."""
    op = scalar.owner
    if isinstance(op, arith.MaximumFOp | arith.MinimumFOp):
        inner, bound, is_maximum = op.lhs, number_of(op.rhs), isinstance(op, arith.MaximumFOp)
    elif isinstance(op, arith.SelectOp) and isinstance(test := op.condition.owner, arith.CmpFOp):
        inner, bound, predicate = test.lhs, number_of(test.rhs), Predicate(test.predicate.value)
        keeps_inner = op.true_value == inner
        other = op.false_value if keeps_inner else op.true_value
        if not (keeps_inner or op.false_value == inner) or predicate not in GREATER + LESS:
            return None
        if number_of(other) != bound:
            return None
        is_maximum = keeps_inner == (predicate in GREATER)
    else:
        return None
    if bound is None or not np.isfinite(bound):
        return None
    return (inner, bound, inf) if is_maximum else (inner, -inf, bound)
