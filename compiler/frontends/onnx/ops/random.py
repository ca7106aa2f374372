"""The random ops. The walk of the graph gives each the model's `generator`."""

from collections.abc import Sequence

import numpy as np

from padc.frontends.onnx.ops.operands import dtype_of
from padc.frontends.onnx.ops.table import lowers
from padc.frontends.primitives.checks import require
from padc.frontends.primitives.dtypes import is_float
from padc.frontends.primitives.random import Generator
from padc.frontends.primitives.tensor import Size, Tensor

RANDOM_OPS = {"Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
FLOAT = 1  # ONNX's code for f32


def float_type(dtype: np.dtype) -> np.dtype:
    require(is_float(dtype), f"a result type that is a float, not {dtype}")
    return dtype


def bits_of(seed: float) -> int:
    return int(np.float32(seed).view(np.uint32))


def normal(
    generator: Generator,
    shape: Sequence[Size],
    dtype: np.dtype,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float = 0.0,
) -> Tensor:
    return (generator.normal(shape, float_type(dtype), bits_of(seed)) * scale + mean).astype(dtype)


def uniform(
    generator: Generator,
    shape: Sequence[Size],
    dtype: np.dtype,
    low: float = 0.0,
    high: float = 1.0,
    seed: float = 0.0,
) -> Tensor:
    fraction = generator.uniform(shape, float_type(dtype), bits_of(seed))
    return (fraction * (high - low) + low).astype(dtype)


@lowers("RandomNormal")
def random_normal(
    *, generator: Generator, shape: Sequence[int], dtype: int = FLOAT, **options: float
) -> Tensor:
    return normal(generator, shape, dtype_of(dtype), **options)


@lowers("RandomNormalLike")
def random_normal_like(
    x: Tensor, *, generator: Generator, dtype: int = 0, **options: float
) -> Tensor:
    return normal(generator, x.shape, dtype_of(dtype) if dtype else x.dtype, **options)


@lowers("RandomUniform")
def random_uniform(
    *, generator: Generator, shape: Sequence[int], dtype: int = FLOAT, **options: float
) -> Tensor:
    return uniform(generator, shape, dtype_of(dtype), **options)


@lowers("RandomUniformLike")
def random_uniform_like(
    x: Tensor, *, generator: Generator, dtype: int = 0, **options: float
) -> Tensor:
    return uniform(generator, x.shape, dtype_of(dtype) if dtype else x.dtype, **options)


@lowers("Bernoulli")
def bernoulli(odds: Tensor, *, generator: Generator, dtype: int = 0, seed: float = 0.0) -> Tensor:
    """As the op's text says. Its function body gives a 1 with the opposite probability."""
    fraction = generator.uniform(odds.shape, float_type(odds.dtype), bits_of(seed))
    return (fraction < odds.astype(fraction.dtype)).astype(dtype_of(dtype) if dtype else odds.dtype)
