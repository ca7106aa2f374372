"""Small programs, each of which stands for a kind, against eager torch over several calls."""

import copy
import subprocess
import sys
from pathlib import Path

import iree.runtime
import numpy as np
import pytest
import torch
from batches import TARGETS, layout
from faults import CASES, call
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import padc
from padc.frontends.program import UnvouchedOpWarning
from padc.support.check import TOLERANCES

BIN = Path(sys.executable).parent
on_each_target = pytest.mark.parametrize("target", TARGETS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def close(actual, expected):
    tolerance = TOLERANCES.get(str(expected.dtype).removeprefix("torch."), 0)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def check(module, inputs, target, compile=padc.compile):
    """The results, their strides, the inputs and the weights are eager's after each call."""
    vars(module).update({n: x.to(target) for n, x in vars(module).items() if torch.is_tensor(x)})
    module, reference = module.to(target), copy.deepcopy(module).to(target)
    ours, theirs = ([x.to(target, copy=True) for x in inputs] for _ in range(2))
    compiled = compile(module, ours, target)
    for _ in range(3):
        with torch.no_grad():
            pairs = zip(tree_leaves(compiled(*ours)), tree_leaves(reference(*theirs)), strict=True)
        for actual, expected in pairs:
            close(actual, expected)
            is_dense = torch._prims_common.is_non_overlapping_and_dense_or_false(expected)
            assert not is_dense or layout(actual) == layout(expected)
        torch.testing.assert_close(ours, theirs, equal_nan=True)
        torch.testing.assert_close(list(module.parameters()), list(reference.parameters()))
    return compiled


@on_each_target
@pytest.mark.parametrize("name", CASES)
def test_a_program_gives_what_eager_torch_does(name, target):
    check(*CASES[name](), target)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:padc leaves")
@on_each_target
@pytest.mark.parametrize("name", CASES)
def test_so_it_does_under_torch_compile(name, target):
    torch.compiler.reset()
    check(*CASES[name](), target, lambda module, *_: torch.compile(module, backend="padc"))


@on_each_target
def test_a_sum_stays_accurate_at_any_length(target):
    """Equal terms are the worst case: each addition rounds the same way."""

    def sums(x):
        image = x[: 2 * 499**2].view(2, 1, 499, 499)
        options = [1], [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [False, True, True]
        gradients = torch.ops.aten.convolution_backward(
            image, image, x[:1].view(1, 1, 1, 1), *options
        )
        pooled = F.adaptive_avg_pool1d(x[None], 1), F.avg_pool1d(x[None], 999_983)
        return x[:60_000].sum(), x @ x, x.cumsum(0)[-1], x.norm(), *pooled, *gradients[1:]

    x = torch.full((1_000_003,), 0.1)
    module, inputs = call(sums, x.to(target))
    for actual, exact in zip(padc.compile(module, inputs, target)(*inputs), sums(x.double())):
        close(actual.cpu(), exact.float())


@on_each_target
def test_an_update_with_a_bad_index_is_dropped(target):
    def scatters(x, i):
        return x.index_put((i,), x[:4] + 1), x.index_add(0, i, x[:4]), x.scatter(0, i[:, None], 9.0)

    x, bad = torch.randn(5, 3), torch.tensor([1, 5, 2**40, -(2**40)])
    module, inputs = call(scatters, x.to(target), bad.to(target))
    expected = [x.clone() for _ in range(3)]
    expected[0][1], expected[1][1], expected[2][1, 0] = x[0] + 1, x[1] + x[0], 9
    close(torch.stack(padc.compile(module, inputs, target)(*inputs)).cpu(), torch.stack(expected))


@on_each_target
def test_sizes_may_depend_on_the_data(target):
    def select(x):
        kept = x[x[:, 0] > 0]
        return kept * 2, kept.sum(0), torch.cat([kept, x])[1:], (x > 1).nonzero()

    module, inputs = call(select, torch.randn(9, 4, device=target))
    compiled = padc.compile(module, inputs, target)
    for x in (inputs[0], -inputs[0], -inputs[0].abs()):
        torch.testing.assert_close(compiled(x), select(x))


@pytest.mark.parametrize(
    "draw", [torch.randn_like, torch.bernoulli, lambda x: F.dropout(x, 0.5, training=True)]
)
def test_a_random_op_is_refused(draw):
    with pytest.raises(padc.Error, match="cannot compile aten.*: it draws random numbers"):
        padc.compile(*call(draw, torch.rand(4)))


def test_a_model_with_no_inputs_gives_tensors():
    close(padc.compile(*call(lambda: torch.eye(3)))(), torch.eye(3))


def test_a_refusal_names_the_op_and_its_line_and_prints_nothing(capfd):
    class Model(torch.nn.Module):
        def forward(self, x):
            return torch.linalg.eigvalsh(x)

    line = Model.forward.__code__.co_firstlineno + 1
    with pytest.raises(
        padc.Error, match=rf"test_faults.py:{line}: cannot compile aten.linalg_eigvalsh"
    ):
        padc.compile(Model(), [torch.eye(3)])
    assert capfd.readouterr() == ("", "")


def test_an_op_that_only_iree_lowers_compiles_with_a_warning():
    def trilinear(a, w, b):
        return torch._trilinear(a, w, b, [1, 3], [0], [1, 2], [2, 3])

    module, inputs = call(trilinear, torch.randn(2, 3), torch.randn(5, 3, 4), torch.randn(2, 4))
    with pytest.warns(UnvouchedOpWarning, match="no tested lowering of aten._trilinear"):
        close(padc.compile(module, inputs)(*inputs), module(*inputs))


INDEXED = """
func.func @main(%x: tensor<4x3xf32>, %i: tensor<2x1xi32>) -> (tensor<4x3xf32>, tensor<2x3xf32>) {
  %rows = tensor.empty() : tensor<2x3xf32>
  %read = iree_linalg_ext.gather dimension_map = [0]
    ins(%x, %i : tensor<4x3xf32>, tensor<2x1xi32>) outs(%rows : tensor<2x3xf32>) -> tensor<2x3xf32>
  %zeros = arith.constant dense<0.0> : tensor<4x3xf32>
  %written = iree_linalg_ext.scatter dimension_map = [0] unique_indices(false)
    ins(%read, %i : tensor<2x3xf32>, tensor<2x1xi32>) outs(%zeros : tensor<4x3xf32>) {
  ^bb0(%new: f32, %old: f32):
    iree_linalg_ext.yield %new : f32
  } -> tensor<4x3xf32>
  return %written, %read : tensor<4x3xf32>, tensor<2x3xf32>
}
"""


@pytest.mark.slow
def test_indices_are_bounded_in_mlir_and_in_the_plugin(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # The plugin keeps its scripts there.
    x, indices = np.arange(12, dtype="f4").reshape(4, 3), np.int32([[1], [2**30]])
    (path := tmp_path / "indexed.mlir").write_text(INDEXED)
    flags = subprocess.check_output([BIN / "padc-compile", "--iree-flags"], text=True).split()
    plugged = subprocess.check_output([BIN / "iree-compile", *flags, path])
    by_plugin = iree.runtime.load_vm_flatbuffer(plugged, driver="local-sync").main
    for compiled in (padc.compile(path), by_plugin):
        written, read = map(np.asarray, compiled(x, indices))
        assert written.tolist() == [[0, 0, 0], [3, 4, 5], [0, 0, 0], [0, 0, 0]]
        assert read.tolist() == x[[1, 3]].tolist()


def test_a_batch_of_one_from_a_view_has_the_layout_that_eager_torch_gives_it():
    def as_image(tokens):
        return F.interpolate(tokens.transpose(1, 2).reshape(1, -1, 4, 4), scale_factor=2.0)

    check(*call(as_image, torch.randn(1, 16, 8)), "cpu")
