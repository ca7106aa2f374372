"""Random tensors, each element of which is a hash of where and when it is drawn.

No element depends on another, so the result is the same on any target and any number of threads.
The hash is the output function of SplitMix64 (Steele, Lea and Flood, 2014).
"""

import itertools
import math
from collections.abc import Callable

import numpy as np

from padc.frontends.primitives import arithmetic, functions, trigonometry
from padc.frontends.primitives.dtypes import wide
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Shape, Tensor, tabulate

WORD = np.dtype(np.uint64)
GOLDEN_GAMMA = 0x9E3779B97F4A7C15


def hashed(key: Scalar, position: Scalar) -> Scalar:
    """The word at `position` in the sequence that `key` starts."""
    word = key + (position.astype(WORD) + 1) * GOLDEN_GAMMA
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9
    word = (word ^ word >> 27) * 0x94D049BB133111EB
    return word ^ word >> 31


class Generator:
    """Draws for one call of a model. `calls` is an integer that differs from call to call."""

    def __init__(self, calls: Tensor) -> None:
        self.calls, self.draws = calls, itertools.count()

    def uniform(self, shape: Shape, dtype: np.dtype, seed: int) -> Tensor:
        """From [0, 1), in the type that `dtype` is computed in."""
        dtype = wide(dtype)
        bits = np.finfo(dtype).nmant + 1
        return self.draw(shape, seed, lambda word: (word >> 64 - bits).astype(dtype) * 2.0**-bits)

    def normal(self, shape: Shape, dtype: np.dtype, seed: int) -> Tensor:
        """With mean 0 and variance 1, by Box and Muller's transform."""
        first, second = (self.uniform(shape, dtype, seed) for _ in range(2))
        radius = arithmetic.sqrt(functions.log(1 - first) * -2)
        return radius * trigonometry.cos(second * math.tau)

    def draw(self, shape: Shape, seed: int, convert: Callable[[Scalar], Scalar]) -> Tensor:
        key = hashed(Scalar.of(seed, WORD), Scalar.of(next(self.draws)))

        def element(at: list[Scalar], calls: Scalar) -> Scalar:
            word = hashed(key, calls)
            for coordinate in at:
                word = hashed(word, Scalar.of(coordinate))
            return convert(word)

        return tabulate(shape, element, self.calls)
