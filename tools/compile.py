"""padc-compile: compile a model to a .vmfb, or print its IR after one step."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from padc import api
from padc.errors import Error
from padc.tools import cli


def command(flags: argparse.Namespace) -> int:
    if flags.output is None and flags.compile_to is None:
        raise Error("give the file to write with -o, or a step to print with --compile-to")
    inputs, target = cli.load_arrays(flags.input), flags.target or "cpu"
    if flags.compile_to is None:
        api.compile(flags.model, inputs, target, dump_to=flags.dump_to).save(flags.output)
        return 0
    text = str(api.lower(flags.model, inputs, target, until=flags.compile_to).module)
    if flags.output in (None, "-"):
        sys.stdout.write(text)
        return 0
    try:
        Path(flags.output).write_text(text, encoding="utf-8")
    except OSError as error:
        raise Error(f"cannot write {flags.output}: {error.strerror}") from error
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.parser("padc-compile", "Compile a model to a .vmfb.")
    parser.add_argument("-o", dest="output", metavar="FILE", help="where to write the result")
    parser.add_argument(
        "--compile-to", metavar="STEP", help="print MLIR after 'input' or a step of the pipeline"
    )
    parser.add_argument("--dump-to", metavar="DIR", help="write the kernels' assembly to DIR")
    return cli.run(parser, command, argv)


if __name__ == "__main__":
    sys.exit(main())
