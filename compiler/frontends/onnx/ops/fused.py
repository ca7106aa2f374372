"""The fused ops that ONNX Runtime's optimiser leaves in a model."""

from collections.abc import Sequence
from typing import Any

from padc.frontends.onnx.ops import elementwise, normalisations, products, sampling, shapes, windows
from padc.frontends.onnx.ops.operands import require_choice
from padc.frontends.onnx.ops.table import MICROSOFT, lowers
from padc.frontends.primitives import arithmetic, functions, views
from padc.frontends.primitives.products import matmul_accumulators
from padc.frontends.primitives.reductions import widened
from padc.frontends.primitives.tensor import Tensor

lowers("GridSample", domain=MICROSOFT)(sampling.grid_sample)
lowers("Trilu", domain=MICROSOFT)(shapes.triangle)


def total(*terms: Tensor | None) -> Tensor:
    """The sum of the terms that are given, in at least f32."""
    first, *rest = (widened(x) for x in terms if x is not None)
    return sum(rest, first)


@lowers("Gelu", "BiasGelu", domain=MICROSOFT)
def gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return functions.gelu(total(x, bias)).astype(x.dtype)


@lowers("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return functions.gelu_tanh(total(x, bias)).astype(x.dtype)


@lowers("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return elementwise.activate(x, lambda element: elementwise.swish(element, alpha))


def activated(x: Tensor, name: str, parameters: Sequence[float]) -> Tensor:
    choices = {**elementwise.ACTIVATIONS, "Clip": arithmetic.clip}
    if not name:
        return x
    require_choice("function", name, choices)
    return elementwise.activate(x, lambda element: choices[name](element, *parameters))


@lowers("FusedConv", domain=MICROSOFT)
def fused_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    accumulators = windows.convolution_accumulators(x, weight, bias, **attributes)
    return activated(total(accumulators, residual), activation, activation_params).astype(x.dtype)


@lowers("FusedGemm", domain=MICROSOFT)
def fused_gemm(*operands: Tensor, activation: str = "", **attributes: Any) -> Tensor:
    names = (f"activation_{name}" for name in ("alpha", "beta", "gamma"))
    parameters = [attributes.pop(name) for name in names if name in attributes]
    return activated(products.gemm(*operands, **attributes), activation, parameters)


@lowers("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_product(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    first = products.transposed(views.moveaxis(a, 0, -2) if transBatchA else a, transA)
    second = products.transposed(views.moveaxis(b, 0, -2) if transBatchB else b, transB)
    return products.scaled(matmul_accumulators(first, second), alpha).astype(a.dtype)


@lowers("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    joined = total(x, skip, bias)
    y, mean, inverse = normalisations.layer_norm(joined, scale, shift, epsilon=epsilon)
    return y.astype(x.dtype), mean, inverse, joined.astype(x.dtype)


@lowers("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor | None, ...]:
    joined = total(x, skip, bias)
    y, inverse = normalisations.rms_norm(joined, scale, epsilon=epsilon)
    return y, None, inverse, joined.astype(x.dtype)
