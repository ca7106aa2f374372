"""The targets by name."""

from importlib import import_module
from typing import TYPE_CHECKING

from padc.errors import Error

if TYPE_CHECKING:
    from padc.targets.target import Target

NAMES = ("cpu", "cuda", "snitch")


def get(name: str) -> "Target":
    if name not in NAMES:
        raise Error(f"unknown target {name!r}: choose from {', '.join(NAMES)}")
    return import_module(f"{__name__}.{name}").TARGET


def iree_flags(name: str) -> list[str]:
    """The flags that select the target in IREE."""
    return list(get(name).iree_flags)
