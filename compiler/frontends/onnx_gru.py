"""Unrolls the forms of ONNX's GRU that do not become a loop. IREE takes only some of them."""

import itertools
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from padc.errors import Error
from padc.frontends.onnx_recurrences import is_loop

ACTIVATIONS = ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")  # those without parameters


class Builder:
    """Collects nodes, whose results get names that start with `prefix`."""

    def __init__(self, prefix: str, dtype: np.dtype) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.names = (f"{prefix}/{number}" for number in itertools.count())
        self.dtype = dtype

    def __call__(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.several(1, op, *inputs, **attributes)[0]

    def several(self, count: int, op: str, *inputs: str, **attributes: Any) -> list[str]:
        results = list(itertools.islice(self.names, count))
        self.nodes.append(helper.make_node(op, inputs, results, **attributes))
        return results

    def constant(self, cells: Any, dtype: Any = np.int64) -> str:
        return self("Constant", value=numpy_helper.from_array(np.asarray(cells, dtype)))

    def number(self, value: float) -> str:
        return self.constant(value, self.dtype)

    def reshape(self, x: str, *shape: int) -> str:
        return self("Reshape", x, self.constant(shape))

    def split(self, x: str, axis: int, sizes: list[int]) -> list[str]:
        if len(sizes) == 1:
            return [x]
        return self.several(len(sizes), "Split", x, self.constant(sizes), axis=axis)

    def linear(self, x: str, weight: str, bias: str) -> str:
        product = self("MatMul", x, self("Transpose", weight, perm=[1, 0]))
        return self("Add", product, bias) if bias else product


def unroll_grus(model: onnx.ModelProto) -> onnx.ModelProto:
    """Unroll each GRU of static sizes that is no loop. The shapes must have been inferred."""
    graph, nodes = model.graph, []
    if not any(node.op_type == "GRU" for node in graph.node):
        return model
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    kinds = {tensor.name: tensor.data_type for tensor in graph.initializer}
    for info in [*graph.input, *graph.value_info, *graph.output]:
        shapes[info.name] = [dim.dim_value for dim in info.type.tensor_type.shape.dim]
        kinds[info.name] = info.type.tensor_type.elem_type
    for number, node in enumerate(graph.node):
        is_gru = node.op_type == "GRU" and not node.domain
        sizes = [shapes.get(name, []) for name in node.input[:3]]
        is_static = all(len(shape) == 3 and all(shape) for shape in sizes)
        if is_gru and is_static and not stays_whole(node, sizes[0]):
            dtype = helper.tensor_dtype_to_np_dtype(kinds[node.input[0]])
            build = Builder(f"padc.gru{number}", dtype)
            unroll(build, node, sizes[0], sizes[2])
            nodes += build.nodes
        else:
            nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def stays_whole(node: onnx.NodeProto, shape: list[int]) -> bool:
    options = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    if "activations" in options:
        options["activations"] = [name.decode() for name in options["activations"]]
    return is_loop(options.get, shape, any(node.input[4:5]))


def unroll(build: Builder, node: onnx.NodeProto, shape: list[int], recurrent: list[int]) -> None:
    options = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    x, w, r, b, lengths, initial = [*node.input, "", "", ""][:6]
    directions, _, size = recurrent
    batch_first = options.get("layout", 0)
    steps, batch = (shape[1], shape[0]) if batch_first else shape[:2]
    if batch_first:
        x, initial = (v and build("Transpose", v, perm=[1, 0, 2]) for v in (x, initial))
    rows = build.reshape(x, steps * batch, shape[2])
    lengths = lengths and build.reshape(lengths, batch, 1)

    def by_direction(value: str, *shape: int) -> list[str]:
        parts = build.split(value, 0, [1] * directions) if value else [""] * directions
        return [part and build.reshape(part, *shape) for part in parts]

    weights = by_direction(w, 3 * size, shape[2]), by_direction(r, 3 * size, size)
    operands = zip(*weights, by_direction(b, 6 * size), by_direction(initial, batch, size))
    sequences, finals = [], []
    for direction, (w, r, b, state) in enumerate(operands):
        w_bias, r_bias = build.split(b, 0, [3 * size] * 2) if b else ("", "")
        cell = Cell(build, options, direction, r, r_bias, size)
        gates = list(enumerate(build.split(build.linear(rows, w, w_bias), 0, [batch] * steps)))
        state = state or build.constant(np.zeros((batch, size)), build.dtype)
        outputs = [""] * steps
        backwards = direction or options.get("direction") == b"reverse"
        for step, from_input in reversed(gates) if backwards else gates:
            output = new = cell(from_input, state)
            if lengths:
                live = build("Greater", lengths, build.constant(step, np.int32))
                output, new = (build("Where", live, new, v) for v in (build.number(0), state))
            outputs[step], state = build.reshape(output, 1, 1, batch, size), new
        sequences.append(build("Concat", *outputs, axis=0))
        finals.append(build.reshape(state, 1, batch, size))

    results = build("Concat", *sequences, axis=1), build("Concat", *finals, axis=0)
    for name, value, order in zip(node.output, results, ([2, 0, 1, 3], [1, 0, 2])):
        if name:
            value = build("Transpose", value, perm=order) if batch_first else value
            build.nodes.append(helper.make_node("Identity", [value], [name]))


class Cell:
    """One direction's step: the next state, from the input's share of the gates and the last."""

    def __init__(
        self, build: Builder, options: dict[str, Any], direction: int, r: str, bias: str, size: int
    ) -> None:
        self.build, self.size, self.clip = build, size, options.get("clip")
        names = [name.decode() for name in options.get("activations", [b"Sigmoid", b"Tanh"] * 2)]
        for name in set(names).difference(ACTIVATIONS):
            raise Error(f"a GRU's activation must be one of {', '.join(ACTIVATIONS)}, not {name}")
        self.gate, self.candidate = names[2 * direction : 2 * direction + 2]
        self.resets_last = options.get("linear_before_reset", 0)
        parts = [3 * size] if self.resets_last else [2 * size, size]
        biases = build.split(bias, 0, parts) if bias else ["", ""]
        self.layers = list(zip(build.split(r, 0, parts), biases))

    def __call__(self, from_input: str, state: str) -> str:
        build, size = self.build, self.size
        x_update, x_reset, x_new = build.split(from_input, 1, [size] * 3)
        from_state = build.linear(state, *self.layers[0])
        h_update, h_reset, *h_new = build.split(from_state, 1, [size] * (2 + self.resets_last))
        update = self.activate(self.gate, x_update, h_update)
        reset = self.activate(self.gate, x_reset, h_reset)
        if self.resets_last:
            recalled = build("Mul", reset, h_new[0])
        else:
            recalled = build.linear(build("Mul", reset, state), *self.layers[1])
        new = self.activate(self.candidate, x_new, recalled)
        return build("Add", new, build("Mul", update, build("Sub", state, new)))

    def activate(self, function: str, first: str, second: str) -> str:
        build = self.build
        total = build("Add", first, second)
        if self.clip is not None:
            total = build("Clip", total, build.number(-self.clip), build.number(self.clip))
        return build(function, total)
