"""Whole models as their libraries define them, compiled from tensors on the device."""

import copy

import pytest
import torch
from batches import TARGETS, layout

import padc
from padc.benchmarks.workloads import build
from padc.benchmarks.zoo import ZOO

QUICK = ("efficientnet_b0",)
NAMES = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in ZOO]

pytestmark = pytest.mark.filterwarnings("error::padc.frontends.program.UnvouchedOpWarning")


def require_right(actual, module, x):
    """In f32 it is torch's result. In 16 bits its error is at most five times eager torch's."""
    with torch.no_grad():
        eager = module(x)
        assert (actual.dtype, layout(actual)) == (eager.dtype, layout(eager))
        wider = torch.float64 if x.dtype == torch.float32 else torch.float32
        exact = copy.deepcopy(module).to(wider)(x.to(wider))
    if x.dtype == torch.float32:
        torch.testing.assert_close(actual, exact.float(), rtol=2e-4, atol=2e-4)
    else:
        assert (actual - exact).norm() <= 5 * (eager - exact).norm()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", NAMES)
def test_a_model_matches_torch(name, target):
    module, (x,) = build(ZOO[name], target)
    require_right(padc.compile(module, [x], target)(x), module, x)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:padc leaves")
@pytest.mark.parametrize("target", TARGETS)
def test_a_model_that_branches_on_its_buffers_under_torch_compile(target):
    module, (x,) = build(ZOO["encodec_encoder"], target)
    with torch.no_grad():
        require_right(torch.compile(module, backend="padc")(x), module, x)
