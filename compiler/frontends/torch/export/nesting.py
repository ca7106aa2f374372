"""How a torch model's arguments and results nest, and which parameter each argument is for."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from padc.errors import Error
from padc.runtime import tensors
from padc.runtime.signature import Parameter, Tree

CONSTANTS = (type(None), bool, int, float, str)  # what a signature can hold
POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def children(nested: Any) -> dict[Any, Any] | None:
    """What a container holds, by key, field or position. None if `nested` is no container."""
    if isinstance(nested, Mapping):
        return dict(nested.items())
    if isinstance(nested, list | tuple):
        return dict(zip(getattr(nested, "__match_args__", range(len(nested))), nested))
    if fields := fields_of(nested):
        return {name: value for name in fields if (value := getattr(nested, name)) is not None}
    return None


def fields_of(record: Any) -> list[str]:
    if dataclasses.is_dataclass(record) and not isinstance(record, type):
        return [field.name for field in dataclasses.fields(record)]
    return list(vars(record)) if isinstance(record, SimpleNamespace) else []


def map_leaves(nested: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of `nested`, in containers of the same classes, with `function` of each leaf."""
    if (old := children(nested)) is None:
        return function(nested)
    new = {key: map_leaves(child, function) for key, child in old.items()}
    if isinstance(nested, list | tuple):
        plain = list if isinstance(nested, list) else tuple
        return getattr(nested, "_make", plain)(new.values())
    result = copy.copy(nested)
    for key, child in new.items():
        if isinstance(nested, Mapping):
            result[key] = child
        else:
            object.__setattr__(result, key, child)  # The class may be frozen.
    return result


def parts_of(nested: Any) -> Iterator[Any]:
    """`nested`, and all that is in it at any depth."""
    yield nested
    for child in (children(nested) or {}).values():
        yield from parts_of(child)


def tree_of(nested: Any, of_leaf: Callable[[Any], Tree]) -> Tree:
    if (held := children(nested)) is None:
        return of_leaf(nested)
    trees = {key: tree_of(child, of_leaf) for key, child in held.items()}
    absent = [name for name in fields_of(nested) if name not in held]
    names = {"name": type(nested).__name__, "absent": absent}
    if isinstance(nested, Mapping):
        if held and all(getattr(nested, str(key), names) is x for key, x in held.items()):
            return {"output": trees, **names}  # Its keys are attributes too.
        if all(isinstance(key, str) for key in held):
            return {"dict": trees}
        keys = [key if isinstance(key, CONSTANTS) else str(key) for key in held]
        return {"dict": dict(zip(map(repr, keys), trees.values())), "keys": keys}
    if isinstance(nested, list | tuple) and not hasattr(nested, "__match_args__"):
        return {"list" if isinstance(nested, list) else "tuple": list(trees.values())}
    return {"namedtuple": trees, **names}


def flatten_results(returned: Any) -> tuple[list[torch.Tensor], Tree]:
    results: list[torch.Tensor] = []

    def of_leaf(leaf: Any) -> Tree:
        if isinstance(leaf, torch.Tensor):
            results.append(leaf)
            return len(results) - 1
        if leaf is not None and pytree.tree_is_leaf(leaf):
            raise Error(f"the model must return tensors, but returns a {type(leaf).__name__}")
        return None if leaf is None else tree_of(tuple(pytree.tree_leaves(leaf)), of_leaf)

    return results, tree_of(returned, of_leaf)


def is_number(given: Any) -> bool:
    return isinstance(given, int | float | np.number | np.bool_)


def is_array(given: Any) -> bool:
    return isinstance(given, torch.Tensor | np.ndarray)


class Arguments:
    """The example call of a module. Its inputs are its tensors, its arrays and its numbers.

    Strings and None are constants of the model. So are the numbers of a `fixed` kind, as NumPy
    spells it, and any bool that is not itself a positional argument: that is an option.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        fixed: str = "",
    ) -> None:
        self.module, self.args, self.fixed = module, list(args), fixed
        self.declared = parameters_of(module)
        in_order = [name for name in self.declared if name in kwargs]
        self.kwargs = {name: kwargs[name] for name in [*in_order, *kwargs]}
        self.inputs: list[Any] = []
        self.varies: list[bool] = []  # for each leaf, whether it is an input
        by_position = [self.add(x, is_option=not is_number(x)) for x in self.args]
        by_name = {name: self.add(x, is_option=True) for name, x in self.kwargs.items()}
        self.trees = by_position, by_name
        self.parameters = tuple(self.match(list(by_position), dict(by_name)))
        if not self.inputs and any(isinstance(x, str) for x in self.args):
            raise self.refusal("")

    def add(self, argument: Any, is_option: bool) -> Tree:
        fixed = self.fixed + "b" * is_option

        def of_leaf(leaf: Any) -> Tree:
            varies = is_array(leaf) or is_number(leaf) and np.asarray(leaf).dtype.kind not in fixed
            self.varies.append(varies)
            if varies:
                self.inputs.append(leaf)
                return len(self.inputs) - 1
            return self.constant(leaf.item() if isinstance(leaf, np.generic) else leaf)

        return tree_of(argument, of_leaf)

    def constant(self, value: Any) -> Tree:
        if not isinstance(value, CONSTANTS):
            raise self.refusal(value)
        return None if value is None else {"constant": value}

    def refusal(self, given: Any) -> Error:
        expected, kind = "a tensor, an array or a number", type(given).__name__
        return Error(f"input {len(self.inputs)}: expected {expected}, but got a {kind}")

    def match(self, by_position: list[Tree], by_name: dict[str, Tree]) -> Iterator[Parameter]:
        """The parameters of `forward` that were given, and those that keep a plain default."""
        keyword_only = False
        for name, declared in self.declared.items():
            if declared.kind is declared.VAR_POSITIONAL:
                yield from (Parameter("", tree) for tree in by_position)
                by_position = []
            has_default = isinstance(declared.default, CONSTANTS)
            default = self.constant(declared.default) if has_default else ...
            keyword_only |= declared.kind not in POSITIONAL
            tree = by_position.pop(0) if by_position else by_name.pop(name, default)
            if tree is ...:
                keyword_only = True  # No later parameter is at its own position.
            else:
                name = "" if declared.kind is declared.POSITIONAL_ONLY else name
                yield Parameter(name, tree, keyword_only, optional=tree == default)
        yield from (Parameter("", tree) for tree in by_position)
        yield from (Parameter(name, tree, keyword_only=True) for name, tree in by_name.items())

    def holding(self, inputs: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """New positional and keyword arguments, with `inputs` in the place of the examples."""
        given, varies = iter(inputs), iter(self.varies)
        return map_leaves((self.args, self.kwargs), lambda x: next(given) if next(varies) else x)

    def fixing(self, kinds: str) -> "Arguments":
        return Arguments(self.module, self.args, self.kwargs, kinds)

    def tensors(self) -> list[torch.Tensor]:
        return as_tensors(self.inputs, self.module)


def parameters_of(module: torch.nn.Module) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(module.forward).parameters
    except ValueError:  # Its `forward` is a builtin.
        return {}


def as_tensors(inputs: Sequence[Any], module: torch.nn.Module) -> list[torch.Tensor]:
    """Arrays go to the device that has the weights of `module`. A number becomes a 0-d tensor."""
    inputs = [torch.tensor(np.asarray(x)) if is_number(x) else x for x in inputs]
    device = next((x.device for x in (*module.parameters(), *module.buffers())), "cpu")
    return [tensors.from_numpy(x).to(device) if isinstance(x, np.ndarray) else x for x in inputs]
