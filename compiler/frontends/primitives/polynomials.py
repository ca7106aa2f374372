"""What is known of a size before the model runs: which other sizes it equals, and its bounds.

A polynomial is kept in a normal form, so `==` proves that two sizes are equal. `!=` proves nothing.
"""

import bisect
import functools
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from math import gcd, inf, isinf
from typing import Any, TypeAlias

Bounds: TypeAlias = tuple[Any, Any]  # the least and the greatest value, which may be infinite
FARTHEST_BOUND = 1 << 32  # that `assume_not_negative` looks for


@dataclass(eq=False)
class Symbol:
    """An integer of which only the bounds are known. Symbols are numbered as they are made."""

    least: float = -inf
    most: float = inf
    number: int = field(default_factory=itertools.count().__next__)


@dataclass(frozen=True)
class Quotient:
    """Rounded down. The divisor is positive, and the dividend's coefficients are less than it."""

    dividend: "Polynomial"
    divisor: int


@dataclass(frozen=True)
class Maximum:
    operands: frozenset["Polynomial"]


Atom: TypeAlias = Symbol | Quotient | Maximum
Monomial: TypeAlias = frozenset[tuple[Atom, int]]  # each atom with its power
ONE: Monomial = frozenset()


class Polynomial:
    """A sum of products of atoms, with integer coefficients."""

    def __init__(self, terms: Iterable[tuple[Monomial, int]]) -> None:
        self.terms: dict[Monomial, int] = collected(terms)
        self._hash = hash(frozenset(self.terms.items()))

    @staticmethod
    def of(term: "Polynomial | Atom | int") -> "Polynomial":
        if isinstance(term, Polynomial):
            return term
        return Polynomial([(ONE, term) if isinstance(term, int) else (frozenset([(term, 1)]), 1)])

    @property
    def constant(self) -> int | None:
        return self.terms.get(ONE, 0) if self.terms.keys() <= {ONE} else None

    @functools.cached_property
    def symbols(self) -> frozenset[Symbol]:
        atoms = {atom for monomial in self.terms for atom, _ in monomial}
        return frozenset().union(*map(symbols_in, atoms))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __add__(self, other: "Polynomial | int") -> "Polynomial":
        return Polynomial([*self.terms.items(), *Polynomial.of(other).terms.items()])

    def __sub__(self, other: "Polynomial | int") -> "Polynomial":
        return self + other * -1

    def __mul__(self, other: "Polynomial | int") -> "Polynomial":
        pairs = itertools.product(self.terms.items(), Polynomial.of(other).terms.items())
        return Polynomial((product(a, b), m * n) for (a, m), (b, n) in pairs)

    def __floordiv__(self, divisor: int) -> "Polynomial":
        """By a positive number. Whole multiples come out, and nested quotients merge."""
        whole = Polynomial((monomial, n // divisor) for monomial, n in self.terms.items())
        rest = self - whole * divisor
        if rest.constant is not None:
            return whole
        common = gcd(divisor, *(n for monomial, n in rest.terms.items() if monomial))
        if common > 1:
            reduced = Polynomial((monomial, n // common) for monomial, n in rest.terms.items())
            return whole + reduced // (divisor // common)
        quotients = [(q, n) for m, n in rest.terms.items() if (q := quotient_in(m))]
        if len(quotients) == 1 and quotients[0][1] == 1:
            inner = quotients[0][0]
            merged = inner.dividend + (rest - Polynomial.of(inner)) * inner.divisor
            return whole + merged // (inner.divisor * divisor)
        return whole + Polynomial.of(Quotient(rest, divisor))

    def exactly_divided(self, divisor: "Polynomial") -> "Polynomial | None":
        """The quotient by one product, if that is a factor of each term."""
        if len(divisor.terms) != 1:
            return None
        ((monomial, scale),) = divisor.terms.items()
        inverse = frozenset((atom, -power) for atom, power in monomial)
        quotient = Polynomial((product(m, inverse), n // scale) for m, n in self.terms.items())
        is_polynomial = all(power > 0 for m in quotient.terms for _, power in m)
        return quotient if is_polynomial and quotient * divisor == self else None

    def bounds(self, given: Mapping[Symbol, Bounds] | None = None) -> Bounds:
        """For the symbols' own bounds, or those that are `given` in their place."""
        # A quotient is also its fraction less a remainder, which bounds `2 * (n // 2) - n`.
        fractions, (below, above) = relaxed(self)
        plain, loose = (sum_bounds(terms, given or {}) for terms in (self.terms, fractions))
        least, most = max(plain[0], loose[0] + below), min(plain[1], loose[1] + above)
        return least if isinf(least) else -(-least // 1), most if isinf(most) else most // 1


def collected(terms: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    totals: dict[Any, Any] = {}
    for key, amount in terms:
        totals[key] = totals.get(key, 0) + amount
    return {key: total for key, total in totals.items() if total}


def product(first: Monomial, second: Monomial) -> Monomial:
    return frozenset(collected([*first, *second]).items())


def quotient_in(monomial: Monomial) -> Quotient | None:
    """The quotient that is the whole of `monomial`, if there is one."""
    match list(monomial):
        case [(Quotient() as quotient, 1)]:
            return quotient
    return None


def symbols_in(atom: Atom) -> frozenset[Symbol]:
    if isinstance(atom, Symbol):
        return frozenset([atom])
    operands = [atom.dividend] if isinstance(atom, Quotient) else atom.operands
    return frozenset().union(*(operand.symbols for operand in operands))


def relaxed(polynomial: Polynomial) -> tuple[dict[Monomial, Fraction], Bounds]:
    """The terms with each quotient as an exact fraction, and the bounds of what that leaves out."""
    terms: list[tuple[Monomial, Fraction]] = []
    least = most = Fraction(0)
    for monomial, n in polynomial.terms.items():
        if (quotient := quotient_in(monomial)) is None:
            terms.append((monomial, Fraction(n)))
            continue
        inner, (below, above) = relaxed(quotient.dividend)
        scale = Fraction(n, quotient.divisor)
        terms += [(m, coefficient * scale) for m, coefficient in inner.items()]
        below, above = times((below - (quotient.divisor - 1), above), (scale, scale))
        least, most = least + below, most + above
    return collected(terms), (least, most)


def times(first: Bounds, second: Bounds) -> Bounds:
    corners = [a * b if a and b else 0 for a in first for b in second]
    return min(corners), max(corners)


def sum_bounds(terms: Mapping[Monomial, Any], given: Mapping[Symbol, Bounds]) -> Bounds:
    least = most = 0
    for monomial, n in terms.items():
        factors = [atom_bounds(atom, given) for atom, power in monomial for _ in range(power)]
        below, above = functools.reduce(times, factors, (n, n))
        least, most = least + below, most + above
    return least, most


def atom_bounds(atom: Atom, given: Mapping[Symbol, Bounds]) -> Bounds:
    if isinstance(atom, Symbol):
        return given.get(atom, (atom.least, atom.most))
    if isinstance(atom, Quotient):
        least, most = (n if isinf(n) else n // atom.divisor for n in atom.dividend.bounds(given))
        return least, most
    lower, upper = zip(*(operand.bounds(given) for operand in atom.operands))
    return max(lower), max(upper)


def maximum(first: Polynomial, second: Polynomial) -> Polynomial:
    least, most = (first - second).bounds()
    if least >= 0 or most <= 0:
        return first if least >= 0 else second
    return Polynomial.of(Maximum(frozenset([first, second])))


def minimum(first: Polynomial, second: Polynomial) -> Polynomial:
    return maximum(first * -1, second * -1) * -1


def assume_not_negative(polynomial: Polynomial) -> None:
    """If `polynomial` has one symbol, raise its lower bound past the values that this rules out."""
    if len(polynomial.symbols) != 1:
        return
    (symbol,) = polynomial.symbols

    def may_hold(most: int) -> bool:
        return polynomial.bounds({symbol: (symbol.least, most)})[1] >= 0

    values = range(int(max(symbol.least, -FARTHEST_BOUND)), FARTHEST_BOUND)
    if values and not may_hold(values[0]) and may_hold(values[-1]):
        symbol.least = values[bisect.bisect_left(values, True, key=may_hold)]
