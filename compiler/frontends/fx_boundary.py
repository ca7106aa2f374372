"""The boundary of an exported graph: layouts, mutated inputs and the nesting of results."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from padc.errors import Error
from padc.frontends import fx_recurrences
from padc.runtime.signature import Signature, Tree, Value

aten = torch.ops.aten

PAD_GRADIENTS = [
    getattr(aten, f"{mode}_pad{rank}d_backward")
    for mode in ("reflection", "replication")
    for rank in (1, 2, 3)
]


def signature_of(
    exported: ExportedProgram, functional: ExportedProgram, inputs: Sequence[torch.Tensor]
) -> Signature:
    """Results take the layouts that they have before any op is decomposed, as in eager torch."""
    leaves = EagerLayouts(exported).user_outputs()
    for leaf in leaves:
        if leaf is not None and not isinstance(leaf, torch.Tensor):
            raise Error(f"the model must return tensors, but returns a {type(leaf).__name__}")
    tree = tree_of(exported.call_spec.out_spec.unflatten(leaves), itertools.count())

    names = list(functional.graph_signature.user_inputs)
    mutated = []
    for spec in functional.graph_signature.output_specs:
        if spec.kind == OutputKind.USER_INPUT_MUTATION:
            mutated.append(names.index(spec.target))
        elif spec.kind != OutputKind.USER_OUTPUT:
            raise Error(f"the model changes its own {spec.target!r} as it runs: call .eval() first")
    arguments = [value_of(x) for x in inputs]
    results = [value_of(y) for y in leaves if y is not None] + [arguments[i] for i in mutated]
    return Signature(tuple(arguments), tuple(results), tree, tuple(mutated))


class EagerLayouts(fx.Interpreter):
    """Runs a graph on fake tensors, some of which lose channels-last where real ones keep it."""

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__(program.graph_module, garbage_collect_values=False)
        self.program = program

    def user_outputs(self) -> list[Any]:
        inputs = [node.meta["val"] for node in self.graph.find_nodes(op="placeholder")]
        with detect_fake_mode(inputs) or FakeTensorMode(), torch.no_grad():
            self.run(*inputs)
        nodes = outputs(self.program, OutputKind.USER_OUTPUT)
        return [self.env[node] if isinstance(node, fx.Node) else node for node in nodes]

    def call_function(self, target: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if target in fx_recurrences.UNROLLED:  # cuDNN's own would read the weights' addresses.
            return fx_recurrences.DECOMPOSITIONS[target](*args, **kwargs)
        # Export checked each view against the layouts that this class corrects.
        result = (aten.reshape if target is aten.view.default else target)(*args, **kwargs)
        op = getattr(target, "overloadpacket", None)
        if op is aten.pad and args[2:3] in (("reflect",), ("replicate",)):
            return keeping_channels_last(result, args[:1], rank=len(args[1]) // 2 + 2)
        if op in (aten.conv3d, aten.conv_transpose3d) or op is aten.pad and "circular" not in args:
            return keeping_channels_last(result, args[:2], rank=5)
        if op is aten.convolution_backward:
            return [keeping_channels_last(y, args[1:3], rank=5) for y in result]
        if op in PAD_GRADIENTS:
            return keeping_channels_last(result, args[1:2], rank=len(args[2]) // 2 + 2)
        return result


def keeping_channels_last(result: Any, operands: Sequence[Any], rank: int) -> Any:
    """`result`, in channels-last if it has that `rank` and any of `operands` is."""
    for layout in [suggest_memory_format(x) for x in operands if isinstance(x, torch.Tensor)]:
        if layout != torch.contiguous_format and result is not None and result.ndim == rank:
            return result.contiguous(memory_format=layout)
    return result


def outputs(program: ExportedProgram, kind: OutputKind) -> list[Any]:
    nodes: Any = program.graph.output_node().args[0]
    return [n for n, spec in zip(nodes, program.graph_signature.output_specs) if spec.kind == kind]


def value_of(tensor: torch.Tensor) -> Value:
    if not all(isinstance(size, int) for size in tensor.shape):
        raise Error(f"a result's shape depends on the data: {list(tensor.shape)}")
    plain = tensor.is_contiguous() or 0 in tensor.stride()
    order = range(tensor.ndim) if plain else tensor.dim_order()
    return Value(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tuple(order))


def tree_of(result: Any, numbers: Iterator[int]) -> Tree:
    match result:
        case None:
            return None
        case torch.Tensor():
            return next(numbers)
        case Mapping():
            return {"dict": {str(key): tree_of(child, numbers) for key, child in result.items()}}
        case list():
            return {"list": [tree_of(child, numbers) for child in result]}
        case tuple():
            return {"tuple": [tree_of(child, numbers) for child in result]}
    leaves = torch.utils._pytree.tree_leaves(result)
    return tree_of(tuple(leaves), numbers)


def use_physical_order(graph: fx.Graph, program: ExportedProgram, signature: Signature) -> None:
    """Take and return tensors with their axes in memory order, and return mutated inputs last.

    f(x: NCHW) = g(x)    becomes    f(x: NHWC) = to_nhwc(g(to_nchw(x)))
    """
    placeholders = graph.find_nodes(op="placeholder")
    for node, value in zip(placeholders, signature.inputs):
        if not value.row_major:
            node.meta = {"val": node.meta["val"].permute(value.order)}
            users = set(node.users)
            with graph.inserting_after(placeholders[-1]):
                logical = permute(node, value.inverse_order)
            node.replace_all_uses_with(logical, users.__contains__)

    nodes = outputs(program, OutputKind.USER_OUTPUT)
    nodes += outputs(program, OutputKind.USER_INPUT_MUTATION)
    end = graph.output_node()
    with graph.inserting_before(end):
        results = [
            node if value.row_major else permute(node, value.order)
            for node, value in zip(filter(None, nodes), signature.results)
        ]
    end.args = (tuple(results),)


def permute(source: fx.Node, order: Sequence[int]) -> fx.Node:
    node = source.graph.call_function(aten.permute.default, (source, list(order)))
    node.meta["val"] = source.meta["val"].permute(order)
    return node
