"""One element, or one size, with NumPy's operators. They build `arith` ops, or fold constants."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias, cast

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith

from padc.frontends.primitives import polynomials
from padc.frontends.primitives.dtypes import (
    BOOL,
    FLOAT32,
    INT32,
    INT64,
    Unsupported,
    dtype_of,
    element_type,
    is_float,
    is_signed,
    wide,
)
from padc.frontends.primitives.polynomials import Polynomial, Symbol

Number: TypeAlias = bool | int | float
Build: TypeAlias = Callable[..., ir.Value]


class NotConstant(Exception):
    """A function that is being folded over whole arrays has met a value of the program."""


class Scalar:
    """An SSA value with a NumPy type, or a constant.

    While a function is folded, a constant holds the elements of a whole tensor. An int64 may be an
    MLIR `index`. Both operands of an operator have one type, which a Python number adopts. As for
    any object, `==` is identity: `equal` compares values.
    """

    __array_ufunc__ = None  # A NumPy number on the left then leaves the operator to this class.

    def __init__(self, contents: ir.Value | np.ndarray, dtype: np.dtype | None = None) -> None:
        self.known = contents if isinstance(contents, np.ndarray) else None
        self._value = cast(Any, contents)
        self.dtype: np.dtype = (
            dtype or getattr(contents, "dtype", None) or dtype_of(self._value.type)
        )

    @staticmethod
    def of(operand: "Operand | np.generic", dtype: np.dtype | None = None) -> "Scalar":
        """A number becomes a constant of `dtype`. An integer that does not fit wraps round."""
        if isinstance(operand, Scalar):
            return operand
        with np.errstate(all="ignore"):
            return Scalar(np.asarray(operand).astype(dtype or np.asarray(operand).dtype))

    @property
    def is_index(self) -> bool:
        return self.known is None and isinstance(self._value.type, ir.IndexType)

    @property
    def value(self) -> ir.Value:
        """The SSA value, with the element type of `dtype`."""
        if self.known is None:
            is_index = self.is_index
            return arith.index_cast(element_type(INT64), self._value) if is_index else self._value
        if self.known.ndim:
            raise NotConstant
        return arith.ConstantOp(element_type(self.dtype), attribute(self.known)).result

    @property
    def index(self) -> ir.Value:
        """The SSA value of an integer, as an `index`."""
        if self.known is not None and not self.known.ndim:
            return arith.constant(ir.IndexType.get(), int(self.known))
        if self.is_index:
            return self._value
        return arith.index_cast(ir.IndexType.get(), self.astype(INT64).value)

    def astype(self, dtype: Any) -> "Scalar":
        """As in C: a float is truncated to an integer, and an integer wraps round."""
        source, target = self.dtype, np.dtype(dtype)
        if source == target:
            return self
        if target == BOOL:
            return ~equal(self.astype(wide(source)), 0)
        if FLOAT32 not in (source, target) and (wide(source) != source or wide(target) != target):
            return self.astype(FLOAT32).astype(target)
        if is_float(source) and not is_float(target) and target.itemsize < 4:
            return self.astype(INT32).astype(target)
        if self.known is not None:
            with np.errstate(all="ignore"):
                return Scalar(self.known.astype(target))
        return Scalar(convert(self.value, source, target), target)

    def view(self, dtype: Any) -> "Scalar":
        """The same bits, as another type of the same width."""
        if self.known is not None:
            return Scalar(self.known.view(dtype))
        value, element = self.value, element_type(np.dtype(dtype))
        bits = value if value.type == element else arith.bitcast(element, value)
        return Scalar(bits, np.dtype(dtype))

    def is_number(self, number: Number) -> bool:
        return self.known is not None and not self.known.ndim and bool(self.known == number)

    def __bool__(self) -> bool:
        raise Unsupported("it needs a size or a number that is known only when the model runs")

    def __add__(self, other: "Operand") -> "Scalar":
        if isinstance(other, int) and other == 0 and not is_float(self.dtype):
            return self
        return apply(np.add, self, other, real=arith.addf, signed=arith.addi, boolean=arith.ori)

    def __sub__(self, other: "Operand") -> "Scalar":
        if isinstance(other, int) and other == 0:
            return self
        return apply(np.subtract, self, other, real=arith.subf, signed=arith.subi)

    def __mul__(self, other: "Operand") -> "Scalar":
        if isinstance(other, int | float) and other == 1:
            return self
        return apply(np.multiply, self, other, real=arith.mulf, signed=arith.muli)

    def __truediv__(self, other: "Operand") -> "Scalar":
        return apply(np.divide, self, other, real=arith.divf)

    def __floordiv__(self, other: "Operand") -> "Scalar":
        """Of integers, rounded down as in Python."""
        if isinstance(other, int) and other == 1:
            return self
        if (size := size_quotient(self, other)) is not None:
            return size
        quotient, divisor = truncating_divide(self, other), Scalar.of(other, self.dtype)
        if not is_signed(self.dtype):
            return quotient
        is_inexact = ~equal(quotient * divisor, self) & ~equal(divisor, 0)
        return where(is_inexact & ((self ^ divisor) < 0), quotient - 1, quotient)

    def __mod__(self, other: "Operand") -> "Scalar":
        """Of integers, with the sign of the divisor as in Python."""
        return self - self // other * other

    def __neg__(self) -> "Scalar":
        return apply(np.negative, self, real=arith.negf) if is_float(self.dtype) else 0 - self

    def __and__(self, other: "Operand") -> "Scalar":
        return apply(np.bitwise_and, self, other, signed=arith.andi)

    def __or__(self, other: "Operand") -> "Scalar":
        return apply(np.bitwise_or, self, other, signed=arith.ori)

    def __xor__(self, other: "Operand") -> "Scalar":
        return apply(np.bitwise_xor, self, other, signed=arith.xori)

    def __invert__(self) -> "Scalar":
        return self ^ -1

    def __lshift__(self, bits: "Operand") -> "Scalar":
        """`bits` must be less than the width."""
        return apply(np.left_shift, self, bits, signed=arith.shli)

    def __rshift__(self, bits: "Operand") -> "Scalar":
        """`bits` must be less than the width."""
        return apply(np.right_shift, self, bits, signed=arith.shrsi, unsigned=arith.shrui)

    def __lt__(self, other: "Operand") -> "Scalar":
        return compare(np.less, "lt", self, other)

    def __le__(self, other: "Operand") -> "Scalar":
        return compare(np.less_equal, "le", self, other)

    def __gt__(self, other: "Operand") -> "Scalar":
        return compare(np.greater, "gt", self, other)

    def __ge__(self, other: "Operand") -> "Scalar":
        return compare(np.greater_equal, "ge", self, other)

    def __rsub__(self, other: Number) -> "Scalar":
        return Scalar.of(other, self.dtype) - self

    def __rtruediv__(self, other: Number) -> "Scalar":
        return Scalar.of(other, self.dtype) / self

    def __rfloordiv__(self, other: Number) -> "Scalar":
        return Scalar.of(other, self.dtype) // self

    def __rmod__(self, other: Number) -> "Scalar":
        return Scalar.of(other, self.dtype) % self

    __radd__, __rmul__, __rand__, __ror__, __rxor__ = __add__, __mul__, __and__, __or__, __xor__


class OpenSize(Scalar):
    """An `index` that is a polynomial of sizes. `==` says that two are known to be equal."""

    def __init__(self, value: ir.Value, polynomial: Polynomial) -> None:
        super().__init__(value, INT64)
        self.polynomial = polynomial

    @staticmethod
    def new(value: ir.Value, least: float = 0) -> "OpenSize":
        """A size that has no known relation to any other."""
        return OpenSize(value, Polynomial.of(Symbol(least)))

    def astype(self, dtype: Any) -> Scalar:
        return self if dtype == INT64 else ConvertedSize(super().astype(dtype), self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpenSize) and self.polynomial == other.polynomial

    def __hash__(self) -> int:
        return hash(self.polynomial)


class ConvertedSize(Scalar):
    """A size as a number of another type, which may have rounded it."""

    def __init__(self, number: Scalar, size: OpenSize) -> None:
        super().__init__(number.value, number.dtype)
        self.size = size


class Inequality(Scalar):
    """A comparison of sizes, which holds where `margin` is not negative."""

    def __init__(self, value: ir.Value, margin: Polynomial) -> None:
        super().__init__(value, BOOL)
        self.margin = margin


Operand: TypeAlias = Scalar | Number

LARGEST_COEFFICIENT = 1 << 40  # Arithmetic with a larger constant may wrap round.
# By NumPy's function: the polynomial of its result, and the margin of its comparison.
SIZE_OPS: dict[Any, Callable[..., Polynomial]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.maximum: polynomials.maximum,
    np.minimum: polynomials.minimum,
}
MARGINS: dict[Any, Callable[..., Polynomial]] = {
    np.less: lambda a, b: b - a - 1,
    np.less_equal: lambda a, b: b - a,
    np.greater: lambda a, b: a - b - 1,
    np.greater_equal: operator.sub,
}


def polynomials_of(*operands: Operand) -> list[Polynomial] | None:
    """None unless the operands are sizes and small integers, with a size among them."""
    if not any(isinstance(x, OpenSize) for x in operands):
        return None
    found = []
    for x in map(Scalar.of, operands):
        if isinstance(x, OpenSize):
            found.append(x.polynomial)
        elif x.known is None or x.known.ndim or x.dtype != INT64:
            return None
        elif abs(number := int(x.known)) <= LARGEST_COEFFICIENT:
            found.append(Polynomial.of(number))
        else:
            return None
    return found


def sized(polynomial: Polynomial, operands: list[Scalar], build: Build) -> Scalar:
    """The scalar of `polynomial`: a constant, one of `operands`, or what `build` makes of them."""
    if polynomial.constant is not None:
        return Scalar.of(polynomial.constant, INT64)
    for x in operands:
        if isinstance(x, OpenSize) and x.polynomial == polynomial:
            return x
    return OpenSize(build(*(x.index for x in operands)), polynomial)


def size_quotient(dividend: Operand, divisor: Operand) -> Scalar | None:
    """A size over a positive number, rounded down, or over another size that divides it."""
    if (known := polynomials_of(dividend, divisor)) is None or known[1].bounds()[0] < 1:
        return None
    by = known[1].constant
    quotient = known[0] // by if by else known[0].exactly_divided(known[1])
    return sized(quotient, alike(dividend, divisor), arith.floordivsi) if quotient else None


def apply_to_sizes(fold: Callable[..., Any], scalars: list[Scalar], build: Build) -> Scalar | None:
    """As `apply`, but what the polynomials decide is folded."""
    if (known := polynomials_of(*scalars)) is None:
        return None
    if fold in SIZE_OPS:
        return sized(SIZE_OPS[fold](*known), scalars, build)
    if fold is np.equal:
        least, most = (known[0] - known[1]).bounds()
        return Scalar.of(least == most == 0) if least == most or least > 0 or most < 0 else None
    if fold not in MARGINS:
        return None
    least, most = (margin := MARGINS[fold](*known)).bounds()
    if least >= 0 or most < 0:
        return Scalar.of(least >= 0)
    return Inequality(build(*values_of(scalars)), margin)


def attribute(number: np.ndarray) -> ir.Attribute:
    element = element_type(number.dtype)
    if is_float(number.dtype):
        return ir.FloatAttr.get(element, float(number))
    bits = number if number.dtype == BOOL else number.view(f"i{number.itemsize}")
    return ir.IntegerAttr.get(element, int(bits))


def convert(value: ir.Value, source: np.dtype, target: np.dtype) -> ir.Value:
    element = element_type(target)
    if is_float(source) and is_float(target):
        build = arith.extf if source.itemsize < target.itemsize else arith.truncf
    elif is_float(source):
        build = arith.fptosi if is_signed(target) else arith.fptoui
    elif is_float(target):
        build = arith.sitofp if is_signed(source) else arith.uitofp
    elif value.type.width < element.width:
        build = arith.extsi if is_signed(source) else arith.extui
    elif value.type.width > element.width:
        build = arith.trunci
    else:
        return value
    return build(element, value)


def alike(*operands: Operand) -> list[Scalar]:
    """The operands as scalars of one type."""
    types = {operand.dtype for operand in operands if isinstance(operand, Scalar)}
    if len(types) > 1:
        raise Unsupported(f"its operands mix {' and '.join(sorted(map(str, types)))}")
    dtype = types.pop() if types else np.result_type(*operands)
    return [Scalar.of(operand, dtype) for operand in operands]


def values_of(scalars: list[Scalar]) -> list[ir.Value]:
    """Arithmetic on indices and constants stays in `index`, where IREE can analyse it."""
    are_indices = all(x.is_index or x.known is not None for x in scalars)
    in_index = are_indices and any(x.is_index for x in scalars)
    return [x.index if in_index else x.value for x in scalars]


def apply(
    fold: Callable[..., Any],
    *operands: Operand,
    real: Build | None = None,
    signed: Build | None = None,
    unsigned: Build | None = None,
    boolean: Build | None = None,
    result: np.dtype | None = None,
) -> Scalar:
    """Fold an op, or build its form for the operands' type. `signed` serves unless told apart."""
    scalars = alike(*operands)
    dtype = scalars[0].dtype
    unsigned = unsigned or signed
    build = {"i": signed, "u": unsigned, "b": boolean or unsigned}.get(dtype.kind, real)
    if build is None or dtype.kind == "c":
        raise Unsupported(f"padc has no {fold.__name__} of {dtype}")
    if all(x.known is not None for x in scalars):
        with np.errstate(all="ignore"):
            folded = np.asarray(fold(*(x.known for x in scalars)))
            return Scalar(folded.astype(result or dtype))
    if (size := apply_to_sizes(fold, scalars, build)) is not None:
        return size
    return Scalar(build(*values_of(scalars)), result or dtype)


