"""A compile that ends in a library and its header: what it refuses, and how it writes them."""

import os
import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from iree.compiler import ir

from padc.driver.build import Build
from padc.errors import Error
from padc.frontends.program import Program, reporting
from padc.iree import backend
from padc.library import header, link, plan
from padc.library.functions import Functions
from padc.library.layout import Layout
from padc.options import Options
from padc.passes.support import constants
from padc.runtime import files
from padc.runtime.signature import MAIN, MAIN_INTO, Signature
from padc.targets.cpu import machine


class LibraryBuild(Build):
    """`compile` gives the header, a zero byte and the library, which the cache keeps as one."""

    def __init__(
        self,
        model: Any,
        inputs: Sequence[Any] | None,
        options: Options,
        path: files.Name,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if options.target != "cpu":
            raise Error(f"a library needs the target cpu, not {options.target}")
        if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() != ".so":
            raise Error(f"the path of a library must end in .so, but is {path!r}")
        if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".vmfb":
            raise Error(f"a library is compiled from the model itself, not from {model}")
        self.path, self.header_path = Path(path), Path(path).with_suffix(".h")
        self.prefix = "padc_" + re.sub("[^A-Za-z0-9]", "_", self.path.stem)
        self.require_replaceable()
        super().__init__(model, inputs, options, kwargs)

    def suits_open_sizes(self) -> bool:
        return False

    def require_replaceable(self) -> None:
        """The user names only the library, and may not expect that the header is replaced too."""
        files.require_writable(self.path)
        files.require_writable(self.header_path)
        with files.writing(self.header_path):
            if files.is_stream(self.header_path) or (
                self.header_path.exists() and not header.is_generated(self.header_path)
            ):
                raise Error(
                    f"{self.header_path} is not a header that padc wrote, and would be lost: "
                    "move it, or give the library another name"
                )

    def identity(self) -> list[str]:
        return [*super().identity(), self.prefix]

    def imported(self) -> Program:
        program = super().imported()
        require_static(program.signature)
        return program

    def emit(self, program: Program, declared: backend.Declared | None) -> memoryview:
        options, signature = self.options, program.signature
        with reporting(program.module.context), constants.outside(program.weights):
            constants.move_outside(program.module.operation)
        declared = declared or backend.Declared()
        # The linker's tools run in a folder of their own.
        dump_to = None if options.dump_to is None else Path(options.dump_to).absolute()
        module, flags = backend.translate_all(program, "cpu", dump_to, declared)
        needs = machine.needs(options.cpu)
        with reporting(module.context):
            require_straight_line(module)
            planned = plan.read(module, program.weights)
            layout = Layout(planned, signature)
            interface = header.Interface(self.prefix, signature.without_state())
            functions = Functions(layout, interface, needs).build()
            kernels = module if layout.kernels else None
            library = link.link(functions, kernels, flags, layout.data.parts, interface, needs)
        return memoryview(b"\0".join([interface.text(needs).encode(), library]))

    def write(self) -> None:
        """Neither file is replaced until both are written in full."""
        both = self.compile()
        end = next(at for at, byte in enumerate(both) if byte == 0)
        target = Path(os.path.realpath(self.header_path))
        partial = Path(f"{target}.{secrets.token_hex(4)}.partial")
        with files.writing(self.header_path):
            try:
                partial.write_bytes(both[:end])
                files.inherit_access(partial, target)
                files.write(self.path, both[end + 1 :])
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)


def require_static(signature: Signature) -> None:
    if not signature.results:
        raise plan.refusal("it has no results")
    for role, values in ("input", signature.inputs), ("result", signature.results):
        for number, value in enumerate(values):
            if value.scalar:
                raise plan.refusal(f"{role} {number} is {value}, not a tensor")
            if not value.static:
                remedy = "; example inputs fix such sizes" if role == "input" else ""
                raise plan.refusal(f"{role} {number}, {value}, has a dynamic size{remedy}")
            if not value.nbytes:
                raise plan.refusal(f"{role} {number}, {value}, is empty")


def require_straight_line(module: ir.Module) -> None:
    """Name what kept `main` from getting a `main_into`."""
    symbols = ir.SymbolTable(module.operation)
    if MAIN_INTO in symbols:
        return
    blocks = symbols[MAIN].regions[0].blocks
    names = {op.operation.name for block in blocks for op in block.operations}
    if len(blocks) > 1 or any(name.startswith(("scf.", "util.call")) for name in names):
        raise plan.refusal("it has control flow: a branch or a loop that is no recurrent layer")
    raise plan.refusal("a size or an offset in it depends on the values of a tensor")
