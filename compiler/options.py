"""How a model is to be compiled."""

import os
import sys
from dataclasses import dataclass
from typing import Any

from padc.runtime.cpu import teams

MANY_THREADS = 4


@dataclass(frozen=True)
class Options:
    target: str = "cpu"
    # LLVM's name for the processor of the target cpu.
    cpu: str = "host"
    # The threads that it will run on, if not one for each core.
    threads: int | None = None
    # Whether to time tilings for each kernel that has no tuned one yet.
    tune: bool = False
    # A folder for the IR after each step, and for the kernels' assembly.
    dump_to: str | os.PathLike[str] | None = None
    # The axes of the inputs that stay open, as `torch.export` takes them.
    dynamic_shapes: Any = None

    @property
    def many_threads(self) -> int:
        """The threads that a cpu's tiles are chosen for. With 0, they suit any of a few."""
        if self.target != "cpu":
            return 0
        runs_here = self.cpu == "host" and sys.platform == "linux"
        threads = self.threads or (teams.new_team().default_threads() if runs_here else 0)
        return threads if threads >= MANY_THREADS else 0


@dataclass(frozen=True)
class OpenAxis:
    """An axis of an input whose size may differ from call to call.

    Axes of one `name` have the sizes `scale * n + offset` for one `n`. The bounds are those of the
    size itself. An `optional` axis is fixed if the model needs that.
    """

    least: int = 0
    most: int | None = None
    name: str | None = None
    scale: int = 1
    offset: int = 0
    optional: bool = False
