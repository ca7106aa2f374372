"""Open sizes, and those that depend on the data. Export gives each as an expression of symbols."""

import functools
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import sympy
import torch
from sympy.printing.precedence import PRECEDENCE
from sympy.printing.str import StrPrinter
from torch import fx
from torch.utils import _pytree as pytree

from padc.errors import Error
from padc.frontends.primitives import arithmetic, checks, functions
from padc.frontends.primitives.dtypes import FLOAT64, INT64, Unsupported, is_float
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Shape, Size, bounds_of, settled
from padc.frontends.torch.aten.table import aten
from padc.frontends.torch.graph.boundary import is_open
from padc.runtime.signature import Parameter

# A float of this many bits, times a size, is exact in f64.
EXACT_BITS = 16


def as_float(number: Any) -> Scalar:
    return Scalar.of(number).astype(FLOAT64)


def promoting(function: Callable[..., Any]) -> Callable[..., Any]:
    """As Python does, an integer that meets a float becomes one."""

    def apply(a: Any, b: Any) -> Any:
        has_float = any(is_float(Scalar.of(x).dtype) for x in (a, b))
        return function(*map(as_float, (a, b))) if has_float else function(a, b)

    return lambda *operands: functools.reduce(apply, operands)


def power(base: Any, exponent: Any) -> Any:
    """A whole power of a size stays a polynomial."""
    if isinstance(exponent, int) and 0 < exponent <= EXACT_BITS:
        return functools.reduce(operator.mul, [base] * exponent)
    return functions.power(base, exponent)


# By the name of the class in sympy or in torch.
OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": promoting(operator.add),
    "Mul": promoting(operator.mul),
    "Max": promoting(arithmetic.maximum),
    "Min": promoting(arithmetic.minimum),
    "Pow": power,
    "ToFloat": as_float,
    "TruncToInt": lambda x: x.astype(INT64),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "IntTrueDiv": lambda a, b: as_float(a) / as_float(b),
    "FloatTrueDiv": lambda a, b: as_float(a) / as_float(b),
    "FloorToInt": lambda x: arithmetic.floor(x).astype(INT64),
    "CeilToInt": lambda x: arithmetic.ceil(x).astype(INT64),
    "RoundToInt": lambda x: arithmetic.round_even(x).astype(INT64),
    "TruncToFloat": arithmetic.trunc,
    "FloatPow": promoting(functions.power),
    "PowByNatural": power,
    "OpaqueUnaryFn_sqrt": lambda x: arithmetic.sqrt(as_float(x)),
    "Abs": arithmetic.absolute,
    "Identity": lambda x: x,
    "Equality": promoting(arithmetic.equal),
    "Unequality": promoting(lambda a, b: ~Scalar.of(arithmetic.equal(a, b))),
    "LessThan": promoting(operator.le),
    "StrictLessThan": promoting(operator.lt),
    "GreaterThan": promoting(operator.ge),
    "StrictGreaterThan": promoting(operator.gt),
    "And": lambda *tests: functools.reduce(operator.and_, map(Scalar.of, tests)),
    "Or": lambda *tests: functools.reduce(operator.or_, map(Scalar.of, tests)),
    "Not": lambda test: ~Scalar.of(test),
    "BooleanTrue": lambda: True,
    "BooleanFalse": lambda: False,
    "Where": arithmetic.where,
}


def is_static(x: torch.Tensor) -> bool:
    return not any(map(is_open, x.shape))


def preferring_static(own: Shape, traced: Shape) -> list[Size]:
    """The sizes that a lowering gave, but for those that torch has found to be static."""
    return [size if isinstance(size, int) else mine for mine, size in zip(own, traced)]


def name_of(parameters: Sequence[Parameter], number: int, axis: int) -> str:
    """A size of an input, as the model's author would write it."""
    names = (parameter.name for parameter in parameters if parameter.tree == number)
    return f"{next(filter(None, names), f'inputs[{number}]')}.shape[{axis}]"


def defines_sizes(node: fx.Node) -> bool:
    """Whether `node` brings in a symbol, which a later size may name without reading `node`."""
    return bool(node.meta.get("unbacked_bindings"))


