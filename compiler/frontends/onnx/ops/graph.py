"""Lowers a model's graph node by node. It trusts no shape but those of the graph's inputs."""

import collections
import contextlib
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from iree.compiler import ir
from onnx import helper, numpy_helper

from padc.frontends.onnx.ops import fallback, table
from padc.frontends.onnx.ops.order import schedule
from padc.frontends.onnx.ops.random import RANDOM_OPS
from padc.frontends.onnx.ops.table import Value
from padc.frontends.primitives.dtypes import Unsupported
from padc.frontends.primitives.random import Generator
from padc.frontends.primitives.tensor import Tensor, constant

MAX_CALL_DEPTH = 64


def domain_of(item: Any) -> str:
    return "" if item.domain == "ai.onnx" else item.domain


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(opset): opset.version for opset in owner.opset_import}


def draws_random_numbers(model: onnx.ModelProto) -> bool:
    needed = schedule(model.graph.node, [y.name for y in model.graph.output])
    nodes = [*needed, *(node for function in model.functions for node in function.node)]
    return any(map(is_random, nodes))


def is_random(node: onnx.NodeProto) -> bool:
    return node.op_type in RANDOM_OPS and not domain_of(node)


def label(node: onnx.NodeProto) -> str:
    """The op and the node, for a message. A node without a name goes by its first result."""
    op = f"{domain_of(node)}.{node.op_type}".lstrip(".")
    return f"{op} node '{node.name or next(filter(None, node.output), '')}'"


def dense(sparse: onnx.SparseTensorProto) -> np.ndarray:
    values, indices = map(numpy_helper.to_array, (sparse.values, sparse.indices))
    array = np.zeros(tuple(sparse.dims), values.dtype)
    places = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)
    array.flat[places] = values
    return array


