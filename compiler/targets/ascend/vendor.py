"""Huawei's tools, which the package `ascendnpu-ir` holds."""

import functools
import importlib.util
import re
import subprocess
import tempfile
from pathlib import Path

from padc.errors import Error
from padc.targets.ascend import chip

COMPILE_FLAGS = ["--enable-hivm-compile", f"--target={chip.NAME}"]
# What `bishengir-compile` says when all its own passes have succeeded, and it cannot hand over to
# `hivmc`. That tool makes the binary, and comes only with the CANN toolkit.
NO_TOOLKIT = "Cannot find hivmc", "External hivmc run fails"
TO_LOOPS = [
    "--execution-engine-convert-hivm-to-upstream",
    "--convert-linalg-to-loops",
    "--canonicalize",
]
# Marks that one build of the tools leaves on a cast and the other cannot read. They ask for what
# MLIR's casts do anyway.
TO_NEAREST_EVEN = re.compile(
    r" \{enable_saturate = false, round_mode = #hfusion\S+<rint>, \S+ = \S+<si2si>\}"
)


def folder() -> Path | None:
    package = importlib.util.find_spec("ascendnpuir")
    return Path(package.origin).parent if package and package.origin else None


def require_folder() -> Path:
    if (package := folder()) is None:
        raise Error("the target ascend needs Huawei's tools: pip install 'padc[ascend]'")
    return package


def run(tool: str, *flags: str, text: str) -> subprocess.CompletedProcess[str]:
    command = [str(require_folder() / "bin" / tool), "-", *flags]
    try:
        return subprocess.run(command, input=text, capture_output=True, text=True)
    except OSError as error:
        raise Error(f"cannot run {command[0]}: {error.strerror}") from error


def refusal(tool: str, name: str, done: subprocess.CompletedProcess[str]) -> Error:
    causes = [line.partition("error: ")[2] for line in done.stderr.splitlines()]
    specific = (cause for cause in causes if cause and not cause.startswith("Failed to run"))
    cause = next(specific, f"it ended with status {done.returncode}")
    return Error(f"{tool} refuses the kernel {name}: {cause}")


def compile(name: str, text: str) -> str:
    """What `bishengir-compile` hands to `hivmc`: calls of its library, with addresses and flags."""
    with tempfile.TemporaryDirectory() as scratch:
        flags = [*COMPILE_FLAGS, f"--save-temps={scratch}", "-o", f"{scratch}/kernel.o"]
        done = run("bishengir-compile", *flags, text=text)
        handed_over = sorted(Path(scratch).glob("*.mlir"))
        only_lacks_toolkit = all(words in done.stderr for words in NO_TOOLKIT)
        if not handed_over or (done.returncode and not only_lacks_toolkit):
            raise refusal("bishengir-compile", name, done)
        compiled = handed_over[0].read_text()
    for function in sorted(set(re.findall(r"call @(\w+)", compiled))):
        if function.encode() not in library():
            raise Error(f"the kernel {name} calls {function}, which the vendor's library lacks")
    return compiled


@functools.cache
def library() -> bytes:
    """The bitcode that `hivmc` links a kernel with. The names of its functions are plain text."""
    return (require_folder() / "lib" / chip.LIBRARY).read_bytes()


def to_loops(name: str, text: str) -> str:
    """HIVM as loops over elements, in upstream MLIR.

    The package has two builds of the conversion. The first has the casts and the comparisons, and
    the second the copies and the address spaces.
    """
    for tool, *flags in ("bishengir-opt-a5", "--annotation-lowering"), ("bishengir-opt",):
        done = run(tool, *flags, *TO_LOOPS, text=text)
        if done.returncode:
            raise refusal(tool, name, done)
        text = TO_NEAREST_EVEN.sub("", done.stdout)
    return text
