"""Recurrent layers as one kernel each, against eager torch."""

import copy
import random
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch
from batches import TARGETS, kinds
from torch import nn
from torch.utils._pytree import tree_map

import padc
from padc import api, targets
from padc.benchmarks.workloads import MODELS, build
from padc.passes.support import edit
from padc.support.check import TOLERANCES


class Side(nn.Module):
    """Layers side by side, which costs a single compile."""

    def __init__(self, *cases):
        super().__init__()
        self.layers = nn.ModuleList(layer for layer, _ in cases)
        self.counts = [len(inputs) for _, inputs in cases]
        self.inputs = [x for _, inputs in cases for x in inputs]

    def forward(self, *inputs):
        rest = iter(inputs)
        return [f(*(next(rest) for _ in range(n))) for f, n in zip(self.layers, self.counts)]


class Picked(nn.Module):
    def __init__(self, layer, pick):
        super().__init__()
        self.layer, self.pick = layer, pick

    def forward(self, *inputs):
        return self.pick(self.layer, *inputs)


def case(steps, rows, units, kind=nn.GRU, state=True, dtype=torch.float32, **options):
    torch.manual_seed(units)
    layer = kind(5, units, dtype=dtype, **options).eval()
    x = torch.randn((rows, steps, 5) if layer.batch_first else (steps, rows, 5), dtype=dtype)
    shape = layer.num_layers * (1 + layer.bidirectional), rows, units
    initial = [torch.randn(shape, dtype=dtype) for _ in range(state * (1 + (kind is nn.LSTM)))]
    if len(initial) == 2:
        return Picked(layer, lambda f, x, *states: f(x, states)), [x, *initial]
    return layer, [x, *initial]


def assert_matches(compiled, module, inputs):
    wide = copy.deepcopy(module).double()
    with torch.no_grad():
        expected = tree_map(lambda y: y.to(inputs[0].dtype), wide(*(x.double() for x in inputs)))
    tolerance = TOLERANCES[str(inputs[0].dtype).removeprefix("torch.")]
    torch.testing.assert_close(
        compiled(*inputs), expected, rtol=tolerance, atol=tolerance, equal_nan=True
    )