def compare(fold: Callable[..., Any], relation: str, a: Operand, b: Operand) -> Scalar:
    def of_integers(sign: str) -> Build:
        predicate = arith.CmpIPredicate[relation if relation == "eq" else sign + relation]
        return lambda x, y: arith.cmpi(predicate, x, y)

    def of_floats(x: ir.Value, y: ir.Value) -> ir.Value:
        return arith.cmpf(arith.CmpFPredicate[f"O{relation.upper()}"], x, y)

    forms = {"real": of_floats, "signed": of_integers("s"), "unsigned": of_integers("u")}
    return apply(fold, a, b, result=BOOL, **forms)


def equal(a: Operand, b: Operand) -> Scalar:
    return compare(np.equal, "eq", a, b)


def where(condition: Operand, then: Operand, otherwise: Operand) -> Scalar:
    test, cases = Scalar.of(condition, BOOL), alike(then, otherwise)
    if test.known is not None and not test.known.ndim:
        return cases[0] if test.known else cases[1]
    if test.known is not None and cases[0].known is not None and cases[1].known is not None:
        return Scalar(np.where(test.known, cases[0].known, cases[1].known))
    if cases[0] == cases[1]:
        return cases[0]
    return Scalar(arith.select(test.value, *values_of(cases)), cases[0].dtype)


def maximum(a: Operand, b: Operand) -> Scalar:
    """NaN if either is."""
    return apply(np.maximum, a, b, real=arith.maximumf, signed=arith.maxsi, unsigned=arith.maxui)


def minimum(a: Operand, b: Operand) -> Scalar:
    """NaN if either is."""
    return apply(np.minimum, a, b, real=arith.minimumf, signed=arith.minsi, unsigned=arith.minui)


def truncating_divide(a: Operand, b: Operand) -> Scalar:
    """The quotient of integers, rounded towards zero. It never traps: a divisor of 0 gives 0."""

    def divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (x - np.fmod(x, y)) // y

    dividend, divisor = alike(a, b)
    is_size = isinstance(dividend, OpenSize) and dividend.polynomial.bounds()[0] >= 0
    if is_size and (size := size_quotient(dividend, divisor)) is not None:
        return size
    by_zero = equal(divisor, 0)
    negates = equal(divisor, -1) if is_signed(divisor.dtype) else Scalar.of(False)
    safe = where(by_zero | negates, 1, divisor)
    quotient = apply(divide, dividend, safe, signed=arith.divsi, unsigned=arith.divui)
    return where(by_zero, 0, where(negates, -dividend, quotient))
