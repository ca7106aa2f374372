"""ONNX files as exporters really write them, and those that padc must refuse."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from batches import TARGETS
from faults import ONNX_CASES
from iree.compiler import ir
from iree.compiler.extras import onnx_importer
from onnx_graphs import (
    assert_matches,
    by_onnx_runtime,
    check,
    compile_vouched,
    merged,
    normal,
    parsed,
    saved,
    single,
)

import padc
from padc import api
from padc.frontends.program import UnvouchedOpWarning


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ONNX_CASES)
def test_corner(name, target, tmp_path):
    torch.manual_seed(0)
    model, inputs = ONNX_CASES[name]()
    path = saved(model, tmp_path)
    assert_matches(compile_vouched(path, inputs, target), path, inputs)


def test_an_untidy_file(tmp_path):
    """Its nodes are unsorted and name their domain, its shapes are stale, and its weights apart."""
    text = """g (float[2,3] x, float[3] other) => (float[7,7] y) <float[9] doubled> {
        y = local.Scaled<factor=3.0>(shifted)
        shifted = ai.onnx.Add(doubled, w)
        unused = RandomNormalLike(x)
        doubled = local.Scaled(difference)
        difference = Sub(x, other)
    }
    <domain: "local", opset_import: ["": 21]>
    Scaled<factor: float = 2.0>(a) => (b) {
        k = Constant<value_float: float = @factor>()
        b = Mul(a, k)
    }"""
    (model, _), w = parsed(text), normal(2, 3)
    model.opset_import[0].domain = "ai.onnx"
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    x, other = normal(2, 3), normal(3)
    compiled = padc.compile(tmp_path / "model.onnx", kwargs={"other": other, "x": x})
    np.testing.assert_allclose(compiled(other=other, x=x), ((x - other) * 2 + w) * 3, 1e-5, 1e-5)


def test_a_sequence_as_a_result_is_a_list(tmp_path):
    model, inputs = single("SplitToSequence", [normal(2, 3)], keepdims=0)
    rows = padc.compile(saved(model, tmp_path))(*inputs)
    assert isinstance(rows, list)
    np.testing.assert_array_equal(rows, inputs[0])


def test_an_op_that_only_iree_lowers_compiles_with_a_warning(tmp_path):
    text = """g (int32[6] x) => (y) {
        sizes = Abs(x)
        [counter] counts = TfIdfVectorizer<mode="TF", min_gram_length=1, max_gram_length=1,
            max_skip_count=0, ngram_counts=[0], ngram_indexes=[0,1], pool_int64s=[2,3]>(sizes)
        y = Neg(counts)
    }"""
    model, inputs = parsed(text, np.int32([2, -3, 3, 5, -2, 2]))
    with pytest.warns(UnvouchedOpWarning, match="TfIdfVectorizer node 'counter'") as caught:
        compiled = padc.compile(path := saved(model, tmp_path))
    assert len(caught) == 1
    assert_matches(compiled, path, inputs)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[noise] y = RandomNormalLike<dtype=7>(x)", "RandomNormalLike node 'noise': .*a float"),
        (
            "n = Constant<value_int=2>() y = Loop(n, ) <body = b (int64 i, bool c) => (bool d, z) "
            "{ d = Identity(c) z = Bernoulli(x) }>",
            "Bernoulli node 'z': .*no random numbers in a subgraph",
        ),
        ("t = Constant<value=bool{1}>() y = Dropout(x, , t)", "Dropout node 'y': .*training"),
        ("[pick] y = Multinomial(x)", "Multinomial node 'pick': padc has no lowering"),
        ("y = Nonsense(x)", "Nonsense node 'y': padc has no lowering"),
        ("y = com.microsoft.Inverse(x)", "com.microsoft.Inverse node 'y': padc has no lowering"),
        ("y = local.Relu(x)", "local.Relu node 'y': padc has no lowering"),
        ("y = Relu<slope=2.0>(x)", "Relu node 'y': .*'slope'"),
        ("y = MaxPool<kernel_shape=[2], skew=1>(x)", "MaxPool node 'y': .*attribute skew"),
        ("y = Cast<to=8>(x)", "Cast node 'y': .*no strings"),
        ("y = MatMul(x, x)", r"MatMul node 'y': it cannot multiply float32\[1, 2, 3\]"),
        ("y = Softmax<axis=3>(x)", "Softmax node 'y': .* has no axis 3"),
        ("y = DepthToSpace<blocksize=2>(x)", "DepthToSpace node 'y': .* do not fit the op"),
        (
            "i = Constant<value_int=5>() y = Gather(x, i)",
            "Gather node 'y': index 5 is out of range",
        ),
        ("y = Add(x, z)", "Add node 'y': nothing defines 'z'"),
        ("y = Neg(z) z = Neg(y)", "cycle through"),
    ],
)
def test_a_refusal_names_the_node(body, message, tmp_path, capfd):
    model, _ = parsed(f"g (float[1,2,3] x) => (y) {{ {body} }}")
    with pytest.raises(padc.Error, match=message):
        api.lower(saved(model, tmp_path), until="input")
    assert capfd.readouterr() == ("", "")


def test_a_size_that_is_wrong_as_the_model_runs_names_the_node(tmp_path):
    text = "g (float[6] x, int64[2] shape) => (y) { [fold] y = Reshape(x, shape) }"
    x = normal(6)
    compiled = check([parsed(text, x, np.array([-1, 2]))], "cpu", tmp_path)
    with pytest.raises(padc.Error, match="Reshape node 'm0_fold'"):
        compiled(x, np.array([4, 2]))


def test_a_branch_for_other_sizes_fails_only_if_it_is_taken(tmp_path):
    text = """g (float[6] x, bool flag) => (y) {
        y = If(flag) <
            then_branch = a () => (u) { s = Constant<value_ints=[2, 4]>() u = Reshape(x, s) },
            else_branch = b () => (v) { v = Neg(x) }>
    }"""
    x, compiled = normal(6), padc.compile(saved(parsed(text)[0], tmp_path))
    np.testing.assert_array_equal(compiled(x, False), -x)
    with pytest.raises(padc.Error, match="If node 'y'.* Reshape node 'u': it cannot reshape"):
        compiled(x, True)


def test_onnx_ops_in_an_mlir_file_have_the_same_lowerings(tmp_path):
    """IREE's own are wrong for these. It still lowers the `If`, whose branches are regions."""
    lstm = [normal(1, 8, 3), normal(1, 8, 2), None, np.int32([3, 1]), None, None, normal(1, 6)]
    text = """g (uint8[2,3] x, bool flag) => (uint8[2,3] y) {
        mask = Constant<value=bool[3]{1,0,1}>()
        three = Constant<value=uint8{3}>()
        kept = Where(mask, x, three)
        y = If(flag) <
            then_branch = a () => (uint8[2,3] u) { u = Div(kept, three) },
            else_branch = b () => (uint8[2,3] v) { v = Identity(x) }>
    }"""
    cases = [
        single("GridSample", [normal(1, 2, 3, 4), normal(1, 2, 2, 2) * 3]),
        single("LSTM", [normal(3, 2, 3)], lstm, results=2, hidden_size=2),
        parsed(text, np.uint8([[200, 7, 255], [9, 8, 130]]), np.array(True)),
    ]
    model = onnx.shape_inference.infer_shapes(merged([model for model, _ in cases]))
    with ir.Context(), ir.Location.unknown():
        module = ir.Module.create()
        graph = onnx_importer.ModelInfo(model).main_graph
        onnx_importer.NodeImporter.define_function(graph, module.operation).import_all()
    (tmp_path / "model.mlir").write_text(str(module))
    with pytest.warns(UnvouchedOpWarning, match="lowering of If"):
        compiled = padc.compile(tmp_path / "model.mlir")
    inputs = [x for _, given in cases for x in given]
    signless = [x.view(value.dtype) for x, value in zip(inputs, compiled.signature.inputs)]
    expected = by_onnx_runtime(saved(model, tmp_path), inputs)
    for mine, right in zip(compiled(*signless), expected, strict=True):
        np.testing.assert_allclose(mine.view(right.dtype), right, 2e-4, 2e-4)


def test_the_importer_needs_no_torch():
    script = "import sys, padc.frontends.onnx.source; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
