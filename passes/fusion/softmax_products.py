"""Recognises a product whose image is the softmax of some scores, as importers write that.

    %most = max(%scores)                      or, so that a row of -inf gives zeros,
    %e = exp(%scores - %most)                 %e = exp(%scores - select(%most == -inf, 0, %most))
    %total = sum(%e)                          %total = sum(%e)
    %y = product(%e / %total, %value)         %y = product(%e, %value) / select(%total == 0, 1, ..)

Reshapes may stand between any two of these. They keep the order of the elements, so every tensor
here is taken as a matrix with a row for each query.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

from iree.compiler import ir
from iree.compiler.dialects import arith, math

from padc.passes.fusion.row_patterns import RESHAPES, applied, row_reduction, unreshaped
from padc.passes.support import edit, maps


@dataclass(frozen=True)
class SoftmaxProduct:
    scores: ir.Value
    result: ir.Value  # in the order of the product's own result
    reductions: Sequence[ir.OpView]
    zero_if_masked: bool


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
    found = SoftmaxProduct(scores, result, [maximum, summation], not quotient)
    return found if only_leads_to(scores, product.op, result) else None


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


def only_leads_to(scores: ir.Value, product: ir.OpView, result: ir.Value) -> bool:
    """Whether nothing but `result` needs the scores, so that they need not be stored."""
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
