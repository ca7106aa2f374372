"""What padc-compile and padc-run share: their first arguments, and how they end."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from padc.errors import Error
from padc.options import Options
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
    add_files(result, "--input", "the inputs, in order; they fix any size that MODEL leaves open")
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
    return Options(flags.target or Options.target, cpu, flags.threads, flags.tune)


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
