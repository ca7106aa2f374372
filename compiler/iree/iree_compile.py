"""Runs the `iree-compile` of IREE's wheel: some of its flags are global to a process."""

import os
import re
import shutil
import tempfile
from collections.abc import Sequence

from iree.compiler import ir, tools

from padc.errors import Error
from padc.passes.support import edit
from padc.runtime import files

LEAST_FREE_BYTES = 1 << 20  # `iree-compile` removes its temporary files as it fails
# The messages of ENOSPC, EDQUOT and EFBIG, and the status after SIGXFSZ.
DISK_FULL = re.compile("No space left|quota exceeded|File too large|Error code: -25$", re.I | re.M)


class IreeError(Error):
    """`iree-compile` failed on `source`, with `flags`."""

    def __init__(self, message: str, source: bytes = b"", flags: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.source, self.flags = source, flags


def run_phases(module: ir.Module, first: str, last: str, *flags: str) -> ir.Module:
    """A new module, in the current context, after the phases that follow `first` up to `last`."""
    phases = f"--compile-from={first}", f"--compile-to={last}", "--emit-mlir-bytecode"
    return ir.Module.parse(run_iree(module, *flags, *phases))


def run_iree(module: ir.Module, *flags: str) -> bytes:
    source = edit.bytecode_of(module.operation)
    try:
        return tools.compile_str(source, input_type="none", extra_args=flags)
    except tools.CompilerToolError as error:
        require_disk_space(str(error))
        first = re.search(r"^.*\berror: .*$", str(error), re.MULTILINE | re.IGNORECASE)
        cause = first[0] if first else "iree-compile crashed"
        message = f"IREE cannot compile the model: {cause}"
        raise IreeError(message, source, ["--iree-input-type=none", *flags]) from error


def require_disk_space(diagnostics: str) -> None:
    """`iree-compile` links through temporary files, and may die without saying that one failed."""
    with files.writing("a temporary file"):
        folder = os.environ.get("TMPDIR") or tempfile.gettempdir()  # which skips a full one
        is_full = os.path.isdir(folder) and shutil.disk_usage(folder).free < LEAST_FREE_BYTES
    if is_full or DISK_FULL.search(diagnostics):
        raise Error(
            "iree-compile cannot write its files: the disk is full, or a file limit is reached. "
            f"Make room, or set TMPDIR to a folder other than {folder}"
        )
