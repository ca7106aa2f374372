"""Sizes and numbers that depend on the data. Export gives each as an expression of symbols."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils import _pytree as pytree

from padc.frontends.primitives import arithmetic, functions
from padc.frontends.primitives.dtypes import FLOAT64, INT64, Unsupported, is_float
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.torch.aten.table import aten


def as_float(number: Any) -> Scalar:
    return Scalar.of(number).astype(FLOAT64)


def promoting(function: Callable[..., Any]) -> Callable[..., Any]:
    """As Python does, an integer that meets a float becomes one."""

    def apply(a: Any, b: Any) -> Any:
        has_float = any(is_float(Scalar.of(x).dtype) for x in (a, b))
        return function(*map(as_float, (a, b))) if has_float else function(a, b)

    return lambda *operands: functools.reduce(apply, operands)


# By the name of the class in sympy or in torch.
OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": promoting(operator.add),
    "Mul": promoting(operator.mul),
    "Max": promoting(arithmetic.maximum),
    "Min": promoting(arithmetic.minimum),
    "Pow": functions.power,
    "ToFloat": as_float,
    "TruncToInt": lambda x: x.astype(INT64),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "IntTrueDiv": lambda a, b: as_float(a) / as_float(b),
    "FloatTrueDiv": lambda a, b: as_float(a) / as_float(b),
}


def is_static(x: torch.Tensor) -> bool:
    return all(isinstance(size, int) for size in x.shape)


def defines_sizes(node: fx.Node) -> bool:
    """Whether `node` brings in a symbol, which a later size may name without reading `node`."""
    return bool(node.meta.get("unbacked_bindings"))


class Sizes:
    """The value of each expression so far. One object stands for it, so sizes can be compared."""

    def __init__(self) -> None:
        self.known: dict[sympy.Expr, Any] = {}

    def learn(self, value: Any, results: Any) -> None:
        """Take the sizes of a node's `results` for those that export named in its `value`."""
        for x, result in zip(pytree.tree_leaves(value), pytree.tree_leaves(results)):
            for size, actual in zip(getattr(x, "shape", ()), getattr(result, "shape", ())):
                if isinstance(size, torch.SymInt) and not isinstance(actual, torch.SymInt):
                    self.known.setdefault(size.node.expr, actual)

    def shape_of(self, x: torch.Tensor) -> tuple[Any, ...]:
        """None for a size that the node of `x` is about to define."""
        return tuple(size if isinstance(size, int) else self.of(size.node.expr) for size in x.shape)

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
        if expression not in self.known:
            operands = list(map(self.of, expression.args))
            build = OPERATORS.get(type(expression).__name__)
            if build is None or None in operands:
                return None
            self.known[expression] = build(*operands)
        return self.known[expression]
