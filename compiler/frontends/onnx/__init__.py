"""The front end for ONNX. `source` needs the `onnx` package; `ops` also serves MLIR without it."""

from importlib import import_module
from typing import Any

__all__ = ["OnnxSource", "true_inputs"]  # noqa: F822


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.source"), name)
