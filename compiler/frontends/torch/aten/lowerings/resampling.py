"""The resizings that torch has no decomposition for, and sampling on a grid."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from padc.frontends.primitives import arithmetic, indexing, reductions, sampling
from padc.frontends.primitives.dtypes import Unsupported
from padc.frontends.primitives.tensor import Tensor, constant
from padc.frontends.torch.aten.table import Expected, aten, lowers


def unit_matrix(order: Any) -> torch.Tensor:
    return torch.eye(order, dtype=torch.float64, device="cpu")


def resampled(x: Tensor, axis: int, weights: np.ndarray) -> Tensor:
    """Multiply `axis` by a banded matrix of [results, elements]. Its zeros meet no element."""
    is_set = weights != 0
    first, last = is_set.argmax(1), is_set.cumsum(1).argmax(1)
    length = int((last - first).max()) + 1
    places = first[:, None] + np.arange(length)
    band = np.take_along_axis(np.pad(weights, [(0, 0), (0, length)]), places, 1)
    taps = indexing.take(
        reductions.widened(x), constant(places.clip(max=weights.shape[1] - 1)), axis
    )
    factors = constant(band.reshape(*band.shape, *[1] * (x.ndim - 1 - axis)), taps.dtype)
    terms = arithmetic.where(arithmetic.equal(factors, 0), 0, taps * factors)
    return reductions.sum(terms, [axis + 1])


def antialiased(op: Any) -> Callable[..., Tensor]:
    """It is linear and separable, so torch's own result for a unit matrix gives its weights."""

    def lower(_: Expected, x: Tensor, size: list[int], align_corners: bool, *scales: Any) -> Tensor:
        if x.dtype.kind in "iu":
            raise Unsupported("torch resizes integers in fixed point, which padc does not")
        for axis, count, scale in zip((2, 3), size, [*scales, None, None]):
            unit = unit_matrix(x.shape[axis])[None, :, None]
            x = resampled(
                x, axis, op(unit, [1, count], align_corners, None, scale)[0, :, 0].T.numpy()
            )
        return x

    return lower


for resize in (aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default):
    lowers(resize)(antialiased(resize))


@lowers(aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(
    _: Expected, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool
) -> Tensor:
    names = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    return sampling.grid_sample(x, grid, *names, align_corners)
