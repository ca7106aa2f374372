"""The scalar code that takes a float to its 8-bit code, in the kernels of a quantised model."""

from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith

from padc.passes.graph.quantisation.dequantised import build_code
from padc.passes.graph.quantisation.parameters import number_of
from padc.passes.support.edit import int_type

# A float near this has a last place of 1. Adding it rounds, and leaves the integer in the low bits.
ANCHOR = 1.5 * 2**23
CODES = 256
# On the comparison with the upper bound: the float is known to be less than 2^31.
FITS_I32 = "padc.fits_i32"
COMPARISONS = arith.CmpFPredicate.OGT, arith.CmpFPredicate.OLT


@dataclass(frozen=True)
class Rounding:
    """The low 8 bits of `round(clamp(real, low, high)) + zero`. A NaN gives what `low` does."""

    real: ir.Value
    low: float
    high: float
    zero: int
    fits_i32: bool = False

    def build(self) -> ir.Value:
        """A tie goes to the even integer, so only an even zero point is added with the anchor."""
        x = self.real
        for predicate, number in zip(COMPARISONS, (self.low, self.high)):
            bound = arith.constant(x.type, float(number))
            is_inside = arith.cmpf(predicate, x, bound)
            x = arith.select(is_inside, x, bound)
        if self.fits_i32:
            is_inside.owner.attributes[FITS_I32] = ir.UnitAttr.get()
        is_odd = self.zero % 2
        anchored = arith.addf(x, arith.constant(x.type, ANCHOR + (0 if is_odd else self.zero)))
        code = arith.trunci(int_type(8), arith.bitcast(int_type(32), anchored))
        return arith.addi(code, build_code(self.zero)) if is_odd else code

    def zero_as(self, is_signed: bool) -> int | None:
        """The zero point for codes of that sign, unless those would wrap round."""
        least = -CODES // 2 * is_signed
        zero = (round(self.low) + self.zero - least) % CODES + least - round(self.low)
        return zero if round(self.high) + zero < least + CODES else None


def anchored_of(code: ir.Value) -> tuple[arith.AddFOp, int] | None:
    """The addition that rounds for `code`, and what is added to its low bits afterwards."""
    later: float | None = 0
    if isinstance(code.owner, arith.AddIOp):
        code, later = code.owner.lhs, number_of(code.owner.rhs)
    if code.type != int_type(8) or later is None:
        return None
    for kind in (arith.TruncIOp, arith.BitcastOp):
        if not isinstance(code.owner, kind):
            return None
        code = code.owner.in_
    return (code.owner, int(later)) if isinstance(code.owner, arith.AddFOp) else None


def read(code: ir.Value) -> Rounding | None:
    """What `code` is the `build` of."""
    if (found := anchored_of(code)) is None or (clamp := read_bounds(found[0].lhs)) is None:
        return None
    (add, later), (real, low, high) = found, clamp
    early = (number_of(add.rhs) or 0) - ANCHOR
    if early % 2 or max(abs(early), -low, high) > ANCHOR / 8 or not low <= high:
        return None
    fits_i32 = FITS_I32 in add.lhs.owner.condition.owner.attributes
    return Rounding(real, low, high, int(early) + later, fits_i32)


def read_bounds(x: ir.Value) -> tuple[ir.Value, float, float] | None:
    """What `x` is clamped from, and the bounds, if a NaN gives the lower one."""
    bounds: list[float] = []
    for predicate in reversed(COMPARISONS):
        select = x.owner
        test = select.condition.owner if isinstance(select, arith.SelectOp) else None
        if not isinstance(test, arith.CmpFOp) or test.predicate.value != predicate:
            return None
        x, bound = select.true_value, number_of(select.false_value)
        if test.lhs != x or bound is None or number_of(test.rhs) != bound:
            return None
        bounds.insert(0, bound)
    return x, bounds[0], bounds[1]
