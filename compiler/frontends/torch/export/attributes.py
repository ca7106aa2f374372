"""All that a torch module holds in Python: a snapshot to compare, to edit and to go back to.

It reaches through submodules, containers and the objects of the model's own classes. In code that
is not installed as a package, it also reaches class attributes, closures and the globals named.
"""

import collections
import contextlib
import enum
import functools
import itertools
import numbers
import pickle
import random
import sys
import sysconfig
import zlib
from collections.abc import Iterator, MutableSequence
from types import FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch

# The keys that lead from the module to a value.
Path = tuple[Any, ...]
Leaves = dict[Path, Any]

MISSING = type("Missing", (), {"__repr__": lambda _: "not set"})()
VALUES = (
    *(type(None), numbers.Number, np.generic, str, bytes, frozenset, enum.Enum),
    *(torch.dtype, torch.device),
)
SEQUENCES = (list, tuple, collections.deque)
# A snapshot sees that one of these has moved on, but does not wind it back.
GENERATORS = (itertools.count, random.Random, np.random.Generator, np.random.RandomState)
WRAPPERS = {
    MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}
FOREIGN_PACKAGES = sys.stdlib_module_names | {"numpy", "padc", "torch"}
INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
CLASS = "__class__"
# A recurrent layer lists its weights anew whenever it finds them replaced, as export does.
DERIVED = {"_flat_weights", "_flat_weight_refs"}


class Snapshot:
    """`leaves` has each value by its path. A container that is met again stands as its first."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.leaves: Leaves = {}
        self.holders: dict[int, tuple[Any, Path, dict[Any, Any]]] = {}
        self.outside: set[Path] = set()  # the paths of classes and functions
        self.visit(module, ())

    def visit(self, value: Any, path: Path) -> None:
        if id(value) in self.holders:
            self.leaves[path] = repr(self.holders[id(value)][1])
        elif (held := contents(value)) is None:
            self.leaves[path] = value
        else:
            self.leaves[path] = type(value)
            if not isinstance(value, tuple | MethodType):
                self.holders[id(value)] = value, path, held
            if isinstance(value, type | FunctionType):
                self.outside.add(path)
            for key, child in held.items():
                if key not in DERIVED:
                    self.visit(child, (*path, key))

    def tensors(self) -> dict[Path, torch.Tensor]:
        return {path: x for path, x in self.leaves.items() if isinstance(x, torch.Tensor)}

    def changes(self, later: "Snapshot") -> list[Path]:
        """The paths that hold another value in `later`. A tensor is compared by identity."""
        return [p for p in self.leaves | later.leaves if not is_same(self[p], later[p])]

    def is_outside(self, path: Path) -> bool:
        """Whether `path` leads out of the module, to a class attribute, a closure or a global."""
        return any(path[:length] in self.outside for length in range(len(path)))

    def restore(self) -> None:
        """Give each container the contents that it had. The tensors' elements are not restored."""
        for holder, _, held in self.holders.values():
            now = contents(holder) or {}
            if now.keys() != held.keys() or not all(is_same(held[k], now[k]) for k in held):
                refill(holder, held)

    def __getitem__(self, path: Path) -> Any:
        return self.leaves.get(path, MISSING)


@contextlib.contextmanager
def restoring(module: torch.nn.Module) -> Iterator[Snapshot]:
    snapshot = Snapshot(module)
    try:
        yield snapshot
    finally:
        snapshot.restore()


@contextlib.contextmanager
def preserving(module: torch.nn.Module) -> Iterator[None]:
    """Undo all that real calls of `module` do to it, to the elements of its tensors too."""
    with restoring(module) as snapshot:
        dense = {x for x in snapshot.tensors().values() if x.layout is torch.strided}
        saved = [(x, x.detach(), x.detach().clone()) for x in dense if not x.is_meta]
        try:
            yield
        finally:
            for tensor, place, elements in saved:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = place
                    if not torch.equal(place, elements):
                        place.copy_(elements)


def is_same(first: Any, second: Any) -> bool:
    comparable = isinstance(first, VALUES) and type(first) is type(second)
    return first is second or comparable and bool(first == second)


