"""Elementwise ops, casts and fills, with torch's promotion of types."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from padc.frontends.primitives import arithmetic, functions, special, trigonometry, views
from padc.frontends.primitives.arithmetic import absolute, clip, equal, isinf, isnan, where
from padc.frontends.primitives.dtypes import BOOL, FLOAT64, INT64, is_float, wide
from padc.frontends.primitives.functions import expm1, log, sigmoid, tanh
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Tensor, full, map_elements, tabulate
from padc.frontends.torch.aten.table import Expected, aten, lowers, promoted

# MLIR's cast to e4m3 overflows to NaN. So does torch 2.11's, but later ones saturate.
E4M3_SATURATES = not torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).float().isnan()


def computed_in(
    dtype: np.dtype, result: np.dtype, function: Callable[..., Any], *given: Any
) -> Tensor:
    """`function` of operands that are each cast to `dtype`, as one op that gives `result`."""

    def body(*elements: Any) -> Scalar:
        cast = (x if x is None else Scalar.of(x).astype(dtype) for x in elements)
        return Scalar.of(function(*cast)).astype(result)

    return map_elements(body, *given)


def is_exact_in(dtype: np.dtype, operand: Any) -> bool:
    """Whether a narrow float holds `operand` as well as f32 does."""
    if isinstance(operand, Tensor | Scalar):
        return operand.dtype == dtype
    return operand is None or Scalar.of(operand, dtype).astype(FLOAT64).is_number(operand)


def pointwise(function: Callable[..., Any], rounds_once: bool = False) -> Callable[..., Tensor]:
    """Compute in at least f32, as torch does. An op that `rounds_once` need not, as a rule."""

    def lower(expected: Expected, *given: Any, **options: Any) -> Tensor:
        stays_narrow = rounds_once and all(is_exact_in(expected.dtype, x) for x in given)
        stays_narrow &= options.get("alpha", 1) == 1
        dtype = expected.dtype if stays_narrow else wide(expected.dtype)
        return computed_in(dtype, expected.dtype, lambda *xs: function(*xs, **options), *given)

    return lower


def predicate(function: Callable[..., Any]) -> Callable[..., Tensor]:
    return lambda _, *given: computed_in(promoted(given[0], given[-1]), BOOL, function, *given)


def logical(function: Callable[..., Any]) -> Callable[..., Tensor]:
    return lambda _, *given: computed_in(BOOL, BOOL, function, *given)


def scaled(x: Scalar, alpha: Any) -> Scalar:
    return x if Scalar.of(alpha).is_number(1) else x * Scalar.of(alpha).astype(x.dtype)


def divide(a: Scalar, b: Scalar, rounding_mode: str | None = None) -> Scalar:
    if rounding_mode is None:
        return a / b
    return (arithmetic.floor_divide if rounding_mode == "floor" else arithmetic.truncating_divide)(
        a, b
    )


def elu(x: Scalar, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Scalar:
    return where(x > 0, x * scale, expm1(x * input_scale) * alpha * scale)


def softplus(x: Scalar, beta: Any = 1, threshold: Any = 20) -> Scalar:
    return where(x * beta > threshold, x, functions.softplus(x * beta) / beta)


def hard_sigmoid(x: Scalar) -> Scalar:
    return clip(x + 3, 0, 6) / 6


def round_to(x: Scalar, decimals: int = 0) -> Scalar:
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return arithmetic.round_even(x / scale) * scale
    return arithmetic.round_even(x * scale) / scale if decimals else arithmetic.round_even(x)


def ignoring_nan(extremum: Callable[..., Any]) -> Callable[..., Scalar]:
    return lambda a, b: where(isnan(a), b, where(isnan(b), a, extremum(a, b)))


def next_after(x: Scalar, towards: Scalar) -> Scalar:
    bits = x.view(f"i{x.dtype.itemsize}")
    least = arithmetic.copysign(Scalar.of(1, bits.dtype).view(x.dtype), towards)
    stepped = where((x < towards) ^ (x > 0), bits - 1, bits + 1).view(x.dtype)
    moved = where(equal(x, towards), towards, where(equal(x, 0), least, stepped))
    return where(isnan(x) | isnan(towards), math.nan, moved)


ROUNDING_ONCE: dict[Any, Callable[..., Any]] = {
    aten.abs: absolute,
    aten.add: lambda a, b, alpha=1: a + scaled(b, alpha),
    aten.sub: lambda a, b, alpha=1: a - scaled(b, alpha),
    aten.mul: operator.mul,
    aten.neg: operator.neg,
    aten.maximum: arithmetic.maximum,
    aten.minimum: arithmetic.minimum,
    aten.fmax: ignoring_nan(arithmetic.maximum),
    aten.fmin: ignoring_nan(arithmetic.minimum),
    aten.relu: arithmetic.relu,
    aten.clamp: lambda x, least=None, most=None: clip(x, least, most),
    aten.hardtanh: lambda x, least=-1, most=1: clip(x, least, most),
    aten.nextafter: next_after,
    aten.sin: trigonometry.sin,
    aten.cos: trigonometry.cos,
}
IN_F32: dict[Any, Callable[..., Any]] = {
    aten.div: divide,
    aten.floor_divide: arithmetic.floor_divide,
    aten.fmod: arithmetic.fmod,
    aten.remainder: arithmetic.remainder,
    aten.reciprocal: lambda x: 1 / x,
    aten.pow: functions.power,
    aten.round: round_to,
    aten.sign: lambda x: x if x.dtype == BOOL else where(isnan(x), 0, arithmetic.sign(x)),
    aten.bitwise_and: operator.and_,
    aten.bitwise_or: operator.or_,
    aten.bitwise_xor: operator.xor,
    aten.bitwise_not: operator.invert,
    aten.bitwise_left_shift: arithmetic.shift_left,
    aten.bitwise_right_shift: arithmetic.shift_right,
    aten.__lshift__: arithmetic.shift_left,
    aten.__rshift__: arithmetic.shift_right,
    aten.angle: lambda x: where(isnan(x), x, where(x < 0, Scalar.of(math.pi, x.dtype), 0)),
    aten.exp2: lambda x: functions.power(2.0, x),
    aten.log10: lambda x: log(x) / math.log(10),
    aten.tan: trigonometry.tan,
    aten.gelu: lambda x, approximate="none": (
        functions.gelu(x) if approximate == "none" else functions.gelu_tanh(x)
    ),
    aten.silu: lambda x: x * sigmoid(x),
    aten.mish: lambda x: x * tanh(functions.softplus(x)),
    aten.elu: elu,
    aten.softplus: softplus,
    aten.leaky_relu: lambda x, slope=0.01: where(x > 0, x, x * slope),
    aten.hardsigmoid: hard_sigmoid,
    aten.hardswish: lambda x: x * hard_sigmoid(x),
    aten.logaddexp: functions.logaddexp,
    aten.ldexp: lambda x, bits: x * functions.power(2.0, bits),
    **{
        getattr(aten, name): getattr(module, name)
        for module, names in {
            arithmetic: "ceil copysign floor rsqrt sqrt trunc",
            functions: "acos acosh asin asinh atan atan2 atanh cosh erf exp expm1 hypot log log1p "
            "log2 sigmoid sinh tanh",
            special: "digamma erfc erfinv i0 lgamma",
        }.items()
        for name in names.split()
    },
}
PREDICATES: dict[Any, Callable[..., Any]] = {
    aten.eq: equal,
    aten.ne: lambda a, b: ~equal(a, b),
    aten.lt: operator.lt,
    aten.le: operator.le,
    aten.gt: operator.gt,
    aten.ge: operator.ge,
    aten.isnan: isnan,
    aten.isinf: isinf,
    aten.isfinite: lambda x: ~(isnan(x) | isinf(x)),
    aten.signbit: arithmetic.signbit,
}
LOGICAL: dict[Any, Callable[..., Any]] = {
    aten.logical_and: operator.and_,
    aten.logical_or: operator.or_,
    aten.logical_xor: operator.xor,
    aten.logical_not: operator.invert,
}

for op, function in (ROUNDING_ONCE | IN_F32).items():
    is_linear = op in (aten.add, aten.sub, aten.neg)
    lowers(op, linear=is_linear)(pointwise(function, rounds_once=op in ROUNDING_ONCE))
for op, function in PREDICATES.items():
    lowers(op)(predicate(function))
for op, function in LOGICAL.items():
    lowers(op)(logical(function))


@lowers(aten.where.self, linear=True)
def select(expected: Expected, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    def choose(test: Scalar, x: Scalar, y: Scalar) -> Scalar:
        return where(test.astype(BOOL), x.astype(expected.dtype), y.astype(expected.dtype))

    return map_elements(choose, condition, a, b)


@lowers(aten._to_copy, linear=True)
def cast(expected: Expected, x: Tensor, **_: Any) -> Tensor:
    if expected.dtype.name == "float8_e4m3fn" and x.dtype != expected.dtype and E4M3_SATURATES:
        return arithmetic.saturate(x if is_float(x.dtype) else x.astype("f4"), expected.dtype)
    return x.astype(expected.dtype)


@lowers(aten.copy.default, aten.fill.Tensor, linear=True)
def copy(expected: Expected, x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return views.reshape(views.broadcast_to(cast(expected, source), x.shape), x.shape)


@lowers(aten.fill.Scalar, aten.full_like, linear=True)
def fill(expected: Expected, x: Tensor, value: Any) -> Tensor:
    return full(x.shape, Scalar.of(value), expected.dtype)


@lowers(aten.full, linear=True)
def full_of(expected: Expected, shape: list, value: Any) -> Tensor:
    return full(shape, Scalar.of(value), expected.dtype)


@lowers(aten.scalar_tensor, linear=True)
def scalar_tensor(expected: Expected, value: Any) -> Tensor:
    return full([], Scalar.of(value), expected.dtype)


@lowers(aten.empty, aten.empty_strided, aten.empty_permuted, aten.new_empty_strided, linear=True)
def unwritten(expected: Expected, *_: Any) -> Tensor:
    return full(expected.shape, 0, expected.dtype)


@lowers(aten.arange.start_step)
def arange(expected: Expected, start: Any, _: Any, step: Any = 1) -> Tensor:
    exact = FLOAT64 if is_float(expected.dtype) else INT64
    first, stride = (Scalar.of(number).astype(exact) for number in (start, step))
    return tabulate(
        expected.shape, lambda at: (at[0].astype(exact) * stride + first).astype(expected.dtype)
    )
