"""The drawn cases of `test_properties`, compiled once with open sizes and called with others."""

import random
from dataclasses import replace

import pytest
from batches import Batch, assert_near, call, each, kinds, widen
from test_properties import Convolution, drawn
from torch.export import Dim

import padc

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

# Round the tiles and the register blocks, for 1, 2 and 3 spatial axes.
EXTENTS = [
    [1, 2, 7, 15, 16, 17, 31, 33, 63, 64, 65, 127, 129, 255, 257, 1025],
    [1, 2, 3, 5, 6, 7, 8, 9, 13, 15, 16, 17, 31, 33, 57],
    [1, 2, 3, 4, 5, 7, 8, 9, 13],
]
CALLS = 8


def rank_of(case):
    return len(case.stride) if isinstance(case, Convolution) else len(case.amounts) // 2


def open_axes(case):
    """All but the channels."""
    return [axis for axis in range(len(case.shape)) if axis != len(case.shape) - rank_of(case) - 1]


def wraps_into_itself(case, shape):
    """Whether a circular pad is longer than what a crop leaves. Torch then reads unset memory."""
    front = case.front if isinstance(case, Convolution) else (case.amounts, case.mode)
    if not front or front[1] != "circular":
        return False
    sides = zip(reversed(shape), front[0][::2], front[0][1::2])
    return any(max(low, high) > size + min(low, 0) + min(high, 0) for size, low, high in sides)


def inputs_for(case, sizes):
    """The case's inputs for other sizes, or None if torch has no result for those."""
    shape = tuple(sizes.get(axis, size) for axis, size in enumerate(case.shape))
    if wraps_into_itself(case, shape):
        return None
    try:
        program = replace(case, shape=shape).program()
        return program if all(y.numel() for y in program.eager(widen)) else None
    except RuntimeError:
        return None


def resized(case, rng):
    rank, axes = rank_of(case), open_axes(case)
    choices = [[1, 2, 5]] * (len(axes) - rank) + [EXTENTS[rank - 1]] * rank
    while True:
        if program := inputs_for(case, dict(zip(axes, map(rng.choice, choices)))):
            return program


def check_open(seed, count, target="cpu"):
    rng = random.Random(seed)
    for case in (case for case in drawn(seed, count) if not case.backward):
        case = replace(case, residual=None) if isinstance(case, Convolution) else case
        print(case)
        example = resized(case, rng)
        axes = {0: dict.fromkeys(open_axes(case), Dim.DYNAMIC)}
        model = padc.compile(Batch([example]), example.inputs, target, dynamic_shapes=axes)
        print(kinds(model))
        for _ in range(CALLS):
            program = replace(resized(case, rng), weights=example.weights)
            print(program.inputs[0].shape)
            assert_near(*call(model, program.inputs)[0], *program.eager(widen))


@pytest.mark.parametrize("seed", each(range(2), [1]))
def test_drawn_cases_at_drawn_sizes(seed):
    check_open(seed, 8)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(100, 115))
def test_drawn_cases_at_drawn_sizes_on_the_gpu(seed):
    check_open(seed, 5, "cuda")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3000, 3020))
def test_400_cases_at_drawn_sizes(seed):
    check_open(seed, 20)
