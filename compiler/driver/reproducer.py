"""A failure that is not the user's, as a file and the command that replays it."""

import contextlib
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from iree.compiler import ir

from padc import pipeline
from padc.dialects import dma
from padc.errors import Error, InternalError
from padc.frontends.program import one_line
from padc.passes.support import edit
from padc.runtime import files


def explain_failure(
    error: Exception,
    module: ir.Module,
    target: str,
    around: pipeline.Around,
    folder: files.Name | None,
) -> InternalError:
    """Take `module`, as it was imported, through the steps again, to find the one at fault.

    The verifier runs after each, so that is the step which made bad IR, not the one that met it.
    """
    latest: tuple[str, dict[str, object], bytes] | None = None

    @contextlib.contextmanager
    def keeping(name: str, options: dict[str, object]) -> Iterator[None]:
        nonlocal latest
        with around(name, options):
            latest = name, options, edit.bytecode_of(module.operation)
            yield
            module.operation.verify()
            dma.verify(module.operation)
            latest = None

    try:
        pipeline.run(module, target, around=keeping)
    except Exception as again:
        if latest is not None:
            name, options, before = latest
            settings = " ".join(f"{k.replace('_', '-')}={v}" for k, v in options.items())
            command = ["padc-opt", f"--{name}={settings}" if settings else f"--{name}"]
            replay = write(before, command, folder)
            return InternalError(f"internal error in {name}: {summary(again)}; {replay}")
    return InternalError(f"internal error: {summary(error)}")


def summary(error: Exception) -> str:
    if isinstance(error, ir.MLIRError):
        return one_line(error)
    first = str(error).strip().partition("\n")[0]
    return first if isinstance(error, Error) else f"{type(error).__name__}: {first}".rstrip(": ")


def write(source: bytes, command: Sequence[str], folder: files.Name | None) -> str:
    """Keep `source` in `folder` or else in a temporary one, and say how `command` replays it."""
    try:
        path = Path(folder or tempfile.mkdtemp(prefix="padc-"), "reproducer.mlirbc")
        files.write(path, source)
    except (Error, OSError) as error:
        return f"there is no reproducer: {error}"
    return f"to replay it: {shlex.join([*command, str(path)])}"
