"""`torch.compile(model, backend="padc")`: as eager torch, and in padc's kernels."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from batches import TARGETS, kinds
from torch import nn
from torch.nn import functional as F

import padc
from padc.benchmarks.workloads import MODELS, build
from padc.dynamo import placement

# An op that is left to torch fails a test that does not expect it.
pytestmark = pytest.mark.filterwarnings("error:padc leaves")
on_each_target = pytest.mark.parametrize("target", TARGETS)


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The models of padc's that have run, one entry for each call."""
    torch.manual_seed(0)
    torch.compiler.reset()
    monkeypatch.setattr(placement, "warned", set())
    models, call = [], padc.Model.__call__

    def recorded(self, *inputs):
        models.append(self)
        return call(self, *inputs)

    monkeypatch.setattr(padc.Model, "__call__", recorded)
    return models


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4, equal_nan=True)


def kernels(calls):
    return [kind for model in calls for kind in kinds(model)]


def test_the_back_end_is_found_with_no_import(tmp_path):
    script = """if True:
        import logging, torch
        logging.basicConfig(level=logging.INFO)
        layer, x = torch.nn.Conv1d(2, 3, 3, padding=1), torch.randn(1, 2, 9)
        torch.testing.assert_close(torch.compile(layer, backend="padc")(x), layer(x))
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert b"padc_conv" in done.stderr


@on_each_target
@torch.no_grad()
def test_inference_sees_new_weights_and_new_sizes(target, calls):
    convolution = nn.Conv2d(3, 8, 3, padding=1, padding_mode="circular")
    model = nn.Sequential(convolution, nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(1))
    compiled = torch.compile(model.eval().to(target), backend="padc", fullgraph=True)
    for size in (8, 8, 11, 13, 11):
        x = torch.randn(2, 3, size, 6, device=target)
        close(compiled(x), model(x))
        convolution.weight.normal_()
        convolution.bias = nn.Parameter(torch.randn(8, device=target))
        model[1].running_mean.normal_()
    assert [calls.index(call) for call in calls] == [0, 0, 2, 2, 2]
    assert {call.target for call in calls} == {target}
    assert kernels(calls).count("conv") == 5
    assert "pad" not in kernels(calls)


@on_each_target
def test_nsnet2(target, calls):
    model, (frame, *state) = build(MODELS["nsnet2_frame"], "cpu", target)
    compiled = torch.compile(model, backend="padc")

    def run():
        with torch.inference_mode():
            close(compiled(frame, *state), model(frame, *state))

    # Torch keeps the setting that lets a GRU be traced for each thread.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(run).result()
    assert len(calls) == 1
    assert kernels(calls).count("matmul") + kernels(calls).count("recurrence") >= 6


@torch.library.custom_op("padc_test::reverse", mutates_args=())
def reverse(x: torch.Tensor) -> torch.Tensor:
    return x.flip(-1)


reverse.register_fake(torch.empty_like)


@on_each_target
def test_an_op_that_cannot_be_imported_runs_in_torch(target, calls):
    def function(x, w):
        y = reverse(F.conv1d(x, w))
        return F.conv1d(y + reverse(x)[..., 2:], w)

    compiled = torch.compile(function, backend="padc")
    x, w = torch.randn(1, 4, 9, device=target), torch.randn(4, 4, 3, device=target)
    with pytest.warns(UserWarning, match="padc leaves") as caught:
        for _ in range(2):
            close(compiled(x, w), function(x, w))
    (warning,) = (str(entry.message) for entry in caught if "padc" in str(entry.message))
    assert warning.startswith("padc leaves padc_test.reverse.default to torch")
    assert [kinds(call).count("conv") for call in calls] == [1, 1] * 2


def test_random_numbers_and_sizes_from_the_data_are_those_of_torch(calls):
    def function(x):
        y = (x @ x + torch.rand_like(x)).relu()
        return x[x[:, 0] > 0] * 2, torch.randn(3), y

    compiled, x = torch.compile(function, backend="padc", fullgraph=True), torch.randn(6, 6)
    with pytest.warns(UserWarning, match="padc leaves"):
        for given in (x, x.abs()):
            torch.manual_seed(1)
            actual = compiled(given)
            torch.manual_seed(1)
            close(actual, function(given))
    assert "matmul" in kernels(calls)


@on_each_target
def test_views_and_mutations_are_as_in_eager_torch(target, calls):
    def function(a, b, c):
        a.mul_(2)
        y = b @ c
        c[0] += 1
        return y, y[1:, ::2].t(), y.expand(2, -1, -1), c[1], c.clone()

    def outcome(function, overlapping):
        torch.manual_seed(0)
        first, second, third = (torch.randn(7, 10).to(target) for _ in range(3))
        second = first if overlapping else second
        results = function(first[:4], second[2:6, 1:6], third[1:6, 1::2])
        layouts = [(y.stride(), y.storage_offset()) for y in results]
        results[0].add_(1)
        results[3].add_(1)
        return results, layouts, first, second, third

    compiled = torch.compile(function, backend="padc")
    close(outcome(compiled, False), outcome(function, False))
    with pytest.warns(UserWarning, match="shares memory"):
        close(outcome(compiled, True), outcome(function, True))
    assert kernels(calls).count("matmul") == 1


def test_inputs_that_lie_apart_in_one_storage(calls):
    def outcome(function):
        storage = torch.arange(32.0).untyped_storage()
        a, b = (torch.empty(0).set_(storage, start, (4, 4)) for start in (0, 16))
        return function(a, b), a, b

    close(outcome(torch.compile(torch.mm, backend="padc")), outcome(torch.mm))
    assert kernels(calls) == ["matmul"]


@on_each_target
def test_training_follows_eager_torch(target, calls):
    ours = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, padding_mode="replicate"),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3, stride=2, padding=2, padding_mode="replicate"),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(8 * 6 * 6, 5),
    ).to(target)
    theirs = copy.deepcopy(ours)
    images, labels = torch.randn(2, 16, 3, 10, 10).to(target), torch.randint(5, (2, 16)).to(target)

    def train(model):
        optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
        for step in range(50):
            optimiser.zero_grad()
            loss = F.cross_entropy(model(images[step % 2]), labels[step % 2])
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        return losses

    losses = train(torch.compile(ours, backend="padc"))
    close(losses, train(theirs))
    close(list(ours.parameters()), list(theirs.parameters()))
    assert losses[-1] < losses[0] / 4
    forward, backward = calls[:2]
    assert calls == [forward, backward] * 50
    assert kinds(forward).count("conv") == 2
    # Two gradients of weights, and one of data, which then goes back through the pad.
    assert kinds(backward).count("conv") == 3
    assert "unpad" in kinds(backward)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "fast"}, "takes only options, but got {'mode': 'fast'}"),
        ({"options": {"freezing": True}}, "only the option 'freeze', but got {'freezing': True}"),
        ({"options": {"freeze": "no"}}, "'freeze' must be True or False, but is 'no'"),
    ],
)
def test_unknown_options_are_refused(settings, message):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend="padc", **settings)(torch.ones(2))


@torch.no_grad()
def test_one_compile_serves_every_length_around_an_op_in_torch(calls):
    front, back = nn.Conv1d(2, 8, 5, stride=3), nn.Linear(8, 4)

    def model(x):
        frames = F.gelu(front(x)).transpose(1, 2)
        heads = frames.view(len(x), frames.shape[1], 2, 4).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads)
        return back(mixed.transpose(1, 2).reshape(frames.shape) + frames).view(-1, 4)

    compiled = torch.compile(model, backend="padc", dynamic=True, fullgraph=True)
    with pytest.warns(UserWarning, match="scaled_dot_product"):
        for shape in [(3, 2, 50), (4, 2, 51), (3, 2, 200), (7, 2, 17)]:
            close(compiled(x := torch.randn(shape)), model(x))
    assert (len(calls), len(set(map(id, calls)))) == (8, 2)
    assert {"conv", "matmul"} <= set(kernels(calls))


@torch.no_grad()
def test_one_compile_serves_every_integer_that_is_not_negative(calls):
    def model(x, n):
        return (x * n).tanh() + (n + 1) // 2

    compiled, x = torch.compile(model, backend="padc", dynamic=True), torch.randn(5, 3)
    for n in (2, 3, 2**40, 7):
        close(compiled(x, n), model(x, n))
    assert len(set(map(id, calls))) == 1
    close(compiled(x, -4), model(x, -4))
