"""Compiles the kernels and the API to object files, and links them with the data, by `iree-lld`."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from iree.compiler import ir
from iree.compiler.tools.binaries import find_tool

from padc.errors import InternalError
from padc.iree.executables import UNVERIFIED
from padc.iree.iree_compile import require_disk_space
from padc.library.header import FUNCTIONS, Interface
from padc.passes.support import edit
from padc.runtime import files
from padc.runtime.cpu.features import Needs
from padc.targets.cpu import machine

# Threads were a library of their own until glibc 2.34. musl answers to both names too.
NEEDED = "libc.so.6", "libpthread.so.0"
EMULATIONS = {"x86_64": "elf_x86_64", "aarch64": "aarch64linux"}
# The data comes last, so that weights of any size leave the code within reach of all else.
SCRIPT = "SECTIONS { .padc : ALIGN(4096) { data(.data) } } INSERT AFTER .bss;"


def link(
    functions: ir.Module,
    kernels: ir.Module | None,
    flags: Sequence[str],
    data: list[bytes | memoryview],
    interface: Interface,
    needs: Needs,
) -> bytes:
    """The shared library. `kernels` is the model's module, which IREE compiles with `flags`."""
    with files.writing("a temporary file"), tempfile.TemporaryDirectory(prefix="padc-") as name:
        folder = Path(name)
        if kernels is not None:
            # IREE keeps the object file from which it would link an artifact's kernels.
            compile_in(folder, kernels, *flags, "--iree-llvmcpu-keep-linker-artifacts")
        compile_in(folder, functions, *machine.selection("generic", needs.architecture))
        objects = sorted(path.name for path in folder.glob("*.o"))
        with open(folder / "data", "wb") as file:
            file.writelines(data)
        exported = " ".join(f"{interface.prefix}_{function};" for function in FUNCTIONS)
        (folder / "exports").write_text(f"{{ global: {exported} local: *; }};")
        (folder / "script").write_text(SCRIPT)
        (folder / "empty").touch()
        lld = "iree-lld", "-flavor", "gnu", "-shared", "-m", EMULATIONS[needs.architecture]
        for needed in NEEDED:  # These stand in for libc, which the compiling machine may lack.
            run(folder, *lld, "-soname", needed, "-o", needed, "-b", "binary", "empty")
        options = ["--version-script=exports", "--script=script", "--gc-sections", "--strip-debug"]
        options += ["-znow", "-znoexecstack", "--hash-style=both"]
        run(folder, *lld, *options, "-o", "library", *objects, *NEEDED, "-b", "binary", "data")
        return (folder / "library").read_bytes()


def compile_in(folder: Path, module: ir.Module, *flags: str) -> None:
    source = edit.bytecode_of(module.operation)
    phases = "--compile-from=executable-targets", "--compile-to=hal", "--emit-mlir-bytecode"
    run(folder, "iree-compile", "-", *flags, *phases, UNVERIFIED, source=source)


def run(folder: Path, tool: str, *arguments: str, source: bytes = b"") -> None:
    """Run one of IREE's tools in `folder`, which also gets its temporary files."""
    done = subprocess.run(
        [find_tool(tool), *arguments],
        input=source,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        cwd=folder,
        env=os.environ | {"TMPDIR": str(folder)},
    )
    if done.returncode:
        errors = done.stderr.decode(errors="replace")
        require_disk_space(f"{errors}\nError code: {done.returncode}")
        cause = next((line for line in errors.splitlines() if "error" in line), "it crashed")
        raise InternalError(f"internal error: {tool} cannot build the library: {cause}")
