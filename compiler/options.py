"""How a model is to be compiled."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    target: str = "cpu"
    # LLVM's name for the processor of the target cpu.
    cpu: str = "host"
    # The threads that it will run on, if not one for each core. Only the tuner looks at them.
    threads: int | None = None
    # Whether to time tilings for each kernel that has no tuned one yet.
    tune: bool = False
    # A folder for the IR after each step, and for the kernels' assembly.
    dump_to: str | os.PathLike[str] | None = None
