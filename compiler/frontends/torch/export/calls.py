"""One call of a module while it is being exported, and what that call does to the module."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from padc.errors import Error
from padc.frontends.torch.export import attributes, nesting
from padc.frontends.torch.export.attributes import Path, Snapshot
from padc.frontends.torch.export.checks import show
from padc.frontends.torch.export.constants import ReadingConstants
from padc.frontends.torch.export.nesting import Arguments
from padc.runtime.signature import Tree


@dataclass(frozen=True)
class Call:
    results: list[Tensor]
    tree: Tree
    before: Snapshot
    after: Snapshot
    written: list[Path]  # the tensors of `before` that changed in place
    read: set[int]  # the identities of the tensors that an op took or the module returned
    strays: list[Tensor]  # those that an op took from a place which no snapshot reaches

    @cached_property
    def assigned(self) -> list[Path]:
        return self.before.changes(self.after)

    def adds_outside(self, path: Path) -> bool:
        """Whether `path` is new and outside the module, as in the list that a hook appends to."""
        return path not in self.before.leaves and self.after.is_outside(path)


def call(
    arguments: Arguments,
    inputs: Sequence[Tensor],
    state: Mapping[Path, Tensor],
    weights: Mapping[Path, Tensor],
) -> Call:
    """Call the module with `state` put in its place. It may read the values of real `weights`."""
    module = arguments.module
    for path, tensor in state.items():
        attributes.put(module, path, tensor)
    before, watcher = Snapshot(module), Watcher()
    held = before.tensors()
    versions = {path: version_of(tensor) for path, tensor in held.items()}
    known = [(held[path], x) for path, x in weights.items() if path in held and path not in state]
    args, kwargs = given = arguments.holding(inputs)
    containers = {id(x): (x, nesting.children(x)) for x in nesting.parts_of(given)}
    with ReadingConstants(known) if weights else contextlib.nullcontext(), watcher:
        returned = run(module, args, kwargs)
    require_arguments_kept(list(containers.values()), returned)
    strays = watcher.strays(list(held.values()))
    results, tree = nesting.flatten_results(returned)
    written = [path for path, tensor in held.items() if version_of(tensor) != versions[path]]
    read = {*watcher.operands, *map(id, results)}
    return Call(results, tree, before, Snapshot(module), written, read, strays)


def run(module: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A graph is interpreted, so that each of its ops keeps the source line that it came from."""
    if not isinstance(module, fx.GraphModule):
        return module(*args, **kwargs)
    vars(module)["forward"] = partial(interpret, module, signature(module.forward).bind)
    try:
        return module(*args, **kwargs)
    finally:
        del vars(module)["forward"]


def interpret(
    module: fx.GraphModule, bind: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    bound = bind(*args, **kwargs)
    bound.apply_defaults()
    with fx.traceback.preserve_node_meta():
        return fx.Interpreter(module).run(*bound.arguments.values())


def require_arguments_kept(containers: Sequence[tuple[Any, Any]], returned: Any) -> None:
    """A caller would not see a change to a list or a dictionary, unless the model returns it."""
    seen_again = set(map(id, nesting.parts_of(returned)))
    for container, before in containers:
        after = nesting.children(container) or {}
        is_kept = [*map(id, (before or {}).values())] == [*map(id, after.values())]
        if not is_kept and id(container) not in seen_again:
            raise Error(
                f"the model changes a {type(container).__name__} among its arguments, which its "
                "caller would not see: have it return the new values, or change a copy"
            )


def version_of(tensor: Tensor) -> int:
    """How often `tensor` or any view of it has been written. An inference tensor does not say."""
    with torch._C.DisableTorchFunction():
        return 0 if tensor.is_inference() else tensor._version


class Watcher(TorchFunctionMode):
    """Notes the operands of each op, and makes a write through `.data` one that export sees.

    Export does run an op whose operands are all real, so what such an op wrote is undone on exit.
    """

    def __init__(self) -> None:
        super().__init__()
        self.operands: dict[int, tuple[Tensor, int]] = {}  # each with its version when first seen
        self.saved: list[tuple[Tensor, Tensor]] = []  # each real operand, and its elements

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for tensor, elements in reversed(self.saved):
            if self.is_written(tensor):
                with for_real():
                    tensor.detach().copy_(elements)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        fx.node.map_aggregate((args, kwargs), self.note)
        if function == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        if function == Tensor.data.__set__:  # type: ignore[attr-defined]
            return set_data(*args)
        return function(*args, **(kwargs or {}))

    def note(self, operand: Any) -> Any:
        if isinstance(operand, Tensor) and id(operand) not in self.operands:
            self.operands[id(operand)] = operand, version_of(operand)
            if type(operand) in (Tensor, torch.nn.Parameter):
                with for_real():
                    self.saved.append((operand, operand.detach().clone()))
        return operand

    def strays(self, held: Sequence[Tensor]) -> list[Tensor]:
        """The real operands that are not among `held`, once it is clear that none was written."""
        places = set(map(id, held))
        strays = [tensor for tensor, _ in self.saved if id(tensor) not in places]
        for tensor in filter(self.is_written, strays):
            raise stray_error(tensor)
        return strays

    def is_written(self, operand: Tensor) -> bool:
        return version_of(operand) != self.operands[id(operand)][1]


def stray_error(tensor: Tensor) -> Error:
    return Error(
        f"the model changes a tensor ({show(tensor)}) that is not among its attributes: "
        "register it as a buffer, to have it kept from call to call"
    )


@contextlib.contextmanager
def for_real() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def set_data(tensor: Tensor, value: Tensor) -> None:
    if show(tensor) != show(value):
        raise Error(f"the model sets the .data of a {show(tensor)} to a {show(value)}")
    old, new = ((x.stride(), x.storage_offset()) for x in (tensor, value))
    if not (old == new and shares_memory(tensor, value)):
        tensor.copy_(value)


def shares_memory(first: Tensor, second: Tensor) -> bool:
    """A view of a real tensor is fake, and has only its base in common with it."""
    bases = [x if x._base is None else x._base for x in (first, second)]
    return bases[0] is bases[1] or torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]