def check(target, *cases):
    """How many recurrences the cases take."""
    module = Side(*cases)
    compiled = padc.compile(module, module.inputs, target)
    assert_matches(compiled, module, module.inputs)
    return kinds(compiled).count("recurrence")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_sizes(kind, target):
    sizes = (2, 1, 1), (4, 1, 17), (2, 5, 13), (3, 37, 100)
    assert check(target, *(case(*size, kind) for size in sizes)) == len(sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_sizes_that_fill_a_gpu(kind):
    sizes = (1000, 1, 400), (9, 64, 400), (5, 3, 1024), (4, 2, 1100), (3, 1, 4200), (3, 2000, 20)
    assert check("cuda", *(case(*size, kind) for size in sizes)) == len(sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_many_rows_of_narrow_floats_go_to_the_tensor_cores(dtype, tmp_path):
    sizes = (9, 64, 512, nn.LSTM), (3, 75, 408, nn.GRU), (3, 50, 1000, nn.RNN)
    for size in sizes:
        layer, inputs = case(*size, dtype=dtype)
        assert_matches(padc.compile(layer, inputs, "cuda", dump_to=tmp_path), layer, inputs)
        (tiled,) = tmp_path.glob("*choose-tiles*")
        assert 'product = "warp_mma"' in tiled.read_text()


@pytest.mark.gpu
def test_weights_that_are_on_the_gpu():
    cases = [case(3, 2, 9), case(1, 2, 9), case(2, 2, 9, nn.LSTM, state=False)]
    assert check("cuda", *((f.cuda(), [x.cuda() for x in xs]) for f, xs in cases)) == 3


@pytest.mark.parametrize("target", TARGETS)
def test_options(target):
    stacked = case(4, 3, 7, num_layers=2, bidirectional=True, batch_first=True)
    plain = [case(5, 2, 9, nn.RNN, state=False, nonlinearity=name) for name in ("tanh", "relu")]
    assert check(target, stacked, case(3, 2, 6, state=False, bias=False), *plain) == 7


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("kind", "axes"), [(nn.GRU, [0]), pytest.param(nn.LSTM, [0, 1], marks=pytest.mark.slow)]
)
def test_open_sizes_run_in_static_pieces(kind, axes, target):
    layer, inputs = case(20, 2, 16, kind, state=False, bidirectional=kind is nn.LSTM)
    sizes = {0: dict.fromkeys(axes, torch.export.Dim.DYNAMIC)}
    compiled = padc.compile(layer, inputs, target, dynamic_shapes=sizes)
    assert "recurrence" in kinds(compiled)
    for steps, rows in [(1, 1), (7, 8), (8, 3), (64, 2), (149, 19)]:
        x = torch.randn(steps, rows if 1 in axes else 2, 5)
        assert_matches(lambda x: tree_map(torch.Tensor.cpu, compiled(x.to(target))), layer, [x])


@pytest.mark.parametrize("target", TARGETS)
def test_the_options_of_an_lstm(target):
    stacked = case(4, 3, 7, nn.LSTM, num_layers=2, bidirectional=True, batch_first=True)
    bare = case(700, 2, 6, nn.LSTM, state=False, bias=False)
    layer, inputs = case(3, 2, 5, nn.LSTM)
    only_memory = Picked(layer, lambda f, *x: f(*x)[1][1]), inputs
    projected = case(3, 2, 6, nn.LSTM, state=False, proj_size=4)
    assert check(target, stacked, bare, only_memory) == 6
    check(target, projected)


def test_last_states_that_torch_traces_with_an_axis_too_many(monkeypatch):
    """As torch 2.11 does, where the batch is not one."""
    right = torch._decomp.decompositions.one_layer_lstm

    def wrong(*arguments, **options):
        states, lasts = right(*arguments, **options)
        return states, tuple(last.unsqueeze(0) for last in lasts)

    monkeypatch.setattr(torch._decomp.decompositions, "one_layer_lstm", wrong)
    check("cpu", case(3, 2, 6, nn.LSTM, state=False, proj_size=4))


@pytest.mark.parametrize("target", TARGETS)
def test_an_lstm_is_a_product_and_a_loop(target):
    layer, inputs = case(100, 1, 32, nn.LSTM, state=False)
    compiled = padc.compile(layer, inputs, target)
    assert_matches(compiled, layer, inputs)
    assert kinds(compiled) == ["matmul", "recurrence"] and len(compiled.kernels) == 2


@pytest.mark.parametrize("target", TARGETS)
def test_unused_results_and_weights_that_are_inputs(target):
    layer, inputs = case(4, 2, 11)
    names, weights = zip(*((name, w.detach()) for name, w in layer.named_parameters()))

    def given(layer, x, state, *weights):
        return torch.func.functional_call(layer, dict(zip(names, weights)), (x, state))

    cases = [(Picked(layer, lambda f, *x, n=n: f(*x)[n]), inputs) for n in (0, 1)]
    assert check(target, *cases, (Picked(layer, given), [*inputs, *weights])) == 3


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.slow), torch.float64]
)
def test_types(dtype, target):
    on_host = (target, dtype) == ("cuda", torch.float64)
    cases = [case(5, 3, 21, kind, dtype=dtype) for kind in (nn.GRU, nn.LSTM)]
    assert check(target, *cases) == (0 if on_host else 2)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_a_nan_stays_in_its_row_and_large_values_saturate(kind, target):
    layer, (x, *states) = case(4, 5, 19, kind)
    x[2, 4, 0], x[1, 0, 1], x[1, 1, 2], x[0, 2, 3] = torch.nan, 1e4, -1e30, torch.inf
    assert check(target, (layer, [x, *states])) == 1


