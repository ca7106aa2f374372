"""The shortcuts of the cpu's products: each gives what the plain product does, NaN and all."""

from dataclasses import replace

import pytest
import torch
from layers import BF16, F32, Call, assert_matches, build, channels_last, conv

import padc
from padc.passes.memory import expand_winograd as winograd
from padc.targets.cpu import dots, tiling

F64 = torch.float64


@pytest.fixture
def chosen(monkeypatch):
    """Makes every kernel take its best tiling of Winograd's, and lists them."""
    found = []

    def choose(kernel, machine):
        scored = [
            pair for pair in tiling.scored(kernel, machine) if pair[1].product == winograd.NAME
        ]
        best = min(scored, key=lambda pair: pair[0])[1]
        found.append(replace(best, tile={**best.tile, "c": min(best.size("c"), 16)}))
        return found[-1]

    monkeypatch.setattr(tiling, "choose", choose)
    return found


def require_same(module, inputs):
    with torch.no_grad():
        actual = padc.compile(module, inputs)(*inputs)
        right = module.double()(*(x.double() for x in inputs)).float()
    torch.testing.assert_close(actual, right, rtol=2e-4, atol=2e-4, equal_nan=True)
    return right


@pytest.mark.parametrize(
    "layer",
    [
        conv((3, 37, 13, 9), 41, 3, F32, padding=1, residual=True),
        conv((1, 46, 11, 14), 48, 3, BF16, padding=2, groups=2, padding_mode="reflect"),
        conv((2, 5, 4, 7, 6), 19, 3, F64, padding=(1, 0, 1)),
    ],
    ids=["odd", "grouped_bf16", "volume_f64"],
)
def test_winograd(layer, chosen):
    module, inputs = build(layer)
    assert_matches(padc.compile(module, inputs)(*inputs), module, inputs)
    assert len(chosen) == 1


def test_winograd_with_weights_that_are_inputs_and_channels_first(chosen):
    class Convolve(torch.nn.Module):
        def forward(self, x, weight):
            return torch.nn.functional.conv2d(x, weight, padding=1)

    require_same(Convolve(), [torch.randn(2, 24, 17, 19), torch.randn(40, 24, 3, 3) / 15])
    assert not chosen[0].packed


@pytest.mark.parametrize("value", [float("inf"), float("nan"), -3e38])
def test_winograd_keeps_what_is_not_finite_where_it_is(value, chosen):
    torch.manual_seed(0)
    x = torch.randn(1, 32, 20, 20)
    x[0, 3, 8:10, 9] = value
    right = require_same(torch.nn.Conv2d(32, 32, 3, padding=1), [x])
    assert chosen and right.isinf().any() == (value == float("inf"))


@pytest.mark.parametrize("weight", [0.5, float("nan")])
def test_taps_in_the_padding_are_skipped_only_for_finite_weights(weight):
    torch.manual_seed(0)
    module = torch.nn.Conv2d(24, 32, 3, padding=7, dilation=7, stride=(1, 2))
    with torch.no_grad():
        module.weight[5, 2, 0, 0] = weight
    right = require_same(module, [torch.randn(1, 24, 15, 29)])
    assert right[0, 5].isnan().all() == (weight != 0.5)


def test_a_filter_that_is_an_input_is_checked_at_each_call(monkeypatch):
    def convolve(x, weight):
        return torch.nn.functional.conv2d(x, weight, padding=7, dilation=7)

    torch.manual_seed(0)
    x, weight = channels_last(torch.randn(1, 24, 15, 17)), torch.randn(35, 24, 3, 3) / 15
    tilings, choose = [], tiling.choose
    monkeypatch.setattr(tiling, "choose", lambda *x: tilings.append(choose(*x)) or tilings[-1])
    model = padc.compile(Call(convolve), [x, weight])
    assert any(each.skips_padding for each in tilings)
    for place in [(), (0, 0, 0, 0), (34, 23, 2, 2), (17, 5, 1, 0)]:
        for value in (torch.nan, -torch.inf):
            given = weight.clone()
            given[place] = value if place else weight
            right = convolve(x.double(), given.double()).float()
            torch.testing.assert_close(model(x, given), right, rtol=2e-4, atol=2e-4, equal_nan=True)


@pytest.mark.parametrize(
    "layer",
    [
        conv((2, 38, 9, 7), 41, 3, BF16, padding=1, residual=True),
        pytest.param(conv((1, 2, 9, 7), 8, 3, BF16, padding=1, stride=2), marks=pytest.mark.slow),
        pytest.param(
            conv((1, 48, 11, 14), 96, 3, BF16, padding=2, groups=2, padding_mode="reflect"),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["odd_words", "one_word", "grouped"],
)
def test_dot_products_of_bf16(layer, tmp_path):
    if not dots.offered("host").bf16:
        pytest.skip("needs an AMD processor with AVX-512's bf16")
    module, inputs = build(layer)
    assert_matches(padc.compile(module, inputs, dump_to=tmp_path)(*inputs), module, inputs)
    assert any("vdpbf16ps" in path.read_text() for path in tmp_path.glob("*.s"))