def contents(holder: Any) -> dict[Any, Any] | None:
    """What `holder` holds, by key, position or name. None if a snapshot does not look inside it."""
    if isinstance(holder, dict):
        return dict(dict.items(holder))
    if isinstance(holder, SEQUENCES):
        return dict(enumerate(holder))
    if isinstance(holder, set):
        return {"members": frozenset(holder)}
    if isinstance(holder, np.ndarray):
        return {"elements": holder.tobytes()} if holder.dtype.kind in "biufc" else None
    if isinstance(holder, GENERATORS):
        return {"position": position_of(holder)}
    if isinstance(holder, (*VALUES, torch.Tensor)):
        return None
    if isinstance(holder, FunctionType):
        own = variables_of(holder) if is_local(holder.__code__.co_filename) else {}
        return own | {"__wrapped__": getattr(holder, "__wrapped__", None)}
    for kind, names in WRAPPERS.items():
        if isinstance(holder, kind):
            return {name: getattr(holder, name) for name in names}
    if isinstance(holder, type):
        file = getattr(sys.modules.get(holder.__module__), "__file__", None) or "a script"
        if is_foreign(holder) or not is_local(file):
            return None
        own = {name: x for name, x in vars(holder).items() if not name.startswith("__")}
        return own | dict(enumerate(holder.__bases__))
    is_plain = isinstance(holder, torch.nn.Module | SimpleNamespace) or not is_foreign(type(holder))
    if not is_plain:
        return None
    slots = {name: getattr(holder, name) for name in slots_of(holder) if hasattr(holder, name)}
    return {**getattr(holder, "__dict__", {}), **slots, CLASS: type(holder)}


def position_of(generator: Any) -> str:
    if isinstance(generator, itertools.count | random.SystemRandom):
        return repr(generator)
    return hex(zlib.crc32(pickle.dumps(generator)))


def slots_of(holder: Any) -> list[str]:
    bases = [base for base in type(holder).__mro__ if "__slots__" in vars(base)]
    members = (item for base in bases for item in vars(base).items())
    slots = [name for name, member in members if isinstance(member, MemberDescriptorType)]
    return [name for name in slots if not name.startswith("__")]


def is_foreign(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in FOREIGN_PACKAGES


def is_local(file: str) -> bool:
    return not file.startswith((*INSTALLED, "<frozen", "<eval_with_key"))


def variables_of(function: FunctionType) -> dict[str, Any]:
    """The globals that `function` names, the variables of its closure, and its defaults."""
    code, known = function.__code__, function.__globals__
    found = {name: known[name] for name in code.co_names if name in known}
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # It is not bound yet.
            found[name] = cell.cell_contents
    return found | {"__defaults__": function.__defaults__}


def assign(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, dict | MutableSequence):
        holder[key] = value
    elif isinstance(holder, FunctionType):
        cells = dict(zip(holder.__code__.co_freevars, holder.__closure__ or ()))
        if key in cells:
            cells[key].cell_contents = value
        elif key == "__defaults__":
            holder.__defaults__ = value
        else:
            holder.__globals__[key] = value
    elif isinstance(holder, type):
        setattr(holder, key, value)
    elif key in slots_of(holder):
        object.__setattr__(holder, key, value)
    else:
        vars(holder)[key] = value


def refill(holder: Any, held: dict[Any, Any]) -> None:
    if isinstance(holder, np.ndarray):
        holder[...] = np.frombuffer(held["elements"], holder.dtype).reshape(holder.shape)
    elif isinstance(holder, set):
        holder.clear()
        holder.update(held["members"])
    elif isinstance(holder, MutableSequence):
        holder.clear()
        holder.extend(held.values())
    elif not isinstance(holder, GENERATORS):
        now = contents(holder) or {}
        for key in now.keys() - held.keys():
            if isinstance(holder, type) or key in slots_of(holder):
                delattr(holder, key)
            elif not isinstance(holder, FunctionType):
                (holder if isinstance(holder, dict) else vars(holder)).pop(key)
        for key, value in held.items():
            if now.get(key, MISSING) is not value:
                assign(holder, key, value)


def put(holder: Any, path: Path, value: Any) -> Any:
    """Store `value` at `path`. Gives `holder`, or its replacement if it is a tuple."""
    if not path:
        return value
    held = contents(holder) or {}
    child = put(held.get(path[0]), path[1:], value)
    if child is held.get(path[0]):
        return holder
    if isinstance(holder, tuple):
        return getattr(holder, "_make", tuple)((held | {path[0]: child}).values())
    assign(holder, path[0], child)
    return holder


def name_of(path: Path) -> str:
    """As `state_dict` would name it, such as `blocks.0.history`."""
    hidden = ("_modules", "_buffers", "_parameters", CLASS, "__self__", "__wrapped__")
    return ".".join(str(key) for key in path if key not in hidden)
