"""padc-compile: compile a model to a .vmfb, a library or a program, print its IR, or explain it."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from padc import cache, library
from padc.errors import Error
from padc.options import Options
from padc.runtime import artifact, files
from padc.runtime.snitch import elf
from padc.tools import cli

if TYPE_CHECKING:
    from padc.driver.build import Build
    from padc.runtime.snitch.program import Program

STDOUT = "-"
HIVM = ".hivm"


def command(flags: argparse.Namespace) -> int:
    if flags.iree_flags:
        return print_iree_flags(flags)
    if flags.clear_cache:
        print(f"removed {cache.clear()} file(s) from the cache", file=sys.stderr)
        if flags.model is None:
            return 0
    if flags.model is None:
        raise Error("give the MODEL to compile")
    if flags.output is None and not (flags.compile_to or flags.explain or flags.tune):
        raise Error("give the file to write with -o, or a step to print with --compile-to")
    if flags.explain and (flags.compile_to or flags.output == STDOUT):
        raise Error("--explain prints its own text, so it cannot go with --compile-to or -o -")
    if flags.output not in (None, STDOUT):
        files.require_writable(flags.output)
    if flags.model.lower().endswith(".vmfb") and elf.has_suffix(flags.output or ""):
        write_program(cli.programs().load(flags.model), cli.load_arrays(flags.input), flags.output)
        return 0
    return compile_model(flags)


def compile_model(flags: argparse.Namespace) -> int:
    from padc.driver.build import Build  # A wrong flag need not wait for the compiler to load.

    options = replace(cli.options(flags), dump_to=flags.dump_to)
    given = cli.load_arrays(flags.input)
    if (flags.output or "").lower().endswith(library.SUFFIX) and not flags.compile_to:
        return write_library(flags, given, options)
    build = Build(flags.model, given, options)
    if flags.compile_to:
        write(flags.output or STDOUT, str(build.lower(flags.compile_to).module).encode())
        return 0
    if flags.explain:
        print(build.explain())
    if (flags.output or "").lower().endswith(HIVM):
        write_hivm(build, flags.output)
    elif flags.output or flags.dump_to or not flags.explain:
        module = build.compile()
        if options.target == "snitch" and elf.has_suffix(flags.output or ""):
            inputs = build.inputs or build.source.examples()
            write_program(cli.programs().link(module), inputs, flags.output)
        elif flags.output:
            write(flags.output, module, artifact.trailer(module))
    return 0


def write_library(flags: argparse.Namespace, inputs: Sequence[Any] | None, options: Options) -> int:
    from padc.library.build import LibraryBuild

    build = LibraryBuild(flags.model, inputs, options, flags.output)
    if flags.explain:
        print(build.explain())
    build.write()
    return 0


def write_hivm(build: "Build", output: str) -> None:
    from padc.targets.ascend import hivm

    if build.options.target != "ascend":
        raise Error(f"a {HIVM} file needs the target ascend, not {build.options.target}")
    write(output, hivm.export(build.lower(build.target.lowering).module))


def write_program(program: "Program", inputs: Sequence[Any] | None, output: str) -> None:
    if inputs:
        program.set_inputs(inputs)
    program.save(output)


def write(output: str, *parts: bytes | memoryview) -> None:
    if output != STDOUT:
        return files.write(output, *parts)
    sys.stdout.buffer.writelines(parts)
    sys.stdout.buffer.flush()


def print_iree_flags(flags: argparse.Namespace) -> int:
    from padc.plugin.flags import iree_flags

    allowed = ("iree_flags", "target", "cpu")
    if any(value for name, value in vars(flags).items() if name not in allowed):
        raise Error(
            "--iree-flags takes only --target and --cpu: give the model and the rest to "
            "iree-compile"
        )
    options = cli.options(flags)
    print(*iree_flags(options.target, options.cpu))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.parser("padc-compile", "Compile a model to a .vmfb or a library.", model_count="?")
    add = parser.add_argument
    add(
        "-o",
        dest="output",
        metavar="FILE",
        help="where to write the result; for cpu, NAME.so is a library, with NAME.h beside it; for "
        f"snitch, NAME.elf is a bare-metal program, and for ascend, NAME{HIVM} holds the kernels",
    )
    add("--compile-to", metavar="STEP", help="print MLIR after 'input' or a step of the pipeline")
    add("--explain", action="store_true", help="print what each kernel is, and who compiled it")
    add("--dump-to", metavar="DIR", help="write the IR after each step, and the assembly, to DIR")
    add("--clear-cache", action="store_true", help="remove cached models and tuning results")
    add(
        "--iree-flags", action="store_true", help="print the flags that plug padc into iree-compile"
    )
    return cli.run(parser, command, argv)


if __name__ == "__main__":
    sys.exit(main())
