"""The table of lowerings, and what each is told of the node that it lowers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from padc.frontends.primitives.dtypes import ELEMENT_TYPES, Unsupported
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Size, Tensor

aten = torch.ops.aten

Lowering = TypeVar("Lowering", bound=Callable[..., Any])

# A lowering takes an `Expected`, then the op's arguments. Its results are cast to their types.
LOWERINGS: dict[Any, Callable[..., Any]] = {}
# The ops that are linear in their floats, and so act on each part of a complex number alone.
LINEAR: set[Any] = set()


@dataclass(frozen=True)
class Expected:
    """The type and shape that torch gives the first result of a node."""

    dtype: np.dtype
    shape: tuple[Size, ...]


def overloads(*ops: Any) -> Iterator[Any]:
    """Each op, or all the overloads of a packet that give new tensors."""
    for op in ops:
        if isinstance(op, torch._ops.OpOverloadPacket):
            yield from filter(is_functional, (getattr(op, name) for name in op.overloads()))
        else:
            yield op


def is_functional(op: Any) -> bool:
    is_dispatched = torch._C._dispatch_has_kernel(op.name())
    return is_dispatched and not op._schema.is_mutable and "Dimname" not in str(op._schema)


def lowers(
    *ops: Any, linear: bool = False, table: Any = LOWERINGS
) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        table.update(dict.fromkeys(overloads(*ops), lowering))
        LINEAR.update(overloads(*ops) if linear else ())
        return lowering

    return register


def numpy_type(dtype: torch.dtype) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in ELEMENT_TYPES:
        raise Unsupported(f"padc has no type {dtype}")
    return np.dtype(name)


def promoted(a: Any, b: Any) -> np.dtype:
    """The type in which torch compares two operands."""

    def stand_in(x: Any) -> Any:
        if isinstance(x, Tensor):
            return torch.empty([0] * x.ndim, dtype=getattr(torch, x.dtype.name), device="meta")
        return x.dtype.type(0).item() if isinstance(x, Scalar) else x

    return numpy_type(torch.result_type(stand_in(a), stand_in(b)))
