"""A call on the GPU: a list of commands that is queued on torch's current stream."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
from layers import Call, assert_matches, build, conv

import padc
from padc.runtime import commands
from padc.runtime.cuda import queue
from padc.runtime.cuda.early_start import EarlyMemory
from padc.runtime.cuda.replay import Replay
from padc.runtime.session import code_files
from padc.runtime.signature import MAIN_INTO

SLOW_CYCLES = 200_000_000  # a tenth of a second

HOISTED = """
func.func @main(%x: tensor<64x64xf32>) -> tensor<64x64xf32> {
  %empty = tensor.empty() : tensor<64x64xf32>
  %table = arith.constant dense<"0x{table}"> : tensor<64x64xf32>
  %grown = linalg.matmul ins(%table, %table : tensor<64x64xf32>, tensor<64x64xf32>)
      outs(%table : tensor<64x64xf32>) -> tensor<64x64xf32>
  %y = arith.addf %x, %grown : tensor<64x64xf32>
  return %y : tensor<64x64xf32>
}
"""


def mixed():
    """A model with every kind of command, and kernels of both compilers."""

    def forward(x, z):
        y = x @ x
        return torch.cat([y, y.cumsum(1), torch.full_like(y, 2.5)]), z.sort()[0], z

    return Call(forward), [torch.randn(64, 64) / 8, torch.randn(30, 50)]


def layer():
    module, inputs = build(conv((4, 64, 20, 24), 64, 3, padding=1))
    return padc.compile(module, inputs, "cuda"), module, inputs


def test_the_commands_of_a_call_are_listed():
    model = padc.compile(*mixed(), "cuda")
    reflection = model._module.lookup_function(MAIN_INTO).reflection
    listed = commands.from_json(reflection[commands.COMMANDS])
    launched = [command.kernel for command in listed if isinstance(command, commands.Launch)]
    assert sorted(launched) == sorted(kernel.name for kernel in model.kernels)
    assert {type(command) for command in listed} == set(commands.KINDS.values())


@pytest.mark.gpu
def test_every_kind_of_command():
    module, inputs = mixed()
    actual = padc.compile(module, inputs, "cuda")(*(x.cuda() for x in inputs))
    torch.testing.assert_close(actual, module(*inputs), rtol=2e-4, atol=2e-4, check_device=False)


@pytest.mark.gpu
def test_a_constant_that_is_computed_at_load(tmp_path):
    table, x = torch.randn(2, 64, 64) / 8
    path = tmp_path / "hoisted.mlir"
    path.write_text(HOISTED.replace("{table}", table.numpy().tobytes().hex()))
    actual = padc.compile(path, target="cuda")(x.cuda()).cpu()
    torch.testing.assert_close(actual, x + table + table @ table, rtol=2e-4, atol=2e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_call_follows_its_producer_and_precedes_its_consumer(own_stream):
    model, module, (x,) = layer()
    source = x.cuda()
    given = torch.zeros_like(source)
    model(given).clone()
    torch.cuda.synchronize()
    stream = torch.cuda.Stream() if own_stream else torch.cuda.current_stream()
    with torch.cuda.stream(stream):
        model(given).clone()  # fills the stream's cache, since a fresh allocation may wait
        torch.cuda._sleep(SLOW_CYCLES)
        given.copy_(source)
        consumed = model(given).clone()
        given.zero_()
        assert not stream.query()  # the call did not wait
    stream.synchronize()
    assert_matches(consumed, module, [x])


@pytest.mark.gpu
def test_a_call_copies_nothing():
    model, _, (x,) = layer()
    x = x.cuda()
    model(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        torch.cuda._sleep(SLOW_CYCLES)
        model(x)
        torch.cuda._sleep(SLOW_CYCLES)
        torch.cuda.synchronize()
    on_gpu = [e.name for e in profiler.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    assert [name for name in on_gpu if "spin" not in name] == [model.kernels[0].name]


@pytest.mark.gpu
def test_a_call_can_be_captured_in_a_graph():
    model, module, (x,) = layer()
    given, graph = torch.zeros_like(x.cuda()), torch.cuda.CUDAGraph()
    model(given)
    with torch.cuda.graph(graph):
        y = model(given)
    given.copy_(x)
    graph.replay()
    assert_matches(y, module, [x])


@pytest.mark.gpu
def test_threads_on_streams_of_their_own():
    module, (x, z) = mixed()
    model = padc.compile(module, [x, z], "cuda")

    def work(scale):
        with torch.cuda.stream(torch.cuda.Stream()):
            inputs = (x * scale).cuda(), z.cuda()
            return torch.stack([model(*inputs)[0] for _ in range(200)]).cpu()

    with ThreadPoolExecutor(4) as pool:
        for scale, results in enumerate(pool.map(work, range(4))):
            right = module(x * scale, z)[0].expand_as(results)
            torch.testing.assert_close(results, right, rtol=2e-4, atol=2e-4)


@pytest.mark.gpu
def test_a_model_may_be_dropped_before_its_call_has_run():
    model, module, (x,) = layer()
    given = x.cuda()
    model(given)
    torch.cuda._sleep(SLOW_CYCLES)
    y = model(given)
    del model
    gc.collect()
    assert_matches(y, module, [x])


def chain():
    """Enough kernels for a graph, of which each reuses the memory of those before."""
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(64, 64, 3, padding=1) for _ in range(7)]
    module = torch.nn.Sequential(*layers).half().to(memory_format=torch.channels_last)
    x = torch.randn(2, 64, 20, 24).half().to(memory_format=torch.channels_last)
    return padc.compile(module, [x], "cuda"), x


def test_kernels_that_may_overlap_keep_their_descriptors_apart():
    model, _ = chain()
    ptx = b"".join(queue.ptx_modules(code_files(model._module))).decode()
    listed = model._module.lookup_function(MAIN_INTO).reflection[commands.COMMANDS]
    memory = EarlyMemory(ptx)
    end = memory.added_to(1000)
    places = [launch.places[-1] for launch in memory.assign(commands.from_json(listed), (2, end))]
    assert all(buffer == 2 and offset >= 1000 for buffer, offset in places)
    needed = max(memory.sizes.values())
    assert all(abs(first[1] - second[1]) >= needed for first, second in pairwise(places))
    assert max(offset for _, offset in places) + needed <= end


@pytest.mark.gpu
def test_a_graph_follows_its_inputs_results_and_stream():
    model, x = chain()
    inputs = [(x * n).cuda() for n in range(1, 5)]
    # The first call of a loaded model launches its kernels one by one.
    expected = [pickle.loads(pickle.dumps(model))(given).cpu() for given in inputs]
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(SLOW_CYCLES)  # Calls are changed while earlier ones are queued.
            results = [model(given) for given in inputs * 10]
            assert all(map(torch.equal, (y.cpu() for y in results), expected * 10))
    assert not torch.equal(*expected[:2])
    steps = [s for each in model._session(0).queue.placements.values() for s in each or ()]
    assert any(isinstance(step, Replay) for step in steps)
