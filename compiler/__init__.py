"""padc folds padding into tile copies and lowers convolutions to implicit GEMMs.

Its names load on first use: importing one layer, or starting a command, does not load the others.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from padc import moved  # noqa: F401 (it keeps the import paths of earlier releases)
from padc.errors import Error
from padc.support import fingerprint  # noqa: F401 (it notes when padc's source was first read)

if TYPE_CHECKING:
    from padc.api import compile
    from padc.library import compile_library
    from padc.runtime import Kernel, Model, load

__all__ = ["Error", "Kernel", "Model", "compile", "compile_library", "load"]

_HOMES = {
    "compile": "api",
    "compile_library": "library",
    "Kernel": "runtime",
    "Model": "runtime",
    "load": "runtime",
}

if not TYPE_CHECKING:  # or else a checker would accept any name

    def __getattr__(name: str) -> object:
        if name in _HOMES.values():
            return import_module(f"padc.{name}")
        if name in _HOMES:
            return getattr(import_module(f"padc.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'padc' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
