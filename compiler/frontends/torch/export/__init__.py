"""Exports a module as a function of flat tensors, its state among them, and leaves it as it was.

inputs:   the tensors among the arguments, then the state
results:  the tensors that the module returns, then the new state
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from padc.errors import Error
from padc.frontends import dynamic_shapes
from padc.frontends.dynamic_shapes import OpenAxes
from padc.frontends.torch.decompositions.composites import Traceable
from padc.frontends.torch.decompositions.recurrences import AsLoops
from padc.frontends.torch.export import attributes, checks, open_axes, traced
from padc.frontends.torch.export import calls as torch_calls
from padc.frontends.torch.export import state as torch_state
from padc.frontends.torch.export.attributes import Path, name_of
from padc.frontends.torch.export.calls import Call
from padc.frontends.torch.export.nesting import Arguments, flatten_results, is_number
from padc.frontends.torch.export.state import Group
from padc.frontends.torch.graph import boundary
from padc.runtime import tensors
from padc.runtime.signature import Kept, Signature, Tree

# By NumPy's letters, the kinds of number that are made constants until the model can be exported.
FIXED_KINDS = ("b", "biu", "biuf")


@dataclass(frozen=True)
class Exported:
    program: ExportedProgram
    arguments: Arguments
    inputs: list[Tensor]  # of `program`
    tree: Tree
    state: tuple[Kept, ...]
    axes: OpenAxes

    def signature(self, functional: boundary.Functional) -> Signature:
        """`functional` is the decomposed `program`. The new state is laid out as the old one is."""
        flat = boundary.signature_of(self.program, functional, self.inputs, self.axes)
        results, end = list(flat.results), len(flat.results) - len(flat.mutated)
        results[end - len(self.state) : end] = flat.inputs[len(self.arguments.inputs) :]
        parameters, tree, state = self.arguments.parameters, self.tree, self.state
        return replace(flat, results=tuple(results), tree=tree, parameters=parameters, state=state)


def export(arguments: Arguments, axes: OpenAxes) -> Exported:
    """Trace with all that may vary left open, and fix only as much as the model needs to know."""
    if not axes and traced.is_exported(arguments.module):
        return as_traced(arguments)
    outcomes: list[Exported | Exception] = []
    for attempt in attempts(arguments):
        for reads_weights in (False, True):
            try:
                own = renumbered(axes, arguments, attempt)
                exported = Exporter(attempt, reads_weights, own).export()
            except Error:
                raise
            except Exception as error:
                outcomes.append(error)
                continue
            if not any(node.meta.get("unbacked_bindings") for node in exported.program.graph.nodes):
                return exported
            outcomes.append(exported)
        if usable := [x for x in outcomes if isinstance(x, Exported) and has_static_results(x)]:
            return usable[-1]
    last = next((x for x in reversed(outcomes) if isinstance(x, Exported)), outcomes[-1])
    if isinstance(last, Exception):
        raise last
    return last


def as_traced(arguments: Arguments) -> Exported:
    assert isinstance(arguments.module, torch.fx.GraphModule)
    program = traced.program_of(arguments.module, arguments.tensors())
    results = boundary.outputs(program, OutputKind.USER_OUTPUT)
    _, tree = flatten_results(tuple(y.meta["val"] for y in results))
    return Exported(program, arguments, arguments.tensors(), tree, (), {})


def attempts(arguments: Arguments) -> Iterator[Arguments]:
    yield arguments
    for kinds in FIXED_KINDS:
        if len((fewer := arguments.fixing(kinds)).inputs) < len(arguments.inputs):
            yield (arguments := fewer)


def renumbered(axes: OpenAxes, old: Arguments, new: Arguments) -> OpenAxes:
    """`axes`, where `new` has made constants of some of the numbers among the inputs."""
    tensors = ([n for n, x in enumerate(a.inputs) if not is_number(x)] for a in (old, new))
    numbers = dict(zip(*tensors))
    return {(numbers[number], axis): dim for (number, axis), dim in axes.items()}


def has_static_results(exported: Exported) -> bool:
    """Whether no size of a result depends on the data."""
    results = boundary.outputs(exported.program, OutputKind.USER_OUTPUT)
    return not any(free_unbacked_symbols(y.meta["val"].shape) for y in results)


def require_same_types(exported: Exported, signature: Signature) -> None:
    """A 0-d tensor may promote a result where a Python number would not."""
    if not any(map(is_number, exported.arguments.inputs)):
        return
    _, call = Exporter(exported.arguments.fixing(FIXED_KINDS[-1]), True, {}).trace_once([])
    for number, (y, value) in enumerate(zip(call.results, signature.results)):
        if y.dtype != getattr(torch, value.dtype):
            raise Error(
                f"a number among the inputs would make result {number} {value}, not {y.dtype}: "
                "pass it as a 0-d tensor of the type that you mean"
            )


class Exporter:
    def __init__(self, arguments: Arguments, reads_weights: bool, axes: OpenAxes) -> None:
        self.arguments, self.examples, self.axes = arguments, arguments.tensors(), axes
        self.real = attributes.Snapshot(arguments.module).tensors()
        self.weights = self.real if reads_weights else {}

    def export(self) -> Exported:
        program, call = self.trace_once([])
        state: list[Group] = []
        # A move from one place to another shows only once the two hold different tensors.
        while more := [g for g in torch_state.state_of(call, self.real) if g not in state]:
            state += more
            try:
                program, call = self.trace_once(state)
            except Exception as error:
                names = ", ".join(repr(name_of(group[0])) for group in state)
                error.__notes__ = [f"each call changes {names}, so no value of that is known"]
                raise
        changes = torch_state.other_changes(call)
        if changes or call.strays:
            self.require_repeatable(call, changes, state)
        kept = (Kept.of(name_of(path), tensors.to_numpy(self.real[path])) for path, *_ in state)
        shapes = [boundary.shape_of(x) for x in boundary.user_inputs(program)]
        axes = dynamic_shapes.without_fixed(self.axes, shapes, self.arguments.parameters)
        return Exported(program, self.arguments, self.inputs(state), call.tree, tuple(kept), axes)

    def inputs(self, state: Sequence[Group]) -> list[Tensor]:
        return [*self.examples, *(self.real[group[0]] for group in state)]

    def call(self, inputs: Sequence[Tensor], state: Sequence[Group]) -> tuple[Call, list[Tensor]]:
        """The call, and the results of the flat function."""
        count = len(self.examples)
        copies = [x.clone() for x in inputs[count:]]  # which the module may write to
        placed = {path: x for group, x in zip(state, copies) for path in group}
        call = torch_calls.call(self.arguments, inputs[:count], placed, self.weights)
        for (path, *_), old in zip(state, inputs[count:]):
            if not torch_state.is_like(old, call.after[path]):  # as after `resize_` or `t_`
                raise torch_state.refusal(path, old, call.after[path])
        torch_state.require_same_sharing(call, state)
        return call, [*call.results, *(call.after[group[0]] for group in state)]

    def trace_once(self, state: Sequence[Group]) -> tuple[ExportedProgram, Call]:
        calls: list[Call] = []

        def once(inputs: Sequence[Tensor]) -> list[Tensor]:
            call, results = self.call(inputs, state)
            calls.append(call)
            return results

        return trace(self.arguments.module, once, self.inputs(state), self.axes), calls[-1]

    def require_repeatable(self, call: Call, changes: list[Path], state: Sequence[Group]) -> None:
        """A number that keeps changing, such as a count of calls, must have no effect."""
        suspects: list[Path] = []
        with contextlib.suppress(Exception):  # Then the second call is not like the first.
            alike, suspects = self.trace_twice(state, [])
            if suspects and all(is_number(call.after[path]) for path in suspects):
                alike, others = self.trace_twice(state, suspects)
                suspects = others if alike else suspects
            if alike and not suspects:
                return
        if not changes:
            raise torch_calls.stray_error(call.strays[0])
        path = next((path for path in suspects if path in changes), changes[0])
        raise torch_state.refusal(path, call.before[path], call.after[path])

    def trace_twice(
        self, state: Sequence[Group], counters: Sequence[Path]
    ) -> tuple[bool, list[Path]]:
        """Whether two calls compute the same, and where the second leaves the module otherwise.

        In the second call, each of the `counters` is a tensor whose value is unknown.
        """
        examples, module = self.inputs(state), self.arguments.module
        count, calls = len(examples), []

        def twice(inputs: Sequence[Tensor]) -> list[Tensor]:
            results = []
            for start, unknown in ((0, ()), (count, counters)):
                for path, counter in zip(unknown, inputs[2 * count :]):
                    attributes.put(module, path, counter.clone())
                given = [x.clone() for x in inputs[start : start + count]]
                call, own = self.call(given, state)
                calls.append(call)
                paths = [p for p in calls[0].assigned if not calls[0].adds_outside(p)]
                left = [call.after[path] for path in paths if path not in counters]
                results += [x.clone() for x in (*own, *given, *left) if isinstance(x, Tensor)]
            return results

        unknowns = [torch.zeros((), dtype=torch.float64)] * len(counters)
        program = trace(module, twice, [*examples, *examples, *unknowns], {}).run_decompositions({})
        alike = calls[0].tree == calls[1].tree and torch_state.are_calls_alike(program, count)
        return alike, [path for path in torch_state.unsettled(*calls) if path not in counters]


def trace(
    module: torch.nn.Module,
    function: Callable[[Sequence[Tensor]], list[Tensor]],
    examples: Sequence[Tensor],
    axes: OpenAxes,
) -> ExportedProgram:
    """Export `function`, which calls `module`."""

    class Flat(torch.nn.Module):
        def run(self, *inputs: Tensor) -> tuple[Tensor, ...]:
            with attributes.restoring(module):
                return tuple(function(inputs))

        forward = run  # An op's source lines are those of the functions that have this name.

    flat = Flat()
    flat.add_module(boundary.ROOT, module)
    # Export replaces the module's lists and dictionaries by copies.
    with attributes.restoring(module) as held, torch.inference_mode(False), torch.no_grad():
        count_writes(held)
        # It would take two inputs that share memory to do so in every call.
        distinct = [x.new_empty_strided(x.shape, x.stride()) for x in examples]
        for number, _ in axes:  # The stride of a gap would be a symbol too.
            x = examples[number]
            order = boundary.value_of(x).order
            distinct[number] = torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)
        sizes = open_axes.for_export(axes, len(examples))
        with checks.NamingFailedCalls(), AsLoops(), Traceable():
            return torch.export.export(flat, tuple(distinct), dynamic_shapes=sizes)


def count_writes(held: attributes.Snapshot) -> None:
    """Replace each inference tensor by a copy that has a version."""
    copies: dict[int, Any] = {}
    for path, tensor in held.tensors().items():
        if not torch.nn.parameter.is_lazy(tensor) and tensor.is_inference():
            attributes.put(held.module, path, copy.deepcopy(tensor, copies))
