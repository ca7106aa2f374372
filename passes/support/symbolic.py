"""Sizes that are known only when the model runs, as expressions that compute like integers.

A `Symbolic` is kept in a normal form, so `==` proves that two sizes are equal, and a remainder of
zero proves that one divides the other. Their opposites prove nothing.

The order of sizes is that of a model with large inputs: a symbolic size is greater than any
constant. So an open axis never counts as an axis of one element, and strides sort as they nest.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce, total_ordering
from math import gcd, isinf
from typing import Any, TypeAlias, TypeGuard

from iree.compiler import ir
from iree.compiler.dialects import arith, tensor


@dataclass(frozen=True)
class Opaque:
    """An integer of the program, or with an `axis` the extent of a tensor of the program."""

    value: ir.Value
    axis: int | None = None


@dataclass(frozen=True)
class Quotient:
    """A division that is not exact, rounded down."""

    dividend: "Size"
    divisor: "Size"


# A `Symbolic` stands as an atom where a product is a term of a sum.
Atom: TypeAlias = "Opaque | Quotient | Symbolic"


@dataclass(frozen=True)
class Sum:
    """Multiples of atoms and a constant, whose numbers have no common divisor."""

    terms: Mapping[Atom, int]
    constant: int = 0

    def __hash__(self) -> int:
        return hash((frozenset(self.terms.items()), self.constant))

    @property
    def atom(self) -> "Atom | None":
        """The atom that this sum is equal to, if there is one."""
        is_bare = not self.constant and list(self.terms.values()) == [1]
        return next(iter(self.terms)) if is_bare else None


@total_ordering
@dataclass(frozen=True)
class Symbolic:
    """`scale` times the product of `factors`. Arithmetic gives an `int` where they cancel."""

    scale: int
    factors: Counter[Sum] = field(default_factory=Counter)

    @staticmethod
    def of(atom: Opaque | Quotient) -> "Symbolic":
        return Symbolic(1, Counter([Sum({atom: 1})]))

    def __hash__(self) -> int:
        return hash((self.scale, frozenset(self.factors.items())))

    def __add__(self, other: "Size") -> "Size":
        if not isinstance(other, int | Symbolic):
            return NotImplemented
        if not other:
            return self
        (terms, constant), (more, further) = expanded(self), expanded(other)
        return summed(
            {a: terms.get(a, 0) + more.get(a, 0) for a in terms | more}, constant + further
        )

    __radd__ = __add__

    def __neg__(self) -> "Symbolic":
        return Symbolic(-self.scale, self.factors)

    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __rsub__(self, other: int) -> "Size":
        return -self + other

    def __mul__(self, other: "Size") -> "Size":
        if isinstance(other, Symbolic):
            return Symbolic(self.scale * other.scale, self.factors + other.factors)
        if not isinstance(other, int):
            return NotImplemented
        return other and Symbolic(self.scale * other, self.factors)

    __rmul__ = __mul__

    def __floordiv__(self, other: "Size") -> "Size":
        return divided(self, other)

    def __rfloordiv__(self, other: int) -> "Size":
        return divided(other, self)

    def __mod__(self, other: "Size") -> "Size":
        return self - self // other * other

    def __rmod__(self, other: int) -> "Size":
        return other - other // self * self

    def __lt__(self, other: "Size | float") -> bool:
        return magnitude(self) < magnitude(other)

    @property
    def value(self) -> ir.Value:
        """Compute it as an index, at the insertion point."""
        factors = [build_sum(factor) for factor in self.factors.elements()]
        return scaled(reduce(arith.muli, factors), self.scale)


Size: TypeAlias = int | Symbolic


def magnitude(size: Size | float) -> tuple[float, float]:
    if isinstance(size, Symbolic):
        return size.factors.total() * (1 if size.scale > 0 else -1), size.scale
    return (size if isinf(size) else 0), size


def expanded(size: Size) -> tuple[dict[Atom, int], int]:
    """The terms and the constant of `size` as a sum."""
    if isinstance(size, int):
        return {}, size
    if size.factors.total() > 1:
        return {Symbolic(1, size.factors): size.scale}, 0
    (factor,) = size.factors
    return {atom: n * size.scale for atom, n in factor.terms.items()}, factor.constant * size.scale


def summed(terms: Mapping[Atom, int], constant: int) -> Size:
    """Undo `expanded`."""
    terms = {atom: n for atom, n in terms.items() if n}
    if not terms:
        return constant
    scale = gcd(*terms.values(), constant) * (1 if max(terms.values()) > 0 else -1)
    factor = Sum({atom: n // scale for atom, n in terms.items()}, constant // scale)
    factors = factor.atom.factors if isinstance(factor.atom, Symbolic) else Counter([factor])
    return Symbolic(scale, factors)


def divided(dividend: Size, divisor: Size) -> Size:
    """The quotient, with all that divides exactly taken out of it."""
    if isinstance(divisor, Symbolic):
        if isinstance(dividend, Symbolic) and divisor.factors <= dividend.factors:
            rest = dividend.factors - divisor.factors
            return divided(
                Symbolic(dividend.scale, rest) if rest else dividend.scale, divisor.scale
            )
        return dividend and Symbolic.of(Quotient(dividend, divisor))
    if isinstance(dividend, int):
        return dividend // divisor
    if dividend.scale % divisor == 0:
        return Symbolic(dividend.scale // divisor, dividend.factors)
    if divisor < 0:
        return divided(-dividend, -divisor)
    if (common := gcd(dividend.scale, divisor)) > 1:
        return divided(dividend // common, divisor // common)
    terms, constant = expanded(dividend)
    whole = {atom: n // divisor for atom, n in terms.items() if n % divisor == 0}
    if whole or not 0 <= constant < divisor:
        others = {atom: n for atom, n in terms.items() if atom not in whole}
        left = summed(others, constant % divisor)
        return summed(whole, constant // divisor) + divided(left, divisor)
    inner = Sum(terms).atom
    if isinstance(inner, Quotient) and isinstance(inner.divisor, int):
        return divided(inner.dividend + constant * inner.divisor, inner.divisor * divisor)
    return Symbolic.of(Quotient(dividend, divisor))


def build(size: Size) -> ir.Value:
    return size.value if isinstance(size, Symbolic) else arith.constant(ir.IndexType.get(), size)


def scaled(value: ir.Value, scale: int) -> ir.Value:
    return value if scale == 1 else arith.muli(value, build(scale))


def build_sum(factor: Sum) -> ir.Value:
    total = reduce(arith.addi, [scaled(build_atom(atom), n) for atom, n in factor.terms.items()])
    return arith.addi(total, build(factor.constant)) if factor.constant else total


def build_atom(atom: Atom) -> ir.Value:
    if isinstance(atom, Symbolic):
        return atom.value
    if isinstance(atom, Quotient):
        return arith.floordivsi(build(atom.dividend), build(atom.divisor))
    if atom.axis is not None:
        return tensor.dim(atom.value, build(atom.axis))
    is_index = isinstance(atom.value.type, ir.IndexType)
    return atom.value if is_index else arith.index_cast(ir.IndexType.get(), atom.value)


def is_open(size: Any) -> TypeGuard[Symbolic]:
    return isinstance(size, Symbolic)


def fixed(size: Size) -> int:
    """A size that its caller knows not to be open."""
    assert isinstance(size, int), f"{size} is open"
    return size


def open_among(sizes: Iterable[Size]) -> list[Symbolic]:
    return [size for size in sizes if isinstance(size, Symbolic)]
