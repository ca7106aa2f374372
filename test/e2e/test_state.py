"""Models that keep tensors from call to call, and models whose Python state cannot be kept."""

import collections
import copy
import itertools
import pickle
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from batches import TARGETS
from faults import Net, state_in_a_buffer, state_in_an_attribute
from torch import nn

import padc
from padc.frontends.torch import TorchSource
from padc.frontends.torch.export.attributes import Snapshot
from padc.runtime.session import has_commands

CALLS = 5


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4, check_device=False)


def net(forward, **attributes):
    module = Net(forward)
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def assigns(name, function, result=lambda m, x: x):
    """A `forward` that sets one attribute, and then computes its result."""

    def forward(m, x):
        setattr(m, name, function(m, x))
        return result(m, x)

    return forward


def ones():
    return torch.ones(4)


def in_a_list(m, x):
    m.frames.append(x)
    return m.frames.pop(0) * 2


def in_a_deque(m, x):
    m.frames.append(x)
    return sum(m.frames)


def in_a_dictionary(m, x):
    m.kept["sums"][1] += x
    m.kept["last"], last = x.sin(), m.kept["last"]
    return m.kept["sums"][1] + m.kept["sums"][0] + last


def in_a_tuple(m, x):
    m.hc = m.cell(x[None], m.hc)
    return m.hc[0][0]


def in_an_object(m, x):
    m.stream.mean[1:3].lerp_(x[:2], 0.5)
    return x - m.stream.mean


def delayed(m, x):
    y, m.older, m.old = m.older, m.old, x
    return y


def through_data(m, x):
    m.a.data.mul_(0.5).add_(x)
    m.b.data = m.b.data + x
    return m.a + m.b


def in_a_ring(m, x):
    m.ring.index_copy_(0, m.place, x[None])
    m.place = (m.place + 1) % 3
    return m.ring.sum(0)


def in_a_closure():
    total, kept = ones(), [ones()]

    def forward(m, x):
        nonlocal total
        total = total + kept[0].mul_(0.5) * x
        return total

    return Net(forward)


class Filter:
    __slots__ = ("last",)

    def __init__(self):
        self.last = ones()

    def step(self, x):
        self.last = 0.5 * self.last + x
        return self.last


def in_a_class():
    class Shared(nn.Module):
        kept = [ones()]

        @torch.no_grad()
        def forward(self, x, memo={"h": ones()}):  # noqa: B006, B008
            self.kept[0], memo["h"] = self.kept[0] + memo["h"], x
            return self.kept[0]

    return Shared()


def keeping():
    shared, halves = ones(), torch.ones(2, 4)
    with torch.inference_mode():
        warmed = ones()
    return {
        "in place": net(lambda m, x: m.total.add_(x) * 1, total=ones()),
        "assigned buffer": Net(
            assigns("h", lambda m, x: (m.h + x).tanh(), lambda m, x: m.h), h=ones()
        ),
        "parameter": net(lambda m, x: m.p.mul_(0.9) + x, p=nn.Parameter(ones())),
        "list": net(in_a_list, frames=[ones()] * 2),
        "deque": net(in_a_deque, frames=collections.deque([ones()] * 3, maxlen=3)),
        "dictionary": net(in_a_dictionary, kept={"sums": [ones(), ones()], "last": ones()}),
        "tuple": net(in_a_tuple, cell=nn.LSTMCell(4, 4), hc=(torch.ones(1, 4),) * 2),
        "object": net(in_an_object, stream=types.SimpleNamespace(mean=ones())),
        "delay": net(delayed, old=ones(), older=ones() * 2),
        "delay from one tensor": net(delayed, old=(first := ones()), older=first),
        "data": Net(through_data, a=ones(), b=ones()),
        "tied": net(lambda m, x: m.a.add_(x) + m.b, a=shared, b=shared),
        "halves": net(lambda m, x: m.a.add_(x) + m.b.mul_(2), a=halves[0], b=halves[1]),
        "ring": Net(in_a_ring, ring=torch.ones(3, 4), place=torch.tensor([0])),
        "count": Net(lambda m, x: x * m.count.add_(1), count=torch.tensor(0)),
        "method": net(lambda m, x: m.step(x), step=Filter().step),
        "class": in_a_class(),
        "closure": in_a_closure(),
        "inference": net(torch.inference_mode()(lambda m, x: m.h.add_(x) * 1), h=warmed),
    }