@dataclass(frozen=True)
class Scope:
    """The values that a graph's nodes can read, and what else decides their meaning."""

    model: onnx.ModelProto
    opsets: Mapping[str, int]
    values: MutableMapping[str, Value] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)  # of the enclosing function's call
    depth: int = 0  # of function calls
    is_builtin: bool = False  # whether the nodes are ONNX's own body for one of the user's ops
    generator: Generator | None = None  # A subgraph has none: each trip would draw the same.

    def run_graph(self, graph: onnx.GraphProto, inputs: Sequence[Value]) -> list[Value]:
        weights = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
        weights |= {x.values.name: dense(x) for x in graph.sparse_initializer}
        names = [value.name for value in graph.input if value.name not in weights]
        if len(names) != len(inputs):
            raise Unsupported(f"its graph takes {len(names)} inputs, but gets {len(inputs)}")
        own: dict[str, Value] = {name: constant(x) for name, x in weights.items()}
        values = collections.ChainMap(own | dict(zip(names, inputs)), self.values)
        return replace(self, values=values).run(graph.node, [y.name for y in graph.output])

    def run(self, nodes: Sequence[onnx.NodeProto], results: Sequence[str]) -> list[Value]:
        for node in schedule(nodes, results):
            with self.at(node):
                self.values.update(zip(node.output, self.lower(node)))
        return list(map(self.read, results))

    def read(self, name: str) -> Value:
        if name and name not in self.values:
            raise Unsupported(f"nothing defines '{name}'")
        return self.values[name] if name else None

    @contextlib.contextmanager
    def at(self, node: onnx.NodeProto) -> Iterator[None]:
        """Name `node` in the locations of its ops, and in any refusal."""
        location = ir.Location.current if self.is_builtin else ir.Location.name(label(node))
        try:
            with location:
                yield
        except Unsupported as error:
            raise Unsupported(f"{label(node)}: {error}") from error

    def lower(self, node: onnx.NodeProto) -> Sequence[Value]:
        domain, op, operands = domain_of(node), node.op_type, list(map(self.read, node.input))
        attributes = self.attributes_of(node)
        for function in self.model.functions:
            if (domain_of(function), function.name, function.overload) == (
                domain,
                op,
                node.overload,
            ):
                return self.call(function, node, operands, attributes)
        if domain not in self.opsets:
            raise Unsupported(f"the model imports no opset for the domain '{domain}'")
        if op == "Multinomial" and not domain:  # IREE's lowering needs a global seed.
            raise Unsupported(fallback.NO_LOWERING)
        if is_random(node) and self.generator is None:
            raise Unsupported("padc draws no random numbers in a subgraph: make them its input")
        if lowering := table.find(domain, op, self.opsets[domain]):
            outputs = max(number + 1 for number, name in enumerate(node.output) if name)
            if op == "Split":  # A part without a name takes its share too.
                outputs = len(node.output)
            values = {name: self.value_of(attribute) for name, attribute in attributes.items()}
            if is_random(node):
                values["generator"] = self.generator
            return table.apply(lowering, operands, values, outputs)
        resolved = helper.make_node(op, node.input, node.output, node.name, domain=domain)
        resolved.attribute.extend(attributes.values())
        if function := builtin_function(resolved, operands, self.opsets[domain]):
            return replace(self, is_builtin=True).call(function, node, operands, attributes)
        return fallback.lower(resolved, operands, self.opsets[domain])

    def attributes_of(self, node: onnx.NodeProto) -> dict[str, onnx.AttributeProto]:
        """In a function, an attribute may stand for one of the call's, which may be absent."""
        found = {}
        for attribute in node.attribute:
            if not attribute.ref_attr_name:
                found[attribute.name] = attribute
            elif attribute.ref_attr_name in self.attributes:
                found[attribute.name] = copy = onnx.AttributeProto()
                copy.CopyFrom(self.attributes[attribute.ref_attr_name])
                copy.name = attribute.name
        return found

    def value_of(self, attribute: onnx.AttributeProto) -> Any:
        """A subgraph becomes a function that lowers it, from its inputs to its results."""
        match value := helper.get_attribute_value(attribute):
            case bytes():
                return value.decode()
            case [bytes(), *_]:
                return [item.decode() for item in value]
            case onnx.TensorProto():
                return constant(numpy_helper.to_array(value))
            case onnx.SparseTensorProto():
                return constant(dense(value))
            case onnx.GraphProto():
                return lambda *inputs: replace(self, generator=None).run_graph(value, inputs)
        return value

    def call(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        operands: Sequence[Value],
        attributes: Mapping[str, onnx.AttributeProto],
    ) -> list[Value]:
        if self.depth == MAX_CALL_DEPTH:
            raise Unsupported(f"functions call each other more than {MAX_CALL_DEPTH} deep")
        body = replace(
            self,
            opsets={**self.opsets, **opsets_of(function)},
            values=dict.fromkeys(function.input) | dict(zip(function.input, operands)),
            attributes={default.name: default for default in function.attribute_proto}
            | {**attributes},
            depth=self.depth + 1,
        )
        wanted = [formal if actual else "" for formal, actual in zip(function.output, node.output)]
        return body.run(function.node, wanted)


def builtin_function(
    node: onnx.NodeProto, operands: Sequence[Value], opset: int
) -> onnx.FunctionProto | None:
    """ONNX's own definition of the op by others, with the defaults of its attributes."""
    if not onnx.defs.has(node.op_type, opset, node.domain):
        return None
    schema: Any = onnx.defs.get_schema(node.op_type, opset, node.domain)
    if versions := [n for n in schema.context_dependent_function_opset_versions if n <= opset]:
        types = [type_of(x).SerializeToString() for x in operands]
        body = schema.get_context_dependent_function_with_opset_version(
            max(versions), node.SerializeToString(), types
        )
    elif versions := schema.function_opset_versions:
        body = schema.get_function_with_opset_version(
            max(n for n in versions if n <= max(opset, versions[0]))
        )
    else:
        return None
    function = onnx.FunctionProto.FromString(body)
    if not function.node:
        raise Unsupported("ONNX has no definition of it for these operands and attributes")
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.name)
    return function


def type_of(x: Value) -> onnx.TypeProto:
    if isinstance(x, list):
        return helper.make_sequence_type_proto(type_of(x[0] if x else None))
    return fallback.tensor_type_of(x) if isinstance(x, Tensor) else onnx.TypeProto()
