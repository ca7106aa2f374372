"""Runs the `iree-compile` of IREE's wheel: some of its flags are global to a process."""

import re
from collections.abc import Sequence

from iree.compiler import ir, tools

from padc.errors import Error
from padc.passes.support import edit


class IreeError(Error):
    """`iree-compile` failed on `source`, with `flags`."""

    def __init__(self, message: str, source: bytes = b"", flags: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.source, self.flags = source, flags


def run_iree(module: ir.Module, *flags: str, as_text: bool = False) -> bytes:
    if as_text:
        source = module.operation.get_asm(binary=True, enable_debug_info=True)
    else:
        source = edit.bytecode_of(module.operation)
    try:
        return tools.compile_str(source, input_type="none", extra_args=flags)
    except tools.CompilerToolError as error:
        first = re.search(r"^.*\berror: .*$", str(error), re.MULTILINE | re.IGNORECASE)
        cause = first[0] if first else "iree-compile crashed"
        message = f"IREE cannot compile the model: {cause}"
        raise IreeError(message, source, ["--iree-input-type=none", *flags]) from error
