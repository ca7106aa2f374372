"""The ops between convolutions are kernels of padc's, and give torch's results."""

import copy
from dataclasses import replace

import networks
import pytest
import torch
import torch.nn.functional as F
from batches import each
from layers import Call
from torch import nn

import padc
from padc import api, targets
from padc.passes.support import dispatch
from padc.passes.support.kernel import MAP, REDUCE
from padc.support.check import TOLERANCES
from padc.targets.cuda import tiling

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["cpu", CUDA])
def target(request, monkeypatch):
    """Either gets the kernels of cuda with their tilings, and for small tensors too."""
    usual = targets.get(request.param)

    def choose(kernel):
        return (tiling.choose if kernel.kind in (MAP, REDUCE) else usual.choose_tiling)(kernel)

    fusion = replace(targets.get("cuda").fusion, min_elements=256)
    if request.param == "cpu":  # It has no lowering for these.
        fusion = replace(fusion, row_elements=0, attention_channels=0)
    changed = replace(usual, choose_tiling=choose, fusion=fusion)
    monkeypatch.setattr(targets, "get", lambda *_: changed)
    return request.param


def image(*shape, dtype=F32, last=True):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)
    return x.contiguous(memory_format=torch.channels_last) if last else x


def check(module, inputs, target, tolerance=None):
    """Compare with torch in f64, and give the kernels."""
    model = padc.compile(module, inputs, target)
    with torch.no_grad():
        wide = [x.double() if x.is_floating_point() else x for x in inputs]
        expected, kinds = copy.deepcopy(module).double()(*wide), module(*inputs)
    results = model(*(x.to(target) for x in inputs))
    lists = [y if isinstance(y, tuple) else [y] for y in (results, expected, kinds)]
    for actual, wanted, kind in zip(*lists, strict=True):
        assert (actual.dtype, actual.shape) == (kind.dtype, kind.shape)
        most = TOLERANCES.get(str(kind.dtype).removeprefix("torch."), 0)
        most = most if tolerance is None else tolerance
        torch.testing.assert_close(
            actual.cpu().double(), wanted.double(), rtol=most, atol=most, equal_nan=True
        )
    return model.kernels


def kinds(kernels):
    return [kernel.name.split("_")[1] if kernel.by == "padc" else "iree" for kernel in kernels]


def shuffled(x):
    return x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


MAPS = {
    "chain": lambda x, y: F.silu(x * y) - y,
    "to_channels_first": lambda x, y: (x + y).contiguous(),
    "reshapes": lambda x, y: (x.reshape(6, 4, -1) * 2).reshape(x.shape) + y,
    "nearest": lambda x, y: F.interpolate(x - y, scale_factor=(2, 3)),
    "pixel_shuffle": lambda x, y: F.pixel_shuffle(x, 2),
    "channel_shuffle": lambda x, y: shuffled(x) + y,
    "concatenation": lambda x, y: torch.cat([x, y, x], 1).relu(),
    "rows": lambda x, y: torch.cat([x, y], 2),
    "gate": lambda x, y: F.glu(x, 1) + y[:, 2:8],
    "comparison": lambda x, y: torch.where(x > 0, x, y) < 0.5,
}


@pytest.mark.parametrize("name", each(MAPS, ["nearest", "concatenation"]))
def test_a_chain_is_one_kernel(name, target):
    inputs = image(2, 12, 13, 37), image(2, 12, 13, 37).flip(0)
    assert kinds(check(Call(MAPS[name]), inputs, target)) == ["map"]


def test_a_concatenation_keeps_every_bit(target):
    x = torch.tensor([-0.0, float("nan"), 1e-40, -float("inf"), 1.0]).repeat(67, 1).view(-1, 1)
    model = padc.compile(Call(lambda x: torch.cat([x, x], 1)), [x], target)
    assert kinds(model.kernels) == ["map"]
    assert torch.equal(
        model(x.to(target)).cpu().view(torch.int32), x.repeat(1, 2).view(torch.int32)
    )


