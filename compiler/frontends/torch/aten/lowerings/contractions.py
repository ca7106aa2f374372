"""Matrix products and convolutions."""

from collections.abc import Sequence
from typing import Any

from padc.frontends.primitives import convolutions, determinants, products
from padc.frontends.primitives.convolutions import window_of
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Tensor, map_elements
from padc.frontends.torch.aten.table import Expected, aten, lowers


@lowers(aten.mm, aten.bmm, aten.mv, aten.dot, aten._int_mm)
def multiply(_: Expected, a: Tensor, b: Tensor, *out_dtype: Any) -> Tensor:
    return products.matmul_accumulators(a, b)


@lowers(aten.addmm.default, aten.baddbmm.default)
def multiply_and_add(
    expected: Expected, x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    """With a `beta` of 0, `x` may be memory that was never written, and its NaNs do not count."""

    def finish(product: Scalar, addend: Scalar | None = None) -> Scalar:
        total = product * alpha
        total = total if addend is None else total + addend.astype(total.dtype) * beta
        return total.astype(expected.dtype)

    return map_elements(finish, products.matmul_accumulators(a, b), *([x] if beta else []))


@lowers(aten.linalg_det.default)
def determinant(_: Expected, x: Tensor) -> Tensor:
    return determinants.determinant(x)


@lowers(aten.convolution)
def convolution(
    expected: Expected,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    convolve = convolutions.transposed_convolution if transposed else convolutions.convolution
    window = window_of(weight, stride, dilation, padding)
    if not transposed:
        window.require_fit(x.shape[2:], window.low)
    return convolve(x, weight, bias, window, groups, expected.shape[2:])


@lowers(aten.convolution_backward)
def convolution_backward(
    _: Expected,
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> list[Tensor]:
    return convolutions.gradients(
        gradient, x, weight, window_of(weight, stride, dilation, padding), groups, transposed
    )
