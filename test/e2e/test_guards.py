"""Calls and files that IREE's runtime would take on trust."""

import numpy as np
import pytest
import torch
from layers import Call

import padc


@pytest.fixture(scope="module")
def doubling():
    return padc.compile(Call(lambda x, y: x.mul_(2) + y), [torch.zeros(32), torch.zeros(32)])


@pytest.mark.parametrize("kind", [torch.Tensor.detach, torch.Tensor.numpy])
def test_a_changed_input_must_lie_apart_from_the_others(doubling, kind):
    whole = kind(torch.ones(64))
    for other in (whole[:32], whole[31:63], whole[::2]):
        with pytest.raises(padc.Error, match="input 0, which .* shares memory with input 1"):
            doubling(whole[:32], other)
    assert doubling(whole[::2], whole[1::2]).tolist() == [3] * 32
    assert doubling(whole[:32], whole[32:]).tolist() == [6, 3] * 16


def test_a_changed_input_must_be_writable(doubling):
    with pytest.raises(padc.Error, match="input 0: .* more than one element"):
        doubling(torch.ones(1).expand(32), torch.ones(32))
    with pytest.raises(padc.Error, match="input 0: .* a read-only array"):
        doubling(np.broadcast_to(np.float32(1), 32), np.ones(32, np.float32))
