"""ONNX's windows, pads and recurrent layers: their numbers, and the kernels that they get."""

import functools
import warnings

import numpy as np
import onnx
import pytest
from batches import TARGETS, kinds
from onnx import numpy_helper
from onnx.backend.test.case import node as backend_tests
from onnx_graphs import check, merged, normal, parsed, saved, single, with_open_sizes

import padc
from padc.driver.crosscheck import crosscheck
from padc.runtime.signature import leaves


@functools.cache
def node_tests():
    with warnings.catch_warnings(action="ignore"):
        cases = backend_tests.collect_testcases()
    return [case for case in cases if len(case.model.graph.node) == 1]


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
    compiled = padc.compile(saved(merged(models), path), inputs, target)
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


@pytest.mark.parametrize("target", TARGETS)
def test_layers_with_symbolic_batches(target, tmp_path):
    x, pairs = [normal(3, 4, 7, 6)], {"strides": [2, 3], "group": 2}
    layer, transposed = ([normal(*shape, 3, 2), normal(6)] for shape in ([6, 2], [4, 3]))
    pool = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 2, 1], "ceil_mode": 1}
    cases = [
        single("Conv", x, layer, pads=[2, 0, 1, 3], dilations=[2, 1], **pairs),
        single("Conv", x, layer, auto_pad="SAME_UPPER", **pairs),
        single("ConvTranspose", x, transposed, pads=[3, 0, 1, 1], output_padding=[1, 2], **pairs),
        single("ConvTranspose", x, transposed, auto_pad="SAME_LOWER", strides=[2, 2], group=2),
        single("AveragePool", x, count_include_pad=1, **pool),
        single("MaxPool", [(x[0] * 50).astype(np.int8)], **pool),
    ]
    cases = [with_open_sizes(case, axes=[0]) for case in cases]
    assert sorted(kinds(check(cases, target, tmp_path))) == ["conv"] * 4 + ["pool"] * 2


@pytest.mark.parametrize("target", TARGETS)
def test_indices_wide_wraps_and_the_options_of_gru(target, tmp_path):
    ties = [normal(2, 3, 5, 4).round()]
    weights = [normal(2, 12, 5), normal(2, 12, 4), normal(2, 24)]
    weights += [np.array([3, 1], np.int32), normal(2, 2, 4)]
    gru = {"results": 2, "hidden_size": 4, "direction": "bidirectional"}
    functions = ["Sigmoid", "Relu", "Sigmoid", "Tanh"]
    cases = [
        single("MaxPool", ties, results=2, kernel_shape=[2, 3], pads=[1, 1, 0, 2]),
        single("MaxPool", ties, results=2, kernel_shape=[2, 2], storage_order=1),
        single("Pad", [normal(2, 3)], [np.array([0, 7, 0, 8])], mode="wrap"),
        single("GRU", [normal(3, 2, 5)], weights, linear_before_reset=1, **gru),
        single("GRU", [normal(3, 2, 5)], weights, clip=0.75, activations=functions, **gru),
    ]
    check(cases, target, tmp_path)


@pytest.mark.parametrize("target", TARGETS)
def test_a_gru_that_resets_last_is_a_loop(target, tmp_path):
    x, options = [normal(4, 2, 5)], {"results": 2, "hidden_size": 3, "linear_before_reset": 1}
    one, two = ([normal(n, 9, 5), normal(n, 9, 3), normal(n, 18)] for n in (1, 2))
    both = {"direction": "bidirectional", **options}
    functions = ["Sigmoid", "Relu", "Tanh", "Sigmoid"]
    cases = [
        single("GRU", x, one[:2], direction="reverse", **options),
        single("GRU", x, [*two, None, normal(2, 2, 3)], clip=0.75, activations=functions, **both),
        single("GRU", [*x, *two], **both),
    ]
    assert kinds(check(cases, target, tmp_path)).count("recurrence") == 5


@pytest.mark.slow
def test_a_loop_with_its_batch_first(tmp_path):
    """ONNX Runtime lacks this layout, so the reference is the other one."""
    x, state = normal(4, 3, 5), normal(2, 3, 6)
    weights = [normal(2, 18, 5), normal(2, 18, 6), normal(2, 36), None]
    options = {"hidden_size": 6, "linear_before_reset": 1, "direction": "bidirectional"}
    inputs = [x, x.swapaxes(0, 1).copy()]
    models = [
        single("GRU", [inputs[n]], [*weights, state.swapaxes(0, n)], 2, layout=n, **options)[0]
        for n in (0, 1)
    ]
    y, last, *swapped = padc.compile(saved(merged(models), tmp_path), inputs)(*inputs)
    np.testing.assert_allclose(swapped[0], y.transpose(2, 0, 1, 3), 2e-4, 2e-4)
    np.testing.assert_allclose(swapped[1], last.swapaxes(0, 1), 2e-4, 2e-4)