REDUCTIONS = {
    "mean": lambda x: x.mean((2, 3)),
    "sum_of_all": lambda x: (x.abs() / 4096).sum(),
    "batch_and_columns": lambda x: x.mean((0, 3), keepdim=True),
    "maximum": lambda x: x.amax((1, 2)),
    "minimum": lambda x: x.amin(1),
    "variance_of_all": lambda x: x.var(),
    "variance": lambda x: x.var((2, 3)),
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "group_norm": lambda x: F.group_norm(x, 4),
    "instance_norm": F.instance_norm,
    "layer_norm": lambda x: F.layer_norm(x.permute(0, 2, 3, 1), x.shape[1:2]),
    "adaptive_average": lambda x: F.adaptive_avg_pool2d(x, 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reduction(name, last, target):
    x = image(2, 24, 19, 28, dtype=BF16, last=last)
    assert set(kinds(check(Call(REDUCTIONS[name]), [x], target))) <= {"reduce", "map"}


@pytest.mark.slow
def test_an_instance_norm_with_running_statistics(target):
    norm = nn.InstanceNorm2d(8, affine=True, track_running_stats=True).eval()
    nn.init.normal_(norm.running_mean), nn.init.uniform_(norm.running_var, 1, 2)
    assert kinds(check(norm, [image(2, 8, 9, 7)], target)) == ["map"]


def test_a_reduction_reads_several_tensors_in_its_prologue(target):
    """As in the gradient of a norm's weight."""
    module = Call(lambda dy, x, mean, scale: (dy * (x - mean) * scale).mean(0))
    shapes = (6, 7, 19, 28), (6, 7, 19, 28), (1, 7, 1, 1), (6, 1, 1, 28)
    dy, x, mean, scale = (image(*shape, last=False) for shape in shapes)
    assert kinds(check(module, [dy.flip(0), x, mean, scale], target)) == ["reduce"]


class PreActivated(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))

    def forward(self, x):
        residual = self.first(x)
        y = residual + self.second(F.leaky_relu(residual, 0.1))
        return y, y.tanh()


@pytest.mark.parametrize("last", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_an_activation_is_a_second_result_of_the_convolution_before_it(last):
    kernels = check(PreActivated(40), [image(1, 40, 45, 43, last=last)], "cpu")
    assert kinds(kernels) == ["conv", "conv"]


def test_a_maximum_keeps_nan_and_infinity(target):
    x = image(3, 8, 19, 28)
    x[0, 1, 5, 7], x[1, 2, 18, 27], x[2] = float("nan"), float("inf"), -float("inf")
    assert kinds(check(Call(lambda x: x.amax((2, 3))), [x], target)) == ["reduce"]


def test_a_large_mean_does_not_cancel_the_variance(target):
    """Here the mean of the squares, less the square of the mean, has no right digit in f32."""
    x, norm = image(1, 8, 96, 80) + 1000, Call(lambda x: F.group_norm(x, 2))
    assert "iree" not in kinds(check(norm, [x], target))


@pytest.mark.parametrize("name", each(networks.NETWORKS, ["unet", "convnext"]))
def test_network(name, target):
    kernels = check(*networks.build(name, (2, 16, 20, 24), F32), target)
    assert "iree" not in kinds(kernels)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("name", each(networks.NETWORKS, ["instance_norm"]))
def test_network_as_its_target_has_it(name, device):
    check(*networks.build(name, (2, 32, 72, 56), BF16), device)


@pytest.mark.parametrize(
    ("name", "moves"), [("vae_decoder", 4), ("unet", 1), ("mobilenet", 1), ("convnext", 1)]
)
def test_channels_stay_last_on_cuda(name, moves):
    """One kernel for each normalisation, upsampling or concatenation, and none for a layout."""
    module, inputs = networks.build(name, (2, 32, 72, 56), BF16)
    lowered = api.lower(module, inputs, "cuda", "form-kernels").module
    assert "linalg." not in str(lowered).partition("func.func @main")[2]
    calls = dispatch.dispatches(lowered.operation)
    assert sum(len(ops) for name, ops in calls.items() if "map" in name or "rows" in name) == moves


def fp8_round_trip():
    return Call(lambda x, y: ((x * 2).to(torch.float8_e4m3fn), y.float() + 1))


def test_fp8_casts_compile_for_cuda():
    inputs = image(1, 3, 4, 5), image(1, 3, 4, 5).to(torch.float8_e5m2)
    assert kinds(padc.compile(fp8_round_trip(), inputs, "cuda").kernels) == ["map"] * 2


def test_fp8_casts(target):
    module, inputs = fp8_round_trip(), (image(1, 3, 4, 5), image(1, 3, 4, 5).to(torch.float8_e5m2))
    results = padc.compile(module, inputs, target)(*(x.to(target) for x in inputs))
    for actual, expected in zip(results, module(*inputs)):
        assert torch.equal(actual.cpu().float(), expected.float())
