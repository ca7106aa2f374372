"""The flags that make the stock `iree-compile` call padc."""

import shlex
import sys
from pathlib import Path

import platformdirs

from padc import targets
from padc.dialects import dma
from padc.errors import Error
from padc.frontends.program import reporting
from padc.iree import backend
from padc.plugin import scripts
from padc.runtime import files
from padc.support import fingerprint


def iree_flags(target: str = "cpu", cpu: str = "host") -> list[str]:
    """The flags for `target`. None holds a space, so a shell may split them as words."""
    selection = targets.iree_flags(target, cpu)
    # IREE takes only a program that is on PATH. With -P, no file in its folder shadows a module.
    command = shlex.join(["env", sys.executable, "-P", "-m", "padc.plugin.hook", target, cpu])
    with reporting(dma.new_context()):
        spec = store(str(scripts.calling(command)))
    return [
        *selection,
        *backend.FLAGS,
        "--compile-from=abi",  # so that the hook sees the model before IREE lowers its pads
        f"--iree-preprocessing-transform-spec-filename={spec}",
    ]


def store(spec: str) -> Path:
    """Keep `spec` in the user's cache, under a name that depends only on its text."""
    folder = platformdirs.user_cache_path("padc") / "plugin"
    path = folder / f"{fingerprint.digest([spec])[:16]}.mlir"
    if any(map(str.isspace, str(path))):
        raise Error(f"a shell would split the path {str(folder)!r}: set XDG_CACHE_HOME to another")
    try:
        files.make_folder(folder)
        files.write(path, spec.encode())  # A build that runs beside this one may be reading it.
    except Error as error:
        raise Error(f"cannot write to the cache, so set XDG_CACHE_HOME: {error}") from error
    return path
