"""Matrix products. Floats accumulate in at least f32, and narrow integers in 32 bits."""

from collections.abc import Sequence

import numpy as np
from iree.compiler.dialects import linalg, math

from padc.frontends.primitives import reductions, views
from padc.frontends.primitives.dtypes import INT32, Unsupported, is_float, wide
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import (
    Shape,
    Size,
    Tensor,
    broadcast_shapes,
    filled,
    full,
    is_empty,
    volume,
)
from padc.passes.graph.totals import longest_sum
from padc.passes.support import edit, maps
from padc.passes.support import views as ir_views

# An operand, and for each of its axes the loops that run along it.
Factor = tuple[Tensor, Sequence[maps.Terms]]


def accumulator_type(dtype: np.dtype) -> np.dtype:
    return wide(dtype) if is_float(dtype) or dtype.itemsize >= 4 else INT32


def contract(first: Factor, second: Factor, shape: Shape, kept: Sequence[int]) -> Tensor:
    """The accumulators of the product of two factors, summed over the loops that are not `kept`."""
    (a, a_axes), (b, b_axes) = first, second
    dtype = accumulator_type(a.dtype)
    if is_empty(a.shape) or is_empty(b.shape) or is_empty(shape):
        return full(shape, 0, dtype)
    used = sorted({*maps.loops_in(a_axes), *maps.loops_in(b_axes), *kept})

    def renumbered(axes: Sequence[maps.Terms]) -> list[maps.Terms]:
        return [{used.index(loop): scale for loop, scale in terms.items()} for terms in axes]

    op = maps.generic(
        range(len(used)),
        [(a.value, renumbered(a_axes)), (b.value, renumbered(b_axes))],
        (filled(shape, Scalar.of(0, dtype)), renumbered(maps.identity(kept))),
        lambda x, y, total: (
            (
                Scalar(total, dtype)
                + Scalar(x, a.dtype).astype(dtype) * Scalar(y, b.dtype).astype(dtype)
            ).value
        ),
    )
    return Tensor(op.result, dtype, shape)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """As NumPy's."""
    return matmul_accumulators(a, b).astype(a.dtype)


def matmul_accumulators(a: Tensor, b: Tensor) -> Tensor:
    """`matmul`, before its result is rounded to the operands' type."""
    if not a.ndim or not b.ndim:
        raise Unsupported(f"it cannot multiply {a} by {b}")
    if a.ndim == 1:
        return views.squeeze(matmul_accumulators(views.unsqueeze(a, 0), b), -min(b.ndim, 2))
    if b.ndim == 1:
        return views.squeeze(matmul_accumulators(a, views.unsqueeze(b, 1)), -1)
    (rows, depth), (other_depth, columns) = a.shape[-2:], b.shape[-2:]
    if isinstance(depth, int) and isinstance(other_depth, int) and depth != other_depth:
        raise Unsupported(f"it cannot multiply {a} by {b}")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if all(size == 1 for size in b.shape[:-2]):  # One matrix serves every row of `a`.
        a = views.reshape(a, [volume(a.shape[:-1]), depth])
        b = views.reshape(b, [other_depth, columns])
    else:
        count = volume(batch)
        a, b = (
            views.reshape(views.broadcast_to(x, [*batch, *x.shape[-2:]]), [count, *x.shape[-2:]])
            for x in (a, b)
        )
    return views.reshape(plain_product(a, b), [*batch, rows, columns])


def parts_for(terms: Size, dtype: np.dtype) -> int:
    """Into how many parts a sum of products is split, to keep the accuracy of its operands."""
    if not isinstance(terms, int) or not is_float(dtype):
        return 1
    longest = longest_sum(dtype.itemsize)
    return -(-terms // (longest // 4)) if terms > longest else 1


def in_parts(x: Tensor, axis: int, count: int) -> Tensor:
    """`x` as `count` equal parts of `axis`, along a new first axis. Zeros fill up the last."""
    axis = views.axis_of(x, axis)
    length = (x.shape[axis] + (count - 1)) // count
    x = views.pad(
        x, [0] * x.ndim, views.replaced([0] * x.ndim, axis, count * length - x.shape[axis])
    )
    return views.moveaxis(views.reshape(x, views.replaced(x.shape, axis, count, length)), axis, 0)


def is_narrow_attention(weights: Tensor, values: Tensor) -> bool:
    """Whether powers weigh values that were widened from 16 bits. In parts, it would not fuse."""
    powers, stored = (ir_views.views_of(x.value, widened=True)[0].base for x in (weights, values))
    is_narrow = edit.element_bytes(stored.type.element_type) < values.dtype.itemsize
    is_power = isinstance(powers.owner, linalg.GenericOp) and edit.find(powers.owner, math.ExpOp)
    return is_narrow and bool(is_power)


def plain_product(a: Tensor, b: Tensor) -> Tensor:
    """Of two matrices, or two batches of them."""
    shape, dtype = [*a.shape[:-1], b.shape[-1]], accumulator_type(a.dtype)
    if (count := parts_for(a.shape[-1], a.dtype)) > 1 and not is_narrow_attention(a, b):
        a, b = in_parts(a, -1, count), in_parts(b, -2, count)
        return reductions.sum(matmul_accumulators(a, b), [0])
    is_named = is_float(a.dtype) and a.dtype == b.dtype and a.ndim == 2
    if is_named and not is_empty(a.shape) and not is_empty(b.shape):
        start = filled(shape, Scalar.of(0, dtype))
        return Tensor(linalg.matmul(a.value, b.value, outs=[start]), dtype, shape)
    *batch, row, column, depth = range(a.ndim + 1)
    first, second = maps.identity([*batch, row, depth]), maps.identity([*batch, depth, column])
    return contract((a, first), (b, second), shape, [*batch, row, column])
