"""Arithmetic, comparisons and activations."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from padc.frontends.onnx.ops import host
from padc.frontends.onnx.ops.operands import require, require_choice, scalar
from padc.frontends.onnx.ops.table import Lowering, lowers
from padc.frontends.primitives import arithmetic, functions, trigonometry, views
from padc.frontends.primitives.arithmetic import in_f32, where
from padc.frontends.primitives.dtypes import FLOAT32, FLOAT64, INT64, is_float, wide
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Tensor, full, map_elements


def divide(a: Scalar, b: Scalar) -> Scalar:
    return a / b if is_float(a.dtype) else arithmetic.truncating_divide(a, b)


def power(x: Scalar, y: Scalar) -> Scalar:
    """The exponent may have another type than the base."""
    if is_float(x.dtype):
        common = max(wide(x.dtype), wide(y.dtype) if is_float(y.dtype) else FLOAT32)
    else:
        common = FLOAT64 if is_float(y.dtype) else x.dtype if x.dtype == y.dtype else INT64
    result = functions.power(x.astype(common), y.astype(common))
    if is_float(common) and not is_float(x.dtype):  # A whole result must not fall just short.
        nearest = arithmetic.round_even(result)
        is_whole = arithmetic.absolute(result - nearest) <= arithmetic.absolute(nearest) * 1e-14
        result = where(is_whole, nearest, result)
    return result.astype(x.dtype)


def erf(x: Scalar) -> Scalar:
    return functions.erf(x if is_float(x.dtype) else x.astype(FLOAT32)).astype(x.dtype)


# The ops that exporters compute sizes with. They run on the host if it holds their operands.
HOST_UNARY: dict[str, Callable[..., Scalar]] = {
    "Abs": arithmetic.absolute,
    "Ceil": arithmetic.ceil,
    "Floor": arithmetic.floor,
    "Neg": operator.neg,
    "Not": operator.invert,
}
HOST_BINARY: dict[str, Callable[..., Scalar]] = {
    "Add": operator.add,
    "And": operator.and_,
    "Div": divide,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Mul": operator.mul,
    "Or": operator.or_,
    "Sub": operator.sub,
    "Xor": operator.xor,
}
UNARY: dict[str, Callable[..., Scalar]] = {
    "Acos": functions.acos,
    "Acosh": functions.acosh,
    "Asin": functions.asin,
    "Asinh": functions.asinh,
    "Atan": functions.atan,
    "Atanh": functions.atanh,
    "BitwiseNot": operator.invert,
    "Cos": trigonometry.cos,
    "Cosh": functions.cosh,
    "Erf": erf,
    "Exp": functions.exp,
    "Expm1": functions.expm1,
    "IsNaN": arithmetic.isnan,
    "Log": functions.log,
    "Log1p": functions.log1p,
    "Reciprocal": lambda x: 1 / x,
    "Relu": arithmetic.relu,
    "Round": arithmetic.round_even,
    "Sign": arithmetic.sign,
    "Sin": trigonometry.sin,
    "Sinh": functions.sinh,
    "Sqrt": arithmetic.sqrt,
    "Tan": trigonometry.tan,
}
BINARY: dict[str, Callable[..., Scalar]] = {
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Pow": power,
}


def unary(mapping: Callable[..., Tensor], function: Callable[..., Scalar]) -> Lowering:
    return lambda x: mapping(function, x)


def binary(mapping: Callable[..., Tensor], function: Callable[..., Scalar]) -> Lowering:
    def lowering(a: Tensor, b: Tensor, *, broadcast: int = 0, axis: int | None = None) -> Tensor:
        """Before opset 7, the axes of `b` could start at any `axis` of `a`."""
        if broadcast and axis is not None:
            b = views.reshape(b, [*b.shape, *[1] * (a.ndim - views.axis_of(a, axis) - b.ndim)])
        return mapping(function, a, b)

    return lowering


for mapping, unaries, binaries in (
    (host.map_on_host, HOST_UNARY, HOST_BINARY),
    (map_elements, UNARY, BINARY),
):
    for op, function in unaries.items():
        lowers(op)(unary(mapping, function))
    for op, function in binaries.items():
        lowers(op)(binary(mapping, function))


def map_equal(function: Callable[..., Scalar], a: Tensor, b: Tensor) -> Tensor:
    """No size is negative. Exporters test for -1 in each shape that they give to Expand."""
    are_sizes = all(x.are_sizes for x in (a, b) if isinstance(x, host.HostTensor))

    def compare(x: Scalar, y: Scalar) -> Scalar:
        is_excluded = (x.known is None) != (y.known is None) and (
            x.is_number(-1) or y.is_number(-1)
        )
        return Scalar.of(False) if is_excluded else function(x, y)

    return host.map_on_host(compare if host.holds(a, b) and are_sizes else function, a, b)


lowers("Equal")(binary(map_equal, arithmetic.equal))


@lowers("Where")
def select(condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    return host.map_on_host(where, condition, then, otherwise)


def variadic(combine: Callable[..., Scalar]) -> Lowering:
    def lowering(*xs: Tensor) -> Tensor:
        mapping = map_elements if is_float(xs[0].dtype) else host.map_on_host
        return mapping(lambda *elements: functools.reduce(combine, elements), *xs)

    return lowering


lowers("Max")(variadic(arithmetic.maximum))
lowers("Min")(variadic(arithmetic.minimum))


@lowers("Sum")
def add_all(*xs: Tensor) -> Tensor:
    return in_f32(lambda *elements: functools.reduce(operator.add, elements))(*xs)


@lowers("Mean")
def mean(*xs: Tensor) -> Tensor:
    return in_f32(lambda *elements: functools.reduce(operator.add, elements) / len(xs))(*xs)


@lowers("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if not is_float(a.dtype):
        return host.map_on_host(arithmetic.fmod if fmod else arithmetic.remainder, a, b)
    if fmod:
        return arithmetic.fmod(a, b)
    return map_elements(lambda x, y: arithmetic.copysign(arithmetic.remainder(x, y), y), a, b)


@lowers("BitShift")
def bit_shift(x: Tensor, bits: Tensor, *, direction: str) -> Tensor:
    require_choice("direction", direction, ("LEFT", "RIGHT"))
    return (arithmetic.shift_left if direction == "LEFT" else arithmetic.shift_right)(x, bits)


@lowers("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    def test(element: Scalar) -> Scalar:
        is_wanted = where(arithmetic.signbit(element), bool(detect_negative), bool(detect_positive))
        return arithmetic.isinf(element) & is_wanted

    return map_elements(test, x)


@lowers("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    tensors = [bound for bound in (min, max) if isinstance(bound, Tensor)]
    if not is_float(x.dtype) and host.holds(x, *tensors):
        least, most = (None if bound is None else scalar(bound) for bound in (min, max))
        return host.map_on_host(lambda element: arithmetic.clip(element, least, most), x)
    bounds = (views.reshape(b, []) if isinstance(b, Tensor) else b for b in (min, max))
    return x if min is None and max is None else arithmetic.clip(x, *bounds)


@lowers("PRelu", since=7)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return map_elements(lambda a, factor: where(a < 0, a * factor, a), x, slope)


@lowers("PRelu")
def prelu_by_channel(x: Tensor, slope: Tensor) -> Tensor:
    """Before opset 7, a vector of slopes ran along the channels."""
    return prelu(x, views.along(slope, 1, x.ndim) if slope.ndim == 1 and x.ndim > 1 else slope)


@lowers("Dropout", since=7)
def dropout(
    x: Tensor, ratio: Tensor | float | None = None, training: Tensor | None = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    if training is not None:
        drops = scalar(ratio > 0) if isinstance(ratio, Tensor) else True
        require(~(scalar(training) & drops), "not to be in training")
    return x, full(x.shape, True)


@lowers("Dropout")
def early_dropout(x: Tensor, *, ratio: float = 0.5, is_test: int = 0) -> tuple[Tensor, Tensor]:
    """As in ONNX Runtime, `is_test` is taken to be set."""
    return x, full(x.shape, 1, x.dtype)


# The activations, as functions of an element in at least f32 and of the op's attributes.
ACTIVATIONS: dict[str, Callable[..., Scalar]] = {"Relu": arithmetic.relu}


def activation(op: str) -> Callable[[Callable[..., Scalar]], Callable[..., Scalar]]:
    def register(function: Callable[..., Scalar]) -> Callable[..., Scalar]:
        @functools.wraps(function)
        def lowering(x: Tensor, **attributes: Any) -> Tensor:
            return activate(x, functools.partial(function, **attributes))

        lowers(op)(lowering)
        ACTIVATIONS[op] = function
        return function

    return register


def activate(x: Tensor, function: Callable[[Scalar], Scalar]) -> Tensor:
    dtype = wide(x.dtype) if is_float(x.dtype) else np.promote_types(x.dtype, FLOAT32)
    return map_elements(lambda element: function(element.astype(dtype)).astype(x.dtype), x)


activation("Sigmoid")(lambda x: functions.sigmoid(x))
activation("Softplus")(lambda x: functions.softplus(x))
activation("Tanh")(lambda x: functions.tanh(x))
activation("Softsign")(lambda x: x / (arithmetic.absolute(x) + 1))
activation("Mish")(lambda x: x * functions.tanh(functions.softplus(x)))
activation("HardSwish")(lambda x: x * hard_sigmoid(x, 1 / 6, 0.5))


@activation("LeakyRelu")
def leaky_relu(x: Scalar, alpha: float = 0.01) -> Scalar:
    return where(x < 0, x * alpha, x)


@activation("ThresholdedRelu")
def thresholded_relu(x: Scalar, alpha: float = 1.0) -> Scalar:
    return where(x > alpha, x, 0)


@activation("HardSigmoid")
def hard_sigmoid(x: Scalar, alpha: float = 0.2, beta: float = 0.5) -> Scalar:
    return arithmetic.clip(x * alpha + beta, 0, 1)


@activation("Elu")
def elu(x: Scalar, alpha: float = 1.0) -> Scalar:
    return where(x < 0, functions.expm1(x) * alpha, x)


@activation("Selu")
def selu(x: Scalar, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Scalar:
    return elu(x, alpha) * gamma


@activation("Celu")
def celu(x: Scalar, alpha: float = 1.0) -> Scalar:
    return where(x < 0, functions.expm1(x / alpha) * alpha, x)


@activation("Swish")
def swish(x: Scalar, alpha: float = 1.0) -> Scalar:
    return x * functions.sigmoid(x * alpha)


@activation("Gelu")
def gelu(x: Scalar, approximate: str = "none") -> Scalar:
    require_choice("approximate", approximate, ("none", "tanh"))
    return functions.gelu_tanh(x) if approximate == "tanh" else functions.gelu(x)


@activation("Shrink")
def shrink(x: Scalar, bias: float = 0.0, lambd: float = 0.5) -> Scalar:
    return where(x < -lambd, x + bias, where(x > lambd, x - bias, 0))
