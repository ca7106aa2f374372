"""Right results up to the limits on rank, size and nesting, and a refusal past them."""

import pytest
import torch
from layers import Call
from torch import nn
from torch.nn import functional as F

import padc
from padc.frontends import limits
from padc.tools import run as padc_run

on_each_target = pytest.mark.parametrize(
    "target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def nested(depth):
    """A function that doubles its input in the innermost of `depth` branches."""
    return (
        "func.func @main(%c: i1, %x: tensor<4xf32>) -> tensor<4xf32> {\n"
        + "%y = scf.if %c -> tensor<4xf32> {  // ((\n" * depth
        + "%y = arith.addf %x, %x : tensor<4xf32>\n"
        + "scf.yield %y : tensor<4xf32> } else { scf.yield %x : tensor<4xf32> }\n" * depth
        + "return %y : tensor<4xf32> }"
    )


def test_the_deepest_nesting(tmp_path):
    path = tmp_path / "deep.mlir"
    path.write_text(nested(limits.NESTING - 2))
    assert padc.compile(path)(True, torch.ones(4)).tolist() == [2] * 4
    path.write_text(nested(10_000))
    with pytest.raises(padc.Error, match="nests brackets 10002 deep, but the limit is 200"):
        padc.compile(path)


def test_the_highest_rank():
    def forward(x):
        return F.pad(x.permute(*reversed(range(x.ndim))), (1, 1)).relu().sum(3)

    x = torch.randn([2] * limits.RANK)
    torch.testing.assert_close(padc.compile(Call(forward), [x])(x), forward(x))
    with pytest.raises(padc.Error, match="a tensor of rank 17, but the limit is 16"):
        padc.compile(nn.ReLU(), [x[None]])


def test_too_many_elements_are_refused_before_any_is_made(tmp_path, capsys):
    kind = f"tensor<{limits.ELEMENTS + 1}xf32>"
    (tmp_path / "a.mlir").write_text(f"func.func @f(%x: {kind}) -> {kind} {{ return %x : {kind} }}")
    assert padc_run.main([str(tmp_path / "a.mlir")]) == 1
    assert "68719476737 elements, but the limit is 68719476736\n" in capsys.readouterr().err


def large(shape, dtype, device):
    """Its random cells repeat with a prime period, so that an index which wraps reads others."""
    cells, period = torch.Size(shape).numel(), 1_000_003
    assert cells > 2**31
    pattern = torch.randint(-3, 4, [period], device=device).to(dtype)
    return pattern.repeat(cells // period + 1)[:cells].view(shape)


@pytest.mark.slow
@on_each_target
@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_a_convolution_past_2_to_the_31_elements(target, mode):
    """Input and result take 4.3 GB each. Small integers make every sum exact."""
    channels = 16 if target == "cpu" else 64
    x = large([2**15 // channels + 2, 256, 256, channels], torch.float16, target).movedim(-1, 1)
    layer = nn.Conv2d(channels, channels, 3, padding=1, padding_mode=mode, bias=False)
    layer.requires_grad_(False).weight.random_(-1, 2)
    f = padc.compile(layer.half(), [x], target)
    assert [kernel.by for kernel in f.kernels] == ["padc"]
    y = f(x)
    for n in (0, len(x) // 2, -3, -2, -1):
        expected = layer.double()(x[n, None].cpu().double())
        assert torch.equal(y[n, None].cpu().double(), expected)


@pytest.mark.slow
@on_each_target
@pytest.mark.parametrize(
    "forward",
    [
        pytest.param(lambda x: F.pad(x, (2, 1), "replicate"), id="pad"),
        pytest.param(lambda x: x + 1, id="map"),
        pytest.param(lambda x: torch.fill(x, 5), id="fill"),
        pytest.param(lambda x: x.sum(1, dtype=torch.int32), id="sum"),
        pytest.param(lambda x: x.flip(1), id="flip"),
    ],
)
def test_other_kernels_past_2_to_the_32_elements(target, forward):
    x = large([2**16 + 3, 2**16], torch.int8, target)
    y = padc.compile(Call(forward), [x], target)(x)
    for start in (0, 2**15 - 2, 2**16 - 2):
        assert torch.equal(y[start : start + 5], forward(x[start : start + 5]))


@pytest.mark.slow
@on_each_target
def test_one_axis_past_2_to_the_31_elements(target):
    x = large([2**31 + 1001], torch.int8, target)
    y = padc.compile(Call(lambda x: F.pad(x, (3, 2), value=7)), [x], target)(x)
    assert torch.equal(y[3:-2], x) and y[:3].tolist() + y[-2:].tolist() == [7] * 5
