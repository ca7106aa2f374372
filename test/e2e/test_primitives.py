"""The primitives that both importers lower to, against NumPy."""

import math

import numpy as np
import pytest
from batches import TARGETS

import padc
from padc.dialects import dma
from padc.frontends.mlir import entry
from padc.frontends.primitives import (
    arithmetic,
    convolutions,
    fourier,
    function,
    functions,
    indexing,
    products,
    reductions,
    sorting,
    trigonometry,
    views,
)
from padc.frontends.program import Program, reporting
from padc.runtime.signature import leaves

pytestmark = [pytest.mark.parametrize("target", TARGETS), pytest.mark.filterwarnings("ignore")]
random = np.random.default_rng(0)


class Built:
    """A source whose program is a function of primitives."""

    def __init__(self, body, dynamic):
        self.body, self.dynamic = body, dynamic

    def examples(self):
        return None

    def to_program(self, inputs):
        arguments = [(x.dtype, [None] * x.ndim if self.dynamic else x.shape) for x in inputs]
        with reporting(dma.new_context()):
            module = function.define(arguments, self.body)
            return Program(module, entry.signature_of(entry.choose(module)))


def check(cases, inputs, target, rtol=0.0, atol=0.0, dynamic=False):
    """Each case is a function of primitives, and the same in NumPy."""
    source = Built(lambda *xs: [ours(*xs) for ours, _ in cases.values()], dynamic)
    wide = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in inputs]
    faults = []
    for (name, (_, right)), y in zip(
        cases.items(), leaves(padc.compile(source, inputs, target)(*inputs))
    ):
        expected = np.asarray(right(*wide)).astype(y.dtype)
        assert y.shape == expected.shape, name
        if (wrong := ~np.isclose(y, expected, rtol, atol, equal_nan=True)).any():
            given = [x[wrong][:4] for x in inputs if x.shape == y.shape]
            faults.append(f"{name} of {given}: {y[wrong][:4]}, not {expected[wrong][:4]}")
    assert not faults, "\n".join(faults)


def numbers(dtype, count):
    """Of every magnitude and both signs, and the special ones."""
    limits, random = np.finfo(dtype), np.random.default_rng(0)
    special = [0, 0.5, 1, 2, 3, 88.5, 89, 710, np.pi, np.inf, np.nan, limits.max, limits.tiny]
    anywhere = 2.0 ** random.uniform(limits.minexp, limits.maxexp - 1, count)
    sizes = np.concatenate(
        [special, anywhere, random.uniform(0, 4, count), random.uniform(0, 99, count)]
    )
    return np.concatenate([sizes, -sizes]).astype(dtype)


PRECISIONS = [("float16", 1e-3, 1e-7), ("float32", 2e-6, 1e-9), ("float64", 1e-13, 1e-17)]


@pytest.mark.parametrize(("dtype", "rtol", "atol"), PRECISIONS)
@pytest.mark.parametrize("count", [500, pytest.param(20_000, marks=pytest.mark.slow)])
def test_functions_of_one_number_of_any_size(target, dtype, rtol, atol, count):
    cases = {
        name: (getattr(module, name), getattr(np, name))
        for module, names in {
            functions: "exp expm1 log log1p log2 tanh sinh cosh asinh acosh atanh atan asin acos",
            trigonometry: "sin cos tan",
            arithmetic: "floor ceil trunc sqrt sign",
        }.items()
        for name in names.split()
    }
    cases["erf"] = functions.erf, np.vectorize(math.erf)
    cases["round"] = arithmetic.round_even, np.round
    cases["sigmoid"] = functions.sigmoid, lambda x: 1 / (1 + np.exp(-x))
    check(cases, [numbers(dtype, count)], target, rtol, atol)


@pytest.mark.parametrize(("dtype", "rtol", "atol"), PRECISIONS)
def test_functions_of_two_numbers_of_any_size(target, dtype, rtol, atol):
    cases = {
        "atan2": (functions.atan2, np.atan2),
        "hypot": (functions.hypot, np.hypot),
        "fmod": (arithmetic.fmod, np.fmod),
        "remainder": (arithmetic.remainder, np.remainder),
        "power": (functions.power, np.power),
    }
    pairs = [x.copy() for x in np.meshgrid(numbers(dtype, 20), numbers(dtype, 20))]
    check(cases, pairs, target, rtol, atol)


