"""A training step under `torch.compile`: one forward and one backward graph, as eager torch."""

import copy
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from batches import TARGETS, Program, check, layout, same_bits
from layers import Call, channels_last
from test_torch_compile import calls, close  # noqa: F401 (a fixture)
from torch import distributed, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F

import padc
from padc.benchmarks.training import Step, require_match
from padc.dynamo import stages

pytestmark = pytest.mark.filterwarnings("error:padc leaves")


class Sum(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def normed(c, k, taps, activation=nn.ReLU, **options):
    layer = nn.Conv2d(c, k, taps, padding=taps // 2, bias=False, **options)
    return layer, nn.BatchNorm2d(k), activation()


def classifier():
    block = Sum(*normed(32, 32, 3, nn.ReLU6, groups=32), *normed(32, 32, 1, nn.Identity))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 10)
    stem = *normed(3, 32, 3), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, block, *normed(32, 48, 3, stride=2), *head), (8, 3, 46, 44)


def decoder():
    block = Sum(nn.GroupNorm(8, 32), nn.SiLU(), nn.Conv2d(32, 32, 3, padding=1))
    up = nn.Upsample(scale_factor=2.0), nn.Conv2d(32, 16, 3, padding=1, padding_mode="reflect")
    resize = nn.Upsample(scale_factor=2, mode="bilinear")
    return nn.Sequential(nn.Conv2d(4, 32, 1), block, *up, resize), (2, 4, 32, 40)


def mixer():
    mlp = Sum(nn.LayerNorm(48), nn.Linear(48, 96), nn.GELU(), nn.Linear(96, 48))
    last = Call(lambda x: x.movedim(1, -1))
    return nn.Sequential(nn.Conv2d(3, 48, 4, 4), last, mlp, nn.LayerNorm(48)), (8, 3, 56, 56)


def attend(x):
    q, k, v = x.unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    sees = torch.arange(40, device=x.device)[:, None] % 7 > torch.arange(40, device=x.device) % 3
    masks = {}, {"is_causal": True, "scale": 0.3}, {"attn_mask": sees}, {"attn_mask": sees * -2.0}
    if x.dtype is torch.float64:
        masks[-1]["attn_mask"] = masks[-1]["attn_mask"].double()
    return torch.cat([F.scaled_dot_product_attention(q, k, v, **each) for each in masks], -1)


def transformer():
    return nn.Sequential(nn.Linear(24, 192), Call(attend), nn.Linear(128, 16)), (4, 40, 24)


def vocoder():
    block = Sum(nn.LeakyReLU(0.1), nn.Conv1d(32, 32, 3, padding=3, dilation=3))
    up = nn.LeakyReLU(0.1), nn.ConvTranspose1d(64, 32, 8, 4, 2)
    return nn.Sequential(nn.Conv1d(20, 64, 7), *up, block, nn.Conv1d(32, 1, 7)), (4, 20, 300)


OTHER_NETWORKS = decoder, mixer, transformer, vocoder


def steps(network, target, *, last=True, autocasts=False):
    """The steps of padc and of eager torch, and one in f64."""
    module, shape = network()
    x = torch.randn(shape, device=target)
    if last and x.ndim == 4:
        module, x = module.to(memory_format=torch.channels_last), channels_last(x)
    ours, eager, exact = (copy.deepcopy(module).to(target) for _ in range(3))
    weights = torch.randn_like(module.to(target)(x))
    return (
        Step(ours, torch.compile(ours, backend="padc"), x, weights, autocasts),
        Step(eager, eager, x, weights, autocasts),
        Step(exact.double(), exact, x.double(), weights),
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "network",
    [classifier, *(pytest.param(x, marks=pytest.mark.slow) for x in OTHER_NETWORKS)],
)
def test_a_step_is_two_graphs_with_eager_torchs_results(network, target, calls):  # noqa: F811
    ours, eager, exact = steps(network, target)
    results, expected = ours(), eager()
    require_match(results, expected, exact())
    assert list(map(layout, results)) == list(map(layout, expected))
    close(list(ours.module.buffers()), list(eager.module.buffers()))
    assert len(calls) == 2
    assert all(map(same_bits, results, ours()))


