"""Reads `dynamic_shapes`, as `torch.export` takes it, without importing torch."""

import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from padc.errors import Error
from padc.options import OpenAxis
from padc.runtime import arguments
from padc.runtime.signature import Parameter, Tree, items

# By the number of the input, and then its axis.
OpenAxes: TypeAlias = dict[tuple[int, int], OpenAxis]
Shapes: TypeAlias = Sequence[Sequence[int | None]]


def read(given: Any, parameters: Sequence[Parameter], shapes: Shapes) -> OpenAxes:
    """The open axes of inputs that have the `shapes`, in which None is a size with no example."""
    found: OpenAxes = {}
    for tree, entry, place in by_argument(given, parameters, len(shapes)):
        for number, axes, leaf in by_input(tree, entry, place):
            found |= {(number, a): dim for a, dim in by_axis(axes, shapes[number], leaf)}
    return dict(sorted(found.items()))


def by_argument(
    given: Any, parameters: Sequence[Parameter], count: int
) -> Iterator[tuple[Tree, Any, str]]:
    """A key that is a number is that of an input, however the arguments nest them."""
    if isinstance(given, Mapping):
        named = {parameter.name: parameter.tree for parameter in parameters if parameter.name}
        for key, entry in given.items():
            if key not in named and not (isinstance(key, int) and 0 <= key < count):
                choices = ", ".join([*map(repr, named), f"a number below {count}"])
                raise Error(f"the model has no input {key!r} to leave open: choose from {choices}")
            yield named.get(key, key), entry, f"dynamic_shapes[{key!r}]"
    elif isinstance(given, tuple | list) and len(given) == len(parameters):
        for position, (parameter, entry) in enumerate(zip(parameters, given)):
            yield parameter.tree, entry, f"dynamic_shapes[{position}]"
    elif given is not None:
        raise Error(
            f"dynamic_shapes must be a dictionary, or have an entry for each of the "
            f"{len(parameters)} argument(s), but is {arguments.show(given)}"
        )


def by_input(tree: Any, entry: Any, place: str) -> Iterator[tuple[int, Any, str]]:
    if entry is None or tree is None or (isinstance(tree, dict) and "constant" in tree):
        return
    if isinstance(tree, int):
        yield tree, entry, place
        return
    children = dict(items(tree))
    if isinstance(entry, tuple | list) and len(entry) == len(children):
        entry = dict(zip(children, entry))
    is_keyed = isinstance(entry, Mapping) and not {"tuple", "list"} & tree.keys()
    is_listed = isinstance(entry, Mapping) and entry.keys() == children.keys()
    if not (is_keyed or is_listed) or not entry.keys() <= children.keys():
        raise Error(
            f"{place} must nest as its argument does, which has the items {list(children)}, "
            f"but is {arguments.show(entry)}"
        )
    for key, child in entry.items():
        yield from by_input(children[key], child, f"{place}[{key!r}]")


def by_axis(entry: Any, shape: Sequence[int | None], place: str) -> Iterator[tuple[int, OpenAxis]]:
    rank = len(shape)
    if not rank and is_hint(entry):  # A number is an input already.
        return
    if isinstance(entry, tuple | list) and len(entry) == rank:
        entry = dict(enumerate(entry))
    if not isinstance(entry, Mapping):
        raise Error(
            f"{place} must map axes to dimensions, or list one for each of {rank} axes, "
            f"but is {arguments.show(entry)}"
        )
    for axis, dim in entry.items():
        if not isinstance(axis, int) or not -rank <= axis < rank:
            raise Error(f"cannot leave axis {axis!r} of {place} open: the input has {rank} axes")
        if isinstance(dim, int) and shape[axis] not in (None, dim):
            raise Error(f"{place}[{axis}] is {dim}, but the example has {shape[axis]}")
        if opened := open_axis(dim, f"{place}[{axis}]"):
            yield axis % rank, opened


def is_hint(dim: Any) -> bool:
    """Whether `dim` is one of `Dim.AUTO`, `Dim.DYNAMIC` and `Dim.STATIC`."""
    return getattr(getattr(dim, "type", None), "name", None) in ("AUTO", "DYNAMIC", "STATIC")


def open_axis(dim: Any, place: str) -> OpenAxis | None:
    """None for a static axis. A string stands for a `Dim` of that name."""
    if dim is None or isinstance(dim, int) or (is_hint(dim) and dim.type.name == "STATIC"):
        return None
    if isinstance(dim, OpenAxis | str):
        return OpenAxis(name=dim) if isinstance(dim, str) else dim
    if is_hint(dim):
        return OpenAxis(dim.min or 0, finite(dim.max), optional=dim.type.name == "AUTO")
    root, derive = getattr(dim, "root", dim), getattr(dim, "fn", operator.pos)
    if not all(hasattr(root, field) for field in ("__name__", "min", "max")):
        expected = "a torch.export.Dim, a name or None"
        raise Error(f"{place} must be {expected}, but is {arguments.show(dim)}")
    offset, most = int(derive(0)), finite(root.max)
    least = max(int(derive(int(root.min))), 0)
    most = None if most is None else int(derive(most))
    return OpenAxis(least, most, root.__name__, int(derive(1)) - offset, offset)


def finite(bound: Any) -> int | None:
    return None if bound is None or bound >= sys.maxsize - 1 else int(bound)


def label(parameters: Sequence[Parameter], number: int) -> str:
    """An input, for a message."""
    names = (f"input '{p.name}'" for p in parameters if p.tree == number and p.name)
    return next(names, f"input {number}")


def opened(shapes: Shapes, axes: OpenAxes) -> list[tuple[int | None, ...]]:
    """`shapes`, with None for each open size."""
    return [
        tuple(None if (number, axis) in axes else size for axis, size in enumerate(shape))
        for number, shape in enumerate(shapes)
    ]


def without_fixed(axes: OpenAxes, shapes: Shapes, parameters: Sequence[Parameter]) -> OpenAxes:
    """Those of `axes` that the model leaves open, as its `shapes` say. The others are optional."""
    for (number, axis), dim in axes.items():
        if (size := shapes[number][axis]) is not None and not dim.optional:
            who = label(parameters, number)
            raise Error(f"cannot leave axis {axis} of {who} open: the model fixes it at {size}")
    return {(n, axis): dim for (n, axis), dim in axes.items() if shapes[n][axis] is None}
