"""Every route gives eager torch's strides, from tensors on the host and on the GPU."""

import pytest
import strides
import torch
from layers import Call, channels_last
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

import padc
from padc import dynamo
from padc.benchmarks.cuda_artifacts import without_data
from padc.benchmarks.workloads import CONVS
from padc.dynamo import parts, specialise
from padc.dynamo.parts import with_strides

FIRST, LAST = (0, 1, 2, 3), (0, 2, 3, 1)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def operands():
    return [channels_last(torch.randn(2, 16, 9, 10)).half(), torch.randn(32, 16, 3, 3).half()]


def on_fake_gpu(tensors):
    with FakeTensorMode():
        return [strides.fake(x, "cuda") for x in tensors]


def layer(x, w):
    return F.conv2d(x, w, padding=1).relu()


def lowered(model, inputs):
    """The order of each result, and the code."""
    program = padc.api.lower(model, inputs, "cuda")
    return [value.order for value in program.signature.results], str(program.module)


def exported(inputs):
    return torch.export.export(Call(layer), tuple(inputs))


@pytest.mark.parametrize("route", [lambda _: Call(layer), exported], ids=["module", "program"])
def test_the_code_is_the_same_from_the_gpu_as_from_the_host(route):
    host = operands()
    gpu = on_fake_gpu(host)
    expected = lowered(route(host), host)
    assert expected[0] == [LAST]
    assert lowered(route(gpu), gpu) == expected


def test_torch_compile_copies_no_result_on_the_gpu(monkeypatch):
    graphs, models = [], []
    monkeypatch.setattr(dynamo, "AnySize", lambda graph: graphs.append(graph) or graph)
    monkeypatch.setattr(parts, "log", models.append)
    monkeypatch.setattr(dynamo.placement, "unusable_gpu", lambda _: None)
    gpu = on_fake_gpu(operands())

    def backend(graph, inputs):
        dynamo.backend(graph, inputs)
        return graph

    torch.compiler.reset()
    torch.compile(layer, backend=backend)(*gpu)
    joined = parts.compile(specialise.specialise(*graphs, gpu), frozen=False).function.__self__
    assert with_strides not in [node.target for node in joined.graph.nodes]
    (model,) = models
    assert [value.order for value in model.signature.results] == [LAST]
    assert [kernel.name for kernel in model.kernels] == ["padc_conv_0"]


def corners(x, w):
    """Each result has other strides or values if a trace takes the convolution for contiguous."""
    y = F.conv2d(x, w)
    pixels = y.permute(0, 2, 3, 1).view(-1, y.shape[1]) * 2
    return y.contiguous(), pixels, y.flatten(1).zero_(), y


def test_the_trace_itself_has_eagers_strides():
    host = operands()
    expected = lowered(Call(corners), host)
    assert expected[0] == [FIRST, (0, 1), (0, 1), LAST]
    if torch.backends.cuda.is_built():  # Without CUDA, torch cannot make a fake tensor contiguous.
        assert lowered(Call(corners), on_fake_gpu(host)) == expected


def padded(x):
    y = F.pad(x, (1, 2, 2, 1), mode="reflect")
    return y * 2, y.contiguous(), y.permute(0, 2, 3, 1).view(-1, 16) + 1, y.flatten(1).zero_(), y


@pytest.mark.parametrize("route", ["padc.compile", "torch.compile"])
def test_an_op_whose_fake_form_forgets_channels_last(route):
    def without_the_view(x):  # Dynamo traces before padc is asked, and would refuse the view.
        y = F.pad(x, (1, 2, 2, 1), mode="reflect")
        return y * 2, y.contiguous() + 1, y.flatten(1).zero_(), y

    x = channels_last(torch.randn(2, 16, 5, 6))
    if route == "padc.compile":
        actual, expected = padc.compile(Call(padded), [x])(x), padded(x)
    else:
        actual, expected = torch.compile(without_the_view, backend="padc")(x), without_the_view(x)
    torch.testing.assert_close(actual, expected, check_stride=True)


def test_a_program_whose_views_were_traced_with_other_strides():
    def function(x):
        return F.pad(x, (1, 1, 1, 1), mode="replicate").reshape(2, -1)

    x = channels_last(torch.randn(2, 4, 5, 6))
    graph = make_fx(function)(x.contiguous())
    assert torch.ops.aten.view.default in [node.target for node in graph.graph.nodes]
    torch.testing.assert_close(padc.compile(graph, [x])(x), function(x))


def mismatches(cases, device):
    """The cases that eager torch runs and fake tensors trace, but to other strides."""
    found, count = [], 0
    for name, function, arguments in cases:
        try:
            expected = strides.eager(function, arguments, device)
            actual = strides.traced(function, arguments, device)
        except Exception:
            continue
        count += 1
        if actual != expected:
            found.append(f"{name}: {actual}, not {expected}")
    assert count > 400
    return found


@pytest.mark.parametrize("device", DEVICES)
def test_the_ops_on_images(device):
    assert mismatches(strides.image_cases(), device) == []


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_their_gradients(device):
    """Autograd derives that of a resize from its decomposition, which is always contiguous."""
    cases = (case for case in strides.image_cases(backward=True) if "resize" not in case[0])
    assert mismatches(cases, device) == []


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_every_op_that_torch_tests(device):
    assert mismatches(strides.opinfo_cases(), device) == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["resnet_1x1", "reflect", "replicate_3d", "audio_1d"])
@torch.no_grad()
def test_every_route_from_real_tensors_on_the_gpu(name, tmp_path):
    from_host = padc.compile(*without_data(CONVS[name]), "cuda")
    module, inputs = without_data(CONVS[name], "cuda")
    inputs = [x.normal_() for x in inputs]
    expected = module(*inputs)
    torch.export.save(torch.export.export(module, tuple(inputs)), tmp_path / "layer.pt2")
    routes = [padc.compile(source, inputs, "cuda") for source in (module, tmp_path / "layer.pt2")]
    for model in routes:
        assert (model.signature.results, model.kernels) == (
            from_host.signature.results,
            from_host.kernels,
        )
    torch.compiler.reset()
    for route in [*routes, torch.compile(module, backend="padc")]:
        route(*inputs)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            actual = route(*inputs)
        assert "aten::copy_" not in [event.name for event in profiler.events()]
        torch.testing.assert_close(actual, expected, rtol=3e-2, atol=3e-2, check_stride=True)
