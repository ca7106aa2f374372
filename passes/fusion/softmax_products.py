"""Recognises a product whose image is the softmax of some scores, as importers write that.

    %most = max(%scores)                      or, so that a row of -inf gives zeros,
    %e = exp(%scores - %most)                 %e = exp(%scores - select(%most == -inf, 0, %most))
    %total = sum(%e)                          %total = sum(%e)
    %y = product(%e / %total, %value)         %y = product(%e, %value) / select(%total == 0, 1, ..)

Reshapes may stand between any two of these. They keep the order of the elements, so every tensor
here is taken as a matrix with a row for each query.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf

from iree.compiler import ir
from iree.compiler.dialects import arith, math

from padc.passes.fusion.fusible import elementwise, is_fusible
from padc.passes.fusion.group import is_reducing_generic
from padc.passes.fusion.producers import constant_of
from padc.passes.fusion.row_patterns import RESHAPES, applied, row_reduction, unreshaped
from padc.passes.support import edit, maps
from padc.passes.support.views import views_of

LOGARITHM = [arith.CmpFOp, arith.MulFOp, arith.SelectOp, math.LogOp, arith.SubFOp, arith.SelectOp]


@dataclass(frozen=True)
class SoftmaxProduct:
    scores: ir.Value
    result: ir.Value  # in the order of the product's own result
    reductions: Sequence[ir.OpView]
    zero_if_masked: bool
    log_totals: ir.Value | None = None

    @property
    def results(self) -> list[ir.Value]:
        return [self.result, *([] if self.log_totals is None else [self.log_totals])]


def match(product: maps.Structured) -> SoftmaxProduct | None:
    """`product` must sum over the last axis of its image, which is the keys."""
    keys, weights = product.extents["c"], uncast(product.inputs[0][0])
    quotient = applied(weights, arith.DivFOp, keys)
    powers = quotient[0] if quotient else weights
    power = applied(powers, math.ExpOp, keys)
    difference = power and applied(power[0], arith.SubFOp, keys)
    if not difference or any(isinstance(x, float) for x in difference):
        return None
    scores, most = difference
    if quotient:
        result, total = product.op.result, quotient[1]
    elif division := dividing(product.op.result, product.extents["k"]):
        result, total = division.result, unless(unreshaped(division.operands[1]), 0, 1)
        most = unless(most, -inf, 0)
    else:
        return None
    maximum = row_reduction(most, arith.MaximumFOp, -inf, scores, keys)
    summation = row_reduction(total, arith.AddFOp, 0, powers, keys)
    if maximum is None or summation is None or isinstance(scores, float):
        return None
    if str(scores.type.element_type) != "f32":
        return None
    reductions, logarithms = [maximum, summation], log_totals(maximum, summation, result)
    found = SoftmaxProduct(scores, result, reductions, not quotient, logarithms)
    return found if is_private(scores, product.op, found) else None


def log_totals(maximum: ir.OpView, summation: ir.OpView, result: ir.Value) -> ir.Value | None:
    """`most + log(total)`, which training keeps for the backward, if that follows `result`."""

    def results_after(value: ir.Value) -> Iterator[ir.Value]:
        for op in edit.users(value):
            yield from results_after(op.result) if isinstance(op, RESHAPES) else op.results

    for logarithm in filter(is_logarithm, results_after(summation.results[0])):
        for total in results_after(logarithm):
            terms = [x for x in applied(total, arith.AddFOp, 1) or () if isinstance(x, ir.Value)]
            is_here = total.owner.operation.block == result.owner.operation.block
            is_sum = terms == [maximum.results[0], logarithm]
            if is_sum and is_here and edit.precedes(result, total.owner):
                return total
    return None


def is_logarithm(value: ir.Value) -> bool:
    """Whether it is that of one tensor as importers write it, with a case for subnormal numbers.

    That case is `log(x * c) - d`, which for a softmax's total of zero is -inf all the same.
    """
    op = elementwise(value.owner)
    if op is None or len(op.inputs) != 1 or op.inputs[0][1] != op.output[1]:
        return False
    *ops, _ = op.body.operations
    if list(map(type, ops)) != LOGARITHM:
        return False
    test, scaled, choice, logarithm, corrected, result = ops
    x, bound, factor = op.body.arguments[0], constant_of(test.rhs), constant_of(scaled.rhs)
    return (
        [test.lhs, scaled.lhs, *choice.operands] == [x, x, test.result, scaled.result, x]
        and [logarithm.operand, corrected.lhs] == [choice.result, logarithm.result]
        and list(result.operands) == [test.result, corrected.result, logarithm.result]
        and test.predicate.value == arith.CmpFPredicate.OLT
        and bound is not None
        and factor is not None
        and 0 < bound.value < 1 < factor.value
    )


def without_softmax(product: maps.Structured) -> SoftmaxProduct | None:
    """`product`, if its image is f32 scores that are already rounded to the type of its values."""
    image, values = (value for value, _ in product.inputs)
    scores = uncast(image)
    is_rounded_alike = (
        image.type.element_type == views_of(values, widened=True)[0].base.type.element_type
    )
    if str(scores.type.element_type) != "f32" or not is_rounded_alike:
        return None
    return SoftmaxProduct(scores, product.op.result, [], zero_if_masked=False)


def uncast(value: ir.Value) -> ir.Value:
    """What `value` is a reshape of, or a rounding of to 16 bits."""
    rounded = applied(unreshaped(value), arith.TruncFOp, 1)
    return rounded[0] if rounded and value.type.element_type.width == 16 else unreshaped(value)


def dividing(value: ir.Value, row: int) -> ir.OpView | None:
    """The only user of `value` or of its reshape, if that divides each row by a number."""
    while len(users := edit.users(value)) == 1 and isinstance(users[0], RESHAPES):
        value = users[0].result
    if len(users) != 1 or len(users[0].results) != 1:
        return None
    operands = applied(users[0].results[0], arith.DivFOp, row)
    if not operands or any(isinstance(x, float) for x in operands):
        return None
    in_order = [unreshaped(x) for x in list(users[0].operands)[:2]] == list(operands)
    return users[0] if in_order and operands[0] == unreshaped(value) else None


def unless(value: ir.Value, special: float, replacement: float) -> ir.Value | None:
    """`x`, if `value` is `select(x == special, replacement, x)`."""
    choice = applied(value, arith.SelectOp, 1)
    test = choice and applied(choice[0], arith.CmpFOp, 1)
    if not choice or not test or not all(isinstance(x, float) for x in (choice[1], test[1])):
        return None
    assert isinstance(choice[0], ir.Value)
    comparison = edit.yielded(choice[0].owner.regions[0].blocks[0]).owner
    is_equality = comparison.predicate.value == arith.CmpFPredicate.OEQ
    is_same = isinstance(choice[2], ir.Value) and isinstance(test[0], ir.Value)
    has_numbers = (test[1], choice[1]) == (special, replacement)
    return test[0] if is_equality and has_numbers and is_same and choice[2] == test[0] else None


def is_private(scores: ir.Value, product: ir.OpView, softmax: SoftmaxProduct) -> bool:
    """Whether `scores` need not be stored. A backward in the same graph computes them again."""
    if softmax.log_totals is None:
        return only_leads_to(scores, product, softmax.result)
    return is_only_summed(scores)


def is_only_summed(scores: ir.Value) -> bool:
    return all(map(is_reducing_generic, last_users(scores)))


def last_users(scores: ir.Value) -> Iterator[ir.OpView]:
    """The ops that take `scores`, or what elementwise ops and views make of them."""
    pending, seen = [scores], set[ir.OpView]()
    while pending:
        for user in set(edit.users(pending.pop())) - seen:
            seen.add(user)
            if is_fusible(user):
                pending += user.results
            else:
                yield user


def only_leads_to(scores: ir.Value, product: ir.OpView, result: ir.Value) -> bool:
    """Whether nothing but `result` needs the scores."""
    pending, seen = [scores], {result}
    while pending:
        for user in edit.users(pending.pop()):
            is_before = user.operation.block == product.operation.block and (
                user.is_before_in_block(result.owner) or user == result.owner
            )
            if not is_before or not user.results:
                return False
            pending += [value for value in user.results if value not in seen]
            seen.update(user.results)
    return True
