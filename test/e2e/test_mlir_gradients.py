"""Interior padding, which makes a convolution a transposed one, and the backward of a pad."""

import numpy as np
import pytest
import torch
from programs import TARGETS, Program
from torch.nn import functional as F

MODES = ["reflect", "replicate", "circular"]


def interior_pads(program, **kind):
    x = program.input((4, 19), **kind)
    program.expect("zeros", program.spread(x, [0, 0], [0, 0], [1, 2]))
    program.expect("a value", program.spread(x, [2, 1], [0, 3], [0, 1], 5))
    program.expect("crops", program.spread(x, [-1, -4], [-3, 2], [2, 3], 5))
    program.expect(
        "one cell", program.spread(program.input((1, 3), **kind), [1, 0], [0, 0], [4, 1])
    )


def unpads(program, **kind):
    for mode in MODES:
        x = program.input((2, 9, 45), **kind)
        program.expect(f"{mode}, last", program.unpad(x, [0, 1, 3], [0, 2, 4], mode))
        program.expect(f"{mode}, first", program.unpad(x, [0, 3, 0], [0, 2, 0], mode))
        program.expect(f"{mode}, crops", program.unpad(x, [0, -2, 3], [0, 3, -1], mode))
        x = program.input((7, 7, 7), **kind)
        program.expect(f"{mode}, all edge", program.unpad(x, [2, 2, 0], [2, 1, 3], mode))
    x = program.input((3, 12), **kind)
    program.expect("one cell is left", program.unpad(x, [0, 5], [0, 6], "replicate"))
    program.expect("only the edge is left", program.unpad(x, [0, -4], [0, 12], "replicate"))


@pytest.mark.parametrize("target", TARGETS)
def test_interior_padding(target, tmp_path):
    interior_pads(program := Program())
    x = program.spread(program.input((3, 5)), [0, 1], [0, 0], [1, 1])
    program.expect("padded again", program.pad(x, [1, 1], [1, 1]))
    assert program.check(program.write(tmp_path), target) == ["pad"] * len(program.results)


@pytest.mark.parametrize("target", TARGETS)
def test_transposed_convolutions(target, tmp_path):
    program = Program()
    for element, channels, stride, padding in [
        ("f32", 5, 2, 1),
        ("f16", 32, 2, 0),
        ("f32", 3, 3, 3),
    ]:
        x, w = (
            program.input((2, 6, 7, channels), element),
            program.weights((3, 3, channels, 16), element),
        )
        low = [0, 2 - padding, 2 - padding, 0]
        y = program.conv2d(program.spread(x, low, low, [0, stride - 1, stride - 1, 0]), w)
        image, filters = torch.tensor(x.wide), torch.tensor(w.wide).flip(0, 1)
        image, filters = image.permute(0, 3, 1, 2), filters.permute(2, 3, 0, 1)
        expected = F.conv_transpose2d(image, filters, stride=stride, padding=padding)
        np.testing.assert_array_equal(y.wide, expected.permute(0, 2, 3, 1))
        program.expect((element, stride, padding), y)
    x = program.spread(program.input((1, 4, 33)), [0, 0, 3], [0, 0, 4], [0, 0, 1])
    w = program.input((6, 4, 4))
    program.expect("channels first", program.convolve("conv_1d_ncw_fcw", "ncw,fcw->nfw", x, w))
    assert program.check(program.write(tmp_path), target) == ["conv"] * len(program.results)


@pytest.mark.parametrize("target", TARGETS)
def test_unpad(target, tmp_path):
    unpads(program := Program())
    x = program.transpose(program.input((2, 7, 8, 16), "f16"), (0, 3, 1, 2))
    y = program.unpad(x, [0, 0, 1, 2], [0, 0, 2, 1], "reflect")
    program.expect("channels last", program.transpose(y, (0, 2, 3, 1)))
    for element in ("f64", "i32"):
        program.expect(element, program.unpad(program.input((9,), element), [2], [3], "circular"))
    # In bf16, 256 + 1 is 256.
    ones = program.given(np.ones((33, 33)), "bf16")
    program.expect("sums in f32", program.unpad(ones, [31, 31], [0, 0], "replicate"))
    assert program.check(program.write(tmp_path), target) == ["unpad"] * len(program.results)


@pytest.mark.slow
def test_both_with_open_sizes(tmp_path):
    program = Program()
    interior_pads(program, dynamic=True)
    unpads(program, dynamic=True)
    path = program.write(tmp_path, "--promote-pads-to-l1")
    assert set(program.check(path, specialised=False)) == {"pad", "iree"}  # for the unpads
    program.check_by_iree(path)