class Each(nn.ModuleDict):
    def forward(self, x):
        return {name: module(x) for name, module in self.items()}


def contents(module):
    """All that `module` holds: each object by its identity, and each tensor by its values too."""
    snapshot = Snapshot(module)
    values = [(id(x), x.tolist()) for x in snapshot.tensors().values()]
    return list(snapshot.holders), values, {p: repr(x) for p, x in snapshot.leaves.items()}


def stream(function, inputs):
    with torch.no_grad():
        return [copy.deepcopy(function(x)) for x in inputs]


@pytest.mark.parametrize("target", TARGETS)
def test_state_wherever_it_is_kept(target):
    module, inputs = Each(keeping()), torch.randn(CALLS, 4)
    before = contents(module)
    f = padc.compile(module, [inputs[0]], target)
    assert contents(module) == before
    assert {"list.frames.1", "tuple.hc.0", "closure.function.total"} <= set(f.state)
    assert "dictionary.kept.sums.0" not in f.state
    assert has_commands(f._module)  # or else each call would wait for IREE's own queue
    close(stream(f, inputs.to(target)), stream(module, inputs))


@pytest.fixture(scope="module", params=TARGETS)
def causal(request):
    """A compiled model, chunks on its device, and what eager torch makes of them."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    module, (x,) = state_in_a_buffer()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # `exact_f32` comes later.
        f, chunks = padc.compile(module, [x], request.param), torch.randn(CALLS, *x.shape)
    return f, chunks.to(f.target), stream(module, chunks)


def test_reset_and_new_streams(causal):
    model, chunks, expected = causal
    f = model.new_stream()
    close(stream(f, chunks[:2]), expected[:2])
    g = f.new_stream()
    close([(f(x), g(y)) for x, y in zip(chunks[2:], chunks)], [*zip(expected[2:], expected)])
    f.reset()
    close(stream(f, chunks), expected)
    close(g(chunks[3]), expected[3])
    assert (len(f.signature.inputs), len(f.signature.results)) == (1, 1)


def test_a_saved_model_starts_anew_and_a_copy_goes_on(causal, tmp_path):
    model, chunks, expected = causal
    f = model.new_stream()
    stream(f, chunks[:2])
    f.save(tmp_path / "causal.vmfb")
    close(stream(padc.load(tmp_path / "causal.vmfb"), chunks), expected)
    for g in (copy.deepcopy(f), pickle.loads(pickle.dumps(f)), f):
        close(stream(g, chunks[2:]), expected[2:])
        g.reset()
        close(g(chunks[0]), expected[0])


def test_state_follows_its_calls_and_outlasts_a_failed_one(causal):
    model, chunks, expected = causal
    f = model.new_stream()
    with torch.inference_mode():
        close(f(chunks[0]), expected[0])
    close(torch.from_numpy(f(chunks[1].numpy(force=True))), expected[1])
    with pytest.raises(padc.Error, match="input 0: expected"):
        f(chunks[2, :, :3])
    close([f(chunks[2]), f(chunks[3].cpu()), f(chunks[4])], expected[2:])
    close(torch.from_numpy(f.state["history"][..., 3:]), chunks[4])


@pytest.mark.gpu
def test_a_cuda_graph_advances_the_state():
    module, (x,) = state_in_a_buffer()
    f, chunks = padc.compile(module, [x], "cuda"), torch.randn(CALLS, *x.shape)
    f(x := x.cuda())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = f(x)
    f.reset()
    for chunk, expected in zip(chunks, stream(module, chunks)):
        x.copy_(chunk)
        graph.replay()
        close(y, expected)


def test_calls_from_several_threads_lose_no_update():
    module, _ = state_in_an_attribute()
    f = padc.compile(module, [ones()])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(f, [ones()] * 400))
    assert sorted(y[0].item() for y in results) == list(range(2, 802, 2))


def test_state_beside_a_mutated_input_and_in_channels_last():
    def forward(m, x, count):
        m.mean = 0.5 * m.mean + x.contiguous()
        return m.mean * count.add_(1)

    first = torch.randn(1, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    module, inputs = net(forward, mean=first), torch.randn(CALLS, 1, 3, 4, 5)
    f, ours, theirs = padc.compile(module, [inputs[0], ones()[:1]]), ones()[:1], ones()[:1]
    close(([f(x, ours) for x in inputs], ours), ([module(x, theirs) for x in inputs], theirs))


def test_under_torch_compile():
    def make():
        kinds = keeping()
        torch.manual_seed(0)
        names = ("in place", "assigned buffer", "list", "dictionary", "delay", "tied")
        return Each({"faults": state_in_an_attribute()[0]} | {name: kinds[name] for name in names})

    inputs = torch.randn(CALLS, 4)
    close(stream(torch.compile(make(), backend="padc"), inputs), stream(make(), inputs))


def test_a_model_made_and_compiled_in_inference_mode():
    with torch.inference_mode():
        module = nn.Sequential(nn.Linear(4, 4), Net(lambda m, x: m.h.add_(x) * 1, h=ones()))
        inputs = torch.randn(CALLS, 4)
        close(stream(padc.compile(module, [inputs[0]]), inputs), stream(module, inputs))


def test_a_count_that_is_an_iterator_is_refused():
    with pytest.raises(padc.Error, match=r"'count\(0\)' before a call, and 'count\(1\)' after"):
        padc.compile(net(lambda m, x: x * next(m.steps), steps=itertools.count()), [ones()])


def cached_table(m, x):
    if m.table is None:
        m.table = torch.arange(4).sin() * m.weight + torch.tensor([1.0, 2, 3, 4])
    return x * m.table


def test_changes_that_have_no_effect_are_no_state():
    seen, layer = [], nn.Linear(4, 4)
    layer.register_forward_hook(lambda _, x, y: seen.append(y))
    with pytest.warns(FutureWarning):
        normed = nn.utils.weight_norm(nn.Linear(4, 4))
    module = Each(
        {
            "cache": net(cached_table, table=None, weight=nn.Parameter(torch.randn(4))),
            "stash": net(assigns("last", lambda m, x: x.exp()), last=None),
            "new attribute": net(assigns("shape", lambda m, x: x.shape)),
            "count of calls": net(assigns("calls", lambda m, x: m.calls + 1), calls=0),
            "table out of reach": net(lambda m, x: x * m.get(0), get=[torch.randn(4)].__getitem__),
            "hook": layer,
            "weight norm": normed,
        }
    )
    inputs, before = torch.randn(CALLS, 4), contents(module)
    f = padc.compile(module, [inputs[0]])
    assert (f.state, contents(module), seen) == ({}, before, [])
    close(stream(f, inputs), stream(module, inputs))


def lazily(m, x):
    if m.h is None:
        m.h, m.older = torch.zeros(4), torch.zeros(4)
    y, m.older, m.h = x + m.older, m.h, x
    return y


def after_the_first_call(m, x):
    if m.started:
        m.total += x
    m.started = True
    return m.total * 1


def in_numpy(m, x):
    m.phase += 1
    return x * float(m.phase[0])


def appending(m, x):
    m.frames.append(x)
    return x if len(m.frames) < 9 else m.frames[0]


def aliasing(m, x):
    m.a.add_(x)
    y, m.b = m.b * 1, m.a
    return y


def noise(m, x):
    m.noise = torch.randn(4) if m.noise is None else m.noise
    return x + m.noise


def writes_out_of_reach():
    hidden = [ones()].pop
    return net(lambda m, x: hidden.__self__[0].add_(x))


def replaces_out_of_reach():
    hidden = [ones()].pop
    return net(lambda m, x: (hidden.__self__.append(y := hidden() + x), y)[1])


def step(m, x):
    return m.step + 1


UNKEPT = {
    "counter": (
        lambda: net(assigns("step", step, lambda m, x: x * m.step), step=0),
        "'step' from call to call: it is 0 before a call, and 1 after it",
    ),
    "late counter": (
        lambda: net(assigns("step", step, lambda m, x: x if m.step < 99 else -x), step=0),
        "'step' from call to call",
    ),
    "toggle": (
        lambda: net(assigns("on", lambda m, x: not m.on, lambda m, x: x * m.on), on=False),
        "it is False before a call, and True after it",
    ),
    "growing": (
        lambda: net(
            assigns("h", lambda m, x: torch.cat([m.h, x]), lambda m, x: m.h.sum()), h=ones()
        ),
        r"it is float32\[4\] before a call, and float32\[8\] after it",
    ),
    "none": (lambda: net(lazily, h=None, older=None), "'h' .* it is None before a call"),
    "flag": (lambda: net(after_the_first_call, started=False, total=ones()), "'started'"),
    "array": (lambda: net(in_numpy, phase=np.zeros(1)), "'phase"),
    "list": (lambda: net(appending, frames=[]), "'frames.0' .* it is not set before a call"),
    "noise": (lambda: net(noise, noise=None), "'noise'"),
    "view": (
        lambda: net(lambda m, x: m.a.add_(x)[:2] + m.b, a=(a := ones()), b=a[:2]),
        "shares memory with",
    ),
    "alias": (lambda: net(aliasing, a=ones(), b=ones()), "'a', which shares memory with 'b'"),
    "hidden": (writes_out_of_reach, r"\(float32\[4\]\) that is not among its attributes"),
    "hidden and replaced": (replaces_out_of_reach, "not among its attributes"),
    "reshaped": (
        lambda: Net(lambda m, x: m.h.unsqueeze_(0) + x, h=ones()),
        r"float32\[4\] before a call, and float32\[1, 4\] after it",
    ),
    "branch": (
        lambda: Net(lambda m, x: (x if m.n > 2 else -x) * m.n.add_(1), n=torch.tensor(0)),
        "torch cannot export the model.*each call changes 'n'",
    ),
    "batch norm": (
        lambda: net(lambda m, x: m.norm(x.view(2, 2)), norm=nn.BatchNorm1d(2)),
        r"'norm\.\w+' as it runs: call \.eval\(\) first",
    ),
}


@pytest.mark.parametrize(("make", "message"), UNKEPT.values(), ids=UNKEPT)
def test_state_that_cannot_be_kept_is_refused(make, message):
    module = make()
    before = contents(module)
    with pytest.raises(padc.Error, match=message):
        TorchSource(module).to_program([ones()])
    assert contents(module) == before


def test_an_exported_program_keeps_its_buffers():
    module, (x,) = state_in_a_buffer()
    with torch.no_grad():
        f, chunks = padc.compile(torch.export.export(module, (x,))), torch.randn(CALLS, *x.shape)
    close(stream(f, chunks), stream(module, chunks))


def test_code_may_read_the_weights_that_it_never_writes():
    def forward(m, x):
        left, right = m.pads.tolist()
        extra = (m.pads.sum() - x.shape[0]).clamp(min=0)
        x = nn.functional.pad(x, (left, right + extra)) if m.mask.any() and not m.off else -x
        return m.total.add_(x[: m.pads[1] + 1] * m.gain.item()) * 1

    module = Net(forward, pads=torch.tensor([2, 3]), mask=torch.tensor([False, True]), total=ones())
    module.off, module.gain = torch.tensor(False), nn.Parameter(torch.tensor(1.5))
    inputs = torch.randn(CALLS, 4)
    close(stream(padc.compile(module, [inputs[0]]), inputs), stream(module, inputs))


@pytest.mark.slow
def test_encodec_takes_its_padding_from_buffers():
    transformers = pytest.importorskip("transformers")
    config = transformers.EncodecConfig(num_filters=4, hidden_size=8, num_lstm_layers=1)
    module, x = transformers.EncodecModel(config).encoder.eval(), torch.randn(1, 1, 1001)
    close(padc.compile(module, [x])(x), module(x))