@pytest.mark.parametrize("target", TARGETS)
def test_a_single_step_is_one_kernel_with_both_products(target, monkeypatch):
    usual = targets.get(target)
    fusing = replace(usual, recurrences=replace(usual.recurrences, step_rows=3))
    monkeypatch.setattr(f"padc.targets.{target}.TARGET", fusing)
    cell = nn.GRUCell(5, 7), [torch.randn(3, 5), torch.randn(3, 7)]
    assert check(target, case(1, 1, 230), case(1, 3, 9), cell, case(1, 4, 9)) == 3


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_any_number_of_threads_gives_the_same_bits(kind, tmp_path):
    layer, inputs = case(12, 1, 330, kind)
    alone = padc.compile(layer, inputs, threads=1)
    assert_matches(alone, layer, inputs)
    alone.save(tmp_path / "layer.vmfb")
    for threads in (2, 5):
        shared = padc.load(tmp_path / "layer.vmfb", threads=threads)
        for _ in range(4):  # Each call has other inputs, so what the last one left would show.
            inputs = [torch.randn_like(x) for x in inputs]
            torch.testing.assert_close(shared(*inputs), alone(*inputs), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", range(4))
def test_random_sizes(seed, target):
    pick = random.Random(seed).choice
    cases = [
        case(
            pick([2, 3, 8]),
            pick([1, 1, 2, 3, 4, 7, 33, 70]),
            pick(range(1, 260)),
            pick([nn.GRU, nn.LSTM, nn.RNN]),
            **{
                name: pick([False, True])
                for name in ("state", "bias", "batch_first", "bidirectional")
            },
        )
        for _ in range(5)
    ]
    assert check(target, *cases) >= len(cases)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_the_loop_runs_on_the_host_without_a_kernel_for_it(kind):
    layer, inputs = case(3, 2, 5, kind)
    assert_matches(api.compile_stock(layer, inputs), layer, inputs)
    assert check("snitch", (layer, inputs)) == 0


LOOP = """
!m = tensor<3x5xf32>
func.func @main(%a: !m, %b: !m, %w: tensor<5x5xf32>, %x: tensor<5x9x4xf32>) -> (!m, !m) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c7 = arith.constant 7 : index
  %steps = arith.constant STEPS : index
  %zero = arith.constant 0.0 : f32
  %none = tensor.empty() : !m
  %zeros = linalg.fill ins(%zero : f32) outs(%none : !m) -> !m
  %room = tensor.empty() : tensor<9x4x5xf32>
  %turned = linalg.transpose ins(%x : tensor<5x9x4xf32>) outs(%room : tensor<9x4x5xf32>)
    permutation = [1, 2, 0]
  %y:2 = scf.for %i = %c0 to %steps step %c1 iter_args(%old = %a, %state = %b) -> (!m, !m) {
    %t = arith.subi %c7, %i : index
    %now = tensor.extract_slice %turned[%t, 1, 0] [1, 3, 5] [1, 1, 1] : tensor<9x4x5xf32> to !m
    %s = linalg.matmul ins(%state, %w : !m, tensor<5x5xf32>) outs(%zeros : !m) -> !m
    %scaled = linalg.elementwise <mul> ins(%old, %now : !m, !m) outs(%none : !m) -> !m
    %sum = linalg.elementwise <add> ins(%s, %scaled : !m, !m) outs(%none : !m) -> !m
    %new = linalg.elementwise <tanh> ins(%sum : !m) outs(%none : !m) -> !m
    scf.yield %state, %new : !m, !m
  }
  return %y#0, %y#1 : !m, !m
}
"""


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("steps", [1, 4])
def test_a_loop_with_no_sequence_that_reads_part_of_a_transpose_backwards(steps, target, tmp_path):
    path = tmp_path / "loop.mlir"
    path.write_text(LOOP.replace("STEPS", str(steps)))
    old, state, w, x = inputs = [torch.randn(n) for n in ((3, 5), (3, 5), (5, 5), (5, 9, 4))]
    for step in range(steps):
        old, state = state, torch.tanh(state @ w + old * x[:, 7 - step, 1:].T)
    compiled = padc.compile(path, target=target)
    assert "recurrence" in kinds(compiled)
    torch.testing.assert_close(list(compiled(*inputs)), [old, state], rtol=2e-4, atol=2e-4)


def test_the_program_does_not_grow_with_the_frames():
    programs = [api.lower(*case(steps, 1, 24)) for steps in (100, 1000)]
    short, long = (len(edit.find(program.module.operation, object)) for program in programs)
    assert long < 1.5 * short


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["nsnet2_frame", "nsnet2_second", "nsnet2_64_streams"])
def test_nsnet2_again_and_again(name):
    module, inputs = build(MODELS[name], "cpu")
    compiled = padc.compile(module, inputs, "cuda")
    for _ in range(5):
        assert_matches(compiled, module, [torch.randn_like(x) for x in inputs])


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")
def test_cuda_keeps_the_weights_in_registers(tmp_path):
    module = Side(case(9, 1, 400), case(1, 1, 400))
    compiled = padc.compile(module, module.inputs, "cuda", dump_to=tmp_path)
    assert sorted(kinds(compiled)) == ["matmul", "recurrence", "recurrence"]
    (path,) = tmp_path.glob("*.ptx")
    command = ["ptxas", "-arch=sm_90a", "-v", path, "-o", tmp_path / "kernels.cubin"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert report.count(" 0 bytes stack frame, 0 bytes spill stores") == 3
    assert all(f"{way}.relaxed.gpu.global.b64" in path.read_text() for way in ("ld", "st"))
