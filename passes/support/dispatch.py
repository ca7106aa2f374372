"""The wrapping that lets host code call a kernel: an executable, and its dispatches."""

from collections.abc import Sequence
from itertools import count
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import flow, func

from padc.passes.support import edit, shapes

# The ops whose regions run on the host, where a dispatch may stand.
HOST_CODE = ("func.func", "util.func", "scf.for", "scf.while", "scf.if", "scf.index_switch")


class Outliner:
    """Puts functions into executables of `module`, equal ones only once."""

    def __init__(self, module: ir.Operation) -> None:
        self.module = module
        self.names: dict[str, str] = {}  # by the function's text

    def find(self, kinds: edit.Kinds) -> list[Any]:
        """The ops of `kinds` that a dispatch could replace."""

        def runs_on_host(op: ir.Operation) -> bool:
            parent = op.parent
            if parent is None or parent.name not in HOST_CODE:
                return False
            return parent.parent == self.module or runs_on_host(parent)

        found = edit.find(self.module, kinds, host_only=True)
        return [op for op in found if runs_on_host(op.operation)]

    def outline(self, function: func.FuncOp, stem: str) -> str:
        """The name of the executable that holds `function`."""
        text = function.get_asm(use_local_scope=True)
        if text in self.names:
            return self.names[text]
        symbols, ops = ir.SymbolTable(self.module), self.module.regions[0].blocks[0].operations
        name = self.names[text] = next(
            f"{stem}_{n}" for n in count() if f"{stem}_{n}" not in symbols
        )
        function.attributes["sym_name"] = ir.StringAttr.get(name)
        with ir.InsertionPoint(next(op for op in ops if not isinstance(op, flow.ExecutableOp))):
            executable = flow.ExecutableOp(name, sym_visibility="private")
        with ir.InsertionPoint(executable.body.blocks.append()):
            flow.ExecutableExportOp(name, name)
            inner = ir.Operation.create("builtin.module", regions=1)
            inner.regions[0].blocks.append().append(function)
            flow.ExecutableEndOp()
        return name


def build_call(
    name: str,
    operands: Sequence[ir.Value],
    sizes: Sequence[shapes.Shape],
    results: Sequence[ir.Type],
) -> flow.DispatchOp:
    """Dispatch the executable `name`, whose `results` have the shapes `sizes`."""
    operand_sizes = shapes.dynamic([n for value in operands for n in shapes.shape_of(value)])
    result_sizes = shapes.dynamic([n for shape in sizes for n in shape])
    return flow.DispatchOp(results, [], [[name, name]], operands, operand_sizes, result_sizes)


def executable_of(function: func.FuncOp) -> flow.ExecutableOp | None:
    holder = function.operation.parent and function.operation.parent.parent
    return holder.opview if holder and isinstance(holder.opview, flow.ExecutableOp) else None


def dispatches(module: ir.Operation) -> dict[str, list[flow.DispatchOp]]:
    """The dispatches in `module`, by the name of their function."""
    found: dict[str, list[flow.DispatchOp]] = {}
    for op in edit.find(module, flow.DispatchOp, host_only=True):
        found.setdefault(op.entry_points[0].value[-1], []).append(op)
    return found
