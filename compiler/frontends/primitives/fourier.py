"""Discrete Fourier transforms along the last axis, as products with constant matrices.

A short transform is one product. A longer one is split in two by Cooley and Tukey's rule, and one
of a large prime length becomes a convolution by Bluestein's.
"""

from math import isqrt

import numpy as np

from padc.frontends.primitives import products, reductions, views
from padc.frontends.primitives.dtypes import Unsupported
from padc.frontends.primitives.tensor import Tensor, constant, full

DIRECT_LENGTH = 1024  # the longest transform that is one product

Pair = tuple[Tensor, Tensor]  # real and imaginary parts


def dft(real: Tensor, imag: Tensor | None, inverse: bool = False, bins: int | None = None) -> Pair:
    """The first `bins` of the unscaled transform, in at least f32. `imag` is None if it is zero."""
    length = real.shape[-1]
    if not isinstance(length, int):
        raise Unsupported("the length of a Fourier transform must be static")
    real, imag = reductions.widened(real), None if imag is None else reductions.widened(imag)
    bins = length if bins is None else bins
    if length <= DIRECT_LENGTH:
        cos, sin = parts(roots(length, bins, length, inverse), real.dtype)
        if imag is None:
            return products.matmul(real, cos), products.matmul(real, sin)
        return (
            products.matmul(real, cos) - products.matmul(imag, sin),
            products.matmul(real, sin) + products.matmul(imag, cos),
        )
    factor = max(n for n in range(1, isqrt(length) + 1) if length % n == 0)
    whole = split_dft(real, imag, inverse, factor) if factor > 1 else chirp_dft(real, imag, inverse)
    return views.narrow(whole[0], -1, 0, bins), views.narrow(whole[1], -1, 0, bins)


def inverse_real_dft(real: Tensor, imag: Tensor, length: int) -> Tensor:
    """The unscaled real signal of `length` whose first bins are these. Missing bins are zero."""
    bins = length // 2 + 1
    # Each bin but the first and an even length's last stands for its mirror image too.
    counts = np.where((np.arange(bins) == 0) | (2 * np.arange(bins) == length), 1, 2)
    real, imag = (reductions.widened(resized(x, bins)) for x in (real, imag))
    if length <= DIRECT_LENGTH:
        cos, sin = parts(roots(bins, length, length, True) * counts[:, None], real.dtype)
        return products.matmul(real, cos) - products.matmul(imag, sin)
    real, imag = (resized(x * constant(counts, x.dtype), length) for x in (real, imag))
    return dft(real, imag, inverse=True)[0]


def resized(x: Tensor, length: int) -> Tensor:
    """`x`, cropped or padded with zeros along its last axis."""
    return views.pad(x, [0] * x.ndim, [*[0] * (x.ndim - 1), length - x.shape[-1]])


def roots(rows: int, columns: int, length: int, inverse: bool) -> np.ndarray:
    """The `length`-th roots of unity, to the power row * column. Quarter turns are exact."""
    steps = np.outer(np.arange(rows), np.arange(columns)) % length
    powers = np.exp((2j if inverse else -2j) * np.pi * steps / length)
    return np.where(4 * steps % length == 0, powers.round(), powers)


def parts(numbers: np.ndarray, dtype: np.dtype) -> Pair:
    return constant(numbers.real, dtype), constant(numbers.imag, dtype)


def times(x: Pair, numbers: np.ndarray) -> Pair:
    (a, b), (c, d) = x, parts(numbers, x[0].dtype)
    return a * c - b * d, a * d + b * c


def split_dft(real: Tensor, imag: Tensor | None, inverse: bool, rows: int) -> Pair:
    """Transform the columns of the signal as a matrix, turn each result, and transform the rows."""
    *batch, length = real.shape
    assert isinstance(length, int)

    def by_column(x: Tensor) -> Tensor:
        return views.swapaxes(views.reshape(x, [*batch, rows, length // rows]), -1, -2)

    columns = dft(by_column(real), None if imag is None else by_column(imag), inverse)
    turned = times(columns, roots(length // rows, rows, length, inverse))
    first, second = dft(
        views.swapaxes(turned[0], -1, -2), views.swapaxes(turned[1], -1, -2), inverse
    )
    first, second = (views.reshape(views.swapaxes(x, -1, -2), real.shape) for x in (first, second))
    return first, second


def chirp_dft(real: Tensor, imag: Tensor | None, inverse: bool) -> Pair:
    """jk = (j^2 + k^2 - (k - j)^2) / 2, so the transform is a convolution with a chirp."""
    length = real.shape[-1]
    assert isinstance(length, int)
    padded = 1 << (2 * length).bit_length()
    chirp = np.exp(
        (1j if inverse else -1j) * np.pi * (np.arange(length) ** 2 % (2 * length)) / length
    )
    taps = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    signal = times((real, full(real.shape, 0, real.dtype) if imag is None else imag), chirp)
    spectrum = times(
        dft(resized(signal[0], padded), resized(signal[1], padded)), np.fft.fft(taps) / padded
    )
    return times(dft(*spectrum, inverse=True, bins=length), chirp)