def test_channels_that_do_not_match(tmp_path):
    model, inputs = single("Conv", [normal(1, 5, 4, 4)], [normal(6, 2, 3, 3)], group=2)
    with pytest.raises(padc.Error, match=r"\[1, 5, 4, 4\] with weights of \[6, 2, 3, 3\] in 2 gr"):
        padc.compile(saved(model, tmp_path), inputs)


@pytest.mark.parametrize("target", TARGETS)
def test_a_layer_with_its_norm_and_activation_is_one_kernel(target, tmp_path):
    text = """g (float[2,8,12,12] x, float[5,16] rows) => (y, z) {
        c = Conv<pads=[1,1,1,1]>(x, w, b)
        n = BatchNormalization(c, b, b, b, variance)
        y = Relu(n)
        p = Gemm<transB=1, alpha=0.5>(rows, matrix, b)
        z = LeakyRelu(p)
    }"""
    model, inputs = parsed(text, normal(2, 8, 12, 12), normal(5, 16))
    weights = {"w": normal(16, 8, 3, 3), "b": normal(16), "matrix": normal(16, 16)}
    weights["variance"] = np.abs(normal(16))
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    assert sorted(kinds(check([(model, inputs)], target, tmp_path))) == ["conv", "matmul"]


@pytest.mark.parametrize("target", TARGETS)
def test_the_options_of_lstm_and_rnn(target, tmp_path):
    def layer(op, gates, steps, *rest, results, **options):
        weights = [normal(2, gates * 4, 5), normal(2, gates * 4, 4), normal(2, gates * 8), *rest]
        options |= {"hidden_size": 4, "direction": "bidirectional"}
        return single(op, [normal(steps, 3, 5)], weights, results, **options)

    lengths, states = np.int32([20, 0, 7]), [normal(2, 3, 4), normal(2, 3, 4)]
    functions = {"activations": ["HardSigmoid", "Tanh", "Softsign", "Sigmoid", "Elu", "Tanh"]}
    functions |= {"activation_alpha": [0.3, 0.7], "activation_beta": [0.4]}
    cases = [
        layer("LSTM", 4, 20, lengths, *states, normal(2, 12), results=3, clip=0.9),
        layer("LSTM", 4, 2, results=3, input_forget=1, **functions),
        layer("RNN", 1, 20, lengths, states[0], results=2, clip=0.9),
        layer("RNN", 1, 20, results=2, activations=["Relu", "Tanh"]),
    ]
    assert kinds(check(cases, target, tmp_path)).count("recurrence") == 2 * len(cases)


@pytest.mark.parametrize("target", TARGETS)
def test_windows_and_recurrences_on_open_sizes(target, tmp_path):
    image, filters = [normal(2, 4, 7, 6)], [normal(4, 2, 3, 2), normal(4)]
    pool = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 2, 1], "ceil_mode": 1}
    frames, recurrent = [normal(5, 2, 3)], {"hidden_size": 4, "results": 2}
    gru, lstm = ([normal(1, n, 3), normal(1, n, 4), normal(1, 2 * n)] for n in (12, 16))
    cases = [
        single("Conv", image, filters, auto_pad="SAME_LOWER", strides=[2, 3], group=2),
        single("ConvTranspose", image, filters[:1], strides=[2, 3], pads=[1, 0, 0, 1]),
        single("AveragePool", image, **pool),
        single("MaxPool", image, results=2, **pool),
        single("Pad", image, [np.array([0, 0, 2, -1, 0, 0, 1, 3])], mode="reflect"),
        single("GRU", frames, gru, linear_before_reset=1, direction="reverse", **recurrent),
        single("LSTM", frames, lstm, **recurrent),
    ]
    check(list(map(with_open_sizes, cases)), target, tmp_path, fix_sizes=False)


def test_a_convolution_whose_weights_have_open_sizes(tmp_path):
    header = "g (float[1,3,8,8] x, float[K,C,R,S] w) => (float[1,K,H,W] y)"
    text = f'<ir_version: 9, opset_import: ["": 17]> {header} {{ y = Conv<pads=[1,0,1,2]>(x, w) }}'
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "open.onnx")
    random = np.random.default_rng(0)
    inputs = [random.standard_normal(shape, np.float32) for shape in ([1, 3, 8, 8], [4, 3, 2, 3])]
    assert not crosscheck(padc.compile(path), path, inputs).wrong
