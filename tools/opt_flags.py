"""The command line of padc-opt, where any flag that is not the driver's names a pass."""

import argparse
import inspect
from collections.abc import Mapping, Sequence

from padc.pipeline import Pass
from padc.tools.pass_pipeline import options_of, type_of

SWITCHES = {
    "--split-input-file": "process each part between '// -----' lines on its own",
    "--verify-diagnostics": "check diagnostics against the expected-* comments of the input",
    "--allow-unregistered-dialect": "accept ops of unknown dialects",
    "--emit-bytecode": "write bytecode, not text",
    "--mlir-print-ir-before-all": "print the IR to stderr before each pass",
    "--mlir-print-ir-after-all": "print the IR to stderr after each pass",
    "--mlir-print-op-generic": "print ops in generic form",
    "--mlir-print-debuginfo": "print locations",
    "--mlir-print-local-scope": "print attributes in place, without aliases",
    "--mlir-timing": "print the time of each pass to stderr",
}


def describe(passes: Mapping[str, Pass]) -> str:
    lines = ["passes:"]
    for name, function in passes.items():
        summary = (inspect.getdoc(function) or "").partition("\n")[0]
        lines += [f"  --{name}", f"      {summary}"]
        for key, option in options_of(function).items():
            default = "required" if option.default is option.empty else f"default: {option.default}"
            lines.append(f"        {key}=<{type_of(option).__name__}> ({default})")
    lines += [
        "",
        'Options go in one argument: --pass="a=1 b=2". Any other --name is a pass of MLIR or',
        "IREE, which `iree-opt --help` lists. Passes run in the order given.",
    ]
    return "\n".join(lines)


def parse(argv: Sequence[str], passes: Mapping[str, Pass]) -> argparse.Namespace:
    """Read the flags. Each pass flag becomes one more entry of `pipelines`."""
    parser = argparse.ArgumentParser(
        prog="padc-opt",
        usage="%(prog)s [options] [--PASS[=OPTIONS] ...] [input]",
        description="Run passes of padc, MLIR and IREE on an MLIR file, as mlir-opt does.",
        epilog=describe(passes),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    add = parser.add_argument
    add("input", nargs="?", default="-", help="MLIR text or bytecode (default: stdin)")
    flags = [
        add("-h", "--help", action="help", help="show this help and exit"),
        add("-o", dest="output", default="-", metavar="FILE", help="the output (default: stdout)"),
        add(
            "--pass-pipeline",
            dest="pipelines",
            action="append",
            default=[],
            metavar="TEXT",
            help="passes to run, such as 'builtin.module(func.func(a{x=1}, b), c)'",
        ),
        *(add(flag, action="store_true", help=text) for flag, text in SWITCHES.items()),
        add(
            "--mlir-elide-elementsattrs-if-larger",
            type=count,
            metavar="N",
            help="elide constants of more than N elements",
        ),
    ]
    spellings = {spelling.lstrip("-"): spelling for f in flags for spelling in f.option_strings}

    def normalize(argument: str) -> str:
        name, equals, value = argument.lstrip("-").partition("=")
        if not argument.startswith("-") or not name:
            return argument
        if name in spellings:
            return spellings[name] + equals + value
        return f"--pass-pipeline={name}{{{value}}}"

    return parser.parse_args([normalize(argument) for argument in argv])


def count(text: str) -> int:
    if not 0 <= int(text) < 2**63:
        raise ValueError(text)
    return int(text)
