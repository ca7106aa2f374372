"""`fill` and `fill_`, with every kind of value."""

import numpy as np
import pytest
import torch
from batches import TARGETS, Program, check, kinds
from layers import Call, channels_last

import padc
from padc.api import compile_stock

on_each_target = pytest.mark.parametrize("target", TARGETS)


def fill_in_place(x, value):
    x.fill_(value)


def fills(dtype, value):
    x = torch.zeros(3, 37, dtype=dtype)
    return {
        (dtype, "constant"): Program(lambda x: torch.fill(x, value), [x]),
        (dtype, "tensor"): Program(torch.fill, [x, torch.tensor(value)]),
    }


@on_each_target
def test_each_type_is_one_kernel(target):
    programs = {"layout": Program(lambda x: torch.fill(x, 2), [channels_last(torch.ones(2, 3, 4))])}
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        programs |= fills(dtype, -3.25)
    for dtype in (torch.uint8, torch.int16, torch.int32):
        programs |= fills(dtype, 200)
    programs |= fills(torch.int8, -7.9) | fills(torch.int64, 2**53 + 1)
    assert check(programs, target) == ["fill"] * len(programs)


@on_each_target
@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.bool, True), (torch.float8_e4m3fn, 1.5), (torch.complex64, 2.5)]
)
def test_other_types(dtype, value, target):
    x = torch.zeros(5, 7, dtype=dtype)
    model = padc.compile(Call(lambda x, v: (x.fill_(v), torch.fill(x, value))), [x, value], target)
    for y in model(x.to(target), value):
        assert (y.dtype, y.tolist()) == (dtype, [[value] * 7] * 5)


@on_each_target
def test_a_new_value_does_not_recompile(target):
    x = torch.zeros(4099, dtype=torch.float16)
    model = padc.compile(Call(torch.fill), [x, 0.5], target)
    assert kinds(model) == ["fill"]
    cell = torch.tensor(-2.25, dtype=torch.float64)
    for value in (3.5, 7, float("inf"), cell, cell.to(target) + 1):
        y = model(x.to(target), value)
        assert (y.device.type, y.tolist()) == (target, [float(value)] * 4099)
    assert model(x.numpy(), 1.5).tolist() == [1.5] * 4099
    with pytest.raises(padc.Error, match=r"input 1: expected float64\[\], but got float64\[1, 1\]"):
        model(x.to(target), cell.view(1, 1).to(target))


@on_each_target
def test_an_input_is_filled_where_it_lies(target):
    model = padc.compile(Call(fill_in_place), [torch.zeros(4, 16), 1], target)
    assert (kinds(model), model.signature.unread) == (["fill"], (0,))
    views = [
        lambda x: x[:4],
        lambda x: x[1:5],
        lambda x: x[::2],
        lambda x: x.view(16, 8)[:, :4].t(),
    ]
    for value, view in enumerate(views):
        ours = torch.randn(8, 16, device=target)
        theirs, version = ours.clone(), ours._version
        model(view(ours), value)
        view(theirs).fill_(value)
        assert torch.equal(ours, theirs)
        assert ours._version > version
    array = np.zeros((4, 16), np.float32)
    model(array, 5)
    assert (array == 5).all()
    with pytest.raises(padc.Error, match="input 1: expected int64.., but got a float"):
        model(array, 0.5)


@on_each_target
def test_an_input_that_is_overwritten_from_another(target):
    def reverse_into(x, y):
        x.copy_(y.flip(0))

    x, y = torch.arange(8192.0, device=target).chunk(2)
    model = padc.compile(Call(reverse_into), [x, x], target)
    model(y, x)
    assert y.tolist() == list(range(4095, -1, -1))
    with pytest.raises(padc.Error, match="input 0, which the model changes in place, shares"):
        model(x, x)
    assert x.tolist() == list(range(4096))


@on_each_target
def test_views_inside_the_model(target):
    def forward(x, value):
        x[:, 1::2, 1:-1].fill_(value)
        x.transpose(0, 2)[3].fill_(4)
        x[0].diagonal().fill_(value + 1)
        return x + 1

    theirs = torch.randn(2, 5, 7)
    ours = theirs.to(target, copy=True)
    y = padc.compile(Call(forward), [theirs, 0.0], target)(ours, -2.5)
    torch.testing.assert_close((y.cpu(), ours.cpu()), (forward(theirs, -2.5), theirs))


@on_each_target
def test_iree_fills_the_memory_of_the_caller(target):
    x = torch.zeros(2**16, device=target)
    assert compile_stock(Call(lambda x: torch.fill(x, 3.5)), [x], target)(x).eq(3.5).all()


@pytest.mark.parametrize(
    ("function", "inputs", "message"),
    [
        (torch.fill, [torch.zeros(4), torch.zeros(4)], "tensor with 1 dimension"),
        (fill_in_place, [torch.zeros(4), torch.zeros(1, 1)], "tensor with 2 dimensions"),
        (lambda x: x.fill_(300), [torch.zeros(4).char()], r"cannot fill int8\[4\] with 300"),
        (torch.mul, [torch.zeros(4).int(), 0.5], r"result 0 float64\[4\], not torch.float32"),
    ],
)
def test_what_is_refused(function, inputs, message):
    with pytest.raises(padc.Error, match=message):
        padc.compile(Call(function), inputs)
