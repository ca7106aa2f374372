"""Each kind of layer is one kernel of padc's, and gives torch's result."""

import pytest
import torch
from layers import F32, LAYERS, assert_matches, build, channels_last, conv
from torch import nn

import padc
from padc import api, pipeline

TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def run(model, inputs, target):
    inputs = [x.to(target) for x in inputs]
    # The allocator hands the next result this memory, so a cell that is not written shows.
    model(*inputs).fill_(float("nan"))
    return model(*inputs)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, target):
    module, inputs = build(LAYERS[name])
    model = padc.compile(module, inputs, target)
    assert [kernel.by for kernel in model.kernels] == ["padc"]
    assert_matches(run(model, inputs, target), module, inputs)

    # NaN and infinity reach the cells that they reach in torch: none through a tile's padding
    # or from a neighbouring group.
    cells = inputs[0].movedim(1, -1) if inputs[0].dim() > 2 else inputs[0]
    cells[(0,) * cells.dim()] = float("inf")
    cells[(-1,) * cells.dim()] = float("nan")
    cells[tuple(size // 2 for size in cells.shape)] = float("nan")
    assert_matches(run(model, inputs, target), module, inputs)


@pytest.mark.slow
def test_a_window_that_leaves_cells_over_is_valid_after_each_step():
    module, inputs = build(conv((2, 2, 4), 3, 3, F32, stride=2))
    for step in pipeline.steps("cpu"):
        assert api.lower(module, inputs, until=step).module.operation.verify()
    assert_matches(padc.compile(module, inputs)(*inputs), module, inputs)


@pytest.mark.parametrize("last", [False, True])
def test_no_kernel_moves_data_between_layers(last):
    """Each reads what the one before it stored, through groups and round a residual."""

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.branch = nn.Sequential(
                *(nn.Conv2d(6, 16, 3, padding=1, groups=2), nn.ReLU()),
                *(nn.Conv2d(16, 32, 3, padding=1, groups=16), nn.SiLU()),
                *(nn.Conv2d(32, 24, 3, stride=2, padding=1, groups=4), nn.MaxPool2d(3, 1, 1)),
                nn.Conv2d(24, 8, 1),
            )
            self.shortcut = nn.Conv2d(6, 8, 1, stride=2)

        def forward(self, x):
            return torch.relu(self.branch(x) + self.shortcut(x))

    x = torch.randn(2, 6, 9, 10)
    module, inputs = build(lambda: (Network(), [channels_last(x) if last else x]))
    model = padc.compile(module, inputs)
    assert [kernel.by for kernel in model.kernels] == ["padc"] * 6
    assert_matches(model(*inputs), module, inputs)
