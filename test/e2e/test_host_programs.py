"""A model whose work depends on its data runs as a host program, and not through IREE."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch
from onnx_graphs import parsed, saved

import padc
from padc.runtime.arena import LEAST_CHUNK, Arena
from padc.runtime.cpu.program_calls import ProgramCalls, new_chunk
from padc.runtime.host_program import HostProgram

# It has a loop that swaps two tensors, a branch, sizes from integers and from floats, and a fill.
GRAPH = """g (float[n,8] x, int64 trips, float limit) => (u, v, kept, ramp, same) {
    yes = Constant<value = bool {1}>()
    negated = Neg(x)
    u, w = Loop(trips, yes, x, negated) <body = b (int64 i, bool go, float[n,8] a, float[n,8] c)
        => (bool again, float[n,8] d, float[n,8] e) {
        again = Identity(go)
        d = Identity(c)
        mixed = Add(a, c)
        e = Cos(mixed)
    }>
    zero = Constant<value = float {0}>()
    is_positive = Greater(limit, zero)
    v = If(is_positive) <
        then_branch = t () => (float[n,8] y) { y = Mul(w, x) },
        else_branch = f () => (float[n,8] z) { z = Softmax(w) }>
    above = Greater(x, limit)
    kept = NonZero(above)
    step = Constant<value = float {0.3}>()
    ramp = Range(zero, limit, step)
    same = Identity(x)
}"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    path = saved(parsed(GRAPH)[0], tmp_path_factory.mktemp("program"))
    return padc.compile(path, threads=2), onnxruntime.InferenceSession(path)


def check(models, rows, trips, limit):
    ours, theirs = models
    x = np.random.default_rng(rows).standard_normal((rows, 8), np.float32)
    inputs = {"x": x, "trips": np.array(trips), "limit": np.array(limit, np.float32)}
    for y, right in zip(ours(**inputs), theirs.run(None, inputs), strict=True):
        np.testing.assert_allclose(y, right, rtol=2e-4, atol=2e-4, strict=True)
        assert not np.shares_memory(y, x)


def test_every_path_from_several_threads(models):
    cases = [(3, 0, 1.0), (1, 1, -1.0), (200_000, 3, 2.5), (70, 8, 99.0), (5000, 2, 0.0)] * 3
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda case: check(models, *case), cases))
    assert isinstance(models[0]._sessions[0].call_open, ProgramCalls)


@pytest.mark.gpu
def test_on_the_gpu_no_tensor_passes_through_the_host(tmp_path, monkeypatch):
    path = saved(parsed(GRAPH)[0], tmp_path)
    model = padc.compile(path, target="cuda")
    monkeypatch.delattr(padc.Model, "_call_with_arrays")

    def on_a_stream(**inputs):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = model(**{name: torch.from_numpy(x).cuda() for name, x in inputs.items()})
            assert all(y.is_cuda for y in results)
            return [y.cpu().numpy() for y in results]

    both = on_a_stream, onnxruntime.InferenceSession(path)
    for case in [(3, 0, 1.0), (1, 1, -1.0), (200_000, 3, 2.5), (70, 8, 99.0), (5000, 2, 0.0)]:
        check(both, *case)
    with pytest.raises(padc.Error, match="the model failed"):
        check(both, 3, 1, 1e17)
    check(both, 3, 1, 1.0)


def test_the_artifact_for_cuda_has_the_program(tmp_path):
    model = padc.compile(saved(parsed(GRAPH)[0], tmp_path), target="cuda")
    assert HostProgram.of(model._module.lookup_function("main"))


def test_a_long_loop_reuses_its_memory(models):
    alone = padc.Model(models[0]._module.stashed_flatbuffer_blob), models[1]
    check(alone, 4000, 500, 1.0)
    (interpreter,) = alone[0]._sessions[0].call_open.interpreters.idle
    assert [chunk.size for chunk in interpreter.arena.chunks] == [LEAST_CHUNK]


def test_a_size_that_no_memory_holds_is_an_error_and_the_next_call_works(models):
    with pytest.raises(padc.Error, match="the model failed"):
        check(models, 3, 1, 1e17)
    check(models, 3, 1, 1.0)


def test_no_allocation_overlaps_a_live_one():
    arena, live, rng = Arena(new_chunk), [], np.random.default_rng(0)
    for size in rng.choice([0, 1, 64, 1000, 1 << 20, 5 << 20], 500).tolist():
        live = [pair for pair in live if rng.random() < 0.9]
        start = arena.allocate(size, *sum(live, ()))
        assert start % 64 == 0 and any(a <= start <= b - size for a, b in arena.bounds)
        assert all(max(start, a) >= min(start + size, b) for a, b in live)
        live.append((start, start + size))


def test_floats_on_the_host(tmp_path):
    (tmp_path / "floats.mlir").write_text("""
    func.func @main(%x: tensor<?xf32>, %limit: tensor<f32>) -> tensor<?xf32> {
      %given = tensor.extract %limit[] : tensor<f32>
      %four = arith.constant 4.0 : f32
      %negated = arith.negf %given : f32
      %is_large = arith.cmpf ugt, %negated, %four : f32
      %least = arith.select %is_large, %four, %negated : f32
      %up = math.ceil %least : f32
      %count = arith.fptosi %up : f32 to i32
      %size = arith.index_cast %count : i32 to index
      %part = tensor.extract_slice %x[0] [%size] [1] : tensor<?xf32> to tensor<?xf32>
      %y = arith.addf %part, %part : tensor<?xf32>
      return %y : tensor<?xf32>
    }""")
    model, x = padc.compile(tmp_path / "floats.mlir"), np.arange(9, dtype=np.float32)
    for limit, count in ((-2.5, 3), (-1, 1), (-70, 4), (np.nan, 4)):
        np.testing.assert_array_equal(model(x, np.array(limit, np.float32)), 2 * x[:count])
    assert isinstance(model._sessions[0].call_open, ProgramCalls)