def test_powers_near_the_ends_of_f64(target):
    """There the exponent of exp(y log x) is largest, and with it the effect of its rounding."""
    random = np.random.default_rng(0)
    near_one = 1 + random.uniform(-0.5, 1, 3000) * 10.0 ** random.integers(-12, 1, 3000)
    x = np.concatenate([near_one, 2.0 ** random.uniform(-1070, 1023, 1000)])
    y = random.uniform(-708, 709, len(x)) / np.log(x)
    check({"power": (functions.power, np.power)}, [x, y], target, rtol=1e-14)


def test_angles_next_to_a_multiple_of_a_quarter_turn(target):
    """No f64 is nearer to one than the last."""
    x = np.array([*(np.arange(-40, 41) * np.pi / 2), 6381956970095103 * 2.0**797])
    cases = {
        name: (getattr(trigonometry, name), np.vectorize(getattr(math, name)))
        for name in ("sin", "cos", "tan")
    }
    check(cases, [x], target, rtol=1e-14)


def test_integer_division_never_traps(target):
    cases = {
        "quotient": (lambda a, b: a // b, np.floor_divide),
        "remainder": (lambda a, b: a % b, lambda a, b: np.where(b == 0, a, a % b)),
        "power": (lambda a, b: functions.power(a, b & 7), lambda a, b: a ** (b & 7)),
    }
    values = np.array([-(2**31), -7, -2, -1, 0, 1, 2, 7, 2**31 - 1], np.int32)
    check(cases, [x.copy() for x in np.meshgrid(values, values)], target)


def scattered(x, rows):
    y = x.copy()
    np.add.at(y, rows[rows < len(x)], 1)
    return y


@pytest.mark.parametrize("dynamic", [False, True])
def test_moving_reducing_and_sorting(target, dynamic):
    x, rows = random.integers(0, 9, (5, 77)).astype(np.float32), np.array([4, -1, 0, 99, 0])
    window = convolutions.SlidingWindow([3], [2], [1], [1])
    cases = {
        "slice": (lambda x, _: views.slice_axis(x, 1, -2, 3, -3), lambda x, _: x[:, -2:3:-3]),
        "reshape": (lambda x, _: views.reshape(x, [-1, 7, 5]), lambda x, _: x.reshape(-1, 7, 5)),
        "tile": (lambda x, _: views.tile(x, [2, 3]), lambda x, _: np.tile(x, [2, 3])),
        "stack": (lambda x, _: views.stack([x, -x], 1), lambda x, _: np.stack([x, -x], 1)),
        "pad": (
            lambda x, _: views.pad(x, [1, 0], [0, 2]),
            lambda x, _: np.pad(x, [(1, 0), (0, 2)]),
        ),
        "mean": (lambda x, _: reductions.mean(x, [1]), lambda x, _: x.mean(1)),
        "argmax": (lambda x, _: reductions.argmax(x, 1), lambda x, _: x.argmax(1)),
        "scan": (lambda x, _: reductions.scan(x, 1, lambda a, b: a + b), lambda x, _: x.cumsum(1)),
        "sort": (lambda x, _: sorting.argsort(x, 1), lambda x, _: x.argsort(1, stable=True)),
        "true": (lambda x, _: indexing.true_places(x > 7), lambda x, _: np.flatnonzero(x > 7)),
        "take": (lambda x, i: indexing.take(x, i % 5, 0), lambda x, i: x[i % 5]),
        "scatter": (
            lambda x, i: indexing.scatter(x, [i], views.full([], 1.0), lambda a, b: a + b),
            scattered,
        ),
        "product": (lambda x, _: products.matmul(x, views.swapaxes(x, 0, 1)), lambda x, _: x @ x.T),
        "pool": (
            lambda x, _: convolutions.sum_pool(
                views.unsqueeze(x, 0), window, window.positions(x.shape[1:], [1])
            ),
            lambda x, _: sum(
                np.pad(x, [(0, 0), (1, 1)])[None, :, n : n + 77 : 2] for n in range(3)
            ),
        ),
    }
    check(cases, [x, rows], target, 1e-6, dynamic=dynamic)


@pytest.mark.parametrize("length", [30, pytest.param(1200, marks=pytest.mark.slow), 1031])
def test_fourier_transforms_of_any_length(target, length):
    cases = {
        "real": (lambda a, b: fourier.dft(a, b)[0], lambda a, b: np.fft.fft(a + 1j * b).real),
        "inverse": (
            lambda a, b: fourier.inverse_real_dft(a, b, length),
            lambda a, b: np.fft.irfft(a + 1j * b, length, norm="forward"),
        ),
    }
    check(cases, list(random.standard_normal((2, 3, length), np.float32)), target, 2e-4, 2e-4)
