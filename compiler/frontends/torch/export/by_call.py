"""Decomposes an exported graph one distinct call at a time, where that is sure to be right.

`run_decompositions` traces the whole graph twice more, although a model repeats a few calls many
times. Here each distinct call is traced once, by the same tracers, and its ops are copied to every
place that makes the call. That needs static sizes, and no write that another tensor could see.
"""

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.export import ExportedProgram, _trace, exported_program
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import NodeSource
from torch.utils import _pytree as pytree

from padc.frontends.torch.decompositions import DECOMPOSITIONS
from padc.frontends.torch.graph.boundary import Decomposed, Functional

# A custom op is only a name in the graph, and its owner may change what it decomposes into.
OWN_NAMESPACES = ("aten", "prims", "quantized_decomposed", "padc")
PROVENANCE = ("stack_trace", "nn_module_stack")


class NotLocal(Exception):
    """What a call means depends on more than its own operands."""


@dataclass(frozen=True)
class Template:
    """The ops that one call decomposes into, as nodes of a graph that has those of all calls."""

    operands: Sequence[fx.Node]
    nodes: Sequence[fx.Node]
    result: Any  # a node, None, or a list of those


def decompose(program: ExportedProgram) -> Functional:
    """The graph with no write and no op of `DECOMPOSITIONS`. Errors come from torch's own way."""
    with contextlib.suppress(Exception):
        return decompose_by_call(program)
    return program.run_decompositions(DECOMPOSITIONS)


def decompose_by_call(program: ExportedProgram) -> Decomposed:
    for node in program.graph.nodes:
        require_local(node)
    keys = {node: key_of(node) for node in program.graph.nodes if is_aten(node)}
    distinct = {key: node for node, key in keys.items()}
    templates = dict(zip(distinct, trace(list(distinct.values()))))
    graph, values = fx.Graph(), dict[fx.Node, Any]()
    for node in program.graph.nodes:
        if node in keys:
            operands = [values[operand] for operand in node.all_input_nodes]
            values[node] = instantiate(templates[keys[node]], operands, node, graph)
        elif node.target is operator.getitem:
            results, number = fx.map_arg(node.args, values.__getitem__)
            values[node] = results[number]  # type: ignore[index]
        else:
            values[node] = graph.node_copy(node, values.__getitem__)
    graph.eliminate_dead_code(lambda node: node.op != "call_function")
    module = fx.GraphModule(torch.nn.Module(), graph)
    return Decomposed(module, program.graph_signature, program.state_dict, program.constants)


def is_aten(node: fx.Node) -> bool:
    op = node.target
    return isinstance(op, torch._ops.OpOverload) and op.namespace in OWN_NAMESPACES


def tensors_of(node: fx.Node) -> list[Any]:
    return [x for x in pytree.tree_leaves(node.meta.get("val")) if x is not None]


def require_local(node: fx.Node) -> None:
    if node.op == "output":
        return
    is_known = node.op == "placeholder" or node.target is operator.getitem or is_aten(node)
    reads_storage = "as_strided" in str(node.target)
    if not is_known or reads_storage or not all(map(is_static, tensors_of(node))):
        raise NotLocal
    if is_in_place(node) and not is_unobserved(node):
        raise NotLocal


def is_static(x: Any) -> bool:
    is_plain = type(x) is FakeTensor and x.layout is torch.strided
    return is_plain and all(type(n) is int for n in (*x.shape, *x.stride(), x.storage_offset()))


