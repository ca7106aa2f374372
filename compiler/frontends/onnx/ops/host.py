"""Small tensors whose elements the host holds one by one: shapes, and what is computed from them.

Exporters compute sizes with ordinary ops, as in Reshape(x, Concat(Gather(Shape(x), 0), [4, -1])).
Following each element keeps the static sizes static when others are open, and needs no kernel.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from iree.compiler.dialects import tensor

from padc.frontends.onnx.ops.table import Lowering
from padc.frontends.primitives import arithmetic
from padc.frontends.primitives.dtypes import BOOL, FLOAT32, INT32, INT64, is_float
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import (
    Size,
    Tensor,
    broadcast_shapes,
    constant,
    map_elements,
    tensor_type,
)

MAX_ELEMENTS = 64
TYPES = (BOOL, INT32, INT64, FLOAT32)  # those that IREE's host code computes in


class HostTensor(Tensor):
    """`elements` are its scalars, in row-major order. `are_sizes` says that none is negative."""

    def __init__(self, elements: Sequence[Scalar], shape: Sequence[int], are_sizes: bool) -> None:
        dtype = elements[0].dtype
        value = tensor.from_elements(tensor_type(shape, dtype), [x.value for x in elements])
        super().__init__(value, dtype, shape)
        self.elements, self.are_sizes = list(elements), are_sizes

    def read(self, *at: Size) -> Scalar:
        if all(isinstance(i, int) for i in at):
            return self.elements[numbered(self)[at]]  # type: ignore[index]
        return super().read(*at)


def assemble(
    elements: Sequence[Size], shape: Sequence[int], dtype: np.dtype = INT64, are_sizes: bool = False
) -> Tensor:
    """The tensor of `elements`, which is a constant if they all are."""
    scalars = [Scalar.of(x, dtype) for x in elements]
    if all(x.known is not None for x in scalars):
        return constant(np.array([x.known for x in scalars], dtype).reshape(shape))
    return HostTensor(scalars, shape, are_sizes)


def numbered(x: Any, start: int = 0) -> np.ndarray:
    return np.arange(start, start + math.prod(x.shape)).reshape(x.shape)


def elements_of(x: Tensor) -> list[Scalar]:
    """The scalars of a tensor of static shape. Those on a device are read back from it."""
    return [x.read(*at) for at in np.ndindex(*x.shape)]  # type: ignore[arg-type]


def holds(*operands: Tensor) -> bool:
    """Whether the host has every element of `operands`, and they are not all constants."""
    others = [x for x in operands if not isinstance(x, HostTensor)]
    are_small_constants = all(
        x.known is not None and x.known.size <= MAX_ELEMENTS and x.dtype in TYPES for x in others
    )
    return are_small_constants and len(others) < len(operands)


def converted(x: Scalar, dtype: np.dtype) -> Scalar:
    """`x.astype(dtype)` for the host, whose own conversion to an integer rounds to the nearest."""
    if is_float(x.dtype) and dtype.kind in "iu":
        x = arithmetic.where(x < 0, arithmetic.ceil(x), arithmetic.floor(x))
    return x.astype(dtype)


def map_on_host(function: Callable[..., Scalar], *operands: Tensor) -> Tensor:
    """`map_elements`, on the host if it holds the operands."""
    shape: Any = broadcast_shapes(*(x.shape for x in operands))
    if not holds(*operands) or not 0 < math.prod(shape) <= MAX_ELEMENTS:
        return map_elements(function, *operands)
    columns = [
        np.array(elements_of(x), object)[np.broadcast_to(numbered(x), shape).ravel()]
        for x in operands
    ]
    results = list(map(function, *columns))
    return assemble(results, shape, results[0].dtype)


def moves_elements(lowering: Lowering, sources: int | None = 1) -> Lowering:
    """Let an op that only moves the elements of its first `sources` operands do so on the host.

    The op is folded on constants that number the elements, and the numbers are then looked up.
    """

    @functools.wraps(lowering)
    def lowered(*operands: Any, **attributes: Any) -> Any:
        moved = operands[:sources]
        controls = operands[len(moved) :]
        if holds(*moved) and all(x is None or x.known is not None for x in controls):
            pool: list[Scalar] = []
            numbers = []
            for x in moved:
                numbers.append(constant(numbered(x, len(pool))))
                pool += elements_of(x)
            folded = lowering(*numbers, *controls, **attributes)
            results = folded if isinstance(folded, tuple) else (folded,)
            if all(y.known is not None and y.known.size <= MAX_ELEMENTS for y in results):
                are_sizes = all(x.are_sizes for x in moved if isinstance(x, HostTensor))
                return tuple(
                    assemble([pool[n] for n in y.known.flat], y.shape, moved[0].dtype, are_sizes)
                    for y in results
                )
        return lowering(*operands, **attributes)

    return lowered
