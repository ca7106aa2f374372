"""Takes a lowered kernel through IREE alone, and puts the result into the model's module.

IREE's host passes would walk every kernel's body many times, in one thread. They need only a
kernel's exports, so they get a declaration, which is replaced once they are done.
"""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import hal

from padc.iree.iree_compile import run_iree, run_phases
from padc.passes.support import edit
from padc.targets.target import Target

UNVERIFIED = "--verify=false"  # Only IREE's own code generation needs each pass verified.
# On a variant: its object file. IREE's own attribute would be hexadecimal text even in bytecode,
# where the kernel could not be renamed.
OBJECT = "padc.object"


def translate(module: ir.Module, target: Target, flags: Sequence[str]) -> bytes:
    """The bytecode of a module with a `hal.executable` for each `hal.executable.source` here.

    It is in the LLVM dialect, or it holds the object file if the target has an `object_suffix`.
    """
    for source in module.body:
        source.attributes["sym_visibility"] = ir.StringAttr.get("public")  # No dispatch names it.
    translated = run_phases(module, "stream", "executable-targets", *flags, UNVERIFIED)
    if target.after_translation:
        target.after_translation(translated.operation)
    if target.object_suffix:
        with tempfile.TemporaryDirectory(prefix="padc-") as folder:
            dump = f"--iree-hal-dump-executable-binaries-to={folder}"
            phases = "--compile-from=executable-targets", "--compile-to=hal"
            run_iree(translated, *flags, *phases, "--emit-mlir-bytecode", dump, UNVERIFIED)
            (path,) = Path(folder).glob(f"*{target.object_suffix}")
            code = ir.DenseElementsAttr.get(np.frombuffer(path.read_bytes(), np.int8))
        (variant,) = edit.find(translated.operation, hal.ExecutableVariantOp)
        drop_body(variant)
        variant.attributes[OBJECT] = code
    return edit.bytecode_of(translated.operation)


def leave_declaration(source: hal.ExecutableSourceOp) -> None:
    """IREE merges executables that differ only in their symbols, so each export gets a tag."""
    drop_body(source)
    for export in edit.find(source, hal.ExecutableExportOp):
        export.attributes["padc.declares"] = source.sym_name


def drop_body(holder: ir.OpView) -> None:
    """Leave only the exports of a `hal.executable.source` or a `hal.executable.variant`."""
    for op in list(holder.regions[0].blocks[0]):
        if op.operation.name == "builtin.module":
            edit.erase(op)


def define(module: ir.Module, translated: Mapping[str, bytes]) -> None:
    """Replace each declared executable by what `translate` gave for the kernel of that name."""
    for declared in list(module.body):
        if isinstance(declared, hal.ExecutableOp) and declared.sym_name.value in translated:
            holder = ir.Module.parse(translated[declared.sym_name.value])
            executable = ir.SymbolTable(holder.operation)[declared.sym_name.value]
            executable.attributes["sym_visibility"] = ir.StringAttr.get("private")
            (variant,) = (op for op in executable.body.blocks[0] if op.regions)
            if OBJECT in variant.attributes:
                file = f'{{path = "kernel", data = {variant.attributes[OBJECT]}}}'
                variant.attributes["objects"] = ir.Attribute.parse(
                    f"[#hal.executable.object<{file}>]"
                )
                del variant.attributes[OBJECT]
            executable.move_before(declared)
            edit.erase(declared)
