"""An ONNX file as the source of a program. Its ops are lowered in `ops`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from padc.dialects import dma
from padc.errors import Error
from padc.frontends import open_sizes
from padc.frontends.dynamic_shapes import OpenAxes
from padc.frontends.mlir import entry
from padc.frontends.onnx.ops import narrow_types, table
from padc.frontends.onnx.ops.graph import Scope, draws_random_numbers, opsets_of
from padc.frontends.onnx.ops.operands import dtype_of
from padc.frontends.primitives import function
from padc.frontends.primitives.dtypes import Unsupported
from padc.frontends.primitives.random import Generator
from padc.frontends.primitives.tensor import Tensor
from padc.frontends.program import Program, blaming, reporting
from padc.frontends.safety import input_checks, sizes
from padc.runtime.signature import Kept, Parameter, Signature, Tree, Value, named

# The state of a model with random ops.
CALLS = Value("int64", (), ())


class OnnxSource:
    FRAMEWORK = "ONNX Runtime"
    dynamic_shapes: Any = None

    def __init__(self, path: Path) -> None:
        self.path = path
        with blaming(f"cannot read {path}"):
            self.model = onnx.load(path)
        if not self.model.graph.output:
            raise Error(f"cannot read {path}: it holds no graph with results")

    @cached_property
    def inputs(self) -> list[onnx.ValueInfoProto]:
        return true_inputs(self.model.graph)

    def input_names(self) -> list[str]:
        return [info.name for info in self.inputs]

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return named(self.input_names())

    def layer_count(self) -> int:
        return len(self.model.graph.node)

    def examples(self) -> None:
        return None

    def to_program(self, inputs: Sequence[Any] | None) -> Program:
        with blaming(f"cannot import {self.path}"), reporting(dma.new_context()):
            try:
                declared = Signature(self.declared(inputs), (), None, parameters=self.parameters)
                arguments, axes = entry.fixed_inputs(declared, inputs, self.dynamic_shapes)
                program = self.lower(arguments, axes)
            except Unsupported as error:
                raise Error(f"cannot compile {self.path}: {error}") from error
            if inputs is not None:
                main = entry.choose(program.module)
                shapes = [*map(np.shape, inputs), *[()] * len(program.signature.state)]
                open_sizes.record_likely_shapes(main, program.signature.inputs, shapes)
            return program

    def declared(self, examples: Sequence[Any] | None) -> tuple[Value, ...]:
        """The inputs as the file declares them, with any missing rank taken from `examples`."""
        return tuple(map(value_of, self.inputs, [*(examples or ()), *[None] * len(self.inputs)]))

    def lower(self, arguments: tuple[Value, ...], axes: OpenAxes) -> Program:
        graph, results = self.model.graph, list[table.Value]()

        state = (CALLS,) if draws_random_numbers(self.model) else ()
        returned = list[Tensor]()

        def body(*stored: Tensor) -> list[Tensor]:
            stored, calls = stored[: len(arguments)], stored[len(arguments) :]
            generator = Generator(*calls) if calls else None
            shapes = open_sizes.constrain([x.shape for x in stored], axes, self.parameters)
            given = zip(map(Tensor.with_shape, stored, shapes), arguments)
            inputs = [narrow_types.from_storage(x, value.dtype) for x, value in given]
            scope = Scope(self.model, opsets_of(self.model), generator=generator)
            results.extend(scope.run_graph(graph, inputs))
            returned.extend([*tensors_in(results), *(count + 1 for count in calls)])
            return list(map(narrow_types.to_storage, returned))

        stored = [(narrow_types.storage_type(x.dtype), x.shape) for x in arguments + state]
        module = function.define(stored, body)
        signature = entry.signature_of(entry.choose(module))
        # MLIR's integers have no sign, so the types are the tensors' own.
        typed = zip(signature.results, returned)
        signature = Signature(
            arguments + state,
            tuple(replace(value, dtype=x.dtype.name) for value, x in typed),
            tree_of(results),
            parameters=self.parameters,
            state=tuple(Kept.of("random_calls", np.zeros((), x.dtype)) for x in state),
        )
        signature = input_checks.recorded(entry.choose(module), signature)
        sizes.add_checks(module)
        return Program(module, signature)

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        with blaming("ONNX Runtime cannot run the model"):
            session = onnxruntime.InferenceSession(self.path, providers=["CPUExecutionProvider"])
            return session.run(None, dict(zip(self.input_names(), inputs)))


def true_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Older exporters list the weights among the inputs."""
    weights = {x.name for x in [*graph.initializer, *(s.values for s in graph.sparse_initializer)]}
    return [info for info in graph.input if info.name not in weights]


def value_of(info: onnx.ValueInfoProto, example: Any = None) -> Value:
    """A size that has a name, no value or a negative one is open. `example` may give the rank."""
    kind = info.type.tensor_type
    if not info.type.HasField("tensor_type") or kind.elem_type == onnx.TensorProto.STRING:
        raise Unsupported(f"its input '{info.name}' is no tensor of numbers")
    shape = [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None
        for d in kind.shape.dim
    ]
    if not kind.HasField("shape"):
        if example is None:
            raise Unsupported(f"its input '{info.name}' has no rank: give example inputs")
        shape = [None] * np.ndim(example)
    return Value(dtype_of(kind.elem_type).name, tuple(shape), tuple(range(len(shape))))


def tensors_in(results: Sequence[table.Value]) -> Iterator[Tensor]:
    for result in results:
        yield from [result] if isinstance(result, Tensor) else result or []


def tree_of(results: Sequence[table.Value]) -> Tree:
    """A single result comes bare, a sequence as a list, and an empty optional as None."""
    numbers = iter(range(len(list(tensors_in(results)))))

    def tree(result: table.Value) -> Tree:
        if isinstance(result, list):
            return {"list": [next(numbers) for _ in result]}
        return None if result is None else next(numbers)

    return tree(results[0]) if len(results) == 1 else {"tuple": list(map(tree, results))}
