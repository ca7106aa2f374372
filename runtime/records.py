"""Results with named fields. They stand in for the model's own classes, which need its library."""

import collections
import functools
from collections.abc import Iterable, Mapping
from typing import Any


class Output(dict[str, Any]):
    """A dictionary that also takes attributes and positions, as Hugging Face's `ModelOutput` does.

    The `absent` fields are None as attributes, and have neither a key nor a position.
    """

    def __init__(self, fields: Mapping[str, Any] | Iterable = (), absent: Iterable[str] = ()):
        super().__init__(fields)
        vars(self)["_absent"] = tuple(absent)

    def __getitem__(self, key: str | int | slice) -> Any:
        return self.to_tuple()[key] if isinstance(key, int | slice) else super().__getitem__(key)

    def __getattr__(self, name: str) -> Any:
        if name in self or name in vars(self).get("_absent", ()):
            return self.get(name)
        raise AttributeError(f"the result has no field {name!r}, only {', '.join(self)}")

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


def named_tuple(
    name: str, fields: tuple[str, ...], absent: tuple[str, ...], values: Iterable[Any]
) -> tuple[Any, ...]:
    """A named tuple that can be pickled. The `absent` fields are None, and have no position."""
    return tuple_class(name, fields, absent)(*values)


@functools.cache
def tuple_class(name: str, fields: tuple[str, ...], absent: tuple[str, ...]) -> Any:
    def reduce(self: tuple[Any, ...]) -> tuple[Any, ...]:
        return named_tuple, (name, fields, absent, tuple(self))

    make: Any = collections.namedtuple
    members = {**dict.fromkeys(absent), "__slots__": (), "__reduce__": reduce}
    return type(name, (make(name, fields, rename=True),), members)
