"""`torch.compile(model, backend="padc", options={"freeze": True})`: weights as constants."""

import copy
import gc
import weakref

import pytest
import torch
from batches import kinds
from torch import nn
from torch.nn import functional as F

import padc
from padc.benchmarks.workloads import build
from padc.benchmarks.zoo import ZOO
from padc.dynamo import placement, refusals
from padc.frontends.torch.graph.boundary import value_of
from padc.runtime.signature import Signature

pytestmark = pytest.mark.filterwarnings("error:padc (leaves|does not freeze|no longer freezes)")


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    torch.manual_seed(0)
    torch.compiler.reset()
    monkeypatch.setattr(placement, "warned", set())
    with torch.no_grad():
        yield


@pytest.fixture
def models(monkeypatch):
    """The models that have been compiled."""
    models = []
    monkeypatch.setattr(padc.dynamo.parts, "log", models.append)
    return models


class StandIn:
    """Runs a part in torch. As a model does, it has its own copy of the constants."""

    kernels = ()

    def __init__(self, extract):
        self.module = copy.deepcopy(extract.module)
        results = [node.meta["val"] for node in extract.outputs]
        self.signature = Signature((), tuple(map(value_of, results)), 0)

    def __call__(self, *inputs):
        return [y.clone() for y in self.module(*inputs)]


@pytest.fixture
def parts(monkeypatch):
    """The number of inputs of each part that would have been compiled, which takes far longer."""
    counts = []

    def start(extract, device, series):
        counts.append(len(extract.inputs))
        return lambda: StandIn(extract)

    monkeypatch.setattr(refusals, "start", start)
    return counts


def frozen(module, **settings):
    return torch.compile(module, backend="padc", options={"freeze": True}, **settings)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4)


def block():
    norm = nn.BatchNorm1d(3)
    norm.running_mean.normal_()
    return nn.Sequential(nn.Conv1d(2, 3, 3), norm, nn.ReLU()).eval()


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.GroupNorm(4, 32))
        self.positions, self.norm = nn.Embedding(16, 32), nn.LayerNorm(32)
        self.project = nn.Linear(32, 32)

    def forward(self, x):
        tokens = self.stem(x).flatten(2).transpose(1, 2)
        tokens = self.norm(tokens + self.positions(torch.arange(16, device=x.device)))
        heads = self.project(tokens).unflatten(2, (2, 16)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads) * 2


def test_a_frozen_model_is_one_part_with_folded_weights(models):
    model, x = block(), torch.randn(1, 2, 9)
    close(frozen(model)(x), model(x))
    (part,) = models
    assert (len(part.signature.inputs), kinds(part)) == (1, ["conv"])


@pytest.mark.parametrize(
    "target",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_the_kernels_are_those_of_padc_compile(target, models):
    dtype, tolerance = (torch.float16, 2e-2) if target == "cuda" else (torch.float32, 2e-4)
    model = Encoder().eval().to(target, dtype)
    x = torch.randn(2, 8, 6, 6).to(target, dtype, memory_format=torch.channels_last)
    compiled = frozen(model, fullgraph=True)
    for _ in range(2):
        for _ in range(2):
            torch.testing.assert_close(compiled(x), model(x), rtol=tolerance, atol=tolerance)
        model.project.weight.neg_()
    first, second = models
    assert first.kernels == second.kernels == padc.compile(model, [x], target).kernels


@pytest.mark.slow
def test_a_model_of_the_zoo_is_one_part(models):
    model, (x,) = build(ZOO["mobilenet_v2_batch_1"], "cpu")
    close(frozen(model)(x), model(x))
    (part,) = models
    assert part.kernels == padc.compile(model, [x]).kernels


def write(model):
    model[0].weight.mul_(2)


def load(model):
    model.load_state_dict(block().state_dict())


def replace_parameter(model):
    model[0].bias = nn.Parameter(torch.randn(3))


def replace_buffer(model):
    model[1].running_mean = torch.randn(3)


def replace_data(model):
    model[0].weight.data = torch.randn(3, 2, 3)


def recalibrate(model):
    model.train()(torch.randn(4, 2, 9) + 5)
    model.eval()


def step(model):
    model[0].weight.grad = torch.randn(3, 2, 3)
    torch.optim.Adam(model.parameters(), lr=0.1, fused=True).step()


CHANGES = write, load, replace_parameter, replace_buffer, replace_data, recalibrate, step


def test_a_change_of_the_weights_compiles_again(parts):
    x = torch.randn(1, 2, 9)
    for change in CHANGES:
        compiled = frozen(model := block())
        parts.clear()
        for _ in range(2):
            close(compiled(x), model(x))
        change(model)
        for _ in range(2):
            close(compiled(x), model(x))
        assert parts == [1, 1], change


@pytest.mark.slow
def test_weights_that_keep_changing_become_inputs(parts):
    compiled, x = frozen(model := block()), torch.randn(1, 2, 9)
    with pytest.warns(UserWarning, match="no longer freezes a graph whose weights keep"):
        for _ in range(5):
            close(compiled(x), model(x))
            replace_buffer(model)
    assert parts == [1, 1, 1, 7]


def test_instances_that_share_a_graph_keep_their_own_weights(parts):
    instances, x = [block() for _ in range(3)], torch.randn(1, 2, 9)
    instances[1][0].weight = instances[0][0].weight
    for model in instances * 3:
        close(frozen(model)(x), model(x))
    assert parts == [1, 1, 1]


@pytest.mark.slow
def test_the_constants_die_with_their_module(parts):
    model, x = block(), torch.randn(1, 2, 9)
    frozen(model)(x)
    frozen(other := block())(x)
    memory = weakref.ref(other[0].weight.untyped_storage())
    del other
    gc.collect()
    assert memory() is None


@pytest.mark.slow
def test_tied_weights(parts):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)), torch.randn(2, 3)
    model[2].weight = model[0].weight
    compiled = frozen(model)
    close(compiled(x), model(x))
    model[2].weight = nn.Parameter(torch.randn(3, 3))
    close(compiled(x), model(x))
    assert parts == [1, 1]


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.total = nn.Parameter(torch.randn(3)), nn.Buffer(torch.zeros(3))
        self.previous = torch.zeros(3)

    def forward(self, x):
        self.total.add_(x * self.gain)
        self.previous = self.previous / 2 + x
        return self.total + self.previous, self.gain[1:]


