"""Builds small ONNX models, and compares compiled ones with ONNX Runtime."""

import warnings

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import padc
from padc.runtime.signature import leaves
from padc.support.check import TOLERANCES

generator = np.random.default_rng(0)


def normal(*shape):
    return generator.standard_normal(shape, np.float32) / 2


def integers(dtype, low, high, *shape):
    return generator.integers(low, high, shape).astype(dtype)


def single(op, inputs, weights=(), results=1, opset=21, **attributes):
    """A model of one node, and its inputs. An operand that is None is left out."""
    operands = [*inputs, *weights]
    names = ["" if x is None else f"x{n}" for n, x in enumerate(operands)]
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in zip(names, inputs)
        if name
    ]
    constants = [
        numpy_helper.from_array(np.asarray(x), name)
        for name, x in zip(names[len(inputs) :], weights)
        if name
    ]
    outputs = [f"y{n}" for n in range(results)]
    domain, _, op = op.rpartition(".")
    node = helper.make_node(op, names, outputs, domain=domain, **attributes)
    untyped = [onnx.ValueInfoProto(name=name) for name in outputs]
    graph = helper.make_graph([node], op, declared, untyped, constants)
    opsets = [helper.make_opsetid(*pair) for pair in (("", opset), ("com.microsoft", 1))]
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    return model, [x for x in inputs if x is not None]


def parsed(text, *inputs, opset=21):
    """A model from ONNX's text form, and its inputs."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    return onnx.parser.parse_model(f"{header} {text}"), list(inputs)


def with_open_sizes(case, axes=None):
    """Leave `axes` of each input open, or else all."""
    model, _ = case
    for value in model.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if axes is None or axis in axes:
                dim.dim_param = f"{value.name}_{axis}"
    return case


def saved(model, folder):
    onnx.save(model, path := folder / "model.onnx")
    return path


def merged(models):
    """`models` side by side as one, which costs a single compile."""
    newest = max(models, key=lambda model: model.opset_import[0].version)
    whole = onnx.ModelProto(ir_version=newest.ir_version, opset_import=newest.opset_import)
    for number, model in enumerate(models):
        whole.graph.MergeFrom(onnx.compose.add_prefix_graph(model.graph, f"m{number}_"))
        whole.functions.extend(model.functions)
    return whole


def by_onnx_runtime(path, inputs):
    """The results of the file's own nodes, which no optimisation has replaced by others."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return session.run(None, {value.name: x for value, x in zip(session.get_inputs(), inputs)})


def compile_vouched(path, inputs=None, target="cpu"):
    """Compile with no op left to IREE's lowering."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(?s).*vouch")
        return padc.compile(path, inputs, target, threads=1)


def assert_matches(compiled, path, inputs):
    given = [x.copy() for x in inputs]
    actual, expected = leaves(compiled(*given)), by_onnx_runtime(path, inputs)
    graph = onnx.load(path, load_external_data=False).graph
    producers = {name: node.op_type for node in graph.node for name in node.output}
    for value, mine, right in zip(graph.output, actual, expected, strict=True):
        tolerance = TOLERANCES.get(right.dtype.name, 0)
        label = f"{value.name} of {producers.get(value.name)}"
        np.testing.assert_allclose(mine, right, tolerance, tolerance, err_msg=label, strict=True)
    assert [x.tobytes() for x in given] == [x.tobytes() for x in inputs]


def check(cases, target, folder, fix_sizes=True):
    """Compile `cases` as one model, and compare its results with ONNX Runtime's."""
    inputs = [x for _, given in cases for x in given]
    path = saved(merged([model for model, _ in cases]), folder)
    compiled = compile_vouched(path, inputs if fix_sizes else None, target)
    assert_matches(compiled, path, inputs)
    return compiled
