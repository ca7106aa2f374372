"""Walks a functional graph, and builds `main` from the lowering of each node."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from iree.compiler import ir
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.utils import _pytree as pytree

from padc.errors import Error, InternalError
from padc.frontends import open_sizes
from padc.frontends.dynamic_shapes import OpenAxes
from padc.frontends.primitives import checks, function, indexing, views
from padc.frontends.primitives.dtypes import Unsupported
from padc.frontends.primitives.tensor import Tensor, constant, full, is_static
from padc.frontends.program import warn_unvouched
from padc.frontends.torch.aten import complex_numbers, fallback, lowerings, places, symbols  # noqa: F401
from padc.frontends.torch.aten.complex_numbers import COMPLEX, Complex
from padc.frontends.torch.aten.lowerings.views import addresses
from padc.frontends.torch.aten.table import LOWERINGS, Expected, aten, numpy_type
from padc.runtime import tensors
from padc.runtime.signature import Signature

# The target decides where a tensor lies and in what order, and `Expected` has its type.
IGNORED_OPTIONS = ("device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory")
# These address the memory under their first operand.
READ_STORAGE = (aten.as_strided.default, aten.as_strided_scatter.default)


def import_graph(
    module: fx.GraphModule, signature: Signature, axes: OpenAxes, guards: Sequence[Any]
) -> ir.Module:
    """A module in the current context. The graph takes tensors, and returns a tuple of them.

    It holds for the sizes of the open `axes` that meet torch's `guards`.
    """
    importer, values = Importer(module), signature.inputs
    examples = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]

    def body(*inputs: Tensor) -> list[Tensor]:
        logical = [[x.shape[axis] for axis in v.inverse_order] for x, v in zip(inputs, values)]
        logical = open_sizes.constrain(logical, axes, signature.parameters)
        physical = [[shape[axis] for axis in v.order] for shape, v in zip(logical, values)]
        for number, (example, value, shape) in enumerate(zip(examples, values, physical)):
            names = [symbols.name_of(signature.parameters, number, axis) for axis in value.order]
            importer.sizes.bind(example.shape, shape, names)
        merged = [importer.sizes.merged(x.shape, shape) for x, shape in zip(examples, physical)]
        results = importer.run(*map(Tensor.with_shape, inputs, merged))
        for guard in guards:  # They come last, since an op says more plainly what it needs.
            importer.sizes.require(guard)
        return results

    types = [numpy_type(x.dtype) for x in examples]
    shapes = [[value.shape[axis] for axis in value.order] for value in values]
    return function.define(list(zip(types, shapes)), body)


class Importer:
    def __init__(self, module: fx.GraphModule) -> None:
        self.module, self.sizes = module, symbols.Sizes()
        self.values: dict[fx.Node, Any] = {}

    def run(self, *inputs: Tensor) -> list[Tensor]:
        graph = self.module.graph
        self.values.update(
            zip(graph.find_nodes(op="placeholder"), map(complex_numbers.unpacked, inputs))
        )
        for node in needed_nodes(graph):
            with places.location_of(node), checks.naming(partial(places.describe, node)):
                try:
                    self.values[node] = self.evaluate(node)
                except Unsupported as reason:
                    problem = f"cannot compile {places.name_of(node)}: {reason}"
                    raise Error(f"{places.place_of(node)}: {problem}") from reason
        return [
            complex_numbers.packed(self.values[node])
            for node in pytree.tree_leaves(graph.output_node().args)
        ]

    def evaluate(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            weight = operator.attrgetter(str(node.target))(self.module)
            if not isinstance(weight, torch.Tensor):
                return weight
            return complex_numbers.unpacked(constant(tensors.to_numpy(weight.resolve_conj())))
        given: Any = fx.map_arg((node.args, node.kwargs), self.values.__getitem__)
        arguments, options = given
        if node.target is operator.getitem:
            return arguments[0][arguments[1]]
        value = node.meta["val"]
        if (
            isinstance(value, torch.types.py_sym_types)
            or node.target is aten._local_scalar_dense.default
        ):
            return self.sizes.evaluate(node.target, value, arguments)
        results = self.lower(node, list(map(as_list, arguments)), dict(options))
        self.sizes.learn(value, results)
        if isinstance(value, torch.Tensor):
            return self.conformed(results, value)
        return [None if x is None else self.conformed(y, x) for y, x in zip(results, value)]

    def lower(self, node: fx.Node, arguments: list[Any], options: dict[str, Any]) -> Any:
        op, values = node.target, [x for x in pytree.tree_leaves(node.meta["val"]) if x is not None]
        if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
            raise Unsupported("it draws random numbers, which would not follow torch's seed")
        if any(not isinstance(x, torch.Tensor) or x.layout is not torch.strided for x in values):
            raise Unsupported("padc has no lowering of it")
        if all(symbols.is_static(x) and not x.numel() for x in values):
            return node.meta["val"]  # `conformed` makes each result.
        expected = Expected(numpy_type(values[0].dtype), self.sizes.shape_of(values[0]))
        options = {name: x for name, x in options.items() if name not in IGNORED_OPTIONS}
        with refusing_open_sizes(node):
            if op in READ_STORAGE:
                return self.lower_on_storage(node, expected, arguments)
            if op in LOWERINGS or op in COMPLEX and is_complex(expected, arguments):
                return apply(op, expected, arguments, options)
        results = fallback.lower(node, [self.values[operand] for operand in node.all_input_nodes])
        warn_unvouched(places.name_of(node), places.place_of(node))
        return results[0] if isinstance(node.meta["val"], torch.Tensor) else results

    def lower_on_storage(self, node: fx.Node, expected: Expected, arguments: list[Any]) -> Any:
        """Lay out the tensor that the operand is a view of, as torch would have."""
        operand: Any = node.args[0]
        base = operand
        while getattr(base.target, "is_view", False):
            base = base.args[0]
        layout, x = base.meta["val"], self.values[base]
        if not isinstance(x, Tensor) or x.dtype != expected.dtype:
            raise Unsupported("padc lays out storage only for real tensors of one type")
        if not torch._prims_common.is_non_overlapping_and_dense_or_false(layout):
            raise Unsupported("the memory under its operand has gaps")
        storage = views.reshape(views.transpose(x, layout.dim_order()), [x.size])
        own = operand.meta["val"]
        count = len(node.target._schema.arguments)  # type: ignore[union-attr]
        *given, offset = [*arguments[1:], None][: count - 1]
        offset = (own.storage_offset() if offset is None else offset) - layout.storage_offset()
        result = LOWERINGS[node.target](expected, storage, *given, offset)
        if node.target is aten.as_strided.default:
            return result
        start = own.storage_offset() - layout.storage_offset()
        return indexing.take(result, addresses(own.shape, own.stride(), start), 0)

    def conformed(self, result: Any, value: torch.Tensor) -> Any:
        """`result`, in the type and shape that torch gives it."""
        dtype, shape = numpy_type(value.dtype), self.sizes.shape_of(value)
        if 0 in shape:
            return complex_numbers.unpacked(full(shape, 0, dtype))
        if result is None:
            return None
        if isinstance(result, Tensor) and None not in shape and not is_static(result.shape):
            result = result.with_shape(symbols.preferring_static(result.shape, shape))
        if symbols.is_static(value) and result.shape != shape:
            raise InternalError(
                f"a lowering gave the shape {result.shape}, and torch gives {shape}"
            )
        return result.astype(dtype)


@contextlib.contextmanager
def refusing_open_sizes(node: fx.Node) -> Iterator[None]:
    """A lowering that builds tables from its sizes fails on one that is no number."""
    try:
        yield
    except (TypeError, ValueError, AttributeError) as error:
        values = [x.meta.get("val") for x in (node, *node.all_input_nodes)]
        if not has_free_symbols([x for x in pytree.tree_leaves(values) if x is not None]):
            raise
        raise Unsupported("padc lowers it only for static sizes") from error


def apply(op: Any, expected: Expected, arguments: list[Any], options: dict[str, Any]) -> Any:
    if is_complex(expected, arguments):
        return complex_numbers.lower(op, expected, arguments, options)
    return LOWERINGS[op](expected, *arguments, **options)


def is_complex(expected: Expected, arguments: Sequence[Any]) -> bool:
    has_complex = any(isinstance(x, Complex | complex) for x in pytree.tree_leaves(arguments))
    return has_complex or expected.dtype.kind == "c"


def as_list(argument: Any) -> Any:
    """fx has lists of its own."""
    return list(argument) if isinstance(argument, list | tuple) else argument


def needed_nodes(graph: fx.Graph) -> list[fx.Node]:
    """Those that the results depend on, in order. That leaves out assertions."""
    needed = set(graph.output_node().all_input_nodes)
    for node in reversed(graph.nodes):
        if node in needed or symbols.defines_sizes(node):
            needed.update([node, *node.all_input_nodes])
    return [node for node in graph.nodes if node in needed and node.op != "placeholder"]
