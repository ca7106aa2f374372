"""What padc-compile and padc-run share: their first arguments, and how they end."""

import argparse
import re
import signal
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from padc.errors import Error
from padc.options import OpenAxis, Options
from padc.runtime.model import require_threads
from padc.tools import end_as_interrupted

if TYPE_CHECKING:
    from padc.runtime.snitch.program import Program

MODEL_HELP = "a .mlir, .mlirbc, .pt2 or .onnx file, file.py:function, or - for MLIR on stdin"


def parser(
    name: str, description: str, model_help: str = MODEL_HELP, model_count: str | None = None
) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(prog=name, description=description)
    result.add_argument("model", metavar="MODEL", nargs=model_count, help=model_help)
    result.add_argument(
        "--target", metavar="T", help="cpu (the default), cuda, rocm, snitch or ascend"
    )
    add_files(
        result, "--input", "the inputs, in order; they fix any size that --dynamic does not name"
    )
    result.add_argument(
        "--dynamic",
        metavar="INPUT:AXIS",
        nargs="+",
        action="extend",
        help="leave this axis open; INPUT is the input's number or name",
    )
    result.add_argument(
        "--cpu",
        metavar="NAME",
        help="build for this processor, not the host's; on rocm, gfx942 or gfx950",
    )
    result.add_argument(
        "--tune", action="store_true", help="time tilings on the device, and keep the winners"
    )
    result.add_argument(
        "--threads", metavar="N", type=int, help="to run or tune on (default: one for each core)"
    )
    return result


def options(flags: argparse.Namespace) -> Options:
    require_threads(flags.threads)
    cpu = Options.cpu if flags.cpu is None else flags.cpu
    target, kept_open = flags.target or Options.target, dynamic_shapes(flags)
    return Options(target, cpu, flags.threads, flags.tune, dynamic_shapes=kept_open)


def dynamic_shapes(flags: argparse.Namespace) -> dict[int | str, dict[int, Any]] | None:
    """The axes of `--dynamic`. `--input` fixes all others, those of a `.pt2` too."""
    found: dict[int | str, dict[int, Any]] = {}
    for word in flags.dynamic or ():
        if not (parts := re.fullmatch("(.+):(-?[0-9]+)", word)):
            raise Error(f"--dynamic takes INPUT:AXIS, such as 0:2 or audio:1, but got {word!r}")
        name, axis = parts.groups()
        found.setdefault(int(name) if name.isdecimal() else name, {})[int(axis)] = OpenAxis()
    return found if found or flags.input else None


def programs() -> "type[Program]":
    """The class of Snitch's programs, which only those who have Unicorn can import."""
    from padc.runtime.snitch.program import Program

    return Program


def add_files(parser: argparse.ArgumentParser, flag: str, help: str) -> None:
    parser.add_argument(flag, metavar="FILE.npy", nargs="+", action="extend", help=help)


def load_arrays(paths: Sequence[str] | None) -> list[np.ndarray] | None:
    return None if paths is None else [load_array(path) for path in paths]


def load_array(path: str) -> np.ndarray:
    try:
        with open(path, "rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # NumPy passes on whatever its parser of the header raises.
        cause = str(error).partition("\n")[0]
        raise Error(f"cannot read {path} as a .npy file: {cause}") from error
    if array.dtype == "V2":  # The format has no name for bfloat16: NumPy writes two opaque bytes.
        return array.view("bfloat16")
    if array.dtype.kind not in "biufc":
        raise Error(f"{path} holds {array.dtype}, not numbers")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def run(
    parser: argparse.ArgumentParser,
    command: Callable[[argparse.Namespace], int],
    argv: Sequence[str] | None,
) -> int:
    """The exit status of `command`. An `Error` is printed as one line."""
    try:
        return command(parser.parse_args(argv))
    except Error as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 1
    except MemoryError as error:
        print(f"{parser.prog}: error: out of memory: {error}".rstrip(": "), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        end_as_interrupted()  # Children and partial files are gone by now.
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
