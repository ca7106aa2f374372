"""The transform scripts that carry a module from `iree-compile` to padc and back.

The one stock pass that starts a program pipes a `hal.executable` through it, and drops what the
program writes to stderr. So an executable in the first script serves as an envelope. The program
puts another script in it, which `iree-compile` then runs on the module:

    iree-compile                    the hook
    sends the envelope        ->    `asking`: "write the module to this file"
    sends it again            ->    `replacing` the module's ops and printing a report, or `failing`
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from iree.compiler import ir
from iree.compiler.dialects import builtin, hal, transform, util
from iree.compiler.dialects.transform import structured

ENVELOPE, REPLY, REPORT = "envelope", "reply", "report"
ASKED_FOR = "padc.asked_for"  # on the envelope: the file that the module was written to


def calling(command: str) -> ir.Module:
    """The script that `iree-compile` starts with. It runs `command` twice, and obeys each reply."""
    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        failing("the hook did not answer")
    script = add_script(module.operation, "__transform_main", [])
    with ir.InsertionPoint(script.body):
        root, reply = script.bodyTarget, ir.SymbolRefAttr.get([ENVELOPE, REPLY])
        for _ in range(2):
            run_pass(
                look_up(ENVELOPE), "iree-hal-preprocess-executables-with-tool", command=command
            )
            propagate = transform.FailurePropagationMode.Propagate
            root = transform.IncludeOp([root.type], reply, propagate, [root]).result
        transform.YieldOp()
    return module


def asking(path: Path) -> ir.OpView:
    with replying("iree-util-dump-module", path=str(path)) as (envelope, _):
        envelope.attributes[ASKED_FOR] = ir.StringAttr.get(str(path))
    return envelope


def replacing(kinds: Iterable[str], module: ir.Module, report: Sequence[str]) -> ir.OpView:
    """Put the ops of `module` in the place of those of `kinds`, and print the lines of `report`."""
    with replying("symbol-dce") as (envelope, root):
        # No transform erases an op, but IREE drops an initializer that does nothing.
        old = structured.MatchOp.match_op_names(root, sorted(kinds)).result
        with ir.InsertionPoint(structured.ReplaceOp(root.type, old).bodyRegion.blocks.append()):
            initializer = util.InitializerOp(ir.TypeAttr.get(ir.FunctionType.get([], [])))
        util.ReturnOp([], ip=ir.InsertionPoint(initializer.body.blocks.append()))
        text = constant(ir.StringAttr.get(contents(module)))
        ir.Operation.create("transform.util.deserialize_module", operands=[text, root])
        print_lines(envelope, report)
    return envelope


def failing(message: str) -> ir.OpView:
    """Stop `iree-compile`. A diagnostic starts with its file's name, so `message` goes there."""
    with replying("symbol-dce") as (envelope, root):
        place = ir.Location.file(f"padc: error: {message}\npadc", 0, 0)
        transform.MatchOperationEmptyOp(root, loc=place)
    return envelope


def contents(module: ir.Module) -> str:
    """The text of `module` less the two lines that open and close it. Only text can hold several
    ops together with their resources."""
    lines = module.operation.get_asm(enable_debug_info=True).split("\n")
    return "\n".join(line for line in lines if not line.startswith(("module ", "}")))


def print_lines(envelope: ir.OpView, lines: Sequence[str]) -> None:
    """Print each line with its count on stderr, as the statistics of ops that are named so."""
    holder = builtin.ModuleOp(ip=ir.InsertionPoint.at_block_begin(envelope.body.blocks[0]))
    holder.attributes["sym_name"] = ir.StringAttr.get(REPORT)
    with ir.InsertionPoint(holder.body):
        for line in lines:
            ir.Operation.create(line)
    run_pass(look_up(REPORT), "print-op-stats")


@contextlib.contextmanager
def replying(last_pass: str, **options: str) -> Iterator[tuple[ir.OpView, ir.Value]]:
    """A new envelope, and the handle of the module in its script, which ends with `last_pass`."""
    envelope = hal.ExecutableOp(ENVELOPE)
    body = envelope.body.blocks.append()
    script = add_script(envelope.operation, REPLY, [transform.AnyOpType.get()])
    hal.ExecutableEndOp(ip=ir.InsertionPoint(body))
    with ir.InsertionPoint(script.body):
        yield envelope, script.bodyTarget
        transform.YieldOp([run_pass(script.bodyTarget, last_pass, **options)])


def add_script(holder: ir.Operation, name: str, results: Sequence[ir.Type]) -> ir.OpView:
    holder.attributes["transform.with_named_sequence"] = ir.UnitAttr.get()
    consumed = [{"transform.consumed": ir.UnitAttr.get()}]
    with ir.InsertionPoint(holder.regions[0].blocks[0]):
        return transform.NamedSequenceOp(
            name, [transform.AnyOpType.get()], results, arg_attrs=consumed
        )


def look_up(name: str) -> ir.Value:
    """The handle of an op that stands beside the script."""
    return ir.Operation.create(
        "transform.util.lookup_nearest_symbol_from_self",
        [transform.AnyOpType.get()],
        attributes={"symbol": ir.FlatSymbolRefAttr.get(name)},
    ).result


def run_pass(target: ir.Value, name: str, **options: str) -> ir.Value:
    quoted = {key: f"{{{value}}}" for key, value in options.items()}  # They may hold spaces.
    return transform.ApplyRegisteredPassOp(target.type, target, name, options=quoted).result


def constant(value: ir.Attribute) -> ir.Value:
    return transform.ParamConstantOp(transform.AnyParamType.get(), value).result
