"""From the arguments of a call, which may be named and nested, to the flat inputs of `main`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from padc.errors import Error
from padc.runtime.signature import Parameter, Signature, Tree, items


def is_flat(signature: Signature) -> bool:
    """Whether the inputs, given in order and by position, make a whole call."""
    parameters, count = signature.parameters, len(signature.inputs)
    leading = all(p.tree == n and not p.keyword_only for n, p in enumerate(parameters[:count]))
    return leading and all(parameter.optional for parameter in parameters[count:])


def inputs_of(
    signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[tuple[str, Any]]:
    """Each input of a call, with how the caller would spell it, such as `batch['mask']`."""
    parameters = signature.parameters or [Parameter("", n) for n in range(len(signature.inputs))]
    if (
        not kwargs
        and is_flat(signature)
        and not len(signature.inputs) < len(args) <= len(parameters)
    ):
        signature.require_count(len(args))
    given = bind(parameters, args, kwargs)
    found: list[tuple[str, Any]] = []
    for position, parameter in enumerate(parameters):
        if position in given:
            found += gather(parameter.tree, given[position], label(parameters, position))
    return found


def bind(
    parameters: Sequence[Parameter], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[int, Any]:
    """The argument for each parameter's position, by Python's rules. A name may be any string."""
    most = sum(not parameter.keyword_only for parameter in parameters)
    if len(args) > most:
        raise Error(
            f"expected at most {most} argument(s) by position, but got {len(args)}: "
            f"the model takes {needed(parameters)}"
        )
    given = dict(enumerate(args))
    positions = {p.name: position for position, p in enumerate(parameters) if p.name}
    for name, value in kwargs.items():
        if name not in positions:
            raise Error(f"unexpected argument {name!r}: the model takes {needed(parameters)}")
        if positions[name] in given:
            raise Error(f"the argument {name!r} is given twice")
        given[positions[name]] = value
    for position, parameter in enumerate(parameters):
        if position not in given and not parameter.optional:
            missing = label(parameters, position)
            raise Error(f"{missing} is missing: the model takes {needed(parameters)}")
    return given


def label(parameters: Sequence[Parameter], position: int) -> str:
    return parameters[position].name or f"argument {position}"


def needed(parameters: Sequence[Parameter]) -> str:
    names = [label(parameters, n) for n, p in enumerate(parameters) if not p.optional]
    return ", ".join(names) or "no arguments"


def gather(tree: Tree, given: Any, place: str) -> Iterator[tuple[str, Any]]:
    """The inputs in `given`, in the order of their numbers, if it nests as `tree` says."""
    match tree:
        case int():
            yield place, given
        case None | {"constant": _}:
            fixed = tree and tree["constant"]
            if not is_same_constant(given, fixed):
                raise Error(f"{place}: the model is compiled for {fixed!r}, but got {show(given)}")
        case {"namedtuple": fields} if not isinstance(given, tuple | list):
            for name, child in [*fields.items(), *dict.fromkeys(tree["absent"]).items()]:
                if not hasattr(given, name):
                    raise Error(f"{place}: expected a field {name!r}, but got {show(given)}")
                yield from gather(child, getattr(given, name), f"{place}.{name}")
        case {"dict": _} | {"output": _}:
            children = dict(items(tree))
            if not isinstance(given, Mapping) or given.keys() != children.keys():
                raise Error(f"{place}: expected the keys {list(children)}, but got {show(given)}")
            for key, child in children.items():
                yield from gather(child, given[key], f"{place}[{key!r}]")
        case _:
            trees = [child for _, child in items(tree)]
            if not isinstance(given, tuple | list) or len(given) != len(trees):
                raise Error(f"{place}: expected {len(trees)} item(s), but got {show(given)}")
            for position, child in enumerate(trees):
                yield from gather(child, given[position], f"{place}[{position}]")


def is_same_constant(given: Any, fixed: Any) -> bool:
    given = given.item() if isinstance(given, np.generic) else given
    return isinstance(given, type(fixed)) and given == fixed


def show(given: Any) -> str:
    if given is None or isinstance(given, int | float | str):
        return repr(given)
    if isinstance(given, Mapping):
        return f"the keys {list(given)}"
    kind = f"a {type(given).__name__}"
    return f"{kind} of {len(given)}" if isinstance(given, tuple | list) else kind