def saved_images(module):
    x, sizes = torch.randn(2, 16, 20, 20), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda y: sizes.append(y.nbytes) or y, lambda y: y
    ):
        torch.compile(module, backend="padc")(x)
    return sizes.count(x.nbytes)


@pytest.mark.slow
def test_the_cpu_saves_one_image_for_each_layer():
    """Eager torch saves two: the convolution's result and the activation's."""
    module = nn.Sequential(*normed(16, 16, 3), *normed(16, 16, 3), nn.Conv2d(16, 4, 1))
    assert saved_images(module) == 3  # with the input


@pytest.mark.slow
def test_the_cpu_saves_no_gated_image():
    """A squeeze and excitation reads its image twice, and far apart."""

    class Gate(nn.Sequential):
        def forward(self, x):
            return x * super().forward(x.mean((2, 3), keepdim=True))

    gate = Gate(nn.Conv2d(16, 4, 1), nn.ReLU(), nn.Conv2d(4, 16, 1), nn.Sigmoid())
    module = nn.Sequential(*normed(16, 16, 3), gate, nn.Conv2d(16, 4, 1))
    assert saved_images(module) == 2  # the input, and the first convolution's result


@pytest.mark.gpu
@pytest.mark.parametrize("last", [True, False])
@pytest.mark.parametrize("network", [classifier, *OTHER_NETWORKS])
def test_under_autocast(network, last, calls):  # noqa: F811
    ours, eager, exact = steps(network, "cuda", last=last, autocasts=True)
    results = ours()
    require_match(results, eager(), exact())
    assert len(calls) == 2
    assert all(map(same_bits, results, ours()))


@pytest.mark.parametrize("target", TARGETS)
def test_the_gradient_of_a_max_pooling_goes_to_torchs_places(target):
    """With ties and NaNs. The last two have too many windows at an element to look each up."""
    options = [(3, 2, 1), (2, 2), (2, 3, 0, 2, True), (3, 1, 1), (5, 1, 2), (4, 1, 2, 2)]
    x = torch.randint(4, (2, 70, 23, 26), device=target).float()
    x[0, 0, 3:5, 7] = torch.nan

    def pools(x):
        return [F.max_pool2d(x, *each) for each in options]

    def gradient(function):
        image = x.clone().requires_grad_()
        sum(
            (y * torch.arange(y.shape[-1], device=target)).sum() for y in function(image)
        ).backward()
        return image.grad

    close(gradient(torch.compile(pools, backend="padc")), gradient(pools))


@pytest.mark.parametrize("target", TARGETS)
def test_the_gradients_of_circular_pads_are_padcs(target, calls):  # noqa: F811
    """The first two layers keep their image's size, so their data gradients take in the pads'."""
    options = [(3, 1, 1), ((5, 3), 1, (4, 2), 2), (3, 2, 1), (3, 1, 2), (2, 1, (1, 0))]

    def network():
        layers = (nn.Conv2d(6, 6, *each, padding_mode="circular") for each in options)
        uneven = Call(lambda x: F.pad(x, (2, 1, 0, 3), "circular")), nn.Conv2d(6, 6, 4)
        return nn.Sequential(nn.Conv2d(2, 6, 1), *layers, *uneven), (2, 2, 9, 12)

    ours, eager, exact = steps(network, target)
    require_match(ours(), eager(), exact())
    names = [kernel.name for kernel in calls[-1].kernels]
    assert sum("unpad" in name for name in names) == 3
    assert not any("memcpy" in name for name in names)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, 2])
def test_a_weight_norm_stays_in_padc(axis, calls):  # noqa: F811
    def network():
        return nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3), dim=axis), (2, 4, 9)

    ours, eager, exact = steps(network, "cpu")
    require_match(ours(), eager(), exact())
    assert len(calls) == 2


