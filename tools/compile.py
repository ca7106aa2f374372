"""padc-compile: compile a model to a .vmfb, or print its IR after one step."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from padc import api
from padc.errors import Error
from padc.tools import cli


def command(flags: argparse.Namespace) -> int:
    if flags.iree_flags:
        return print_iree_flags(flags)
    if flags.model is None:
        raise Error("give the MODEL to compile")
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


def print_iree_flags(flags: argparse.Namespace) -> int:
    from padc.plugin.flags import iree_flags

    if any(value for name, value in vars(flags).items() if name not in ("iree_flags", "target")):
        raise Error("--iree-flags takes only --target: give the model and the rest to iree-compile")
    print(*iree_flags(flags.target or "cpu"))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.parser("padc-compile", "Compile a model to a .vmfb.", model_count="?")
    parser.add_argument(
        "--iree-flags", action="store_true", help="print the flags that plug padc into iree-compile"
    )
    parser.add_argument("-o", dest="output", metavar="FILE", help="where to write the result")
    parser.add_argument(
        "--compile-to", metavar="STEP", help="print MLIR after 'input' or a step of the pipeline"
    )
    parser.add_argument("--dump-to", metavar="DIR", help="write the kernels' assembly to DIR")
    return cli.run(parser, command, argv)


if __name__ == "__main__":
    sys.exit(main())
