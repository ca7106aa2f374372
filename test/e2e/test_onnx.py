"""The backend tests of the `onnx` package, and ONNX Runtime for what those leave out."""

import functools
import warnings

import numpy as np
import onnx
import pytest
from batches import TARGETS, kinds
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import padc
from padc.crosscheck import crosscheck
from padc.runtime.signature import leaves


@functools.cache
def node_tests():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    return [case for case in cases if len(case.model.graph.node) == 1]


def merged(models, path):
    """Save `models` side by side as one, which costs a single compile."""
    graphs = [onnx.compose.add_prefix_graph(m.graph, f"m{n}_") for n, m in enumerate(models)]
    nodes, inputs, outputs, weights = (
        [item for graph in graphs for item in getattr(graph, part)]
        for part in ("node", "input", "output", "initializer")
    )
    graph = helper.make_graph(nodes, "merged", inputs, outputs, weights)
    newest = max(models, key=lambda model: model.opset_import[0].version)
    options = {"ir_version": newest.ir_version, "opset_imports": newest.opset_import}
    onnx.save(helper.make_model(graph, **options), path)
    return path


def run_node_tests(op, target, path, constant_from=None):
    """Check every test of `op`. Its inputs from `constant_from` on become weights."""
    cases = [case for case in node_tests() if case.model.graph.node[0].op_type == op]
    assert len(cases) >= 4
    models, inputs = [], []
    for case in cases:
        ((given, _),) = case.data_sets
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        kept = given[:constant_from]
        for info, array in list(zip(model.graph.input, given))[len(kept) :]:
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), info.name))
        del model.graph.input[len(kept) :]
        models.append(model)
        inputs += kept
    compiled = padc.compile(merged(models, path / "merged.onnx"), inputs, target)
    results = iter(leaves(compiled(*inputs)))
    for case in cases:
        for expected in case.data_sets[0][1]:
            np.testing.assert_allclose(
                next(results), expected, case.rtol, case.atol, err_msg=case.name, strict=True
            )
    return kinds(compiled), len(cases)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("op", "kind"),
    [("Conv", "conv"), ("ConvTranspose", "conv"), ("AveragePool", "pool"), ("MaxPool", "pool")],
)
def test_backend_windows(op, kind, target, tmp_path):
    kernels, count = run_node_tests(op, target, tmp_path)
    assert kernels.count(kind) == count
    assert op == "MaxPool" or "iree" not in kernels  # IREE finds the indices of the maxima.


@pytest.mark.parametrize("target", TARGETS)
def test_backend_gru(target, tmp_path):
    kernels, count = run_node_tests("GRU", target, tmp_path)
    assert kernels.count("matmul") > count


@pytest.mark.parametrize("target", TARGETS)
def test_backend_pads_by_amounts_that_are_inputs(target, tmp_path):
    kernels, _ = run_node_tests("Pad", target, tmp_path)
    assert set(kernels) == {"iree"}


@pytest.mark.parametrize("target", TARGETS)
def test_backend_pads_by_constant_amounts(target, tmp_path):
    kernels, _ = run_node_tests("Pad", target, tmp_path, constant_from=1)
    assert set(kernels) == {"pad"}


def single(op, inputs, weights=(), results=1, **attributes):
    """A model of one node whose first axis is symbolic, and its inputs. None is left out."""
    operands = [*inputs, *weights]
    names = ["" if x is None else f"x{n}" for n, x in enumerate(operands)]
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [f"n{x.shape[0]}", *x.shape[1:]]
        )
        for name, x in zip(names, inputs)
    ]
    constants = [
        numpy_helper.from_array(x, name)
        for name, x in zip(names[len(inputs) :], weights)
        if x is not None
    ]
    outputs = [f"y{n}" for n in range(results)]
    node = helper.make_node(op, names, outputs, **attributes)
    graph = helper.make_graph([node], op, declared, [], constants)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 22)])
    model = onnx.shape_inference.infer_shapes(model)
    model.graph.output.extend(model.graph.value_info)
    return model, inputs


def check_with_onnx_runtime(cases, target, path):
    inputs = [x for _, given in cases for x in given]
    path = merged([model for model, _ in cases], path / "merged.onnx")
    compiled = padc.compile(path, inputs, target)
    verdict = crosscheck(compiled, path, inputs)
    assert (verdict.reference, verdict.wrong) == ("ONNX Runtime", 0), str(verdict)
    return kinds(compiled)


@pytest.fixture
def random():
    generator = np.random.default_rng(0)
    return lambda *shape: generator.standard_normal(shape, np.float32) / 2