def test_a_backward_frees_what_was_saved_as_it_goes(calls, monkeypatch):  # noqa: F811
    def network():
        halving = (nn.Conv2d(8, 8, 3, 2, 1) for _ in range(3))
        return nn.Sequential(*(x for layer in halving for x in (layer, nn.Tanh()))), (4, 8, 32, 32)

    monkeypatch.setattr(stages, "LEAST_SAVING", 4)
    monkeypatch.setattr(stages, "LIVE_OPERANDS", 1)
    ours, eager, exact = steps(network, "cpu")
    saved, alive, call = [], [], padc.Model.__call__

    def counting(model, *inputs):
        alive.append(sum(not x.expired() for x in saved))
        results = call(model, *inputs)
        if not saved:
            saved.extend(StorageWeakRef(y.untyped_storage()) for y in results)
        return results

    monkeypatch.setattr(padc.Model, "__call__", counting)
    require_match(ours(), eager(), exact())
    assert len(alive) > 2
    assert alive[-1] < alive[1]


def average_gradient(shape, taps, stride, padding=(0, 0), ceil_mode=False, with_padding=True):
    options, x = (taps, stride, padding, ceil_mode, with_padding, None), torch.randn(shape)
    gradient = torch.randn_like(F.avg_pool2d(x, *options)) * 100
    return Program(lambda *x: torch.ops.aten.avg_pool2d_backward(*x, *options), [gradient, x])


@pytest.mark.parametrize("target", TARGETS)
def test_the_gradient_of_a_long_average_adds_up_no_zeros(target):
    """Adding up each element's whole window would take the first case hours."""
    programs = {
        "past_the_end": average_gradient((4, 300, 7, 7), [10**5] * 2, [10**5] * 2, ceil_mode=True),
        "whole_image": average_gradient((2, 3, 20, 21), [20, 21], [1, 1]),
        "overlapping": average_gradient((2, 3, 40, 41), [13, 5], [5, 7], [4, 2], True, False),
    }
    assert "pool" not in check(programs, target)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_gradients_of_drawn_averages(seed):
    draw = random.Random(seed)

    def drawn():
        taps, strides = ([draw.randint(1, most) for _ in "hw"] for most in (14, 9))
        padding = [draw.randint(0, n // 2) for n in taps]
        sizes = [max(n - 2 * low, 1) + draw.choice([0, 1, 3, 20]) for n, low in zip(taps, padding)]
        flags = draw.random() < 0.5, draw.random() < 0.5
        return average_gradient((2, draw.choice([3, 200]), *sizes), taps, strides, padding, *flags)

    check({number: drawn() for number in range(12)}, "cpu")


@pytest.mark.slow
def test_the_example_fine_tunes_the_pretrained_resnet50_as_eager_torch_does():
    example = Path(__file__).parents[2] / "examples" / "finetune.py"
    options = ["--device", "cpu", "--steps", "3", "--size", "96"]
    text = subprocess.check_output([sys.executable, example, *options], text=True)
    losses = re.findall(r"padc's loss (\S+), eager's (\S+)", text)
    assert len(losses) == 3 and text.count("ms for a step") == 2
    assert all(abs(float(ours) - float(eager)) < 0.02 for ours, eager in losses)


def train_on_one_rank(rank, store, wrapper):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    module = Sum(*normed(3, 8, 3), nn.Conv2d(8, 3, 3, padding=1), nn.Linear(8, 8))
    ours, eager = (wrapper(copy.deepcopy(module)) for _ in range(2))
    images, ran = torch.randn(2, 3, 4, 3, 8, 8)[rank], []
    with pytest.MonkeyPatch.context() as patch:
        call = padc.Model.__call__
        patch.setattr(padc.Model, "__call__", lambda *x: ran.append(x[0]) or call(*x))
        for model in (torch.compile(ours, backend="padc"), eager):
            optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
            for x in images:
                optimiser.zero_grad()
                model(x).square().mean().backward()
                optimiser.step()
    assert len(ran) >= 2 * len(images)
    close(*([getattr(p, "_local_tensor", p) for p in m.parameters()] for m in (ours, eager)))
    distributed.destroy_process_group()


def sharded(module):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(module, mesh=distributed.init_device_mesh("cpu", (2,)))


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", [nn.parallel.DistributedDataParallel, sharded])
def test_two_processes_train_as_in_eager_torch(wrapper, tmp_path):
    torch.multiprocessing.spawn(train_on_one_rank, (tmp_path / "store", wrapper), nprocs=2)
