"""Builds quantised ONNX layers, and holds their results to one step of ONNX's reference."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx_graphs import merged, saved

U8, S8 = np.uint8, np.int8


class Graph:
    """Each method adds nodes and gives the name of a value. `g.Relu(x)` adds a `Relu`."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.nodes, self.weights, self.declared, self.inputs = [], [], [], []

    def __getattr__(self, op):
        def add(*operands, results=1, **attributes):
            names = [x if isinstance(x, str) else self.constant(x) for x in operands]
            outputs = [f"v{len(self.nodes)}_{number}" for number in range(results)]
            self.nodes.append(helper.make_node(op, names, outputs, **attributes))
            return outputs if results > 1 else outputs[0]

        return add

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def input(self, array):
        kind, name = helper.np_dtype_to_tensor_dtype(array.dtype), f"x{len(self.inputs)}"
        self.declared.append(helper.make_tensor_value_info(name, kind, array.shape))
        self.inputs.append(array)
        return name

    def codes(self, dtype, *shape):
        limits = np.iinfo(dtype)
        return self.random.integers(limits.min, limits.max, shape, dtype, endpoint=True)

    def scale(self, size, *shape):
        return (size * self.random.uniform(0.7, 1.4, shape)).astype(np.float32)

    def activation(self, dtype, *shape, zero=None):
        """An input of codes, dequantised to values of order one."""
        zero = self.codes(dtype) if zero is None else dtype(zero)
        return self.DequantizeLinear(self.input(self.codes(dtype, *shape)), self.scale(0.01), zero)

    def filter(self, dtype, *shape, axis=0, by_channel=True, symmetric=True):
        channels = shape[axis : axis + by_channel]
        middle = np.full(channels, 128 * (dtype is U8), dtype)
        zero = middle if symmetric else self.codes(dtype, *channels)
        scale = self.scale(0.01 / (np.prod(shape) / shape[axis]) ** 0.5, *channels)
        return self.DequantizeLinear(self.codes(dtype, *shape), scale, zero, axis=axis)

    def bias(self, count):
        return self.random.standard_normal(count, np.float32)

    def quantise(self, x, dtype, scale=0.03):
        zero = self.codes(dtype) // 4 + dtype(96 * (dtype is U8))
        self.parameters = self.scale(scale), dtype(zero)
        return self.QuantizeLinear(x, *self.parameters)

    def fake(self, x, dtype, scale=0.03):
        """`x` quantised and dequantised. A coarse result hides one step of a fine `scale`."""
        return self.DequantizeLinear(self.quantise(x, dtype, scale), *self.parameters)

    def model(self, *results):
        outputs = [onnx.ValueInfoProto(name=name) for name in results]
        graph = helper.make_graph(self.nodes, "layer", self.declared, outputs, self.weights)
        opsets = [helper.make_opsetid("", 21)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets), self.inputs


def conv(
    shape,
    features,
    taps,
    dtype=U8,
    weights=S8,
    *,
    zero=None,
    by_channel=True,
    symmetric=True,
    then=lambda g, y: y,
    result=U8,
    seed=0,
    **attributes,
):
    """A convolution in the QDQ form. With no `result`, its floats come out."""
    g, channels = Graph(seed), shape[1] // attributes.get("group", 1)
    x = g.activation(dtype, *shape, zero=zero)
    w = g.filter(weights, features, channels, *taps, by_channel=by_channel, symmetric=symmetric)
    y = then(g, g.Conv(x, w, g.bias(features), **attributes))
    return g.model(g.quantise(y, result, 0.05) if result else y)


def as_one(cases, folder):
    """The path of `cases` side by side as one model, and its inputs."""
    path = saved(merged([model for model, _ in cases.values()]), folder)
    return path, [x for _, inputs in cases.values() for x in inputs]


def assert_right(cases, results):
    """Codes are within one step and mostly equal, sums are exact, and floats are close."""
    results, faults = iter(results), []
    for name, (model, inputs) in cases.items():
        feed = {value.name: x for value, x in zip(model.graph.input, inputs)}
        for right in ReferenceEvaluator(model).run(None, feed):
            mine = np.asarray(next(results))
            try:
                assert (mine.dtype, mine.shape) == (right.dtype, right.shape), "another type"
                if right.dtype.itemsize == 1:
                    np.testing.assert_allclose(mine.astype(int), right.astype(int), 0, 1)
                    assert (mine != right).sum() <= 1 + right.size // 200, "too many steps"
                else:
                    tolerance = 2e-4 * (right.dtype.kind == "f")
                    np.testing.assert_allclose(mine, right, tolerance, tolerance)
            except AssertionError as error:
                faults.append(f"{name}: {error}")
    assert not faults, "\n\n".join(faults)
