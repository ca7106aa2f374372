"""What a cuda model asks of the GPU and its driver, and how it shares them with the process."""

import gc
import subprocess
import sys
import time
import weakref
from dataclasses import replace

import pytest
import torch
from layers import assert_matches, build, conv
from torch import nn
from torch._subclasses import FakeTensorMode

import padc
from padc.dynamo import placement
from padc.runtime import devices
from padc.runtime.cuda import driver, graphs, queue
from padc.runtime.cuda.driver import HOPPER_ISA, Gpu, Isa
from padc.targets.cuda import local_gpu

H100 = Gpu("H100", (9, 0), 132, (12, 3))
A100 = replace(H100, name="A100", capability=(8, 0))
NOT_HOPPER = r"a Hopper GPU \(compute capability 9.0\), but the A100 has 8.0"
OLD_DRIVER = r"driver R545 \(CUDA 12.3\) or later, but this one is for CUDA 12.2"
UNUSABLE = [(A100, NOT_HOPPER), (replace(H100, driver=(12, 2)), OLD_DRIVER)]


@pytest.fixture(scope="module")
def case():
    return build(conv((4, 64, 20, 24), 64, 3, padding=1))


@pytest.fixture(scope="module")
def artifact(case, tmp_path_factory):
    path = tmp_path_factory.mktemp("cuda") / "layer.vmfb"
    padc.compile(*case, "cuda").save(path)
    return path


def test_only_code_for_one_architecture_refuses_a_newer_gpu():
    portable, newer = Isa("7.6", "sm_80"), replace(H100, capability=(10, 0))
    assert HOPPER_ISA.unmet_need(H100) is None
    assert HOPPER_ISA.unmet_need(newer).endswith("has 10.0")
    assert [portable.unmet_need(gpu) for gpu in (A100, H100, newer)] == [None] * 3
    assert "8.0 or later" in portable.unmet_need(replace(H100, capability=(7, 5)))
    assert "R565" in Isa("8.6", "sm_90a").unmet_need(H100)


@pytest.mark.parametrize(("gpu", "need"), UNUSABLE)
def test_a_call_names_what_the_machine_lacks(gpu, need, artifact, case, monkeypatch):
    monkeypatch.setattr(driver, "gpu", lambda index: gpu)
    with pytest.raises(padc.Error, match=f"the model needs .*{need}"):
        padc.load(artifact)(*case[1])


@pytest.mark.parametrize(("gpu", "need"), UNUSABLE)
def test_torch_compile_leaves_such_a_gpu_to_torch(gpu, need, monkeypatch):
    monkeypatch.setattr(driver, "gpu", lambda index: gpu)
    monkeypatch.setattr(placement, "warned", set())
    with FakeTensorMode():
        x = torch.empty(4, 4, device="cuda")
    torch.compiler.reset()
    with pytest.warns(UserWarning, match=f"padc leaves the graphs on this GPU to torch.*{need}"):
        y = torch.compile(lambda x: (x @ x).sum(0), backend="padc")(x)
    assert (y.shape, y.device.type) == ((4,), "cuda")


@pytest.mark.parametrize(("gpu", "count"), [(replace(H100, multiprocessors=78), 78), (A100, 132)])
def test_kernels_are_sized_for_the_local_hopper(gpu, count, monkeypatch):
    monkeypatch.setattr(driver, "is_initialized", lambda: True)
    monkeypatch.setattr(driver, "current_index", lambda: 0)
    monkeypatch.setattr(driver, "gpu", lambda index: gpu)
    monkeypatch.setattr(local_gpu, "detected", local_gpu.detected.__wrapped__)
    program = padc.api.lower(*build(conv((64, 64, 56, 56), 64, 1)), "cuda", until="choose-tiles")
    assert f"workers = {count}" in str(program.module)


def test_the_environment_names_the_multiprocessors_of_another_machine(monkeypatch):
    monkeypatch.setenv("PADC_MULTIPROCESSORS", "114")
    assert local_gpu.multiprocessors() == 114
    monkeypatch.setenv("PADC_MULTIPROCESSORS", "many")
    with pytest.raises(padc.Error, match="must be a number from 1 to 1024, but is 'many'"):
        local_gpu.multiprocessors()


def test_only_a_recurrence_is_launched_cooperatively(tmp_path):
    model = padc.compile(nn.GRU(8, 16), [torch.randn(5, 2, 8)], "cuda", dump_to=tmp_path)
    (path,) = tmp_path.glob("*.ptx")
    assert len(model.kernels) > 1
    assert queue.kernels_with(queue.COOPERATIVE, path.read_text()) == {"padc_recurrence_0"}


