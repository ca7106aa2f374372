"""Whole models as their libraries define them, compiled from tensors on the device."""

import copy

import pytest
import torch
from batches import TARGETS, layout

import padc
from padc.benchmarks.workloads import build
from padc.benchmarks.zoo import ZOO

pytestmark = pytest.mark.filterwarnings("error::padc.frontends.program.UnvouchedOpWarning")


def is_close(actual, expected):
    return torch.allclose(actual, expected.float(), rtol=2e-4, atol=2e-4)


def require_right(actual, module, x):
    """An f32 result is torch's, in f32 or in f64.

    Where eager torch itself cannot keep that tolerance, as in 16 bits or in a model that amplifies
    its rounding, the error against a wider type is at most five times eager's.
    """
    is_f32 = x.dtype == torch.float32
    with torch.no_grad():
        eager = module(x)
        assert (actual.dtype, layout(actual)) == (eager.dtype, layout(eager))
        if is_f32 and is_close(actual, eager):
            return
        wider = torch.float64 if is_f32 else torch.float32
        exact = copy.deepcopy(module).to(wider)(x.to(wider))
    if is_f32 and is_close(eager, exact):
        assert is_close(actual, exact)
    else:
        assert (actual - exact).norm() <= 5 * (eager - exact).norm()


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ZOO)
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