class Sizes:
    """The value of each expression so far. One object stands for it, so sizes can be compared."""

    def __init__(self) -> None:
        self.known: dict[sympy.Expr, Any] = {}
        self.names: dict[sympy.Expr, sympy.Symbol] = {}  # of the inputs' sizes, for messages

    def bind(self, traced: Sequence[Any], shape: Shape, names: Sequence[str]) -> None:
        """Take the `shape` of an input for the symbols that it had before any guard merged them."""
        for size, actual, name in zip(traced, shape, names):
            if isinstance(size, torch.SymInt):
                self.known.setdefault(size.node._expr, actual)
                self.names.setdefault(size.node._expr, sympy.Symbol(name, integer=True))

    def merged(self, traced: Sequence[Any], shape: Shape) -> list[Size]:
        """The `shape` of an input, with one size for the symbols that a guard has made one."""
        result = list(shape)
        for axis, size in enumerate(traced):
            if is_open(size) and size.node.expr.is_Symbol and size.node.expr != size.node._expr:
                self.require(sympy.Eq(size.node._expr, size.node.expr))
                result[axis] = self.known[size.node.expr]
        return result

    def require(self, guard: sympy.Basic) -> None:
        """Check, as the model runs, what torch assumed while it traced."""
        condition, text = self.of(guard), GuardPrinter().doprint(guard.xreplace(self.names))
        if condition is None:
            raise Error(f"cannot leave sizes open: padc cannot check torch's guard {text}")
        if Scalar.of(condition).is_number(False):
            raise Error(f"the model needs {text}, which no size that dynamic_shapes allows meets")
        checks.require(condition, text, "the model, as torch traced it,")

    def learn(self, value: Any, results: Any) -> None:
        """Take the sizes of a node's `results` for those that export named in its `value`."""
        for x, result in zip(pytree.tree_leaves(value), pytree.tree_leaves(results)):
            for size, actual in zip(getattr(x, "shape", ()), getattr(result, "shape", ())):
                if isinstance(size, torch.SymInt) and not isinstance(actual, torch.SymInt):
                    self.known.setdefault(size.node.expr, actual)

    def shape_of(self, x: torch.Tensor) -> tuple[Any, ...]:
        """None for a size that the node of `x` is about to define."""
        return settled([n if isinstance(n, int) else self.of(n.node.expr) for n in x.shape])

    def evaluate(self, op: Any, value: Any, arguments: Sequence[Any]) -> Any:
        """The number that a node gives."""
        if op is not aten._local_scalar_dense.default:
            if (number := self.of(value.node.expr)) is None:
                raise Unsupported(f"padc cannot work out {value}")
            return number
        (x,) = arguments
        element = x.read(*[0] * x.ndim)
        number = element.astype(FLOAT64) if is_float(x.dtype) else element.astype(INT64)
        if isinstance(value, torch.types.py_sym_types):
            self.known[value.node.expr] = number
        return number

    def of(self, expression: sympy.Expr) -> Any:
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if expression not in self.known and (size := self.rounded(expression)) is not None:
            self.known[expression] = size
        if expression not in self.known:
            operands = list(map(self.of, expression.args))
            build = OPERATORS.get(type(expression).__name__)
            if build is None or None in operands:
                return None
            self.known[expression] = plain(build(*operands))
        return self.known[expression]

    def rounded(self, expression: sympy.Expr) -> Size | None:
        """A rounded fraction of a size in integers, as that of `interpolate` or `math.ceil`."""
        rounding = type(expression).__name__
        if rounding not in ("TruncToInt", "FloorToInt", "CeilToInt"):
            return None
        if (fraction := self.fraction(expression.args[0])) is None:
            return None
        numerator, denominator = fraction
        if rounding == "TruncToInt" and denominator > 1 and bounds_of(numerator)[0] < 0:
            return None
        return plain((numerator + (denominator - 1) * (rounding == "CeilToInt")) // denominator)

    def fraction(self, expression: sympy.Expr) -> tuple[Size, int] | None:
        """A size and a positive divisor, if floats round their quotient to no other integer."""
        match type(expression).__name__, expression.args:
            case "ToFloat", [whole] if (size := self.of(whole)) is not None:
                return size, 1
            case "IntTrueDiv", [whole, sympy.Integer() as by] if by > 0:
                return None if (size := self.of(whole)) is None else (size, int(by))
            case "Mul", [sympy.Float() as factor, other] if inner := self.fraction(other):
                exact, is_dyadic = Fraction(float(factor)), inner[1].bit_count() == 1
                if is_dyadic and max(abs(exact.numerator), exact.denominator) < 1 << EXACT_BITS:
                    return inner[0] * exact.numerator, inner[1] * exact.denominator
        return None


def plain(number: Any) -> Any:
    """A Python number for a scalar that is constant."""
    is_constant = isinstance(number, Scalar) and number.known is not None
    return number.known.item() if is_constant else number


class GuardPrinter(StrPrinter):
    """Writes a guard as Python does."""

    def _print_Relational(self, relation: Any) -> str:
        return f"{self._print(relation.lhs)} {relation.rel_op} {self._print(relation.rhs)}"

    def _print_Mod(self, remainder: Any) -> str:
        return " % ".join(self.parenthesize(x, PRECEDENCE["Mul"]) for x in remainder.args)

    _print_PythonMod = _print_Mod