def run_script(script, *arguments):
    command = [sys.executable, "-c", f"if True:{script}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


@pytest.mark.gpu
def test_counting_the_multiprocessors_leaves_cuda_unused():
    script = """
        from padc.targets.cuda import local_gpu
        print(local_gpu.detected(), local_gpu.driver.is_initialized())
    """
    count = torch.cuda.get_device_properties().multi_processor_count
    assert run_script(script) == [str(count), "False"]


@pytest.mark.gpu
@pytest.mark.parametrize("has_context", [False, True])
def test_the_current_context_stays(artifact, has_context):
    script = """
        import ctypes, sys, numpy, padc
        cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        def show():
            assert cuda.cuCtxGetCurrent(ctypes.byref(context)) == 0
            print(context.value)
        cuda.cuInit(0)
        if sys.argv[2] == "True":
            assert cuda.cuCtxCreate_v2(ctypes.byref(context), 0, 0) == 0
        show()
        model = padc.load(sys.argv[1])
        model(numpy.zeros(model.signature.inputs[0].shape, "float16"))
        show()
        del model
        show()
    """
    before, *after = run_script(script, artifact, has_context)
    assert (before != "None", after) == (has_context, [before, before])


@pytest.mark.gpu
@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_a_model_may_be_collected_during_a_capture(artifact, case, place):
    module, (x,) = case
    kept, dropped, graph = padc.load(artifact), padc.load(artifact), torch.cuda.CUDAGraph()
    given = torch.zeros_like(x.cuda())
    kept(given), dropped(x.to(place))
    session = weakref.ref(dropped._sessions[0])
    session().cycle = session()
    with torch.cuda.graph(graph):
        y = kept(given)
        del dropped
        gc.collect()
        assert session() is None
        y = y.clone()
    given.copy_(x)
    graph.replay()
    assert_matches(y, module, [x])


@pytest.mark.gpu
def test_a_graph_keeps_its_model_loaded_and_then_lets_it_go(artifact, case):
    module, (x,) = case
    model, graph, given = padc.load(artifact), torch.cuda.CUDAGraph(), x.cuda()
    model(given)
    session = weakref.ref(model._sessions[0])
    with torch.cuda.graph(graph):
        y = model(given)
    del model
    gc.collect()
    other, inputs = build(conv((4, 64, 20, 24), 64, 3, padding=1, then=torch.tanh))
    nn.init.normal_(other.layer.weight)
    other = padc.compile(other, inputs, "cuda")
    other(given)  # Its weights and code would take the freed memory.
    graph.replay()
    assert_matches(y, module, [x])
    del graph
    deadline = time.monotonic() + 10
    while session() and time.monotonic() < deadline:  # The driver tells from a thread of its own.
        graphs.forget_destroyed()
    assert session() is None


@pytest.mark.gpu
def test_a_dropped_model_gives_its_memory_back(artifact, case):
    def bytes_in_use():
        statistics = devices.cuda(0).allocator.statistics
        return statistics["device_bytes_allocated"] - statistics["device_bytes_freed"]

    gc.collect()
    model = padc.load(artifact)
    model(case[1][0].cuda())
    loaded = bytes_in_use()
    del model
    assert loaded - bytes_in_use() >= case[0].layer.weight.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("was_called_on_the_host", [False, True])
def test_a_first_call_in_a_capture_says_what_to_do(artifact, case, was_called_on_the_host):
    module, (x,) = case
    model, graph, given = padc.load(artifact), torch.cuda.CUDAGraph(), x.cuda()
    if was_called_on_the_host:
        model(x)
    with torch.cuda.graph(graph):
        doubled = given * 2
        with pytest.raises(padc.Error, match="call the model once before the capture"):
            model(given)
    graph.replay()
    assert torch.equal(doubled, given * 2)
    assert_matches(model(given), module, [x])


@pytest.mark.gpu
@pytest.mark.parametrize(("steps", "rows", "units"), [(30, 1, 400), (7, 37, 90), (4, 2, 1100)])
@torch.no_grad()
def test_a_recurrence_is_right_however_few_blocks_fit(steps, rows, units, tmp_path, monkeypatch):
    layer, x = nn.GRU(8, units), torch.randn(steps, rows, 8)
    padc.compile(layer, [x], "cuda").save(tmp_path / "gru.vmfb")
    for most in (None, 32, 7, 1):
        if most:
            monkeypatch.setattr(queue, "resident_blocks", lambda *_, most=most: most)
        model, graph, given = padc.load(tmp_path / "gru.vmfb"), torch.cuda.CUDAGraph(), x.cuda()
        results = [model(x), model(given)]
        with torch.cuda.graph(graph):
            results.append(model(given))
        graph.replay()
        for actual in results:
            torch.testing.assert_close(actual, layer(x), rtol=2e-4, atol=2e-4, check_device=False)
        (launch,) = [config for config in model._sessions[0].queue.configs if config.attributes]
        assert launch.grid[0] == most or not most
