"""What a module carries from one call to the next, and whether a compiled model can carry it too.

A tensor that a call writes, or reads and then replaces by one of the same shape and type, is state:
an input and a result of the graph. Any other change, such as a flag that is set or a table that is
cached, is admitted only if a second call is shown to compute just what the first does.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from padc.errors import Error
from padc.frontends.torch.export.attributes import VALUES, Path, Snapshot, is_same, name_of
from padc.frontends.torch.export.calls import Call, shares_memory
from padc.frontends.torch.export.checks import show
from padc.frontends.torch.graph import boundary
from padc.runtime.overlap import array_over, overlap

# The paths of one tensor of the state. There are several if they share a tensor that is written.
Group = tuple[Path, ...]

STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def state_of(call: Call, real: Mapping[Path, Tensor]) -> list[Group]:
    """`real` has the tensors that the module held before it was exported."""
    groups: dict[Hashable, list[Path]] = {}
    for path in call.written:
        if path[-1] in STATISTICS and is_norm(call.before, path):
            raise boundary.training_error(name_of(path))
        require_alone(path, real)
        groups[id(real[path])] = [other for other in real if real[other] is real[path]]
    grouped = {path for group in groups.values() for path in group}
    used = call.read | {id(call.after[path]) for path in call.assigned}
    for path in call.assigned:
        fits = is_like(call.before[path], call.after[path])
        if path not in grouped and fits and id(call.before[path]) in used:
            groups |= {other: [other] for other in with_repeats(path, real)}
    return list(map(tuple, groups.values()))


def with_repeats(path: Path, real: Mapping[Path, Tensor]) -> list[Path]:
    """`path`, and the places of its sequence that hold the same tensor, as in `[zeros] * 3`."""
    if not isinstance(path[-1], int):
        return [path]
    return [other for other in real if other[:-1] == path[:-1] and real[other] is real[path]]


def is_norm(snapshot: Snapshot, buffer: Path) -> bool:
    owner = snapshot[buffer[:-2]]
    return isinstance(owner, type) and issubclass(owner, torch.nn.modules.batchnorm._NormBase)


def is_like(first: Any, second: Any) -> bool:
    both = isinstance(first, Tensor) and isinstance(second, Tensor)
    return both and (first.shape, first.dtype) == (second.shape, second.dtype)


def require_alone(path: Path, real: Mapping[Path, Tensor]) -> None:
    elements = array_over(real[path])
    for other, tensor in real.items():
        if tensor is not real[path] and overlap(elements, array_over(tensor)):
            raise sharing(path, other)


def require_same_sharing(call: Call, state: Sequence[Group]) -> None:
    """A tensor that is written must be left at the same paths, or the next call would differ."""
    held = call.after.tensors()
    for group in state:
        if group[0] in call.written:
            own = held[group[0]]
            for path, tensor in held.items():
                if tensor is not own if path in group else shares_memory(own, tensor):
                    raise sharing(group[0], path)


def sharing(written: Path, other: Path) -> Error:
    return Error(
        f"the model writes to its {name_of(written)!r}, which shares memory with "
        f"{name_of(other)!r}: padc cannot keep that from call to call, so clone one of them"
    )


def other_changes(call: Call) -> list[Path]:
    """The assignments that do not replace a tensor by one of the same shape and type."""
    return [path for path in call.assigned if not is_like(call.before[path], call.after[path])]


def unsettled(first: Call, second: Call) -> list[Path]:
    """Where the second call leaves the module otherwise than the first, tensors' values aside."""
    touched = {*first.assigned, *first.written}

    def is_settled(path: Path) -> bool:
        old, new = first.after[path], second.after[path]
        if second.adds_outside(path):
            return True
        if isinstance(new, Tensor):
            return is_like(old, new) and path in touched
        return is_same(old, new) if isinstance(new, (*VALUES, type)) else type(old) is type(new)

    return [path for path in (*second.assigned, *second.written) if not is_settled(path)]


def refusal(path: Path, old: Any, new: Any) -> Error:
    before, after = describe(old), describe(new)
    return Error(
        f"padc cannot keep the model's {name_of(path)!r} from call to call: it is {before} before "
        f"a call, and {after} after it. State must be a tensor of one shape and type from the "
        "start, such as zeros"
    )


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return show(value)
    if isinstance(value, bytes):
        return "a NumPy array"
    return f"a {value.__name__}" if isinstance(value, type) else show(value)


def are_calls_alike(program: ExportedProgram, inputs: int) -> bool:
    """Whether the two halves of the results are one function, of the first and the next `inputs`.

    Each node is numbered by its op and its operands' numbers, so equal expressions get one number.
    """
    specs = program.graph_signature.input_specs
    placeholders = program.graph.find_nodes(op="placeholder")
    given = [n for n, spec in zip(placeholders, specs) if spec.kind == InputKind.USER_INPUT]
    literals = {
        node: repr((show(value), value.tolist()))  # Each call lifts a `torch.tensor` of its own.
        for node, spec in zip(placeholders, specs)
        if str(spec.target).startswith("lifted_tensor")
        and isinstance(value := program.constants[str(spec.target)], Tensor)
    }
    expressions: dict[str, int] = {}

    def number_nodes(own_inputs: Sequence[fx.Node]) -> dict[fx.Node, int]:
        leaves = literals | {node: f"input {n}" for n, node in enumerate(own_inputs)}
        numbers: dict[fx.Node, int] = {}
        for node in program.graph.nodes:
            operands = fx.map_arg((node.args, node.kwargs), lambda x: f"%{numbers[x]}")
            text = leaves.get(node, repr((node.op, node.target, operands)))
            numbers[node] = expressions.setdefault(text, len(expressions))
        return numbers

    results = boundary.outputs(program, OutputKind.USER_OUTPUT)
    half = len(results) // 2
    first, second = number_nodes(given[:inputs]), number_nodes(given[inputs : 2 * inputs])
    # A random number that the first call draws and keeps would be drawn anew by each call.
    kept = ancestors(results[:half]) & ancestors(results[half:])
    return [first[y] for y in results[:half]] == [second[y] for y in results[half:]] and not any(
        torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in kept
    )


def ancestors(nodes: Sequence[fx.Node]) -> set[fx.Node]:
    """`nodes`, and all that they are computed from."""
    found, pending = set(nodes), list(nodes)
    while pending:
        new = set(pending.pop().all_input_nodes) - found
        found |= new
        pending += new
    return found