@pytest.mark.parametrize("target", TARGETS)
def test_layers_with_symbolic_batches(target, random, tmp_path):
    x, pairs = [random(3, 4, 7, 6)], {"strides": [2, 3], "group": 2}
    layer, transposed = ([random(*shape, 3, 2), random(6)] for shape in ([6, 2], [4, 3]))
    pool = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 2, 1], "ceil_mode": 1}
    cases = [
        single("Conv", x, layer, pads=[2, 0, 1, 3], dilations=[2, 1], **pairs),
        single("Conv", x, layer, auto_pad="SAME_UPPER", **pairs),
        single("ConvTranspose", x, transposed, pads=[3, 0, 1, 1], output_padding=[1, 2], **pairs),
        single("ConvTranspose", x, transposed, auto_pad="SAME_LOWER", strides=[2, 2], group=2),
        single("AveragePool", x, count_include_pad=1, **pool),
        single("MaxPool", [(x[0] * 50).astype(np.int8)], **pool),
    ]
    assert sorted(check_with_onnx_runtime(cases, target, tmp_path)) == ["conv"] * 4 + ["pool"] * 2


@pytest.mark.parametrize("target", TARGETS)
def test_indices_wide_wraps_and_the_options_of_gru(target, random, tmp_path):
    ties = [random(2, 3, 5, 4).round()]
    weights = [random(2, 12, 5), random(2, 12, 4), random(2, 24)]
    weights += [np.array([3, 1], np.int32), random(2, 2, 4)]
    gru = {"results": 2, "hidden_size": 4, "direction": "bidirectional"}
    functions = ["Sigmoid", "Relu", "Sigmoid", "Tanh"]
    cases = [
        single("MaxPool", ties, results=2, kernel_shape=[2, 3], pads=[1, 1, 0, 2]),
        single("MaxPool", ties, results=2, kernel_shape=[2, 2], storage_order=1),
        single("Pad", [random(2, 3)], [np.array([0, 7, 0, 8])], mode="wrap"),
        single("GRU", [random(3, 2, 5)], weights, linear_before_reset=1, **gru),
        single("GRU", [random(3, 2, 5)], weights, clip=0.75, activations=functions, **gru),
    ]
    check_with_onnx_runtime(cases, target, tmp_path)


@pytest.mark.parametrize("target", TARGETS)
def test_a_gru_that_resets_last_is_a_loop(target, random, tmp_path):
    x, options = [random(4, 2, 5)], {"results": 2, "hidden_size": 3, "linear_before_reset": 1}
    one, two = ([random(n, 9, 5), random(n, 9, 3), random(n, 18)] for n in (1, 2))
    both = {"direction": "bidirectional", **options}
    functions = ["Sigmoid", "Relu", "Tanh", "Sigmoid"]
    cases = [
        single("GRU", x, one[:2], direction="reverse", **options),
        single("GRU", x, [*two, None, random(2, 2, 3)], clip=0.75, activations=functions, **both),
        single("GRU", [*x, *two], **both),
    ]
    assert check_with_onnx_runtime(cases, target, tmp_path).count("recurrence") == 5


@pytest.mark.slow
def test_a_loop_with_its_batch_first(random, tmp_path):
    """ONNX Runtime lacks this layout, so the reference is the other one."""
    x, state = random(4, 3, 5), random(2, 3, 6)
    weights = [random(2, 18, 5), random(2, 18, 6), random(2, 36), None]
    options = {"hidden_size": 6, "linear_before_reset": 1, "direction": "bidirectional"}
    inputs = [x, x.swapaxes(0, 1).copy()]
    models = [
        single("GRU", [inputs[n]], [*weights, state.swapaxes(0, n)], 2, layout=n, **options)[0]
        for n in (0, 1)
    ]
    y, last, *swapped = padc.compile(merged(models, tmp_path / "merged.onnx"), inputs)(*inputs)
    np.testing.assert_allclose(swapped[0], y.transpose(2, 0, 1, 3), 2e-4, 2e-4)
    np.testing.assert_allclose(swapped[1], last.swapaxes(0, 1), 2e-4, 2e-4)


def test_channels_that_do_not_match(random, tmp_path):
    model, inputs = single("Conv", [random(1, 5, 4, 4)], [random(6, 2, 3, 3)], group=2)
    with pytest.raises(padc.Error, match=r"\[1, 5, 4, 4\] with weights of \[6, 2, 3, 3\] in 2 gr"):
        padc.compile(merged([model], tmp_path / "bad.onnx"), inputs)
