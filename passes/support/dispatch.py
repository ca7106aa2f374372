"""The wrapping that lets host code call a kernel: an executable, and its dispatches."""

from itertools import count

from iree.compiler import ir
from iree.compiler.dialects import flow, func

from padc.passes.support import edit


def outline(function: func.FuncOp, stem: str, module: ir.Operation, known: dict[str, str]) -> str:
    """Put `function` into an executable of its own, unless an equal one is `known`; name it."""
    text = function.get_asm(use_local_scope=True)
    if text not in known:
        symbols = ir.SymbolTable(module)
        name = next(f"{stem}_{n}" for n in count() if f"{stem}_{n}" not in symbols)
        function.attributes["sym_name"] = ir.StringAttr.get(name)
        with ir.InsertionPoint(first_function(module)):
            executable = flow.ExecutableOp(name, sym_visibility="private")
        with ir.InsertionPoint(executable.body.blocks.append()):
            flow.ExecutableExportOp(name, name)
            ir.Operation.create("builtin.module", regions=1).regions[0].blocks.append().append(
                function
            )
            flow.ExecutableEndOp()
        known[text] = name
    return known[text]


def first_function(module: ir.Operation) -> ir.OpView:
    ops = module.regions[0].blocks[0].operations
    return next(op for op in ops if not isinstance(op, flow.ExecutableOp))


def executable_of(function: func.FuncOp) -> flow.ExecutableOp | None:
    holder = function.operation.parent.parent
    return holder.opview if holder and isinstance(holder.opview, flow.ExecutableOp) else None


def dispatches(module: ir.Operation) -> dict[str, list[flow.DispatchOp]]:
    """The dispatches in `module`, by the name of their function."""
    found: dict[str, list[flow.DispatchOp]] = {}
    for op in edit.find(module, flow.DispatchOp, host_only=True):
        found.setdefault(op.entry_points[0].value[-1], []).append(op)
    return found
