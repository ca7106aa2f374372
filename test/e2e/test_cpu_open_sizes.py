"""On cpu, a tile of a result with open sizes computes only what lies inside that result."""

import math

import pytest
import torch
from batches import Batch, Program, assert_near, call, widen
from layers import channels_last
from torch.export import Dim
from torch.nn import functional as F

import padc


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_every_part_of_a_tile(tmp_path):
    """With Winograd's product, a long block along the pixels, and one along the lanes."""

    def layers(x, dense, grouped):
        rows = x[0, :, 0].T
        return F.conv2d(x, dense, padding=1), F.conv2d(x, grouped, groups=8), rows @ rows.T / 8

    def program(height, width):
        x = channels_last(torch.randn(1, 64, height, width))
        if height == 7:
            x[0, 0, -1, -1] = math.inf  # Its tile takes the plain product.
        return Program(layers, [x], weights)

    weights = torch.randn(64, 64, 3, 3) / 24, torch.randn(64, 8, 1, 1)
    example, sizes = program(28, 140), {0: dict.fromkeys((2, 3), Dim.DYNAMIC)}
    model = padc.compile(Batch([example]), example.inputs, dynamic_shapes=sizes, dump_to=tmp_path)
    assert "winograd" in next(tmp_path.glob("*choose-tiles.mlir")).read_text()
    for width in [*range(1, 36), 65, 139, 141]:
        case = program(1 + width % 17, width)
        for ours, theirs in zip(call(model, case.inputs)[0], case.eager(widen)):
            assert_near(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [None, {0: {2: "frames", 4: "width"}}])
def test_winograd_skips_the_frames_that_are_only_padding(tmp_path, sizes):
    def causal(x, weight):
        return F.conv3d(F.pad(x, (1, 1, 1, 1, 2, 1)), weight)

    def program(frames):
        x = channels_last(torch.randn(1, 64, frames, 16, 16))
        x[0, 0, 0, 0, 0] = math.inf
        return Program(causal, [x], [weight])

    weight = torch.randn(64, 64, 3, 3, 3) / 42
    example = program(2)
    model = padc.compile(Batch([example]), example.inputs, dynamic_shapes=sizes, dump_to=tmp_path)
    assert "skips_padding = true" in next(tmp_path.glob("*choose-tiles.mlir")).read_text()
    for case in map(program, (1, 2, 5) if sizes else [2]):
        assert_near(*call(model, case.inputs)[0], *case.eager(widen))