def is_in_place(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def is_unobserved(write: fx.Node) -> bool:
    """Whether only the write's own result can show what it does to its first operand."""
    target = write.args[0]
    if not isinstance(target, fx.Node) or not is_aten(target) or not shares_memory(write, target):
        return False
    owns_memory = is_in_place(target) or not any(
        shares_memory(target, operand) for operand in target.all_input_nodes
    )
    readers = [user for user in target.users if user is not write]
    return owns_memory and all(user < write and not shares_memory(user, target) for user in readers)


def shares_memory(first: fx.Node, second: fx.Node) -> bool:
    pairs = ((x, y) for x in tensors_of(first) for y in tensors_of(second))
    return any(x.untyped_storage() is y.untyped_storage() for x, y in pairs)


def describe(x: torch.Tensor) -> tuple[object, ...]:
    return x.shape, x.stride(), x.storage_offset(), x.dtype, x.device, x.is_conj(), x.is_neg()


def key_of(call: fx.Node) -> tuple[object, ...]:
    """All that decides how a call decomposes. `repr` tells 1 from 1.0, and 0.0 from -0.0."""
    operands = call.all_input_nodes
    arguments = fx.map_arg((call.args, call.kwargs), lambda node: f"%{operands.index(node)}")
    return call.target, repr(arguments), *(describe(node.meta["val"]) for node in operands)


def trace(calls: Sequence[fx.Node]) -> list[Template]:
    """The calls share their inputs, but no two operands of one call are the same input."""
    inputs: dict[object, torch.Tensor] = {}
    slots = [
        [(number, describe(node.meta["val"])) for number, node in enumerate(call.all_input_nodes)]
        for call in calls
    ]
    mode = next(x.fake_mode for call in calls for x in tensors_of(call))
    with mode:
        for call, own in zip(calls, slots):
            for slot, node in zip(own, call.all_input_nodes):
                if slot not in inputs:
                    inputs[slot] = node.meta["val"].detach()
    structures: list[pytree.TreeSpec] = []

    def run_all(*given: torch.Tensor) -> list[Any]:
        traced = dict(zip(inputs, given))
        results = [run(call, [traced[slot] for slot in own]) for call, own in zip(calls, slots)]
        leaves, structure = pytree.tree_flatten(results)
        structures.append(structure)
        return leaves

    with mode, as_in_run_decompositions() as remaining:
        graph = make_fx(run_all, remaining)(*inputs.values()).graph
    for node in graph.nodes:
        require_local(node)
    placeholders = dict(zip(inputs, graph.find_nodes(op="placeholder"), strict=True))
    results = structures[0].unflatten(graph.output_node().args[0])  # type: ignore[arg-type]
    return [
        Template([placeholders[slot] for slot in own], computation_of(result, call), result)
        for call, own, result in zip(calls, slots, results)
    ]


@functools.cache
def split_decompositions() -> tuple[dict[Any, Any], ...]:
    """Those of composite ops, which the dispatcher applies, and those that the tracer does."""
    return exported_program._split_decomp_table_to_cia_and_python_decomp(dict(DECOMPOSITIONS))


@contextlib.contextmanager
def as_in_run_decompositions() -> Iterator[dict[Any, Any]]:
    """Set the dispatcher up as torch does, and give the decompositions that are the tracer's."""
    composite, remaining = split_decompositions()
    with (
        exported_program._override_composite_implicit_decomp(composite),
        _trace._ignore_backend_decomps(),
        enable_python_dispatcher(),
        FunctionalTensorMode(export=True),
    ):
        yield remaining


def run(call: fx.Node, operands: Sequence[torch.Tensor]) -> Any:
    """Make the call with no write. Some ops write although their schemas do not say so."""
    wrapped = dict(zip(call.all_input_nodes, map(FunctionalTensor.to_functional, operands)))
    arguments: Any = fx.map_arg((call.args, call.kwargs), wrapped.__getitem__)
    result = call.target(*arguments[0], **arguments[1])  # type: ignore[operator]
    may_write = call.args[0] if is_in_place(call) else None
    for node, x in wrapped.items():
        if torch._functionalize_has_metadata_mutation(x.elem):
            raise NotLocal
        is_written = torch._functionalize_has_data_mutation(x.elem)  # type: ignore[attr-defined]
        if is_written and node is not may_write:
            raise NotLocal
    return pytree.tree_map_only(FunctionalTensor, FunctionalTensor.from_functional, result)


def computation_of(result: Any, call: fx.Node) -> list[fx.Node]:
    """The nodes that `result` depends on, in order. It must have the types of the call's own."""
    pending = [node for node in pytree.tree_leaves(result) if node is not None]
    given = [(node.meta["val"].shape, node.meta["val"].dtype) for node in pending]
    if given != [(x.shape, x.dtype) for x in tensors_of(call)]:
        raise NotLocal
    found = set()
    while pending:
        if (node := pending.pop()) not in found and node.op != "placeholder":
            found.add(node)
            pending += node.all_input_nodes
    if any(map(is_in_place, found)):
        raise NotLocal
    return sorted(found)


def instantiate(
    template: Template, operands: Sequence[fx.Node], call: fx.Node, graph: fx.Graph
) -> Any:
    """Add the template's ops to `graph`, with the source lines of `call`."""
    values = dict(zip(template.operands, operands))
    provenance = {name: call.meta[name] for name in PROVENANCE if name in call.meta}
    provenance["from_node"] = [NodeSource(call)]
    for node in template.nodes:
        values[node] = graph.node_copy(node, values.__getitem__)
        values[node].meta = {"val": node.meta["val"], **provenance}
    return fx.map_arg(template.result, values.__getitem__)
