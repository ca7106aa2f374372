"""Compiles the parts of a graph, and joins them by the ops that stay in torch."""

import logging
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from padc.driver.series import Series
from padc.dynamo import constants, partition, placement, refusals, stages
from padc.dynamo.mutations import Boxed
from padc.dynamo.open_parts import OpenPart
from padc.dynamo.partition import Copies, Extract, Part, value
from padc.errors import Error
from padc.runtime.model import Model
from padc.runtime.tensors import Layout

logger = logging.getLogger("padc.dynamo")

Models = dict[tuple[fx.Node, ...], Model | OpenPart]


@dataclass(frozen=True)
class Program:
    """Does what a graph does, by calls to padc's models and to torch."""

    function: Boxed  # It empties the list, so that each argument is freed after its last use.
    is_all_padc: bool  # Then a call has no effect, and fails for no value of its inputs.


@dataclass(frozen=True)
class Job:
    """A part that has no model yet."""

    ops: tuple[fx.Node, ...]
    extract: Extract
    device: torch.device


def compile(module: fx.GraphModule, frozen: bool, is_backward: bool = False) -> Program:
    """The tensors that a `frozen` module holds become constants of the models."""
    ops = partition.ops_of(module)
    in_torch = {op: reason for op in ops if (reason := placement.objection(op, frozen))}
    models: Models = {}
    while True:
        parts, views = split(module, in_torch, frozen, is_backward)
        refusal = compile_each(parts, views, models)
        if refusal is None:
            break
        in_torch |= {op: refusal.reason for op in ops if refusals.kind_of(op) == refusal.kind}
    warn_of(in_torch)
    return Program(join(module, parts, views, models).forward, not in_torch)


def compile_open(
    module: fx.GraphModule, frozen: bool, specialising: Callable[[fx.GraphModule, bool], Boxed]
) -> Boxed:
    """Likewise for all sizes of a symbolic graph. Any refusal is an `Error`."""
    ops = partition.ops_of(module)
    in_torch = {op: reason for op in ops if (reason := placement.objection(op, frozen))}
    parts, views = split(module, in_torch, frozen)
    models: Models = {}
    for part in parts:
        if part.device and (extract := partition.extract(part.ops, views)).inputs:
            otherwise = specialising(extract.module, frozen)
            compiled = models[tuple(part.ops)] = OpenPart(extract, part.device, otherwise)
            log(compiled.model)
    warn_of(in_torch)
    return join(module, parts, views, models).forward


def split(
    module: fx.GraphModule, in_torch: Collection[fx.Node], frozen: bool, is_backward: bool = False
) -> tuple[list[Part], set[fx.Node]]:
    """The parts, and the nodes that belong to none."""
    ops = partition.ops_of(module)
    taken = [op for op in ops if op not in in_torch]
    views = partition.views_among(taken) | (constants.held_by(module) if frozen else set())
    views |= partition.recomputed_among(taken, views) if in_torch or is_backward else set()
    places = {op: placement.device_of(op) for op in taken if op not in views}
    parts = partition.split(ops, views, places)
    if is_backward:
        parts = [stage for part in parts for stage in stages.in_stages(part, views)]
    return parts, views


def warn_of(in_torch: Mapping[fx.Node, str]) -> None:
    for op, reason in in_torch.items():
        # Arithmetic on sizes is not worth a warning.
        if any(isinstance(x, torch.Tensor) for x in placement.values_of(op)):
            placement.warn(str(op.target), reason)


def log(model: Model) -> None:
    logger.info("%r: %s", model, ", ".join(kernel.name for kernel in model.kernels))


def compile_each(
    parts: Sequence[Part], views: Collection[fx.Node], models: Models
) -> refusals.Refusal | None:
    """Add the missing `models`, as far as a part that padc refuses."""
    started, failures = [], []
    with Series() as series:
        for job in jobs_for(parts, views, models):
            try:
                started.append((job, refusals.start(job.extract, job.device, series)))
            except Error as error:
                failures.append((job.extract, job.device, error))
                break
        for job, wait in started:
            try:
                model = models[job.ops] = wait()
            except Error as error:
                failures.append((job.extract, job.device, error))
            else:
                log(model)
    return refusals.blame(*failures[0]) if failures else None


def jobs_for(parts: Sequence[Part], views: Collection[fx.Node], models: Models) -> Iterator[Job]:
    for part in parts:
        if part.device and tuple(part.ops) not in models:
            extract = partition.extract(part.ops, views)
            # A model learns its device from its inputs, so torch computes what has none.
            if any(value(node).device == part.device for node in extract.inputs):
                yield Job(tuple(part.ops), extract, part.device)


def join(
    module: fx.GraphModule, parts: Sequence[Part], views: Collection[fx.Node], models: Models
) -> fx.GraphModule:
    copies = Copies(views)
    arguments = copies.graph.placeholder("arguments")
    for number, node in enumerate(module.graph.find_nodes(op="placeholder")):
        copies[node] = copies.graph.call_function(operator.getitem, (arguments, number))
    copies.graph.call_method("clear", (arguments,))
    for node in module.graph.nodes:
        if node.op == "get_attr" and node not in views:
            copies.add(node)
    for part in parts:
        if tuple(part.ops) in models:
            call(models[tuple(part.ops)], partition.extract(part.ops, views), copies)
        else:
            for node in partition.with_items(part.ops):
                copies.add(node)
    copies.add(module.graph.output_node())
    for node in copies.graph.nodes:
        node.meta = {}
    return fx.GraphModule(module, copies.graph)


def call(model: Model | OpenPart, extract: Extract, copies: Copies) -> None:
    """Results get the strides that were traced, since views of them are taken on that basis."""
    graph = copies.graph
    results = graph.call_function(model.__call__, tuple(copies[node] for node in extract.inputs))
    for number, node in enumerate(extract.outputs):
        copies[node] = graph.call_function(operator.getitem, (results, number))
        if isinstance(model, OpenPart):  # It sees to the strides itself.
            continue
        traced = value(node)
        if not Layout(model.signature.results[number], traced.device).has_order_of(traced):
            copies[node] = graph.call_function(with_strides, (copies[node], traced.stride()))


def with_strides(x: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    return x.new_empty_strided(x.shape, strides).copy_(x)
