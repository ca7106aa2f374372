"""The program that `iree-compile` starts: it reads an envelope, and writes it with a script."""

import sys
import tempfile
from pathlib import Path

from iree.compiler import ir

from padc.dialects import dma
from padc.errors import Error
from padc.frontends.program import blaming, reporting
from padc.options import Options
from padc.plugin import scripts


def answer(envelope: ir.OpView, options: Options) -> ir.OpView:
    if scripts.ASKED_FOR not in envelope.attributes:
        return scripts.asking(Path(tempfile.mkdtemp(prefix="padc-"), "model.mlirbc"))
    path = Path(envelope.attributes[scripts.ASKED_FOR].value)
    bytecode = path.read_bytes()
    path.unlink()
    path.parent.rmdir()
    try:
        with blaming("internal error"), reporting(envelope.context):
            return compile_model(ir.Module.parse(bytecode), options)
    except Error as error:
        return scripts.failing(str(error))


def compile_model(module: ir.Module, options: Options) -> ir.OpView:
    from padc.plugin.lower import lower  # The first answer needs no pass, and is sooner without.

    kinds = {op.operation.name for op in module.body.operations}
    if module.operation.name in kinds:
        raise Error("the plugin cannot take a module that holds another module")
    return scripts.replacing(kinds, *lower(module, options))


def main() -> None:
    options = Options(target=sys.argv[1], cpu=sys.argv[2])
    with dma.new_context(), ir.Location.unknown():
        received = ir.Module.parse(sys.stdin.buffer.read())
        answer(received.body.operations[0], options).write_bytecode(sys.stdout.buffer)


if __name__ == "__main__":
    main()