def test_written_buffers_and_plain_attributes_stay_inputs(parts):
    ours = Accumulator()
    theirs, compiled = copy.deepcopy(ours), frozen(ours)
    for x in torch.randn(4, 3):
        close(compiled(x), theirs(x))
    close(ours.total, theirs.total)
    assert compiled(x)[1].data_ptr() == ours.gain[1:].data_ptr()
    assert parts == [3]


def test_gradients_are_kept(parts):
    ours, x = nn.Linear(3, 2), torch.randn(4, 3)
    theirs, compiled = copy.deepcopy(ours), frozen(ours)
    close(compiled(x), theirs(x))
    with torch.enable_grad(), pytest.warns(UserWarning, match="graph that computes gradients"):
        for model in (compiled, theirs):
            model(x).square().sum().backward()
    close([p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()])
    assert parts[:2] == [1, 3]


@pytest.mark.slow
def test_buffers_from_inference_mode_stay_inputs(parts):
    with torch.inference_mode(), pytest.warns(UserWarning, match="made in inference mode"):
        compiled, x = frozen(model := block()), torch.randn(1, 2, 9)
        for _ in range(2):
            close(compiled(x), model(x))
            model[1].running_mean.normal_()
    assert parts == [3]


@pytest.mark.slow
def test_a_call_with_stale_weights_draws_no_random_numbers(parts):
    model, x = nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.Linear(8, 2)), torch.randn(4, 3)
    compiled = frozen(model)
    with pytest.warns(UserWarning, match="padc leaves"):
        for _ in range(2):
            torch.manual_seed(1)
            actual = compiled(x)
            torch.manual_seed(1)
            close(actual, model(x))
            write(model)
    assert parts == [1, 1] * 2


class Lookup(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index = nn.Buffer(torch.tensor([0, index]))

    def forward(self, x):
        return (x * 2).index_select(0, self.index) + 1


@pytest.mark.slow
def test_constant_indices_are_checked_once(parts):
    x = torch.randn(3, 2)
    close(frozen(Lookup(2))(x), Lookup(2)(x))
    assert parts == [1]
    with pytest.warns(UserWarning, match="in range"), pytest.raises(IndexError):
        frozen(Lookup(3))(x)


@pytest.mark.slow
def test_one_frozen_model_serves_every_size(models):
    compiled = frozen(model := block(), dynamic=True)
    for _ in range(2):
        for shape in [(3, 2, 9), (4, 2, 30), (5, 2, 11)]:
            close(compiled(x := torch.randn(shape)), model(x))
        load(model)
    assert [len(part.signature.inputs) for part in models] == [1, 1]


@pytest.mark.slow
def test_autocast(models):
    model, x = nn.Linear(8, 4), torch.randn(3, 8)
    with torch.autocast("cpu"):
        torch.testing.assert_close(frozen(model)(x), model(x), rtol=3e-2, atol=3e-2)
    assert [len(part.signature.inputs) for part in models] == [1]


@pytest.mark.slow
def test_with_the_freezing_of_inductor_switched_on(parts):
    """Dynamo then hands over a graph that holds the weights."""
    instances, x = [block(), block()], torch.randn(1, 2, 9)
    with torch._inductor.config.patch(freezing=True):
        for model in instances * 2:
            close(frozen(model)(x), model(x))
            write(model)
    assert parts == [1] * 4
