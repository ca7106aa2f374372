"""A quantisation, and the arithmetic on integers before it, as one multiply-add for each of them.

quantise(relu((a - za) * sa + (b - zb) * sb) / s)    ->    round(clamp(a * ma + b * mb + m))
"""

from dataclasses import replace
from math import inf

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, math, tensor

from padc.passes.fusion.fusible import elementwise
from padc.passes.graph.quantisation import dequantised, linear, parameters
from padc.passes.graph.quantisation.dequantised import SIGN_BIT
from padc.passes.graph.quantisation.linear import Linear, Term
from padc.passes.graph.quantisation.parameters import build_map, number_of, uniform
from padc.passes.graph.quantisation.rounding import ANCHOR, CODES, Rounding, read_bounds
from padc.passes.support import edit, shapes
from padc.passes.support.edit import int_type

# The most steps that a constant of the sum may be. Its rounding to f32 is then far below one step.
LARGEST_OFFSET = 1 << 15


def read(value: ir.Value) -> Rounding | None:
    """`value`, if it is a quantisation by tensor as the importers write it, or the flip of one.

    What it rounds is a tensor here.
    """
    if (source := dequantised.flip_source(value.owner)) is not None:
        inner = read(source) if len(edit.users(source)) == 1 else None
        return inner and replace(inner, zero=inner.zero + SIGN_BIT)
    if (op := elementwise(value.owner)) is None or value.type.element_type != int_type(8):
        return None
    last = edit.yielded(op.body)
    for kind in (arith.TruncIOp, arith.FPToSIOp):
        if not isinstance(last.owner, kind):
            return None
        last = last.owner.in_
    if (clamp := read_bounds(last)) is None:
        return None
    last, low, high = clamp
    zero: float | None = 0
    if isinstance(last.owner, arith.AddFOp):
        last, zero = last.owner.lhs, number_of(last.owner.rhs)
    for kind in (arith.SubFOp, arith.AddFOp):
        if not isinstance(last.owner, kind) or number_of(last.owner.rhs) != ANCHOR:
            return None
        last = last.owner.lhs
    real = parameters.whole_input(op, last)
    if real is None or zero is None or not -SIGN_BIT <= low <= high < CODES:
        return None
    is_whole = all(number % 1 == 0 for number in (zero, low, high)) and abs(zero) < LARGEST_OFFSET
    return Rounding(real, low - zero, high - zero, int(zero)) if is_whole else None


def requantise(q: Rounding) -> ir.Value:
    """The codes of `q`, for a real tensor that is computed from other codes."""
    if (form := linear.trace(q.real)) and form.terms and is_accurate(form):
        return build(q, form)
    source, factor = scaled_source(q.real)
    if isinstance(joined := source.owner, tensor.ConcatOp) and all(
        map(shapes.is_known, joined.inputs)
    ):
        kind = ir.RankedTensorType.get(source.type.shape, int_type(8))
        return tensor.concat(kind, joined.dim, [build_scaled(q, x, factor) for x in joined.inputs])
    return build_scaled(q, source, factor)


def scaled_source(real: ir.Value) -> tuple[ir.Value, np.ndarray]:
    """`real` as a tensor times a constant."""
    op = elementwise(real.owner)
    if op and isinstance(last := edit.yielded(op.body).owner, arith.MulFOp | arith.DivFOp):
        source, number = parameters.whole_input(op, last.lhs), number_of(last.rhs)
        if source is not None and number is not None and 1e-30 < number < 1e30:
            return source, np.array(number if isinstance(last, arith.MulFOp) else 1 / number)
    return real, np.array(1.0)


def build_scaled(q: Rounding, source: ir.Value, factor: np.ndarray) -> ir.Value:
    form = linear.trace(source)
    if not (form and (form := form.times(factor)) and form.terms and is_accurate(form)):
        form = Linear([Term(source, True, factor)], np.array(0.0))
    return build(q, form)


def is_accurate(form: Linear) -> bool:
    """Whether the products and the offset can cancel without the loss of a step."""
    narrow = [term for term in form.terms if term.source.type.element_type.width == 8]
    sizes = [form.offset, *(term.factor * CODES for term in narrow)]
    is_finite = all((np.abs(term.factor) < 1e20).all() for term in form.terms)
    return is_finite and all((np.abs(size) <= LARGEST_OFFSET).all() for size in sizes)


def fits_i32(form: Linear) -> bool:
    kinds = [term.source.type.element_type for term in form.terms]
    if not all(isinstance(kind, ir.IntegerType) for kind in kinds):
        return False
    sizes = (np.abs(term.factor).max() * 2.0**kind.width for term, kind in zip(form.terms, kinds))
    return sum(sizes) + np.abs(form.offset).max() < 2.0**30


def build(q: Rounding, form: Linear) -> ir.Value:
    form, f32 = form.clamped(q.low, q.high), ir.F32Type.get()
    if keeps_codes(q, form):
        return form.terms[0].source

    def real(element: ir.Value, term: Term) -> ir.Value:
        if element.type == f32:
            return element
        return (arith.sitofp if term.is_signed else arith.uitofp)(f32, element)

    def body(*elements: ir.Value) -> ir.Value:
        count = len(form.terms)
        total = None if uniform(form.offset) == 0 else elements[-1]
        for term, element, factor in reversed(list(zip(form.terms, elements, elements[count:]))):
            x = real(element, term)
            total = arith.mulf(x, factor) if total is None else math.fma(x, factor, total)
        return Rounding(total, form.low, form.high, q.zero, fits_i32(form)).build()

    arrays = [*(term.factor for term in form.terms), form.offset]
    operands = [*(term.source for term in form.terms), *(x.astype(np.float32) for x in arrays)]
    return build_map(operands, int_type(8), body)


def keeps_codes(q: Rounding, form: Linear) -> bool:
    """Whether `form` undoes a dequantisation with the parameters of `q`."""
    (term, *others), offset = form.terms, uniform(form.offset)
    if others or term.source.type.element_type != int_type(8) or offset is None:
        return False
    shift, least = round(offset), -SIGN_BIT * term.is_signed
    error = abs(offset - shift) + abs((uniform(term.factor) or inf) - 1) * CODES
    covers = form.low <= least + shift and least + CODES - 1 + shift <= form.high
    return error < 0.25 and covers and (shift + q.zero) % CODES == 0
