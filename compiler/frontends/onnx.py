"""The front end for ONNX files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from iree.compiler import ir
from iree.compiler.extras import onnx_importer

from padc.dialects import dma
from padc.frontends import entry, sizes, torch_dialect
from padc.frontends.onnx_gru import unroll_grus
from padc.frontends.program import Program, blaming, reporting
from padc.runtime.signature import Signature, Value

OLDEST_OPSET = 17  # IREE imports the older forms of few ops


class OnnxSource:
    FRAMEWORK = "ONNX Runtime"

    def __init__(self, path: Path) -> None:
        self.path = path
        with blaming(f"cannot read {path}"):
            onnx.checker.check_model(path)

    def examples(self) -> None:
        return None

    def to_program(self, inputs: Sequence[Any] | None) -> Program:
        with blaming(f"cannot import {self.path}"):
            model = onnx.load(self.path)
            drop_defaulted_inputs(model.graph)
            if inputs is not None:
                fix_sizes(model.graph, inputs)
            if any(not o.domain and o.version < OLDEST_OPSET for o in model.opset_import):
                model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
            model = unroll_grus(onnx.shape_inference.infer_shapes(model, data_prop=True))
        with reporting(dma.new_context()):
            module = ir.Module.create()
            with blaming(f"cannot import {self.path}"):
                graph = onnx_importer.ModelInfo(model).main_graph
                onnx_importer.NodeImporter.define_function(graph, module.operation).import_all()
            torch_dialect.lower(module)
            sizes.add_checks(module)
            signature = entry.signature_of(entry.choose(module))
        arguments = with_signs(signature.inputs, model.graph.input)
        results = with_signs(signature.results, model.graph.output)
        return Program(module, replace(signature, inputs=arguments, results=results))

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        with blaming("ONNX Runtime cannot run the model"):
            session = onnxruntime.InferenceSession(self.path, providers=["CPUExecutionProvider"])
            names = [argument.name for argument in session.get_inputs()]
            return session.run(None, dict(zip(names, inputs)))


def drop_defaulted_inputs(graph: onnx.GraphProto) -> None:
    """Older exporters list the weights among the inputs."""
    weights = {tensor.name for tensor in graph.initializer}
    for argument in [argument for argument in graph.input if argument.name in weights]:
        graph.input.remove(argument)


def value_of(info: onnx.ValueInfoProto) -> Value:
    kind = info.type.tensor_type
    shape = tuple(dim.dim_value if dim.HasField("dim_value") else None for dim in kind.shape.dim)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
    return Value(dtype.name, shape, tuple(range(len(shape))))


def with_signs(values: Sequence[Value], infos: Sequence[onnx.ValueInfoProto]) -> tuple[Value, ...]:
    """Linalg's integers have no sign, so the types are ONNX's."""
    return tuple(replace(value, dtype=value_of(info).dtype) for value, info in zip(values, infos))


def fix_sizes(graph: onnx.GraphProto, inputs: Sequence[Any]) -> None:
    """Give each symbolic dimension the size that it has in `inputs`."""
    signature = Signature(tuple(map(value_of, graph.input)), (), None)
    entry.require_shapes(signature, inputs)
    named: dict[str, int] = {}
    for number, (argument, given) in enumerate(zip(graph.input, inputs)):
        for dim, size in zip(argument.type.tensor_type.shape.dim, np.shape(given)):
            name = dim.dim_param
            if name and named.setdefault(name, size) != size:
                earlier = f"{size} for {name!r}, which is already {named[name]}"
                raise signature.mismatch(number, earlier)
            dim.dim_value = size
    for info in [*graph.value_info, *graph.output]:
        for dim in info.type.tensor_type.shape.dim:
            if dim.dim_param in named:
                dim.dim_value = named[dim.dim_param]
