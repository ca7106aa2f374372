"""A complex tensor is a pair of real ones, so padc's kernels and IREE's see only floats."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from iree.compiler import ir
from torch.utils import _pytree as pytree

from padc.frontends.primitives import arithmetic, fourier, functions, products, views
from padc.frontends.primitives.dtypes import BOOL, Unsupported, element_type
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Tensor, constant, full, map_elements
from padc.frontends.primitives.trigonometry import cos, sin
from padc.frontends.torch.aten.table import LINEAR, LOWERINGS, Expected, aten, lowers

# Lowerings for nodes with a complex operand or result. The type that they expect is a part's.
COMPLEX: dict[Any, Callable[..., Any]] = {}
# The arguments of linear ops that may be real tensors or numbers, and are then promoted.
PROMOTED_ARGUMENTS = {
    **dict.fromkeys([aten.add, aten.sub, aten.copy, aten.fill], (0, 1)),
    **dict.fromkeys([aten.cat, aten._to_copy, aten.sum, aten.mean, aten.scalar_tensor], (0,)),
    **dict.fromkeys([aten.full, aten.full_like], (1,)),
    aten.where: (1, 2),
    aten.constant_pad_nd: (2,),
    aten.pad: (3,),
}


@dataclass(frozen=True)
class Complex:
    real: Tensor
    imag: Tensor

    @staticmethod
    def of(x: Any, dtype: np.dtype) -> "Complex":
        """Any operand, with parts of `dtype`."""
        if isinstance(x, Complex):
            return Complex(x.real.astype(dtype), x.imag.astype(dtype))
        if isinstance(x, Tensor):
            return Complex(x.astype(dtype), full(x.shape, 0, dtype))
        return Complex(constant(complex(x).real, dtype), constant(complex(x).imag, dtype))

    @property
    def shape(self) -> tuple:
        return self.real.shape

    def map(self, function: Callable[[Tensor], Tensor]) -> "Complex":
        return Complex(function(self.real), function(self.imag))

    def astype(self, dtype: np.dtype) -> "Complex":
        return Complex.of(self, part_type(dtype))


def part_type(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def unpacked(x: Tensor) -> Tensor | Complex:
    """An argument or a weight, whose elements may be complex numbers."""
    if x.dtype.kind != "c":
        return x
    if x.known is not None:
        return Complex(constant(x.known.real), constant(x.known.imag))
    element = element_type(part_type(x.dtype))

    def part(name: str) -> Tensor:
        return map_elements(
            lambda z: Scalar(ir.Operation.create(name, [element], [z.value]).result), x
        )

    return Complex(part("complex.re"), part("complex.im"))


def packed(x: Tensor | Complex) -> Tensor:
    if isinstance(x, Tensor):
        return x
    element = element_type(np.result_type(x.real.dtype, 1j))

    def create(real: Scalar, imag: Scalar) -> Scalar:
        return Scalar(
            ir.Operation.create("complex.create", [element], [real.value, imag.value]).result
        )

    return map_elements(create, x.real, x.imag)


def lower(op: Any, expected: Expected, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    real = Expected(part_type(expected.dtype), expected.shape)
    if op in COMPLEX:
        return COMPLEX[op](real, *arguments, **options)
    has_complex_factor = isinstance(options.get("alpha"), complex)
    if op not in LINEAR or has_complex_factor or expected.dtype == BOOL:
        raise Unsupported("padc has no lowering of it for complex numbers")

    def part_of(name: str) -> Any:
        def part(x: Any, is_value: bool) -> Any:
            if isinstance(x, list):
                return [part(each, is_value) for each in x]
            if isinstance(x, Tensor) and is_value:
                x = Complex.of(x, real.dtype)
            is_number = is_value and isinstance(x, int | float | complex)
            return getattr(x, name) if isinstance(x, Complex) or is_number else x

        values = PROMOTED_ARGUMENTS.get(op.overloadpacket, ())
        return LOWERINGS[op](
            real, *(part(x, n in values) for n, x in enumerate(arguments)), **options
        )

    if expected.dtype.kind != "c":  # A cast to a real type drops the imaginary part.
        return part_of("real")
    return pytree.tree_map(Complex, part_of("real"), part_of("imag"))


def product(multiply: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Complex]:
    def lower(expected: Expected, a: Any, b: Any) -> Complex:
        x, y = Complex.of(a, expected.dtype), Complex.of(b, expected.dtype)
        if not isinstance(a, Complex | complex):
            return y.map(lambda part: multiply(x.real, part))
        if not isinstance(b, Complex | complex):
            return x.map(lambda part: multiply(part, y.real))
        return Complex(
            multiply(x.real, y.real) - multiply(x.imag, y.imag),
            multiply(x.real, y.imag) + multiply(x.imag, y.real),
        )

    return lower


multiply = lowers(aten.mul, table=COMPLEX)(product(Tensor.__mul__))
lowers(aten.mm, aten.bmm, aten.mv, aten.dot, table=COMPLEX)(product(products.matmul))


@lowers(aten.div.Tensor, aten.div.Scalar, table=COMPLEX)
def divide(expected: Expected, a: Any, b: Any) -> Complex:
    """The divisor is scaled first, so that its square does not overflow."""
    x, y = Complex.of(a, expected.dtype), Complex.of(b, expected.dtype)
    if not isinstance(b, Complex | complex):
        return x.map(lambda part: part / y.real)
    size = functions.hypot(y.real, y.imag)
    return multiply(expected, x, Complex(y.real / size, -y.imag / size)).map(
        lambda part: part / size
    )


def polar(_: Expected, size: Tensor, angle: Tensor) -> Complex:
    return Complex(size * cos(angle), size * sin(angle))


def power(expected: Expected, x: Any, exponent: Any) -> Complex:
    if not isinstance(exponent, int | float):
        raise Unsupported("padc raises a complex tensor only to a real number")
    if exponent == 2:
        return multiply(expected, x, x)
    size = functions.power(functions.hypot(x.real, x.imag), exponent)
    return polar(expected, size, functions.atan2(x.imag, x.real) * exponent)


def are_equal(a: Any, b: Any) -> Tensor:
    dtype = next(x.real.dtype for x in (a, b) if isinstance(x, Complex))
    x, y = Complex.of(a, dtype), Complex.of(b, dtype)
    return arithmetic.equal(x.real, y.real) & arithmetic.equal(x.imag, y.imag)


def norm(expected: Expected, x: Complex, *options: Any) -> Tensor:
    return LOWERINGS[aten.linalg_vector_norm.default](
        expected, functions.hypot(x.real, x.imag), *options
    )


POINTWISE: dict[Any, Callable[..., Any]] = {
    aten.complex: lambda _, a, b: Complex(
        views.broadcast_to(a, b.shape), views.broadcast_to(b, a.shape)
    ),
    aten.view_as_complex: lambda _, x: Complex(views.select(x, -1, 0), views.select(x, -1, 1)),
    aten.view_as_real: lambda _, x: views.stack([x.real, x.imag], -1),
    aten._conj: lambda _, x: Complex(x.real, -x.imag),
    aten._conj_physical: lambda _, x: Complex(x.real, -x.imag),
    aten.abs: lambda _, x: functions.hypot(x.real, x.imag),
    aten.angle: lambda _, x: functions.atan2(x.imag, x.real),
    aten.polar: polar,
    aten.exp: lambda expected, x: polar(expected, functions.exp(x.real), x.imag),
    aten.log: lambda _, x: Complex(
        functions.log(functions.hypot(x.real, x.imag)), functions.atan2(x.imag, x.real)
    ),
    aten.sqrt: lambda expected, x: power(expected, x, 0.5),
    aten.pow: power,
    aten.reciprocal: lambda expected, x: divide(expected, 1, x),
    aten.eq: lambda _, a, b: are_equal(a, b),
    aten.ne: lambda _, a, b: ~are_equal(a, b),
    aten.isnan: lambda _, x: arithmetic.isnan(x.real) | arithmetic.isnan(x.imag),
    aten.linalg_vector_norm: norm,
}
for op, lowering in POINTWISE.items():
    lowers(op, table=COMPLEX)(lowering)


def transformed(x: Tensor | Complex, axis: int, inverse: bool, bins: Any = None) -> Complex:
    if isinstance(x, Tensor):
        parts = fourier.dft(views.moveaxis(x, axis, -1), None, inverse, bins)
    else:
        x = x.map(lambda part: views.moveaxis(part, axis, -1))
        parts = fourier.dft(x.real, x.imag, inverse, bins)
    return Complex(*parts).map(lambda part: views.moveaxis(part, -1, axis))


def fft_scale(shape: Sequence[Any], axes: Sequence[int], normalization: int) -> float:
    """Torch's codes are 0 for none, 1 for the root of the length, and 2 for the length."""
    return math.prod(shape[axis] for axis in axes) ** (-normalization / 2)


@lowers(aten._fft_c2c, table=COMPLEX)
def fft(_: Expected, x: Complex, axes: list[int], normalization: int, forward: bool) -> Complex:
    for axis in axes:
        x = transformed(x, axis, not forward)
    return x.map(lambda part: part * fft_scale(part.shape, axes, normalization))


@lowers(aten._fft_r2c, table=COMPLEX)
def real_fft(
    expected: Expected, x: Tensor, axes: list[int], normalization: int, onesided: bool
) -> Complex:
    y = transformed(x, axes[-1], False, expected.shape[axes[-1]])
    scale = fft_scale(x.shape, axes, normalization)
    return fft(expected, y, axes[:-1], 0, True).map(lambda part: part * scale)


@lowers(aten._fft_c2r, table=COMPLEX)
def inverse_real_fft(
    expected: Expected, x: Complex, axes: list[int], normalization: int, length: int
) -> Tensor:
    x = fft(expected, x, axes[:-1], 0, False).map(lambda part: views.moveaxis(part, axes[-1], -1))
    y = views.moveaxis(fourier.inverse_real_dft(x.real, x.imag, length), -1, axes[-1])
    return y * fft_scale(y.shape, axes, normalization)
