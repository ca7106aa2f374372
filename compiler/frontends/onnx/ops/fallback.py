"""IREE's lowering of a single node, for an op that padc has none for."""

import contextlib
from collections.abc import Mapping, Sequence

import onnx
from iree.compiler import ir
from iree.compiler.extras import onnx_importer
from onnx import helper, numpy_helper

from padc.errors import Error
from padc.frontends.mlir import entry, torch_dialect
from padc.frontends.onnx.ops.operands import dtype_of
from padc.frontends.onnx.ops.table import Value
from padc.frontends.primitives import function
from padc.frontends.primitives.dtypes import ELEMENT_TYPES, Unsupported
from padc.frontends.primitives.tensor import Tensor
from padc.passes.support import edit

NO_LOWERING = "padc has no lowering of this op"


def tensor_type_of(x: Tensor) -> onnx.TypeProto:
    shape = [size if isinstance(size, int) else None for size in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), shape)


def lower(node: onnx.NodeProto, operands: Sequence[Value], opset: int) -> list[Value]:
    """Only for the standard domain: IREE would take another's op for its standard namesake."""
    tensors = {name: x for name, x in zip(node.input, operands) if isinstance(x, Tensor)}
    are_numbers = all(x.dtype.name in ELEMENT_TYPES for x in tensors.values())
    if node.domain or not are_numbers or set(filter(None, node.input)) - set(tensors):
        raise Unsupported(NO_LOWERING)
    model = alone(node, tensors, opset)
    location, module = ir.Location.current, ir.Module.create()
    model.graph.node[0].name = location.name_str  # The warning of IREE's lowering then names it.
    try:
        graph = onnx_importer.ModelInfo(model).main_graph
        onnx_importer.NodeImporter.define_function(graph, module.operation).import_all()
        torch_dialect.lower(module)
    except (Error, ir.MLIRError, onnx_importer.OnnxImportError) as error:
        raise Unsupported(NO_LOWERING) from error
    for op in edit.find(module.operation, ir.OpView):
        op.operation.location = location
    values = function.inline(entry.choose(module), [tensors[x.name] for x in model.graph.input])
    results = {
        info.name: Tensor.of(value, dtype_of(info.type.tensor_type.elem_type))
        for info, value in zip(model.graph.output, values)
    }
    return [results.get(name) for name in node.output]


def alone(node: onnx.NodeProto, tensors: Mapping[str, Tensor], opset: int) -> onnx.ModelProto:
    """A model of `node` and nothing else, in which every type is known."""
    graph = helper.make_graph([node], "main", [], [])
    for name, x in tensors.items():
        if x.known is None:
            graph.input.append(helper.make_value_info(name, tensor_type_of(x)))
        else:
            graph.initializer.append(numpy_helper.from_array(x.known, name))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
    with contextlib.suppress(onnx.shape_inference.InferenceError):
        model = onnx.shape_inference.infer_shapes(model)
    infos = model.graph.value_info
    ranked = {info.name: info for info in infos if info.type.tensor_type.HasField("shape")}
    for name in filter(None, node.output):
        if name not in ranked:
            raise Unsupported(NO_LOWERING)
        model.graph.output.append(ranked[name])
    return model
