"""A cpu model as a shared library with a C header, for programs that have no Python."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from padc.options import Options
from padc.runtime.model import require_threads

SUFFIX = ".so"


def compile_library(
    model: Any,
    inputs: Sequence[Any] | None = None,
    *,
    path: str | os.PathLike[str],
    kwargs: Mapping[str, Any] | None = None,
    cpu: str = "host",
    threads: int | None = None,
    tune: bool = False,
    dump_to: str | os.PathLike[str] | None = None,
) -> None:
    """Compile `model` to the shared library at `path`, NAME.so, and write NAME.h beside it.

    The other arguments are those of `padc.compile`. `threads` only tells the tuner what to time.
    """
    from padc.library.build import LibraryBuild

    require_threads(threads)
    LibraryBuild(model, inputs, Options("cpu", cpu, threads, tune, dump_to), path, kwargs).write()
