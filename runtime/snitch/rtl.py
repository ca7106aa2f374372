"""Running an executable on snitch_cluster's testbench, which the user has built.

The testbench loads the ELF file that it is given, and serves the program's system calls. The
program makes a few at its end, which write the bytes that are wanted to a file.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from padc.errors import Error
from padc.runtime import files
from padc.runtime.snitch import abi, elf
from padc.runtime.snitch.hardware import CORES
from padc.runtime.snitch.linker import CONTROL
from padc.runtime.snitch.memory import lay_out

PROGRAM, RESULTS, LOG = "program.elf", "results.bin", "simulator.log"
OPENAT, WRITE, CURRENT_FOLDER = 56, 64, 2**64 - 100  # as RISC-V's Linux numbers them
LOGGED_LINES = 5  # of the simulator's output, in an error


def find(simulator: str | os.PathLike[str]) -> str:
    """The absolute path of the program `simulator`, which may be on PATH."""
    found = shutil.which(os.path.abspath(simulator)) or shutil.which(simulator)
    if found is None:
        cause = "is not an executable file" if os.path.exists(simulator) else "does not exist"
        raise Error(f"the simulator {os.fspath(simulator)} {cause}")
    return os.path.abspath(found)


def run(
    simulator: str | os.PathLike[str], executable: elf.Executable, wanted: Sequence[str]
) -> list[np.ndarray]:
    """The bytes that the program leaves at each of the symbols `wanted`."""
    command, symbols = find(simulator), [executable.symbols[name] for name in wanted]
    with tempfile.TemporaryDirectory(prefix="padc-") as name:
        folder = Path(name)
        files.write(folder / PROGRAM, elf.write(reporting(executable, symbols)))
        discard_traces(folder)
        try:
            with open(folder / LOG, "wb") as log:
                status = subprocess.call(
                    [command, folder / PROGRAM],
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
        except OSError as error:
            raise Error(f"cannot start the simulator {command}: {error.strerror}") from error
        written = (folder / RESULTS).read_bytes() if (folder / RESULTS).exists() else b""
        ends = np.cumsum([symbol.size for symbol in symbols])
        if status or len(written) != ends[-1]:
            what = f"ended with status {status}" if status else "did not run the program to its end"
            lines = (folder / LOG).read_text(errors="replace").splitlines()[-LOGGED_LINES:]
            raise Error("\n  ".join([f"the simulator {command} {what}", *lines]))
    return np.split(np.frombuffer(written, np.uint8), ends[:-1])


def reporting(executable: elf.Executable, symbols: Sequence[elf.Symbol]) -> elf.Executable:
    """`executable` with the system calls that write `symbols`, in order, to `RESULTS`."""
    path = RESULTS.encode() + b"\0"
    path_at = (len(symbols) + 2) * abi.HOST_CALL.size
    sizes = [*(segment.size for segment in executable.segments), path_at + len(path)]
    address = lay_out(sizes)[-1].start
    calls = [
        (OPENAT, CURRENT_FOLDER, address + path_at, len(path), os.O_WRONLY | os.O_CREAT, 0o600)
    ]
    calls += [(WRITE, 0, symbol.address, symbol.size, 0, 0) for symbol in symbols]
    packed = b"".join(abi.HOST_CALL.pack(*call, 0, 0) for call in calls).ljust(path_at, b"\0")
    added = elf.Segment(address, sizes[-1], np.frombuffer(packed + path, np.uint8))
    control, *others = executable.segments
    control = replace(control, contents=control.contents.copy())
    changed = replace(executable, segments=[control, *others, added])
    changed.view(CONTROL)[abi.Control.HOST_CALLS :].view(np.uint32)[0] = address
    return changed


def discard_traces(folder: Path) -> None:
    """The testbench logs every instruction and every beat of the engine: gigabytes for a model."""
    (folder / "logs").mkdir()
    for hart in range(2 * CORES):
        (folder / "logs" / f"trace_hart_{hart:05x}.dasm").symlink_to(os.devnull)
        (folder / f"dma_trace_{hart:05x}_00000.log").symlink_to(os.devnull)
